"""FakeAVCeleb v1.2."""

from collections.abc import Iterator

from avdetect.data.importers.download import MISSING_FILE_REASON, Clip, Download, get_directory_prefix, lookup_choice

# Maps the `type` column to (video_fake, audio_fake).
STREAM_LABELS = {
    "realvideo-realaudio": (0, 0),
    "realvideo-fakeaudio": (0, 1),
    "fakevideo-realaudio": (1, 0),
    "fakevideo-fakeaudio": (1, 1),
}


def list_fakeavceleb_clips(download: Download) -> Iterator[Clip]:
    # The race and gender directories are not part of the key: copies of the dataset spell them differently.
    names = {match.groups(): match.string for match in download.match_files(r"([^/]+)/[^/]+/[^/]+/(id\d+)/([^/]+)")}
    clips: dict[str, Clip] = {}
    for metadata_name in download.find_by_name("meta_data.csv"):
        rows = download.read_rows(metadata_name, ("source", "method", "type", "path"), ("filename", "race", "gender"))
        for location, row in rows:
            video_fake, audio_fake = lookup_choice(STREAM_LABELS, row["type"], location)
            file_name = row["filename"] or row["path"]  # the released header is shifted: `path` holds the file names
            name = names.get((row["type"], row["source"], file_name))
            if name is None:
                directory = "/".join(row[column] for column in ("type", "race", "gender", "source"))
                download.skipped[f"{get_directory_prefix(metadata_name)}{directory}/{file_name}"] = MISSING_FILE_REASON
            # Some files are listed under both `wav2lip` and `faceswap-wav2lip`; the composite covers both.
            elif name not in clips or len(row["method"]) > len(clips[name].method):
                is_fake = bool(video_fake or audio_fake)
                group = f"voxceleb2:{row['source']}"
                clips[name] = Clip(name, is_fake, group, "", video_fake, audio_fake, row["method"])
    originals = {clip.group: clip.name for clip in clips.values() if not clip.fake}  # one per source speaker
    for clip in clips.values():
        yield clip._replace(original=originals.get(clip.group, ""))

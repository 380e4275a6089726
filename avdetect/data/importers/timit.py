"""DeepfakeTIMIT, with VidTIMIT for the real clips."""

from collections import defaultdict
from collections.abc import Iterator

from avdetect.data.importers import mux
from avdetect.data.importers.download import Clip, Download, get_directory_prefix, map_connected_ids
from avdetect.utils.errors import MediaError

FRAME_RATE = 25
SUBJECT_PATTERN = r"[fm][a-z]{3}\d"
SENTENCE_PATTERN = r"s[aix]\d+"
METHODS = {"higher": "timit-hq", "lower": "timit-lq"}


def list_df_timit_clips(download: Download) -> Iterator[Clip]:
    fake_matches = download.match_files(
        rf"(higher|lower)_quality/({SUBJECT_PATTERN})/({SENTENCE_PATTERN})-video-({SUBJECT_PATTERN})\.avi"
    )
    group_ids = map_connected_ids((match[2], match[4]) for match in fake_matches)
    originals = dict(_assemble_real_clips(download))
    if not originals:
        download.notes.append("The real clips are a separate download: put VidTIMIT in the same directory.")
    for (subject, _), name in originals.items():
        yield Clip(name, False, f"vidtimit:{group_ids.get(subject, subject)}")
    for match in fake_matches:
        quality, subject, sentence, _ = match.groups()
        audio_suffix = f"{get_directory_prefix(match.string)}{sentence}.wav"
        if name := _add_missing_audio(download, match.string, audio_suffix, output_name=match[0]):
            group = f"vidtimit:{group_ids[subject]}"
            original = originals.get((subject, sentence), "")
            yield Clip(name, True, group, audio_fake=0, method=METHODS[quality.lower()], original=original)


def _assemble_real_clips(download: Download) -> Iterator[tuple[tuple[str, str], str]]:
    """Mux each VidTIMIT recording's frames and audio, and yield its (subject, sentence) key and output path."""
    recordings = defaultdict(list)
    for match in download.match_files(rf"({SUBJECT_PATTERN})/video/({SENTENCE_PATTERN})/(\d+)(?:\.jpg)?"):
        recordings[match[1], match[2]].append((int(match[3]), match.string))
    for (subject, sentence), indexed_frames in recordings.items():
        indices, frame_names = zip(*sorted(indexed_frames), strict=True)
        directory = get_directory_prefix(frame_names[0])
        download.consumed.update(frame_names)
        if indices != tuple(range(indices[0], indices[0] + len(indices))):
            download.skipped[directory] = "frames are missing or repeated, so the audio would be out of sync"
        elif audio_name := download.find_listed_file(f"{subject}/audio/{sentence}.wav"):
            download.consumed.add(audio_name)
            frame_paths = [download.root / name for name in frame_names]
            output_path = download.workspace / "real" / subject / f"{sentence}.avi"
            try:
                mux.join_frames(frame_paths, FRAME_RATE, download.root / audio_name, output_path)
            except MediaError as error:
                download.skipped[directory] = f"cannot be assembled: {error}"
            else:
                yield (subject, sentence), str(output_path)


def _add_missing_audio(download: Download, video_name: str, audio_suffix: str, output_name: str) -> str:
    """Mux a silent fake with the recording beside it, so that the presence of audio does not reveal the label.

    Return the name of the clip to use, or "" if muxing fails.
    """
    audio_name = download.find_by_suffix(audio_suffix)
    if not audio_name:
        return video_name
    download.consumed.update((video_name, audio_name))
    output_path = download.workspace / output_name
    try:
        if mux.has_audio(download.root / video_name):
            return video_name
        mux.add_audio(download.root / video_name, download.root / audio_name, output_path)
    except MediaError as error:
        download.skipped[video_name] = f"cannot be assembled: {error}"
        return ""
    return str(output_path)

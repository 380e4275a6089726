"""Celeb-DF v2."""

import posixpath
from collections.abc import Iterator

from avdetect.data.importers.download import MISSING_FILE_REASON, Clip, Download, lookup_choice
from avdetect.utils.errors import AvdetectError

LIST_LABELS = {"1": False, "0": True}  # in the official test list, 1 means real


def list_all_celeb_df_clips(download: Download) -> Iterator[Clip]:
    """Yield every clip, grouped by person and without a split."""
    originals = {}
    for match in download.match_files(r"celeb-real/(?:videos/)?(id\d+)_(\d+)\.mp4"):
        originals[match.groups()] = match.string
        yield Clip(match.string, False, f"celeb-df:{match[1]}")
    for match in download.match_files(r"youtube-real/(?:videos/)?(\d+)\.mp4"):
        yield Clip(match.string, False, f"celeb-df:youtube_{match[1]}")
    for match in download.match_files(r"celeb-synthesis/(?:videos/)?(id\d+)_id\d+_(\d+)\.mp4"):
        original = originals.get(match.groups(), "")
        yield Clip(match.string, True, f"celeb-df:{match[1]}", method="celeb-synthesis", original=original)


def list_celeb_df_clips(download: Download) -> Iterator[Clip]:
    """Yield the clips in the official test list.

    Nearly every person in the other clips is also in that list, so they are skipped. With `--official` they are the
    training split, as in papers.
    """
    clips = {posixpath.basename(clip.name): clip for clip in list_all_celeb_df_clips(download)}
    list_name = download.find_by_name("List_of_testing_videos.txt")[0]
    for location, line in download.read_lines(list_name):
        label, _, path = line.partition(" ")
        is_fake = lookup_choice(LIST_LABELS, label, location)
        file_name = posixpath.basename(path)
        clip = clips.get(file_name)
        if clip is None:
            download.skipped[path] = MISSING_FILE_REASON
        elif clip.fake != is_fake:
            raise AvdetectError(
                f"{location}: the label {label} contradicts the directory of {clip.name}; "
                "in this list, 1 is real and 0 is fake"
            )
        else:
            clips[file_name] = clip._replace(split="test")
    for clip in clips.values():
        if clip.split or download.options.official:
            yield clip._replace(split=clip.split or "train")
        else:
            download.skipped[clip.name] = "not in the test list (celeb-df-all imports every clip)"

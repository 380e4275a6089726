"""KoDF, whose labels are in its file names."""

import re
from collections.abc import Iterator

from avdetect.data.identity import normalize_unicode
from avdetect.data.importers.download import Clip, Download

SUBJECT_PATTERN = r"[0-9a-f]{20}|\d{5,6}"
METHODS = {"1": "dfl", "2": "dffs", "3": "fsgan", "4": "fo", "5": "audio-driven"}
AI_HUB_DIRECTORY = re.compile(r"(train|val)[a-z]*_(?:원본|변조)", re.IGNORECASE)


def list_kodf_clips(download: Download) -> Iterator[Clip]:
    for match in download.match_files(rf"({SUBJECT_PATTERN})_(?:(?:{SUBJECT_PATTERN})_([1-5])_)?\d+\.mp4"):
        subject, method_code = match.groups()
        directory_match = AI_HUB_DIRECTORY.search(normalize_unicode(match.string))
        split = directory_match[1].lower() if directory_match else ""
        is_fake = method_code is not None
        yield Clip(match.string, is_fake, f"kodf:{subject}", split, audio_fake=0, method=METHODS.get(method_code, ""))

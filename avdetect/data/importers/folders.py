"""Media files that are sorted into `real/` and `fake/` directories."""

import posixpath
import re
from collections.abc import Iterator

from avdetect.data.identity import normalize_unicode
from avdetect.data.importers.download import UNKNOWN, Clip, Download, lookup_choice
from avdetect.data.manifest import SPLIT_NAMES
from avdetect.data.splits import FILE_NAME_SOURCE
from avdetect.media.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES, MEDIA_SUFFIXES
from avdetect.utils.errors import AvdetectError

StreamLabels = tuple[float, float]  # video_fake and audio_fake

STREAM_LABELS: dict[str, StreamLabels] = {"video": (1, 0), "audio": (0, 1), "both": (1, 1)}
ANY_DIRECTORY = ""
REAL_DIRECTORIES = ("real", "0_real", "bonafide", "bona_fide", "bona-fide", "genuine")
FAKE_DIRECTORIES = ("fake", "1_fake", "spoof")
EXPECTED_LAYOUT = (
    f"expected real clips under a directory named one of {', '.join(REAL_DIRECTORIES)}, "
    f"and fakes under one of {', '.join(FAKE_DIRECTORIES)}"
)


def list_directory_clips(download: Download) -> Iterator[Clip]:
    group_pattern = _compile_group_pattern(download.options.group)
    stream_rules = _parse_stream_rules(download)
    has_unlabeled_media = False
    for name in download.names:
        *parents, file_name = name.lower().split("/")
        stem, suffix = posixpath.splitext(file_name)
        labels = _find_labels(parents)
        split = next((SPLIT_NAMES[parent] for parent in parents if parent in SPLIT_NAMES), "")
        group = _extract_group(group_pattern, name) if group_pattern else posixpath.join(split, stem.strip())
        if not labels:
            if suffix in MEDIA_SUFFIXES:
                download.skipped[name] = "no label: in neither a real nor a fake directory"
                has_unlabeled_media = True
        elif len(labels) == 2:
            download.skipped[name] = "inside both a real and a fake directory"
        elif suffix not in MEDIA_SUFFIXES:
            download.skipped[name] = "no video, audio or image file extension"
        elif group_pattern and not group:
            download.skipped[name] = "--group finds nothing in its path"
        else:
            video_fake, audio_fake = _get_stream_labels(parents, suffix, stream_rules)
            group = f"{download.root.name}:{group}"
            group_source = "" if group_pattern else FILE_NAME_SOURCE
            yield Clip(name, "fake" in labels, group, split, video_fake, audio_fake, group_source=group_source)
    if has_unlabeled_media:
        download.notes.append(f"Some files have no label: {EXPECTED_LAYOUT}.")


def _find_labels(parents: list[str]) -> set[str]:
    """Return the labels that the lower-case directory names in `parents` state.

    `real` and `fake` take precedence, so that `fake/genuine/` is a subdirectory of fakes.
    """
    real_labels = {"real" for parent in parents if parent in REAL_DIRECTORIES}
    fake_labels = {"fake" for parent in parents if parent in FAKE_DIRECTORIES}
    return {"real", "fake"}.intersection(parents) or real_labels | fake_labels


def _compile_group_pattern(pattern: str | None) -> re.Pattern[str] | None:
    if pattern is None:
        return None
    try:
        return re.compile(normalize_unicode(pattern), re.IGNORECASE)
    except re.error as error:
        raise AvdetectError(f"--group {pattern!r} is not a regular expression: {error}") from None


def _extract_group(pattern: re.Pattern[str], name: str) -> str:
    """Return the first capture group of `pattern` in `name`, or the full match if it has none, or ""."""
    match = pattern.search(normalize_unicode(name))
    if not match:
        return ""
    text = match[1] if pattern.groups else match[0]
    return (text or "").strip().lower()


def _parse_stream_rules(download: Download) -> dict[str, StreamLabels]:
    """Parse the `--fake-stream` values into stream labels by directory name."""
    rules = {}
    for rule in download.options.fake_streams:
        directory, _, stream = normalize_unicode(rule).lower().rpartition("=")
        directory = directory.strip("/")
        parent_lists = (normalize_unicode(name).lower().split("/")[:-1] for name in download.names)
        if directory and not any(directory in parents and "fake" in _find_labels(parents) for parents in parent_lists):
            raise AvdetectError(f"--fake-stream: no fake is in a directory named '{directory}'")
        rules[directory] = lookup_choice(STREAM_LABELS, stream, "--fake-stream")
    return rules


def _get_stream_labels(parents: list[str], suffix: str, rules: dict[str, StreamLabels]) -> StreamLabels:
    """Return a fake's stream labels. For a video, the innermost of `parents` that is in `rules` determines them."""
    if suffix in AUDIO_SUFFIXES:
        return UNKNOWN, 1
    if suffix in IMAGE_SUFFIXES:
        return 1, UNKNOWN
    for directory in (*map(normalize_unicode, reversed(parents)), ANY_DIRECTORY):
        if directory in rules:
            return rules[directory]
    return UNKNOWN, UNKNOWN

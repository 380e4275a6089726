"""Searching directories for the files to score."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from avdetect.inference.frame_sequences import find_frame_sequences, format_frame_rate_hint
from avdetect.media.suffixes import SUFFIXES_BY_MEDIUM
from avdetect.utils.errors import AvdetectError
from avdetect.utils.text import escape_control_characters


def find_files(
    paths: Iterable[str], medium: str, include_sequences: bool = False
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the files of `medium` under `paths`, and the path and the reason of each skipped one.

    A file that is listed in `paths` is never skipped. With `include_sequences`, a directory of numbered frames is
    returned as one file.
    """
    files: list[str] = []
    skipped: list[tuple[str, str]] = []
    media_name = "an image" if medium == "image" else "video or audio"

    def record_error(error: OSError) -> None:
        skipped.append((error.filename, str(error.strerror)))

    for path in paths:
        if not Path(path).is_dir():
            files.append(path)
            continue
        for directory, subdirectory_names, file_names in os.walk(path, onerror=record_error):
            subdirectory_names.sort()
            subdirectories = [Path(directory, name) for name in subdirectory_names]
            skipped += [(str(link), "a link to a directory") for link in subdirectories if link.is_symlink()]
            sequences = find_frame_sequences(file_names) if medium == "clip" else []
            frame_names = {name for sequence in sequences for name in sequence}
            if frame_names and include_sequences:
                files.append(directory)
            elif frame_names:
                skipped.append((directory, format_frame_rate_hint(len(frame_names))))
            for name in sorted(set(file_names) - frame_names):
                file = Path(directory, name)
                if name.startswith("._"):
                    skipped.append((str(file), "macOS metadata"))
                elif file.suffix.lower() in SUFFIXES_BY_MEDIUM[medium]:
                    files.append(str(file))
                else:
                    skipped.append((str(file), f"not named as {media_name}"))
    return list(dict.fromkeys(files)), skipped


def collect_input_files(
    paths: list[str], medium: str, include_sequences: bool, on_skip: Callable[[str, str], None]
) -> list[str]:
    """Return the files from `find_files`, and call `on_skip` for each skipped one. Raise if there are no files."""
    files, skipped = find_files(paths, medium, include_sequences)
    for path, reason in skipped:
        on_skip(path, reason)
    if not files:
        raise AvdetectError(f"there is no {medium} to score in {', '.join(map(escape_control_characters, paths))}")
    return files

"""Detect when two manifest entries are the same: equivalent Unicode spellings, and byte-identical files."""

import os
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd

from avdetect.utils.files import compute_digest, compute_file_sha256

SAMPLE_BYTES = 4096


def normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def unify_spellings(names: pd.Series) -> pd.Series:
    """Rewrite in NFC each name that occurs in several normalization forms.

    A name with a single spelling is unchanged, because a drawn split depends on its bytes.
    """
    spellings = pd.Series([name for name in names.unique() if not name.isascii()], dtype=object)
    normalized = spellings.map(normalize_unicode).set_axis(spellings)
    replacements = normalized[normalized.duplicated(keep=False)]
    return names.mask(names.isin(replacements.index), names.map(replacements))


def create_path_resolver() -> Callable[[str], str]:
    """Return a function that respells an absolute path in the normalization form that the file system holds.

    A component that does not exist is spelled in NFC. The function caches directory listings.
    """

    @cache
    def index_entries(directory: str) -> dict[str, str]:
        try:
            entries = [entry.name for entry in Path(directory).iterdir()]
        except (OSError, ValueError):
            return {}
        return {normalize_unicode(entry): entry for entry in entries} | {entry: entry for entry in entries}

    def resolve_path(path: str) -> str:
        if path.isascii():
            return path
        directory, name = os.path.split(path)
        if not name:
            return path
        directory = resolve_path(directory)
        if not name.isascii():
            entries = index_entries(directory)
            normalized = normalize_unicode(name)
            name = entries.get(name) or entries.get(normalized, normalized)
        return str(Path(directory, name))

    return resolve_path


def hash_identical_files(paths: pd.Series) -> pd.Series:
    """Return the SHA-256 of each file that has a byte-identical copy at another of `paths`, and "" for the others.

    Only files of equal size are opened, and only those that also share a sample are read in full. Empty and unreadable
    files are ignored: they fail when they are decoded.
    """
    keys = dict.fromkeys(paths.tolist(), "")
    for compute_key in (_read_size, _hash_sample, _hash_content):
        paths_by_key: dict[tuple[str, str], list[str]] = {}
        for path, previous_key in keys.items():
            try:
                key = compute_key(path)
            except (OSError, ValueError):
                continue
            if key:
                paths_by_key.setdefault((previous_key, key), []).append(path)
        keys = {path: key for (_, key), matches in paths_by_key.items() if len(matches) > 1 for path in matches}
    return pd.Series([keys.get(path, "") for path in paths.tolist()], paths.index, dtype=object)


def _read_size(path: str) -> str:
    size = os.stat(path).st_size  # noqa: PTH116 (a Path for each of a million rows takes seconds)
    return str(size) if size else ""


def _hash_sample(path: str) -> str:
    """Hash a block from the middle, since files of one format and size often share their header."""
    with Path(path).open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - SAMPLE_BYTES, 0) // 2)
        return compute_digest(file.read(SAMPLE_BYTES))


def _hash_content(path: str) -> str:
    return compute_file_sha256(Path(path))

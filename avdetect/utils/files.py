"""Atomic file writes, and hashing."""

import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in NO_SPACE_ERRNOS


@contextmanager
def name_write_errors(path: Path, temporary: Path | None = None) -> Iterator[None]:
    """Give `path` as the filename of an out-of-space OSError that has none, or that has `temporary` or a file in it.

    `write`, `flush` and `fsync` raise without a filename.
    """
    try:
        yield
    except OSError as error:
        if not is_out_of_space(error):
            raise
        if isinstance(error.filename, str | os.PathLike):
            if not temporary or not Path(error.filename).is_relative_to(temporary):
                raise
            path /= Path(error.filename).relative_to(temporary)
        raise OSError(error.errno, os.strerror(error.errno or 0), str(path)) from error


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path that is synced to disk and renamed to `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with name_write_errors(target, partial_path):
            yield partial_path
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            partial_path.replace(target)
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomic(target: Path, content: str | bytes) -> None:
    with replace_atomically(target) as partial_path:
        partial_path.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files that `replace_atomically` left in `directory` when its process was killed."""
    for partial_path in directory.rglob(f".{'[0-9a-f]' * 32}.partial"):
        partial_path.unlink()


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(text: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def compute_file_key(path: Path) -> str | None:
    """Return a cache key that changes whenever the file `path` does, or None if it is missing."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return compute_digest(f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")[:32]

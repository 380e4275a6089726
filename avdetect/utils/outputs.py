"""Creation of output files and directories. An existing path is never overwritten.

An output is a new file, or a new or empty directory. It is checked and locked before the work starts, written under
a hidden name, and renamed when complete. A resumable job may also reopen a directory that it created.
Hidden entries do not count as a directory's content, so the files of a killed process never block the next run."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import name_write_errors, write_atomic

LOCK = ".lock"
STAGING = ".avdetect-staging"
OWNER = ".avdetect-owner"


@contextmanager
def create_output_file(path: Path) -> Iterator[Path]:
    """Yield a path beside `path`, with the same suffix. A file written there becomes `path` if the block succeeds."""
    _check_absent(path)
    hidden_prefix = f".avdetect-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}"
    staged = path.with_name(f"{hidden_prefix}-staging{path.suffix}")
    with _acquire_lock(path.with_name(hidden_prefix + LOCK), path):
        _check_absent(path)
        staged.unlink(missing_ok=True)
        try:
            with name_write_errors(path, staged):
                yield staged
            if staged.exists():
                _check_absent(path)
                staged.rename(path)
        finally:
            staged.unlink(missing_ok=True)


def write_output_file(path: Path, content: bytes) -> None:
    """Write `content` to the new file `path`. Do nothing if it exists with identical content."""
    if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
        return
    with create_output_file(path) as staged:
        write_atomic(staged, content)


@contextmanager
def create_output_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose content moves into `directory` if the block succeeds."""
    # Stage inside `directory`: it may be a mount point or the working directory, which a rename cannot replace.
    staged = directory / STAGING
    with lock_resumable_directory(directory, is_resumable=lambda: False):
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        try:
            with name_write_errors(directory, staged):
                yield staged
            names = _list_visible_entries(staged)
            for name in names:
                _check_absent(directory / name)
            for name in names:
                (staged / name).rename(directory / name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def lock_resumable_directory(directory: Path, is_resumable: Callable[[], bool]) -> Iterator[None]:
    """Lock `directory`. It must be new or empty, unless `is_resumable` returns True."""

    def check_usable() -> None:
        if not is_resumable():
            check_directory_unused(directory)

    check_usable()  # before locking, so that no lock file is created in an unrelated directory
    with ExitStack() as stack:
        if not directory.exists():
            stack.callback(_remove_empty_directory, directory)
        stack.enter_context(_acquire_lock(directory / LOCK, directory))
        check_usable()
        yield


@contextmanager
def lock_marked_directory(directory: Path, owner: str) -> Iterator[None]:
    """Lock `directory`, and record `owner` in a hidden marker file. Only the same `owner` can resume in it."""
    marker_path = directory / OWNER
    owner_bytes = os.fsencode(owner)
    with lock_resumable_directory(
        directory, is_resumable=lambda: marker_path.is_file() and marker_path.read_bytes() == owner_bytes
    ):
        write_atomic(marker_path, owner_bytes)
        try:
            yield
        finally:
            if not _list_visible_entries(directory):
                marker_path.unlink()


def check_directory_unused(directory: Path) -> None:
    """Raise AvdetectError unless `directory` is absent or empty. This does not lock it."""
    if not directory.is_dir():
        _check_absent(directory)
    elif _list_visible_entries(directory):
        raise AvdetectError(f"{directory} exists and is not empty; choose another name or remove it")


def _check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise AvdetectError(f"{path} exists; choose another name or remove it")


def _list_visible_entries(directory: Path) -> list[str]:
    try:
        return [entry.name for entry in directory.iterdir() if not entry.name.startswith(".")]
    except FileNotFoundError:  # a run that failed has just removed it
        return []


def _remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def _acquire_lock(lock: Path, output: Path) -> Iterator[None]:
    """Hold the file lock `lock`, which also verifies that `output` is writable. The OS releases it on a kill."""
    with suppress(OSError):
        if lock.stat().st_size:  # another program's file, which locking would truncate
            _check_absent(lock)
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        file_lock = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise AvdetectError(f"another run is using {output} now") from None
    except OSError as error:
        raise AvdetectError(f"cannot write {output}: {error.strerror}") from None
    with file_lock:
        try:
            yield
        finally:
            _remove_lock(lock)


def _remove_lock(lock: Path) -> None:
    with suppress(OSError):  # Windows cannot delete an open file; filelock deletes it there
        lock.unlink()

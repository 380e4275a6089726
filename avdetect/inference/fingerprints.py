"""Hashing a scored file, with a check that it did not change between scoring and hashing."""

import hashlib
from collections import deque
from collections.abc import Collection, Generator
from contextlib import closing
from pathlib import Path

from avdetect.inference.detector import Detector
from avdetect.inference.frame_sequences import list_frames
from avdetect.inference.results import Result
from avdetect.utils.errors import MediaError

FILE_CHANGED_MESSAGE = "it changed while it was being scored; score it again"


class Fingerprint:
    """The state of a file or a directory of frames. Create it before scoring, and call `verify_and_hash` afterwards."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._initial_state = self._read_state()

    def verify_and_hash(self, result: Result) -> tuple[Result, str]:
        """Return `result` and the file's SHA-256, or an error result if the file has changed.

        The digest of an error result is the empty string.
        """
        if result.status == "error":
            return result, ""
        digest = self._compute_digest()
        if digest and self._read_state() == self._initial_state:
            return result, digest
        return Result(result.path, "error", FILE_CHANGED_MESSAGE, streams=dict.fromkeys(result.streams)), ""

    def _list_files(self) -> list[Path]:
        path = Path(self.path)
        return list_frames(path) if path.is_dir() else [path]

    def _read_state(self) -> list[tuple[int, ...]] | None:
        """Return the `stat` fields that a write or a replacement changes. A program can reset mtime, but not ctime."""
        try:
            stats = [path.stat() for path in self._list_files()]
        except (OSError, ValueError, MediaError):
            return None
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]

    def _compute_digest(self) -> str | None:
        """Return the SHA-256 of the file or of the concatenated frames, or None if they cannot be read."""
        hasher = hashlib.sha256()
        try:
            for path in self._list_files():
                if not path.is_file():
                    return None
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: hasher)
        except (OSError, MediaError):
            return None
        return hasher.hexdigest()


def score_and_hash(
    detector: Detector, paths: list[str], without: Collection[str] = (), frame_rate: float | None = None
) -> Generator[tuple[Result, str], None, None]:
    """Score `paths` as `detector.score_many` does, and yield each result with the SHA-256 of the scored bytes."""
    fingerprints = deque[Fingerprint]()

    def record_fingerprint(path: str) -> str:
        fingerprints.append(Fingerprint(path))
        return path

    with closing(detector.score_many(map(record_fingerprint, paths), without, frame_rate=frame_rate)) as results:
        for result in results:
            yield fingerprints.popleft().verify_and_hash(result)

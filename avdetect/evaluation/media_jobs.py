"""Reading file properties and writing degraded copies in worker processes."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from avdetect.evaluation.perturbations import Condition
from avdetect.inference.prediction import ClipPrediction
from avdetect.utils.errors import MediaError
from avdetect.utils.threads import CORE_COUNT, map_in_threads
from avdetect.workers import WorkerPool

if TYPE_CHECKING:
    from avdetect.inference.detector import Detector

COPY_TIMEOUT = 3600.0  # seconds


def show_progress[T](items: Iterable[T], total: int, title: str) -> Iterable[T]:
    """Wrap `items` in a progress bar, which is shown only if stderr is a terminal."""
    return tqdm(items, title, total, leave=False, unit="clip", disable=None)


class MediaJobs:
    """A worker pool for one `medium`. Processes start, and decoders are imported, on the first job."""

    def __init__(self, medium: str) -> None:
        self._medium = medium
        self._lock = threading.Lock()
        self._workers: WorkerPool | None = None

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _run_job[T](self, job: Callable[..., Iterable[T]], *arguments: Any) -> T:
        with self._lock:
            self._workers = self._workers or WorkerPool(timeout=COPY_TIMEOUT)
        [result] = self._workers.stream_results(job, *arguments)
        return result

    def map_paths[T](self, function: Callable[[str], T], paths: Sequence[str], title: str) -> Generator[T, None, None]:
        """Yield `function(path)` for each of `paths` in order, using enough threads to saturate the workers."""
        thread_count = CORE_COUNT + 1
        with closing(map_in_threads(function, paths, thread_count, 2 * thread_count)) as results:
            yield from show_progress(results, len(paths), title)

    def read_properties(self, path: str | Path) -> dict[str, Any]:
        """Return the file's properties, or an empty dict if it is unreadable. Scoring reports that error."""
        from avdetect.evaluation.file_properties import READERS

        try:
            return self._run_job(READERS[self._medium], Path(path))
        except MediaError:
            return {}

    @contextmanager
    def create_degraded_copy(self, path: str, condition: Condition) -> Iterator[Path]:
        """Yield the path of a temporary copy of `path` under `condition`."""
        from avdetect.evaluation.degrade import write_degraded_copy

        with TemporaryDirectory(prefix="avdetect-") as directory:
            copy_path = Path(directory, "copy")
            try:
                self._run_job(write_degraded_copy, self._medium, Path(path), copy_path, condition)
            except MediaError as error:
                raise MediaError(f"cannot write the degraded copy: {error}") from None
            yield copy_path


def predict_copies(
    detector: "Detector", paths: Sequence[str], title: str, condition: Condition
) -> Generator[ClipPrediction, None, None]:
    """Yield the prediction for a degraded copy of each clip, without using the cache."""

    def predict_copy(path: str) -> ClipPrediction:
        try:
            with jobs.create_degraded_copy(path, condition) as copy_path:
                return detector.predict(copy_path)
        except MediaError as error:
            return ClipPrediction(path, "error", str(error))

    with closing(MediaJobs(detector.recipe.medium)) as jobs:
        yield from jobs.map_paths(predict_copy, paths, title)

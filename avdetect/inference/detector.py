"""`Detector`: a loaded model that scores files."""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from avdetect.inference.credentials import read_credentials
from avdetect.inference.embeddings import compute_embeddings
from avdetect.inference.engine import Engine
from avdetect.inference.frame_sequences import (
    MAX_FRAME_RATE,
    MIN_FRAME_RATE,
    encode_frames,
    format_frame_rate_hint,
    list_frames,
)
from avdetect.inference.live import LiveSession
from avdetect.inference.postprocessor import Postprocessor
from avdetect.inference.prediction import ClipPrediction, WindowPrediction
from avdetect.inference.results import Credentials, Result
from avdetect.inference.verdict_rules import check_credentials
from avdetect.models.serialization import Model
from avdetect.recipes.base import Progress, Recipe, Window
from avdetect.utils.cancellation import raise_if_cancelled
from avdetect.utils.devices import find_device
from avdetect.utils.errors import AvdetectError, MediaError, Unavailable
from avdetect.utils.threads import map_in_threads
from avdetect.workers import WorkerPool

FilePath = str | os.PathLike[str]
ProgressCallback = Callable[[float, float], None]  # receives the seconds read and the file's duration
WindowCallback = Callable[[Window], None]  # receives each window, with its input arrays, as it is read


class Detector:
    """A thread-safe scorer, which batches windows from concurrent files together. Create one with `avdetect.load`."""

    def __init__(
        self,
        model: Model,
        device: str | None = None,
        *,
        fast: bool = False,
        whole: bool = False,
        batch_size: int | None = None,
        workers: WorkerPool | None = None,
    ) -> None:
        self.model = model
        self.device = find_device(device)
        self.fast = fast
        network = model.network.eval().to(self.device)
        network.optimise(fast)
        self.streams = network.streams
        self.recipe: Recipe = network.recipe.enable_full_read() if whole else network.recipe
        self.postprocessor = Postprocessor(model.config, self.streams, getattr(self.recipe, "fps", 1))
        default_batch_size = network.cpu_batch if self.device.type == "cpu" else network.gpu_batch
        self.engine = Engine(network, self.device, batch_size or default_batch_size)
        self._workers = workers or WorkerPool()
        # One batch runs while the next one fills. A longer queue would only delay cancellation.
        self._max_pending_count = 2 * self.engine.batch_size
        self._queue_slots = threading.Semaphore(self._max_pending_count)

    def score(
        self,
        path: FilePath,
        without: Collection[str] = (),
        progress: ProgressCallback | None = None,
        *,
        frame_rate: float | None = None,
        on_window: WindowCallback | None = None,
    ) -> Result:
        """Score the file at `path`, excluding the streams in `without`.

        A file that cannot be scored gives a result with a `reason`, not an exception. With `frame_rate`, `path` may be
        a directory of numbered frames.
        """
        without = self.parse_excluded_streams(without)
        self._check_frame_rate(frame_rate)
        credentials = self._read_credentials(path)
        prediction = self.predict(path, without, progress=progress, frame_rate=frame_rate, on_window=on_window)
        return self._build_result(prediction, without, credentials)

    def score_many(
        self, paths: Iterable[FilePath], without: Collection[str] = (), *, frame_rate: float | None = None
    ) -> Generator[Result, None, None]:
        """Score `paths` in parallel, and yield their results in order. Closing the generator cancels the work."""
        without = self.parse_excluded_streams(without)
        self._check_frame_rate(frame_rate)

        def generate_results() -> Generator[Result, None, None]:
            credential_paths, prediction_paths = tee(paths)
            with (
                closing(self.map_paths(self._read_credentials, credential_paths)) as all_credentials,
                closing(self.predict_many(prediction_paths, without, frame_rate=frame_rate)) as predictions,
            ):
                for credentials, prediction in zip(all_credentials, predictions, strict=True):
                    yield self._build_result(prediction, without, credentials)

        return generate_results()

    def embed(self, path: FilePath, *, per_window: bool = False) -> dict[str, np.ndarray]:
        """Return the named embeddings of the file at `path`, with NaN for a missing stream. Nothing is cached.

        With `per_window`, each array has one row per window.
        """
        return compute_embeddings(self.postprocessor, self.predict(path, features=True), self.streams, per_window)

    def live(self) -> LiveSession:
        """Create a session for one participant of a call."""
        return LiveSession(self.recipe.create_live_windower(), self.engine, self.postprocessor)

    def predict(
        self,
        path: FilePath,
        without: Collection[str] = (),
        features: bool = False,
        progress: ProgressCallback | None = None,
        *,
        frame_rate: float | None = None,
        on_window: WindowCallback | None = None,
    ) -> ClipPrediction:
        """Return the network's raw outputs for each window of `path`, with its embeddings if `features` is true.

        The network runs while later windows are read. `postprocessor` turns the prediction into a result.
        """
        # Path.is_dir raises on a name that is too long.
        if os.path.isdir(path) and self.recipe.medium == "clip":  # noqa: PTH112
            predict = partial(self.predict, without=without, features=features, progress=progress, on_window=on_window)
            return self._predict_frames(path, frame_rate, predict)
        prediction = ClipPrediction(os.fspath(path))
        pending = deque[Future[WindowPrediction]]()
        enabled_streams = set(self.streams) - set(without)
        try:
            for event in self.read_windows(path):
                if isinstance(event, Progress):
                    prediction.tracks = event.tracks
                    prediction.notes = event.notes
                    prediction.voices = event.voices
                    prediction.duration = event.duration
                    if progress:
                        progress(event.seconds, event.duration)
                    continue
                if on_window:
                    on_window(event)
                window = event.select_streams(enabled_streams)
                if window.inputs:
                    pending.append(self._submit_window(window, features))
                else:
                    prediction.unseen.append(window)
                if len(pending) > self._max_pending_count:
                    prediction.windows.append(pending.popleft().result())
        except MediaError as error:
            return ClipPrediction(prediction.path, "error", str(error), reason_code=error.code)
        except Unavailable as error:
            return ClipPrediction(prediction.path, "unavailable", str(error))
        prediction.windows += [future.result() for future in pending]
        return prediction

    def predict_many(
        self,
        paths: Iterable[FilePath],
        without: Collection[str] = (),
        features: bool = False,
        *,
        frame_rate: float | None = None,
    ) -> Generator[ClipPrediction, None, None]:
        """Run `predict` on `paths` in parallel, and yield the predictions in order."""
        return self.map_paths(partial(self.predict, without=without, features=features, frame_rate=frame_rate), paths)

    def read_windows(self, path: FilePath, limit: int | None = None) -> Iterator[Window | Progress]:
        """Read the recipe's windows of `path` in a worker process. `limit` is passed to `Recipe.read`."""
        return self._workers.stream_results(self.recipe.read, Path(path).absolute(), limit)

    def run_in_worker[T](self, function: Callable[..., Iterable[T]], *arguments: Any) -> list[T]:
        """Return what `function(*arguments)` yields in a worker process. Raise `MediaError` if it crashes or hangs."""
        return list(self._workers.stream_results(function, *arguments))

    def map_paths[T](self, function: Callable[[FilePath], T], paths: Iterable[FilePath]) -> Generator[T, None, None]:
        """Call `function` on `paths` in parallel, and yield its return values in order."""
        # There are more threads than workers, so that some files are read while others wait for their batch.
        thread_count = self._workers.count + self.engine.batch_size
        return map_in_threads(function, paths, thread_count, prefetch_count=4 * thread_count)

    def parse_excluded_streams(self, without: Collection[str]) -> list[str]:
        """Return the validated stream names in `without`, which is a collection or a comma-separated string."""
        names = without.split(",") if isinstance(without, str) else without
        excluded = [name.strip().lower() for name in names if name.strip()]
        model_streams = ", ".join(self.streams)
        for name in excluded:
            if name not in ("video", "audio", "landmarks", *self.streams):
                raise AvdetectError(f"unknown stream {name!r} in `without`; this model reads {model_streams}")
        if set(excluded) >= set(self.streams):
            raise AvdetectError(
                f"`without` must leave at least one stream of {model_streams}, got {', '.join(excluded)}"
            )
        return excluded

    def close(self) -> None:
        """Stop the worker processes. They also stop when the detector is garbage-collected."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_frame_rate(self, frame_rate: float | None) -> None:
        if frame_rate is None:
            return
        if self.recipe.medium != "clip":
            raise AvdetectError(f"this model scores still images, so it takes no frame rate, got {frame_rate}")
        if not MIN_FRAME_RATE <= frame_rate <= MAX_FRAME_RATE:
            raise AvdetectError(f"frame rate must be between {MIN_FRAME_RATE} and {MAX_FRAME_RATE}, got {frame_rate}")

    def _read_credentials(self, path: FilePath) -> Credentials | None:
        # Path.is_file raises on a name that is too long.
        if not os.path.isfile(path):  # noqa: PTH113
            return None
        try:
            credentials = self.run_in_worker(read_credentials, Path(path).absolute())
        except MediaError as error:
            return Credentials("unreadable", problems=[str(error)])
        return credentials[0] if credentials else None

    def _build_result(
        self, prediction: ClipPrediction, without: Collection[str], credentials: Credentials | None
    ) -> Result:
        result = self.postprocessor.build_result(prediction, without, check_credentials(credentials))
        result.credentials = credentials
        return result

    def _submit_window(self, window: Window, features: bool) -> Future[WindowPrediction]:
        """Submit `window` to the engine, after waiting for a free slot in its queue."""
        self._queue_slots.acquire()
        try:
            raise_if_cancelled()
            future = self.engine.submit_window(window, features=features)
        except BaseException:
            self._queue_slots.release()
            raise
        future.add_done_callback(lambda _: self._queue_slots.release())
        return future

    def _predict_frames(
        self, directory: FilePath, frame_rate: float | None, predict: Callable[[Path], ClipPrediction]
    ) -> ClipPrediction:
        """Encode the frames in `directory` as a temporary clip, and call `predict` on it."""
        try:
            frame_paths = list_frames(Path(directory))
            if frame_rate is None:
                raise MediaError(format_frame_rate_hint(len(frame_paths)))
            with TemporaryDirectory(prefix="avdetect-") as temporary_directory:
                clip_path = Path(temporary_directory, "frames.mp4")
                self.run_in_worker(encode_frames, [path.absolute() for path in frame_paths], frame_rate, clip_path)
                return replace(predict(clip_path), path=os.fspath(directory))
        except MediaError as error:
            return ClipPrediction(os.fspath(directory), "error", str(error))

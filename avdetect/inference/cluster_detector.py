"""Scoring on a Ray cluster, with the per-clip code of a local run. Each node needs the model and the clips."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from avdetect.inference.code_version import compute_source_digest
from avdetect.inference.detector import Detector, FilePath
from avdetect.inference.prediction import ClipPrediction
from avdetect.inference.prediction_cache import PredictionCache, Predictions, compute_cache_key, find_detector_plugins
from avdetect.models.serialization import load_model
from avdetect.utils.cluster import map_on_cluster
from avdetect.utils.errors import AvdetectError
from avdetect.utils.threads import CORE_COUNT
from avdetect.workers import WorkerPool


def _get_detector_version(detector: Detector) -> tuple[str, str]:
    return detector.model.sha256, compute_source_digest(find_detector_plugins(detector))


def _create_predictor(
    model: str | Path | None,
    options: dict[str, Any],
    expected_version: tuple[str, str],
    without: list[str],
    features: bool,
) -> Callable[[list[str]], Iterable[ClipPrediction | None]]:
    """Return an actor's job. It yields None for each clip if the node's weights or source differ from the driver's."""
    workers = WorkerPool(CORE_COUNT if options["device"] == "cuda" else 1)
    detector = Detector(load_model(model), workers=workers, **options)
    if _get_detector_version(detector) != expected_version:
        return lambda paths: [None] * len(paths)
    return partial(detector.predict_many, without=without, features=features)


class ClusterDetector(Detector):
    """Scores many files on a cluster. Only the driver reads and writes the prediction cache."""

    def use_cluster(self, address: str, model: str | Path | None, options: dict[str, Any]) -> None:
        """Score on the cluster at `address`, where each actor loads `model` with the `Detector` arguments `options`."""
        if options["device"] not in (None, "cpu", "cuda"):
            raise AvdetectError(f"with a cluster, device must be cuda or cpu, got {options['device']}")
        self._address = address
        self._options = options | {"device": options["device"] or "cpu"}
        self._model_name = Path(model).absolute() if model and Path(model).exists() else model

    def predict_many(
        self,
        paths: Iterable[FilePath],
        without: Collection[str] = (),
        features: bool = False,
        *,
        frame_rate: float | None = None,
    ) -> Predictions:
        """Yield each clip's prediction from the cache or the cluster, so that a rerun skips finished clips."""
        cache = PredictionCache(compute_cache_key(self))
        predict = partial(self.predict_on_cluster, frame_rate=frame_rate)
        return cache.get_predictions([os.fspath(path) for path in paths], predict, without, features)

    def predict_on_cluster(
        self, paths: list[str], without: Collection[str] = (), features: bool = False, frame_rate: float | None = None
    ) -> Predictions:
        """Yield each clip's prediction without using the cache. Directories of frames are scored on the driver."""
        directories = set(filter(os.path.isdir, paths))  # Path.is_dir raises on a name that is too long
        files = [str(Path(path).absolute()) for path in paths if path not in directories]
        arguments = (self._model_name, self._options, _get_detector_version(self), list(without), features)
        gpu_count = int(self._options["device"] == "cuda")
        with closing(map_on_cluster(self._address, _create_predictor, arguments, files, gpu_count)) as predictions:
            for path in paths:
                if path in directories:
                    yield self.predict(path, without, features, frame_rate=frame_rate)
                elif prediction := next(predictions):
                    yield replace(prediction, path=path)
                else:
                    raise AvdetectError(
                        f"a node of the Ray cluster at {self._address} has different weights or source code than "
                        "this machine; install the same avdetect, plug-ins and model on every node"
                    )

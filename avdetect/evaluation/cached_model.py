"""A model whose predictions come from the cache. It is loaded, and torch is imported, only for an uncached clip."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Union

import avdetect
from avdetect.evaluation.media_jobs import show_progress
from avdetect.inference.code_version import PACKAGE_DIRECTORY, compute_code_version
from avdetect.inference.postprocessor import Postprocessor
from avdetect.inference.prediction import ClipPrediction
from avdetect.inference.prediction_cache import PredictionCache, Predictions, compute_cache_key, find_detector_plugins
from avdetect.inference.results import Result
from avdetect.models.config import ModelConfig
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_key
from avdetect.utils.settings import Settings

if TYPE_CHECKING:
    from avdetect.inference.detector import Detector

AnyModel = Union[str, Path, "Detector", None]
Models = AnyModel | Sequence[AnyModel] | Mapping[str, AnyModel]


class ModelInfo(Settings):
    """The metadata that is needed to find a model's cached predictions and postprocess them, without its network."""

    cache_key: str | None
    default_name: str
    sha256: str
    config: ModelConfig
    streams: tuple[str, ...]
    fps: float
    medium: str
    detects: str
    attention_caption: str

    @classmethod
    def from_detector(cls, detector: "Detector", is_default: bool, use_cache: bool) -> Self:
        from avdetect.models.serialization import DEFAULT_MODEL

        model = detector.model
        return cls(
            cache_key=compute_cache_key(detector) if use_cache else None,
            default_name=DEFAULT_MODEL if is_default else f"{model.config.architecture}-{model.sha256[:8]}",
            sha256=model.sha256,
            config=model.config,
            streams=detector.streams,
            fps=getattr(model.network.recipe, "fps", 1),
            medium=detector.recipe.medium,
            detects=model.network.detects,
            attention_caption=model.network.attention_caption,
        )


class CachedModel:
    def __init__(self, model: AnyModel, name: str | None = None, store: bool = True, **load_options: Any) -> None:
        """If `store` is False, the cache is neither read nor written. `load_options` are for `avdetect.load`."""
        self._load_options = load_options
        self._lock = threading.Lock()
        self._source: str | Path | None = None
        self._detector: Detector | None = None
        if model is None or isinstance(model, str | Path):
            self._source = model
        else:
            self._detector = model
        self._manages_detector = self._detector is None
        self.info = self._load_info(store)
        self.name = name or str(self._source or self.info.default_name)
        self.cache = PredictionCache(self.info.cache_key)
        self.postprocessor = Postprocessor(self.info.config, self.info.streams, self.info.fps)

    @property
    def detector(self) -> "Detector":
        with self._lock:
            self._detector = self._detector or avdetect.load(self._source, **self._load_options)
        return self._detector

    def close(self) -> None:
        """Close the detector, unless the caller passed it in."""
        if self._detector and self._manages_detector:
            self._detector.close()

    def get_predictions(self, paths: Sequence[str]) -> Predictions:
        """Yield each clip's prediction in order, with its features."""
        with closing(self.cache.get_predictions(paths, self._predict_uncached, features=True)) as predictions:
            yield from show_progress(predictions, len(paths), "scoring")

    def get_result(self, prediction: ClipPrediction, subset: Collection[str] | None = None) -> Result:
        """Return the result from `subset`, by default every stream, including the unvalidated scores."""
        without = [stream for stream in self.info.streams if subset is not None and stream not in subset]
        return self.postprocessor.build_result(prediction, without, include_unvalidated=True)

    def _predict_uncached(self, paths: list[str], without: Collection[str], features: bool) -> Predictions:
        from avdetect.inference.cluster_detector import ClusterDetector

        detector = self.detector
        predict = detector.predict_on_cluster if isinstance(detector, ClusterDetector) else detector.predict_many
        return predict(paths, without, features)

    def _load_info(self, use_cache: bool) -> ModelInfo:
        files = _list_model_files(self._source) if self._manages_detector and use_cache else []
        options = [bool(self._load_options.get(option)) for option in ("whole", "fast")]
        cache = PredictionCache(compute_code_version() if files else None)
        entry = cache.get_entry(repr(["model", str(self._source), options, list(map(compute_file_key, files))]))
        if values := entry.read():
            return ModelInfo.model_validate(values)
        info = ModelInfo.from_detector(self.detector, self._manages_detector and self._source is None, use_cache)
        # Only loading shows which module provides a plug-in's architecture, so such a model is loaded every time.
        if not find_detector_plugins(self.detector):
            entry.write(info.model_dump(mode="json"))
        return info


def _list_model_files(model: str | Path | None) -> list[Path]:
    """Return the files that change whenever the model does. A hub repository has none, so it is always loaded."""
    built_in = [file for file in sorted(PACKAGE_DIRECTORY.glob("weights/*/*")) if model in (None, file.parent.name)]
    if built_in or model is None:
        return built_in
    path = Path(model).expanduser()
    candidates = [path, Path(f"{path}.json"), *path.glob("*"), *path.glob("model/*")]
    return sorted(file for file in candidates if file.is_file())


@contextmanager
def open_models(models: Models, store: bool = True, **load_options: Any) -> Iterator[list[CachedModel]]:
    """Open one model, a sequence of models, or a mapping from names to models."""
    if isinstance(models, Mapping):
        named: list[tuple[str | None, AnyModel]] = list(models.items())
    elif isinstance(models, Sequence) and not isinstance(models, str):
        named = [(None, model) for model in models]
    else:
        named = [(None, models)]
    with ExitStack() as stack:
        cached_models = [
            stack.enter_context(closing(CachedModel(model, name, store, **load_options))) for name, model in named
        ]
        names = [model.name for model in cached_models]
        if len(set(names)) < len(names):
            raise AvdetectError(f"the model '{max(names, key=names.count)}' is given twice")
        if len({model.info.medium for model in cached_models}) > 1:
            raise AvdetectError(f"models must be all image models or all video models, got {', '.join(names)}")
        yield cached_models

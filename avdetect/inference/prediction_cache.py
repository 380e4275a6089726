"""The on-disk cache of `ClipPrediction`s, shared by local and Ray runs. Reading it does not import torch."""

import gzip
import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from avdetect.inference.code_version import compute_code_version, find_plugin_modules
from avdetect.inference.prediction import ClipPrediction
from avdetect.utils.files import compute_digest, compute_file_key, write_atomic
from avdetect.utils.locations import get_cache_directory

if TYPE_CHECKING:
    from avdetect.inference.detector import Detector

log = logging.getLogger(__name__)
ARRAY_KEY = "__array__"
# Predictions are raw network outputs, so they do not depend on these fields of the model's config.
POSTPROCESSING_FIELDS = {
    *("policy", "decisions", "lip_sync", "conditions", "notes", "calibration_warnings"),
    *("groups", "ungrouped_clip_count", "datasets", "split_seed"),
}

Predictions = Generator[ClipPrediction, None, None]


@dataclass(frozen=True)
class CacheEntry:
    """One cached value: JSON data that may contain NumPy arrays. If `path` is None, nothing is read or written.

    The file is a gzip stream, whose CRC detects truncation and corruption. It holds a line of JSON, followed by
    the arrays' bytes.
    """

    path: Path | None

    def is_valid(self) -> bool:
        return self._read_bytes() is not None

    def read(self) -> Any:
        """Return the value, or None if the entry is absent or corrupt."""
        content = self._read_bytes()
        if content is None:
            return None
        text, _, array_bytes = content.partition(b"\n")

        def decode_array(values: dict[str, Any]) -> Any:
            if ARRAY_KEY not in values:
                return values
            dtype, shape, offset = values[ARRAY_KEY]
            return np.ndarray(shape, dtype, array_bytes, offset).copy()

        return json.loads(text, object_hook=decode_array)

    def write(self, value: Any) -> None:
        """Write the value. If the cache is not writable, log a warning and continue."""
        if self.path is None:
            return
        array_bytes = bytearray()

        def encode_array(array: np.ndarray | np.generic) -> Any:
            if isinstance(array, np.generic):
                return array.item()
            reference = {ARRAY_KEY: [array.dtype.str, array.shape, len(array_bytes)]}
            array_bytes.extend(array.tobytes())
            return reference

        text = json.dumps(value, default=encode_array)
        try:
            write_atomic(self.path, gzip.compress(text.encode() + b"\n" + array_bytes, compresslevel=1))
        except OSError as error:
            _warn_once(f"Cannot write to the cache in {get_cache_directory()}: {error.strerror}. Set AVDETECT_CACHE.")

    def read_prediction(self, clip_path: str) -> ClipPrediction | None:
        values = self.read()
        if values is None:
            return None
        [prediction] = _get_prediction_adapter().validate_python([values])
        return replace(prediction, path=clip_path)

    def write_prediction(self, prediction: ClipPrediction) -> None:
        """Write the prediction, unless it is a read error: the next run must retry that file."""
        if self.path and prediction.status != "error":
            self.write(asdict(prediction))

    def _read_bytes(self) -> bytes | None:
        if self.path is None:
            return None
        try:
            return gzip.decompress(self.path.read_bytes()) or None
        except (OSError, EOFError, zlib.error):
            return None


@dataclass(frozen=True)
class PredictionCache:
    """The entries under one key, which is a digest of everything that produced them. A key of None disables it."""

    key: str | None

    def get_entry(self, name: str) -> CacheEntry:
        if self.key is None:
            return CacheEntry(None)
        stem = compute_digest(name)[:32]
        return CacheEntry(get_cache_directory() / "outputs" / self.key[:16] / stem[:2] / f"{stem}.gz")

    def get_clip_entry(self, clip_path: str | Path, variant: object) -> CacheEntry:
        """Return the entry for the current state of the file. `repr(variant)` distinguishes a clip's entries."""
        clip_key = compute_file_key(Path(clip_path))
        # A directory's timestamps do not change when a frame in it is overwritten.
        if clip_key is None or not Path(clip_path).is_file():
            return CacheEntry(None)
        return self.get_entry(f"{clip_key} {variant!r}")

    def get_predictions(
        self,
        paths: Sequence[str],
        predict_many: Callable[[list[str], Collection[str], bool], Predictions],
        without: Collection[str] = (),
        features: bool = False,
    ) -> Predictions:
        """Yield each clip's prediction in order. Those that are not cached come from `predict_many`, and are cached."""

        def predict_missing(missing_paths: list[str]) -> Predictions:
            yield from predict_many(missing_paths, without, features)

        entries = [self.get_clip_entry(path, (sorted(without), features)) for path in paths]
        hits = [entry.is_valid() for entry in entries]
        uncached_paths = [path for path, hit in zip(paths, hits, strict=True) if not hit]
        # `predict_many` is not called, and so loads no model, until the first miss is reached.
        with closing(predict_missing(uncached_paths)) as computed:
            for path, entry, hit in zip(paths, entries, hits, strict=True):
                prediction = entry.read_prediction(path) if hit else None
                if prediction is None:
                    # A hit has no prediction if the cache was deleted during the run.
                    [prediction] = predict_missing([path]) if hit else [next(computed)]
                    entry.write_prediction(prediction)
                yield prediction


def find_detector_plugins(detector: "Detector") -> set[str]:
    """Return the modules outside avdetect that define the detector's network, layers or recipe."""
    network = detector.model.network
    return find_plugin_modules([network, detector.recipe], network.modules())


def compute_cache_key(detector: "Detector") -> str | None:
    """Return a digest of the code, settings and tensors that determine the predictions, or None if there is none."""
    import torch

    code_version = compute_code_version(find_detector_plugins(detector))
    if code_version is None:
        return None
    model = detector.model
    config = model.config.model_dump_json(exclude=POSTPROCESSING_FIELDS)
    settings = [code_version, model.sha256, config, detector.recipe.model_dump_json(), detector.fast]
    hasher = hashlib.sha256(json.dumps(settings).encode())
    # The caller may have modified the network since its weights file was read.
    for tensor in (*model.network.parameters(), *model.network.buffers()):
        hasher.update(tensor.detach().to_dense().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


@cache
def _get_prediction_adapter() -> TypeAdapter[list[ClipPrediction]]:
    # TypeAdapter accepts a config for a list of dataclasses, but not for a dataclass.
    return TypeAdapter(list[ClipPrediction], config=ConfigDict(arbitrary_types_allowed=True))


@cache
def _warn_once(message: str) -> None:
    log.warning(message)

"""A file's embeddings: the network's named features, for the windows that its score is computed from."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from avdetect.utils.errors import MediaError, Unavailable

if TYPE_CHECKING:
    from avdetect.inference.postprocessor import Postprocessor
    from avdetect.inference.prediction import ClipPrediction, WindowPrediction

Arrays = dict[str, np.ndarray]


class TrackSegment(Protocol):
    start: float
    end: float
    face: int | None
    voice: int | None


def compute_embeddings(
    postprocessor: "Postprocessor", prediction: "ClipPrediction", streams: Sequence[str], per_window: bool = False
) -> Arrays:
    """Return one vector for each feature of `prediction`, or with `per_window`, one row for each window.

    Raise `MediaError` or `Unavailable` if no window has any of `streams`.
    """
    evidence = postprocessor.select_evidence(prediction.windows, streams)
    if evidence is None:
        result = postprocessor.build_result(prediction)
        error_type = MediaError if result.status == "error" else Unavailable
        raise error_type(f"{prediction.path}: {result.reason}")
    window_embeddings = stack_window_embeddings(evidence.windows, streams)
    if per_window:
        return window_embeddings | get_window_positions([predicted.window for predicted in evidence.windows])
    return average_window_embeddings(window_embeddings)


def stack_window_embeddings(windows: Sequence["WindowPrediction"], streams: Sequence[str]) -> Arrays:
    """Return one row for each of `windows`. A feature `STREAM` or `STREAM_*` is NaN where that stream is missing."""
    rows = []
    for predicted in windows:
        missing_streams = set(streams) - set(predicted.streams)
        features = predicted.features
        rows.append({name: features[name] for name in features if name.split("_")[0] not in missing_streams})
    shapes = {name: feature.shape for predicted in windows for name, feature in predicted.features.items()}
    return stack_arrays(rows, shapes)


def get_window_positions(windows: Sequence[TrackSegment]) -> Arrays:
    """Return the start, the end, the face index and the voice index of `windows`. A missing index is -1."""
    return {
        "starts": np.array([window.start for window in windows]),
        "ends": np.array([window.end for window in windows]),
        "faces": np.array([-1 if window.face is None else window.face for window in windows]),
        "voices": np.array([-1 if window.voice is None else window.voice for window in windows]),
    }


def average_window_embeddings(window_embeddings: Arrays) -> Arrays:
    """Average each vector in `window_embeddings` over the windows that have it. Per-step features are dropped."""
    vectors = {name: np.ma.masked_invalid(rows) for name, rows in window_embeddings.items() if rows.ndim == 2}
    return {name: rows.mean(axis=0).filled(np.nan).astype(np.float32) for name, rows in vectors.items()}


def stack_arrays(rows: Sequence[Arrays], shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """For each name in `shapes`, stack the arrays of `rows` on a new first axis, with NaN where a row has none."""
    defaults = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}
    return {name: np.stack([row.get(name, default) for row in rows]) for name, default in defaults.items()}

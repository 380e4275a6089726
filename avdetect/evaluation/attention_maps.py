"""The arrays of an attention figure, for the windows and streams that a clip's score uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from avdetect.evaluation.cached_model import CachedModel
from avdetect.inference.prediction import WindowPrediction
from avdetect.models.decision import sigmoid
from avdetect.recipes.base import Window
from avdetect.utils.errors import AvdetectError

ATTENTION = "attention/"
FORGERY_MAP = "forgery/"
CODES_SUFFIX = "_codes"  # of the feature that holds a stream's hash codes, [steps, bits]

ScoredWindow = tuple[WindowPrediction, float]


@dataclass
class AttendedWindow:
    """A window with its score and its `arrays`, each of which is optional.

    - `attention/STREAM`: the attention map of every layer and head
    - `forgery/STREAM`: each token's forgery probability
    - `agreement`: the lip-to-speech agreement, as [lip steps, speech steps]
    - `crops`, `spectrogram` (in decibels), `frequencies`, `mouth_opening`: the inputs that the maps are drawn over
    """

    path: str
    window: Window
    score: float
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def get_attention(self, stream: str, layer: int | None = None, head: int | None = None) -> np.ndarray | None:
        """Return the map of `layer` and `head`, where None selects the mean. Return None if `stream` has no map."""
        maps = self.arrays.get(ATTENTION + stream)
        if maps is None:
            return None
        for name, index in (("layer", layer), ("head", head)):
            if index is not None and not -len(maps) <= index < len(maps):
                raise AvdetectError(f"{name} must be from {-len(maps)} to {len(maps) - 1} for this model, got {index}")
            maps = maps.mean(axis=0) if index is None else maps[index]
        return maps


def score_windows(model: CachedModel, paths: Sequence[str]) -> list[list[ScoredWindow]]:
    """Return each clip's windows that its score uses. Raise `AvdetectError` if a clip has no score."""
    clips = []
    for prediction in list(model.get_predictions(paths)):
        result = model.get_result(prediction)
        evidence = model.postprocessor.select_evidence(prediction.windows, model.info.streams)
        if result.status != "ok" or evidence is None:
            raise AvdetectError(f"{prediction.path}: {result.reason}")
        logits = [model.postprocessor.get_window_logit(predicted, evidence.subset) for predicted in evidence.windows]
        clips.append(list(zip(evidence.windows, map(sigmoid, logits), strict=True)))
    return clips


def compute_top_window_attention(
    model: CachedModel, path: str, windows: list[ScoredWindow], at: float | None = None, needs_face: bool = False
) -> AttendedWindow:
    """Return the attention of the highest-scoring window, among those that contain the time `at`."""
    if at is not None:
        windows = [
            (predicted, score) for predicted, score in windows if predicted.window.start <= at <= predicted.window.end
        ]
        if not windows:
            raise AvdetectError(f"{path} has no scored window at {at:g} s")
    if needs_face:
        windows = _select_face_windows(windows)
        if not windows:
            raise AvdetectError(f"{path} has no scored face, which --faces requires")
    predicted, score = max(windows, key=lambda window: window[1])
    entry = model.cache.get_clip_entry(path, ("attention", _get_window_key(predicted.window), predicted.streams))
    if arrays := entry.read():
        return AttendedWindow(path, predicted.window, score, arrays)
    [attended] = _compute_attention(model, path, [(predicted, score)])
    entry.write(attended.arrays)
    return attended


def compute_face_attention(model: CachedModel, path: str, windows: list[ScoredWindow]) -> Iterator[AttendedWindow]:
    """Yield the attention of the highest-scoring face at each time. These are too large to cache."""
    top_by_start: dict[float, ScoredWindow] = {}
    for predicted, score in _select_face_windows(windows):
        start = predicted.window.start
        if start not in top_by_start or score >= top_by_start[start][1]:
            top_by_start[start] = (predicted, score)
    if not top_by_start:
        raise AvdetectError(f"{path} has no scored face, which an MP4 output requires; use an image format")
    return _compute_attention(model, path, list(top_by_start.values()))


def _select_face_windows(windows: list[ScoredWindow]) -> list[ScoredWindow]:
    return [(predicted, score) for predicted, score in windows if "video" in predicted.streams]


def _get_window_key(window: Window) -> tuple[float, int | None, int | None]:
    return float(window.start), window.face, window.voice


def _compute_attention(model: CachedModel, path: str, windows: list[ScoredWindow]) -> Iterator[AttendedWindow]:
    """Decode the clip again, since predictions do not hold their inputs, and run the network on `windows`."""
    detector = model.detector
    pending = {_get_window_key(predicted.window): (predicted, score) for predicted, score in windows}
    for event in detector.read_windows(Path(path)):
        if not isinstance(event, Window) or not event.inputs or _get_window_key(event) not in pending:
            continue
        predicted, score = pending.pop(_get_window_key(event))
        window = event.select_streams(predicted.streams)  # a face that is not speaking has no audio stream
        maps = detector.engine.compute_attention([window], by_head=True)
        if not maps:
            raise AvdetectError(f"{model.name} has no attention maps")
        arrays = {ATTENTION + stream: batch[0] for stream, batch in maps.items() if batch.any()}
        arrays |= _get_input_arrays(window)
        for stream in predicted.streams:
            if stream in predicted.maps:
                arrays[FORGERY_MAP + stream] = predicted.maps[stream].astype(np.float32)
        if ATTENTION + "audio" in arrays:
            arrays |= _compute_agreement(predicted)
        yield AttendedWindow(path, replace(window, inputs={}), score, arrays)
    if pending:
        raise AvdetectError(f"{path} changed while it was read")


def _compute_agreement(predicted: WindowPrediction) -> dict[str, np.ndarray]:
    """Return the mean product of the codes' bits over the face's streams. Lip sync is scored from its diagonals."""
    features = predicted.features
    codes = {
        stream: features[stream + CODES_SUFFIX] for stream in predicted.streams if stream + CODES_SUFFIX in features
    }
    speech = codes.pop("audio", None)
    if speech is None or not codes:
        return {}
    return {"agreement": np.mean([lips @ speech.T / speech.shape[1] for lips in codes.values()], axis=0)}


def _compute_distance(landmarks: np.ndarray, first_index: int, second_index: int) -> np.ndarray:
    """Return the distance between two landmarks in each frame."""
    return np.linalg.norm(landmarks[:, first_index] - landmarks[:, second_index], axis=-1)


def _get_input_arrays(window: Window) -> dict[str, np.ndarray]:
    from scipy.signal import spectrogram

    from avdetect.faces.mesh import EYE_CORNERS, INNER_LIPS
    from avdetect.media.audio import SAMPLE_RATE

    arrays = {}
    if "video" in window.inputs:
        arrays["crops"] = window.inputs["video"]
    if "audio" in window.inputs:
        frequencies, _, power = spectrogram(window.inputs["audio"], SAMPLE_RATE, "hann", nperseg=400, noverlap=320)
        arrays["spectrogram"] = 10 * np.log10(power + 1e-14)
        arrays["frequencies"] = frequencies
    if "landmarks" in window.inputs:
        landmarks = window.inputs["landmarks"]
        lip_distance = _compute_distance(landmarks, *INNER_LIPS)
        arrays["mouth_opening"] = lip_distance / _compute_distance(landmarks, *EYE_CORNERS)
    return arrays

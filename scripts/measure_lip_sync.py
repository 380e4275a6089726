"""Measure how well a model matches lips to speech, on the real speakers of a manifest.

Three seconds of each clip are re-encoded in four variants: with the original audio, with a lag, with another person's
speech, and side by side with that person, who also talks.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import avdetect
from avdetect.cli import run_job
from avdetect.data.manifest import read_manifest, select
from avdetect.evaluation.metrics import compute_auroc
from avdetect.inference.detector import Detector
from avdetect.inference.prediction import ClipPrediction
from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.reader import Media
from avdetect.media.suffixes import VIDEO_SUFFIXES
from avdetect.media.writer import write_clip
from avdetect.models.base import subsets_of
from avdetect.models.decision import pool_logits

SECONDS = 3
FPS = 25
HEIGHT = 360
LAGS = (-0.12, -0.08, 0.08, 0.12, 0.16, 0.2)  # seconds


@dataclass
class Speaker:
    path: str
    group: str

    def read_frames(self) -> np.ndarray:
        images = []
        times = []
        for frame in Media(Path(self.path)).frames():
            if frame.time > SECONDS:
                break
            images.append(frame.rgb((2 * round(frame.width * HEIGHT / frame.height / 2), HEIGHT)))
            times.append(frame.time)
        nearest_indices = np.abs(np.subtract.outer(np.arange(SECONDS * FPS) / FPS, times)).argmin(axis=1)
        return np.stack(images)[nearest_indices]

    def read_waveform(self, lag: float = 0) -> np.ndarray:
        return assemble_waveform(Media(Path(self.path)).read_audio(), -lag, SECONDS * SAMPLE_RATE)


def has_continuous_speech(detector: Detector, prediction: ClipPrediction) -> bool:
    """Return whether one face has moving lips and speech in each of the first `SECONDS`, regardless of lip sync."""
    windows = [predicted for predicted in prediction.windows if predicted.window.start < SECONDS - 0.5]
    is_speaking = all(
        set(p.streams) == set(detector.streams) and not p.window.voice_over and not p.window.weak for p in windows
    )
    return len(windows) == SECONDS and is_speaking and len({predicted.window.face for predicted in windows}) == 1


def compute_clip_logits(detector: Detector, prediction: ClipPrediction) -> tuple[float, float]:
    """Return the clip's logit with the fusion tokens, and from the streams' logits alone."""
    evidence = detector.postprocessor.select_evidence(prediction.windows, detector.streams)
    columns = [subsets_of(detector.streams).index((stream,)) for stream in ("video", "audio", "landmarks")]
    video, audio, landmarks = np.stack([predicted.logits[columns] for predicted in evidence.windows]).T
    landmark_weight = detector.model.network.settings.landmark_weight
    face = np.where(np.isnan(video), landmarks, video + landmark_weight * np.nan_to_num(landmarks))
    unfused = np.logaddexp(np.nan_to_num(face, nan=-np.inf), np.nan_to_num(audio, nan=-np.inf))
    return evidence.raw_logit, float(pool_logits(unfused, detector.model.config.policy.temperature))


def run_trial(detector: Detector, speaker: Speaker, other: Speaker, lag: float, directory: Path) -> dict[str, object]:
    """Score the four variants of `speaker`. Return {} if one of the first three has no lip sync score."""

    def predict_variant(name: str, frames: np.ndarray, samples: np.ndarray) -> ClipPrediction:
        return detector.predict(write_clip(directory / f"{name}.mp4", frames, samples, FPS))

    frames = speaker.read_frames()
    waveform = speaker.read_waveform()
    predictions = [
        predict_variant("original", frames, waveform),
        predict_variant("lagged", frames, speaker.read_waveform(lag)),
        predict_variant("dubbed", frames, other.read_waveform()),
    ]
    original, lagged, dubbed = (detector.postprocessor.build_result(prediction) for prediction in predictions)
    if not all(result.lip_sync and result.lip_sync.score is not None for result in (original, lagged, dubbed)):
        return {}
    pair = predict_variant("pair", np.concatenate([frames, other.read_frames()], axis=2), waveform)
    speaking_windows = detector.postprocessor.find_speakers(pair.windows, detector.streams).speaking_windows
    offsets = (original.lip_sync.offset, lagged.lip_sync.offset)
    return {
        "original": original.lip_sync.score,
        "dubbed": dubbed.lip_sync.score,
        "dubbed_real": dubbed.verdict == "real",
        "dubbed_fake": dubbed.verdict == "fake",
        "dubbed_mismatched": dubbed.lip_sync.verdict == "mismatched",
        "lag_found": None not in offsets and abs(offsets[1] - offsets[0] - lag) < 1 / FPS + 1e-3,
        "window_count": len(speaking_windows),
        "correct_count": sum(predicted.window.box[0] < frames.shape[2] - 20 for predicted in speaking_windows),
        "dubbed_logits": compute_clip_logits(detector, predictions[2]),
    }


def run_trials(detector: Detector, speakers: list[Speaker]) -> pd.DataFrame:
    """Run a trial for each of `speakers`, with a random lag and a random speaker from another group."""
    rng = np.random.default_rng(0)
    trials = []
    for speaker in speakers:
        others = [other for other in speakers if other.group != speaker.group]
        other = others[rng.integers(len(others))]
        with TemporaryDirectory() as directory:
            trials.append(run_trial(detector, speaker, other, rng.choice(LAGS), Path(directory)))
    return pd.DataFrame(filter(None, trials))


def print_trial_summary(trials: pd.DataFrame) -> None:
    is_dubbed = np.repeat([False, True], len(trials))
    auroc = compute_auroc(is_dubbed, np.r_[trials["original"], trials["dubbed"]])
    speaker_accuracy = trials["correct_count"].sum() / trials["window_count"].sum()
    rates = trials[["dubbed_mismatched", "dubbed_real", "dubbed_fake"]].mean()
    print(f"Original against dubbed audio: AUROC {auroc:.3f}")
    print(f"An added lag is found to within a frame: {trials['lag_found'].mean():.1%}")
    print(f"The correct speaker of two is selected: {speaker_accuracy:.1%} of windows")
    print("Dubbed clips: {:.1%} mismatched, {:.1%} real, {:.1%} fake".format(*rates))


def print_fusion_summary(kinds: np.ndarray, logits: np.ndarray) -> None:
    """Print the clip AUROC with and without the fusion tokens, which are the two columns of `logits`."""
    for positive_kinds in (["dubs"], ["dubs", "fakes"]):
        is_selected = np.isin(kinds, ["real", *positive_kinds])
        fused, unfused = (compute_auroc(kinds[is_selected] != "real", column) for column in logits[is_selected].T)
        name = " and ".join(positive_kinds)
        print(f"Clip AUROC of {name}: {fused:.3f} with the fusion tokens, {unfused:.3f} without")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--split", default="test", help="default: %(default)s")
    arguments = parser.parse_args()
    rows = select(read_manifest(arguments.manifest), arguments.split)
    rows = rows[rows["path"].str.endswith(tuple(VIDEO_SUFFIXES))]
    with avdetect.load(arguments.model) as detector:
        predictions = dict(zip(rows["path"], detector.predict_many(rows["path"]), strict=True))
        rows = rows[[predictions[path].status == "ok" and bool(predictions[path].windows) for path in rows["path"]]]
        real_rows = rows[~rows["fake"]]
        speaking_rows = real_rows[[has_continuous_speech(detector, predictions[path]) for path in real_rows["path"]]]
        group_count = speaking_rows["group"].nunique()
        if group_count < 2:
            raise avdetect.AvdetectError(
                f"the split needs two real people who speak throughout the first {SECONDS} s, got {group_count}"
            )
        trials = run_trials(detector, list(map(Speaker, speaking_rows["path"], speaking_rows["group"])))
        lip_syncs = [detector.postprocessor.build_result(predictions[path]).lip_sync for path in real_rows["path"]]
        clip_logits = [compute_clip_logits(detector, predictions[path]) for path in rows["path"]]

    print(f"{len(trials)} speakers' clips, of {group_count} groups")
    print_trial_summary(trials)
    verdicts = pd.Series([lip_sync.verdict for lip_sync in lip_syncs if lip_sync and lip_sync.score is not None])
    print(f"All {len(verdicts)} real clips with a speaking face: {verdicts.value_counts().to_dict()}")
    kinds = np.r_[np.where(rows["fake"], "fakes", "real"), ["dubs"] * len(trials)]
    print_fusion_summary(kinds, np.array([*clip_logits, *trials["dubbed_logits"]]))


if __name__ == "__main__":
    run_job(main)

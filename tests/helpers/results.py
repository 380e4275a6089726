"""Build a `Result` from given window logits. A logit of at least 1 is fake, and one below −1 is real."""

from itertools import chain

import numpy as np

from avdetect.inference.postprocessor import Postprocessor
from avdetect.inference.prediction import ClipPrediction, WindowPrediction
from avdetect.models.config import ModelConfig, format_subset, subsets_of
from avdetect.models.decision import Decision, Policy, sigmoid
from avdetect.recipes.base import Window

STREAMS = ("video", "audio", "landmarks")
DECISION = Decision(threshold=sigmoid(1), real_threshold=sigmoid(-1), policy="")
JOINT_DECISION = DECISION.model_copy(update={"real_threshold": 0.5})
# An agreement of 0.3 or more is matched, and one of 0.1 or less is mismatched.
LIP_SYNC_DECISION = DECISION.model_copy(update={"slope": 10, "offset": 2})


def build_result(
    *tracks, unseen=(), without=(), lip_sync_decision=LIP_SYNC_DECISION, min_seconds=0, decisions=None, **options
):
    default_decisions = {
        format_subset(subset): JOINT_DECISION if "audio" in subset and len(subset) > 1 else DECISION
        for subset in subsets_of(STREAMS)
    }
    lip_sync = dict.fromkeys(("video", "landmarks", "video+landmarks") if lip_sync_decision else (), lip_sync_decision)
    policy = Policy(min_seconds=min_seconds)
    config = ModelConfig(
        architecture="",
        network={},
        recipe={},
        policy=policy,
        decisions=default_decisions | (decisions or {}),
        lip_sync=lip_sync,
    )
    postprocessor = Postprocessor(config, STREAMS, 25)
    windows = sorted(chain(*tracks), key=lambda prediction: prediction.window.start)
    return postprocessor.build_result(
        ClipPrediction("a", windows=windows, unseen=list(unseen), voices=("left channel", "right channel")),
        without,
        **options,
    )


def make_face_windows(logits, face_id=0, skip_reason=None, first_start=0):
    windows = (
        Window(start, start + 1, {}, face_id, (0, 0, 9, 9), weak=skip_reason)
        for start in range(first_start, first_start + len(logits))
    )
    return [
        WindowPrediction(window, ("video",), np.full(7, logit), {}, {})
        for window, logit in zip(windows, logits, strict=True)
    ]


def make_voice_windows(logits, voice_id=0):
    windows = (Window(start, start + 1, {}, voice=voice_id) for start in range(len(logits)))
    return [
        WindowPrediction(window, ("audio",), np.full(7, logit), {}, {})
        for window, logit in zip(windows, logits, strict=True)
    ]


def make_speaker_windows(
    agreements, face_id=0, video_logit=-4, audio_logit=-4, fusion_logit=0, lag=0, voice_over=False, lip_motion=0.01
):
    predictions = []
    for start, agreement in enumerate(agreements):
        window = Window(start, start + 1, {}, face_id, (0, 0, 9, 9), voice_over, voice=0, lip_motion=lip_motion)
        joint = np.logaddexp(video_logit, audio_logit) + fusion_logit
        by_lag = np.eye(17)[8 + lag] * agreement
        logits = np.array([video_logit, audio_logit, video_logit, joint, video_logit, joint, joint])
        predictions.append(
            WindowPrediction(window, STREAMS, logits, {}, {}, agreement={"video": by_lag, "landmarks": by_lag})
        )
    return predictions

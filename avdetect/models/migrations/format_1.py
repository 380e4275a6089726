"""Format 1 to format 2."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avdetect.models.decision import compute_logit, sigmoid
from avdetect.reasons import ReasonCode
from avdetect.utils.backbones import WAV2VEC2_BASE, WHISPER_TINY, Backbone

State = dict[str, Tensor]
Values = dict[str, Any]

STREAMS = ("video", "audio", "landmarks")
HEAD_GAIN = 0.25  # a format 1 stream head multiplied its standardized input by this
NETWORK_DEFAULTS: Values = {
    "backbone": "dinov2-small",
    "tune": "low-rank",
    "rank": 16,
    "inner_rank": 0,
    "depth": 6,
    "width": 384,
    "heads": 6,
    "head_size": 64,
    "inner": 1536,
    "geglu": False,
    "patch": 14,
    "tubelet": 2,
    "field": 182,
    "audio": "whisper-tiny",
    "examiners": None,  # format 1's name for the stems that have only an auxiliary head
    "landmark_weight": 0.5,
    "fusion_tokens": 4,
    "attention": "sfa",
    "bits": 64,
    "shared_hash_head": False,
    "dropout": 0.1,
}
TUBELET_KEYS = ("field", "patch", "tubelet")
REMOVED_KEYS = ("tune", "audio", "examiners", *TUBELET_KEYS)
WHISPER_CONFIG = {"model_type": "whisper", "d_model": 384, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
WAV2VEC2_CONFIG = {"model_type": "wav2vec2"}  # the defaults of transformers match the base model
RENAMED_PREFIXES = {  # the first match applies
    "video.": "stems.tubelets.",
    "landmarks.time": "stems.landmarks.positions",
    "landmarks.": "stems.landmarks.",
    "audio.": "stems.audio.",
    "examiners.video.": "stems.texture.",
    "examiners.landmarks.linear.": "stems.movement.head.",
    "examiners.landmarks.": "stems.movement.",
    "examiners.audio.": "stems.waveform.",
}
WAV2VEC2_MODULE_NAMES = {
    "proj": ["attention.out_proj"],
    "qkv": ["attention.q_proj", "attention.k_proj", "attention.v_proj"],
    "fc1": ["feed_forward.intermediate_dense"],
    "fc2": ["feed_forward.output_dense"],
    "norm1": ["layer_norm"],
    "norm2": ["final_layer_norm"],
}


class HeadWeights(NamedTuple):
    """The weights of the auxiliary heads in one stream's logit."""

    examiner: float
    summary: float  # the stream head's term for its stem's summary features, which becomes that stem's head


def convert_model(values: Values, state: State) -> tuple[Values, State]:
    margin = values["policy"].get("margin", 0.5)
    decisions = {name: _convert_decision(decision, margin) for name, decision in values["decisions"].items()}
    values = values | {
        "format": 2,
        "decisions": decisions,
        "calibration_warnings": [ReasonCode.REAL_THRESHOLD_NOT_FITTED],
    }
    if values["architecture"] != "hashformer":
        return values, state
    network = values["network"]
    return values | {"network": convert_network_settings(network)}, convert_network_state(network, state)


def convert_run_config(config: Values) -> Values:
    config = config | {"data": {key: value for key, value in config["data"].items() if key != "crops"}}
    if config["architecture"] == "hashformer":
        return config | {"network": convert_network_settings(config["network"])}
    return config | {"training": {key: value for key, value in config["training"].items() if key != "probe_samples"}}


def _convert_decision(decision: Values, margin: float) -> Values:
    """Replace the single threshold, which had `margin` on both sides, with the two equivalent thresholds."""
    if decision.get("threshold") is None:
        return decision | {"real_policy": decision["policy"]}
    logit = compute_logit(decision["threshold"])
    real_logit = min(logit - margin, -margin) if margin else logit
    return decision | {
        "threshold": sigmoid(logit + margin),
        "real_threshold": sigmoid(real_logit),
        "real_policy": "not set on fakes",
    }


def _build_speech_settings(backbone: Backbone, config: Values) -> Values:
    pin = {
        "repository": backbone.repository,
        "revision": backbone.revision,
        "sha256": backbone.sha256,
        "config": config,
    }
    return {"kind": "speech", "backbone": backbone.repository, "depth": 4, "merge_early": False, "pin": pin}


def _compute_head_weights(settings: Values) -> dict[str, HeadWeights]:
    weights = {}
    for stream in STREAMS:
        examiner_weight = 0.0 if settings["examiners"] is None else settings["examiners"].get(stream, 0.5)
        has_summary = stream == "landmarks" or (stream == "audio" and settings["audio"] == "whisper-tiny")
        weights[stream] = HeadWeights(examiner_weight, (1 - examiner_weight) / 2 * has_summary)
    return weights


def _convert_audio_stem(audio: str, summary_weight: float) -> Values:
    if audio == "picture":
        return {"kind": "spectrogram-dinov2"}
    if audio == "whisper-tiny":
        return _build_speech_settings(WHISPER_TINY, WHISPER_CONFIG) | {"share": summary_weight}
    return {"kind": "spectrogram-patches", "spectrogram": audio}


def convert_network_settings(saved_settings: Values) -> Values:
    settings = NETWORK_DEFAULTS | saved_settings
    weights = _compute_head_weights(settings)
    tubelet_sizes = {key: settings[key] for key in TUBELET_KEYS}
    stems: Values = {
        "tubelets": {"kind": "tubelets", "dinov2": bool(settings["backbone"])} | tubelet_sizes,
        "audio": _convert_audio_stem(settings["audio"], weights["audio"].summary),
        "landmarks": {"kind": "landmark-frames", "share": weights["landmarks"].summary},
    }
    if settings["examiners"] is not None:
        waveform = _build_speech_settings(WAV2VEC2_BASE, WAV2VEC2_CONFIG)
        waveform |= {"tune": "low-rank", "rank": settings["rank"], "head_width": 256}
        examiners: Values = {"texture": {"kind": "texture"}, "waveform": waveform, "movement": {"kind": "movement"}}
        for stream, (name, stem) in zip(STREAMS, examiners.items(), strict=True):
            stems[name] = stem | {"share": weights[stream].examiner, "tokens": False}
    converted = {key: value for key, value in settings.items() if key not in REMOVED_KEYS}
    if settings["tune"] != "low-rank":
        converted |= {"rank": 0, "inner_rank": 0}
    return converted | {"stems": stems, "token_logits": False, "codes": "windows"}


def convert_network_state(saved_settings: Values, saved_state: State) -> State:
    """Rename and reshape the tensors of `saved_state`. Frozen tensors that it omits remain omitted."""
    settings = NETWORK_DEFAULTS | saved_settings
    state: State = {}
    for name, tensor in saved_state.items():
        if not name.startswith("stream_heads."):
            prefix = next((prefix for prefix in RENAMED_PREFIXES if name.startswith(prefix)), "")
            state |= _convert_tensor(RENAMED_PREFIXES.get(prefix, "") + name.removeprefix(prefix), tensor)
    if settings["audio"] == "whisper-tiny":
        state["stems.audio.positions"] = state.pop("stems.audio.time")
    for stream, weights in _compute_head_weights(settings).items():
        state |= _convert_head(stream, saved_state, settings["width"], has_summary=weights.summary > 0)
    return state


def _convert_tensor(name: str, tensor: Tensor) -> State:
    """Convert the names of LoRA tensors and of wav2vec 2.0's layers, and split its fused QKV tensors."""
    name = re.sub(r"\.(up|down)$", r".parametrizations.weight.0.\1", name)
    match = re.fullmatch(r"stems\.waveform\.encoder\.layers\.(\d+)\.(\w+)\.(.+)", name)
    if not match:
        return {name: tensor}
    layer_index, module_name, suffix = match.groups()
    prefix = f"stems.waveform.encoder.encoder.layers.{layer_index}"
    names = [f"{prefix}.{new_name}.{suffix}" for new_name in WAV2VEC2_MODULE_NAMES[module_name]]
    # The LoRA update of the fused QKV matrix had one `down` matrix for all three projections.
    chunks = [tensor] * len(names) if suffix.endswith(".down") else tensor.chunk(len(names))
    return {name: chunk.clone() for name, chunk in zip(names, chunks, strict=True)}


def _convert_head(stream: str, saved_state: State, width: int, has_summary: bool) -> State:
    """Fold the standardization into the head of `stream`, and move its summary term to the stem's auxiliary head.

    The two heads are then averaged, so their weights are doubled.
    """
    head_prefix = f"stream_heads.{stream}."
    stem_prefix = f"stems.{stream}."
    weight = HEAD_GAIN * saved_state[head_prefix + "linear.weight"] / saved_state[head_prefix + "standardise.scale"]
    bias = saved_state[head_prefix + "linear.bias"] - weight @ saved_state[head_prefix + "standardise.mean"]
    factor = 2 if has_summary else 1
    state = {head_prefix + "linear.weight": factor * weight[:, : 2 * width], head_prefix + "linear.bias": factor * bias}
    if has_summary:
        summary_weight = factor * weight[:, 2 * width :] / HEAD_GAIN
        auxiliary_prefix = stem_prefix + ("head.1." if stream == "audio" else "head.")
        state[auxiliary_prefix + "weight"] = summary_weight
        state[auxiliary_prefix + "bias"] = torch.zeros(1)
        if stream == "landmarks":
            state[stem_prefix + "standardise.mean"] = torch.zeros(summary_weight.shape[1])
            state[stem_prefix + "standardise.scale"] = torch.ones(summary_weight.shape[1])
    return state

"""SHIELD-V as its model card describes it, step by step: the baseline for speed and the reference for results."""

from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from avdetect.faces.wide_crop import load_cascade, select_largest_rectangle
from avdetect.models.shield_v.gated_delta import apply_fused_delta_rule, can_use_fused_kernels
from avdetect.models.shield_v.network import ShieldV
from avdetect.models.shield_v.sisa import HEAD_COUNT, LastTokenSisa
from avdetect.utils.backbones import IMAGENET_MEAN, IMAGENET_STD
from avdetect.utils.errors import Unavailable

FRAME_COUNT = 20
FRAME_INTERVAL = 0.5  # seconds
WINDOW_SECONDS = 10
TIME_EPSILON = 1e-6
DETECTION_FRAMES = (0, 5, 10, 15, 19)

_get_cascade = cache(load_cascade)


def _letterbox_image(image: np.ndarray, width: int, height: int, use_pillow: bool) -> np.ndarray:
    scale = min(width / image.shape[1], height / image.shape[0])
    size = (round(image.shape[1] * scale), round(image.shape[0] * scale))
    if use_pillow:
        resized = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))
    else:
        resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    canvas = np.zeros((height, width, 3), np.uint8)
    left = (width - size[0]) // 2
    top = (height - size[1]) // 2
    canvas[top : top + size[1], left : left + size[0]] = resized
    return canvas


def _read_central_frames(path: Path, width: int, height: int, use_pillow: bool) -> list[np.ndarray]:
    """Decode `path` from the start, and letterbox the 20 frames of its central ten seconds."""
    frames: list[np.ndarray] = []
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        if stream.duration and stream.time_base:
            duration = float(stream.duration * stream.time_base)
        else:
            duration = (container.duration or 0) / av.time_base
        if duration < WINDOW_SECONDS:
            raise Unavailable("the video is shorter than ten seconds")
        start_time = None
        for frame in container.decode(stream):
            time = frame.time or 0.0
            start_time = time if start_time is None else start_time
            target_time = (duration - WINDOW_SECONDS) / 2 + FRAME_INTERVAL * len(frames)
            delay = time - start_time - target_time
            if delay > FRAME_INTERVAL / 2 + TIME_EPSILON:
                break
            if delay + TIME_EPSILON >= 0:
                frames.append(_letterbox_image(frame.to_ndarray(format="rgb24"), width, height, use_pillow))
                if len(frames) == FRAME_COUNT:
                    return frames
    raise Unavailable("frames are missing")


def compute_baseline_crop(path: Path) -> np.ndarray:
    """Return uint8 [20, 180, 320, 3]. One decoding pass finds the face, and a second one crops it."""
    small_frames = _read_central_frames(path, 320, 180, use_pillow=True)
    faces = {}
    for index in DETECTION_FRAMES:
        gray = cv2.cvtColor(small_frames[index], cv2.COLOR_RGB2GRAY)
        rectangles = _get_cascade().detectMultiScale(gray, scaleFactor=1.05, minNeighbors=4, minSize=(15, 15))
        if face := select_largest_rectangle(rectangles):
            faces[index] = face
    if not faces:
        raise Unavailable("no face was found")
    height = min(max(round(1.6 * float(np.median([h for _, _, _, h in faces.values()]))), 80), 180)
    width = min(320, round(16 * height / 9))
    crops = []
    for index, canvas in enumerate(_read_central_frames(path, 1280, 720, use_pillow=False)):
        center_x = float(np.interp(index, list(faces), [x + w / 2 for x, _, w, _ in faces.values()]))
        center_y = float(np.interp(index, list(faces), [y + h / 2 for _, y, _, h in faces.values()]))
        left = min(max(round(center_x - width / 2), 0), 320 - width)
        top = min(max(round(center_y - height / 2), 0), 180 - height)
        region = canvas[4 * top : 4 * (top + height), 4 * left : 4 * (left + width)]
        crops.append(cv2.resize(region, (320, 180), interpolation=cv2.INTER_AREA))
    return np.stack(crops)


def _apply_recurrent_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    q, k, v = (x.float()[..., None, :] for x in (q * q.shape[-1] ** -0.5, k, v))
    decay = g.exp()[..., None, None]
    beta = beta[..., None, None]
    state = v.new_zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1])
    outputs = []
    with torch.autocast(q.device.type, enabled=False):
        for t in range(q.shape[1]):
            state = decay[:, t] * state
            state = state + k[:, t].mT * (beta[:, t] * (v[:, t] - k[:, t] @ state))
            outputs.append(q[:, t] @ state)
    return torch.stack(outputs, 1)[..., 0, :]


def _split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)


def _rotate_pairs(x: Tensor, phase: Tensor) -> Tensor:
    first, second = _split_heads(x).unflatten(-1, (-1, 2)).unbind(-1)
    cos = phase.cos()
    sin = phase.sin()
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2)


def _apply_full_sisa(layer: LastTokenSisa, x: Tensor) -> Tensor:
    """Return the output of `layer` for every token, not only the last."""
    g = -_split_heads(F.softplus(layer.alpha_proj(x).float())).cumsum(2)
    forget = _split_heads(F.logsigmoid(layer.forget_proj(x).float())).cumsum(2)
    phase = _split_heads(layer.theta_proj(x).float()).cumsum(2)
    state = (g - g.mT).tril().exp() * (_rotate_pairs(layer.W_C(x), phase) @ _rotate_pairs(layer.W_B(x), phase).mT)
    scores = _split_heads(layer.W_Q(x)) @ _split_heads(layer.W_K(x)).mT / 8
    scores = scores + F.softplus(layer.lambda_raw)[:, None, None] * state + (forget - forget.mT)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    attended = scores.masked_fill(future, -torch.inf).softmax(-1) @ _split_heads(layer.W_V(x))
    return layer.W_O(attended.transpose(1, 2).flatten(2))


@torch.no_grad()
def compute_baseline_logits(network: ShieldV, frames: Tensor) -> Tensor:
    """Return [clips] logits for `frames`, uint8 [clips, frames, 180, 320, 3], from an unoptimized `network`.

    A CPU runs fp32 with the recurrence as a loop, and a GPU runs bf16 with flash-linear-attention's kernels.
    """
    mean, std = (torch.tensor(values, device=frames.device)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    pixels = (frames.flatten(0, 1).permute(0, 3, 1, 2).contiguous() / 255 - mean) / std
    use_fused_kernels = can_use_fused_kernels(frames.device, torch.is_grad_enabled())
    rule = apply_fused_delta_rule if use_fused_kernels else _apply_recurrent_delta_rule
    with torch.autocast(frames.device.type, torch.bfloat16, enabled=frames.is_cuda):
        pooled = F.adaptive_avg_pool2d(network.cnn(pixels), 4).permute(0, 2, 3, 1)
        h = network.build_sequence(network.projection(pooled).unflatten(0, frames.shape[:2]))
        h = network.gdn_b(network.gdn_a(h, rule), rule)
        h = h + _apply_full_sisa(network.sisa.attn, network.sisa.attn_norm(h))
        h = h + network.sisa.ffn(network.sisa.ffn_norm(h))
        return network.head(network.final_norm(h[:, -1]))[:, 0].float()

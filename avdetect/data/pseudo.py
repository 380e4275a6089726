"""Pseudo-fakes, each generated from a single real clip. No content is transferred from one person to another."""

from collections.abc import Collection
from functools import cache
from typing import Literal

import cv2
import numpy as np
import torch
from torchaudio.functional import griffinlim, melscale_fbanks

from avdetect.data.augment import (
    RandomGenerator,
    jitter_color,
    map_frames,
    rescale_round_trip,
    sharpen_frames,
    warp_frames,
)
from avdetect.data.labels import Labels
from avdetect.faces.detect import find_faces
from avdetect.faces.mesh import find_mesh
from avdetect.media.audio import SAMPLE_RATE
from avdetect.media.frame import Frame

PseudoKind = Literal["face", "mouth", "voice", "mismatch"]
REQUIRED_STREAMS = {
    "face": {"video"},
    "mouth": {"video"},
    "voice": {"audio"},
    "mismatch": {"audio", "video", "landmarks"},
}
# A blend has the real face's landmarks. Mismatched audio is fake only in combination with the face.
LABELS = {
    "face": Labels(video=1, audio=0, landmarks=0, joint=1),
    "mouth": Labels(video=1, audio=0, landmarks=0, joint=1),
    "voice": Labels(video=0, audio=1, landmarks=0, joint=1),
    "mismatch": Labels(video=0, audio=0, landmarks=0, joint=1),
}
# Indices of face mesh landmarks
NOSE_TIP = 1
NOSE_BASE = 2
NOSE_BRIDGE = 195
BROW = 9
CHIN = 152
JAW_SIDES = [58, 288]


def list_applicable_kinds(streams: Collection[str], allowed: Collection[str]) -> list[str]:
    """Return the kinds of pseudo-fake in `allowed` that can be generated from `streams`."""
    return [kind for kind in allowed if REQUIRED_STREAMS[kind] <= set(streams)]


def detect_crop_landmarks(crops: np.ndarray) -> np.ndarray | None:
    """Return the largest face's landmarks in each of `crops`, in units of crop height, or None if a crop lacks it."""
    faces = find_faces(Frame.from_rgb(0, crops[0]))[:1]
    if not faces:
        return None
    for crop in crops[1:]:
        face = find_mesh(Frame.from_rgb(0, crop), faces[-1].compute_region())
        if face is None:
            return None
        faces.append(face)
    return np.stack([face.points for face in faces]) / crops.shape[1]


def _add_generator_artifacts(frames: np.ndarray, resolution_ratio: float, rng: RandomGenerator) -> np.ndarray:
    """Return `frames` with a generator's typical artifacts: lost or false detail, a color shift and misalignment."""
    height, width = frames.shape[1:3]
    is_resampled = rng.random() < 0.8
    if is_resampled:
        frames = rescale_round_trip(frames, resolution_ratio * rng.uniform(0.3, 0.75))
    if rng.random() < 0.25:
        color_sigma = rng.uniform(15, 40)
        frames = map_frames(frames, lambda frame: cv2.bilateralFilter(frame, 5, color_sigma, 3))
    if not is_resampled or rng.random() < 0.3:
        frames = sharpen_frames(frames, amount=rng.uniform(0.3, 1.2), sigma=rng.uniform(1, 2.5))
    if rng.random() < 0.6:
        frames = jitter_color(frames, rng, strength=rng.uniform(0, 0.12))
    if rng.random() < 0.5:
        angle = rng.uniform(-1, 1)
        zoom = rng.uniform(0.97, 1.03)
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom)
        matrix[:, 2] += height * rng.uniform(-0.015, 0.015, 2)
        frames = warp_frames(frames, matrix)
    return frames


def _select_outline_points(points: np.ndarray, mouth_only: bool, rng: RandomGenerator) -> np.ndarray:
    """Return, for each frame, the points whose convex hull is blended.

    They cover the face or, if `mouth_only`, either its lower part or a box around the mouth.
    """
    if not mouth_only:
        top = points[0, BROW, 1] - rng.uniform(0, 0.2)
    elif rng.random() >= 0.4:
        top = points[0, rng.choice([NOSE_TIP, NOSE_BRIDGE]), 1]
    else:
        top = points[:, rng.choice([NOSE_TIP, NOSE_BASE]), 1]
        bottom = points[:, CHIN, 1]
        left, right = points[:, JAW_SIDES, 0].T
        return np.array([(left, top), (right, top), (right, bottom), (left, bottom)]).transpose(2, 0, 1)
    return points[:, points[0, :, 1] >= top]


def create_self_blend(
    frames: np.ndarray, landmarks: np.ndarray, mouth_only: bool, resolution_ratio: float, rng: RandomGenerator
) -> tuple[np.ndarray, np.ndarray]:
    """Blend the face in `frames`, or its lower part if `mouth_only`, with a degraded copy. Return frames and masks.

    `landmarks` has one entry per frame. `resolution_ratio` is the face's source resolution divided by the crop's.
    """
    size = frames.shape[1]
    outlines = _select_outline_points(landmarks[..., :2], mouth_only, rng)
    centers = outlines.mean(axis=1, keepdims=True)
    outline_scale = rng.uniform(0.75, 1.05)
    jitter = rng.normal(0, 0.01, outlines.shape[1:])
    outlines = size * (centers + outline_scale * (outlines - centers) + jitter)
    feather_sigma = size * rng.uniform(0.005, 0.04)
    opacity = min(rng.uniform(0.5, 1.3), 1)
    degraded_frames = _add_generator_artifacts(frames, resolution_ratio, rng)
    blended_frames = []
    masks = []
    for frame, degraded_frame, outline in zip(frames, degraded_frames, outlines, strict=True):
        hull = cv2.convexHull(outline.astype(np.int32))
        mask = cv2.fillConvexPoly(np.zeros(frame.shape[:2], np.float32), hull, (1.0,))
        mask = cv2.GaussianBlur(mask, (0, 0), feather_sigma)
        masks.append(mask)
        blended_frames.append(cv2.blendLinear(degraded_frame, frame, opacity * mask, 1 - opacity * mask))
    return np.stack(blended_frames), np.stack(masks)


@cache
def _compute_mel_projection(bin_count: int, mel_count: int) -> torch.Tensor:
    """Return the matrix that maps a magnitude spectrum to `mel_count` mel bands and back."""
    filter_bank = melscale_fbanks(bin_count, 0, SAMPLE_RATE / 2, mel_count, SAMPLE_RATE, "slaney", "slaney")
    return (filter_bank @ torch.linalg.pinv(filter_bank)).T


def resynthesize_speech(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    """Reconstruct `samples` from their mel spectrogram with Griffin-Lim phase estimation, like a simple vocoder."""
    fft_size = int(rng.choice([512, 1024]))
    mel_count = int(rng.choice([64, 80, 100]))
    iteration_count = int(rng.integers(8, 24))
    hop_length = fft_size // 4
    window = torch.hann_window(fft_size)
    magnitude = torch.stft(torch.from_numpy(samples), fft_size, hop_length, window=window, return_complex=True).abs()
    magnitude = (_compute_mel_projection(len(magnitude), mel_count) @ magnitude).clamp(min=0)
    waveform = griffinlim(
        magnitude,
        window,
        n_fft=fft_size,
        hop_length=hop_length,
        win_length=fft_size,
        power=1,
        n_iter=iteration_count,
        momentum=0.9,
        length=len(samples),
        rand_init=False,
    )
    return waveform.numpy()

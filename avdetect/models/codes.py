"""Agreement between the per-step hash codes of a face and of the audio."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from avdetect.models.config import LIP_SYNC_WINDOW_COUNT
from avdetect.utils.precision import disable_autocast

MAX_LAG = 10  # steps searched in each direction: 200 ms of typical A/V offset, plus the recording's inherent offset
MISMATCHED_PAIR_COUNT = 8  # other speakers whose audio is paired with each face


class StepCentering(nn.Module):
    """Subtracts each step's mean over windows, with a running mean for inference as in batch normalization.

    A window's first and last steps differ from the rest in every stream, so without centering any face would agree
    with any audio on them.
    """

    MOMENTUM = 0.05
    MIN_WINDOW_COUNT = 8
    running_mean: Tensor

    def __init__(self, step_count: int, bit_count: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(step_count, bit_count))

    def forward(self, bits: Tensor) -> Tensor:
        if self.training and len(bits) >= self.MIN_WINDOW_COUNT:
            mean = bits.float().mean(dim=0)
            self.running_mean.lerp_(mean.detach(), self.MOMENTUM)
            return bits - mean
        return bits - self.running_mean


def compute_agreement(face: Tensor, audio: Tensor) -> Tensor:
    """Return the mean product of the ±1 codes `face` and `audio`, each [..., steps, bits], at each lag.

    The result is [..., lags], ordered from early audio to late audio.
    """
    with disable_autocast(face.device):
        products = face.float() @ audio.float().mT / face.shape[-1]
    max_lag = min(MAX_LAG, 2 * face.shape[-2] // 5)
    return torch.stack([products.diagonal(lag, -2, -1).mean(dim=-1) for lag in range(-max_lag, max_lag + 1)], dim=-1)


class FaceCodes(NamedTuple):
    """The hash codes of one speaker's windows."""

    face: Tensor  # [face streams, windows, steps, bits]
    audio: Tensor  # [windows, steps, bits]


def _compute_peak_agreement(face: Tensor, audio: Tensor) -> float:
    """Return the agreement at the best lag, averaged over the first `LIP_SYNC_WINDOW_COUNT` windows."""
    window_count = min(face.shape[1], len(audio), LIP_SYNC_WINDOW_COUNT)
    return float(compute_agreement(face[:, :window_count], audio[:window_count]).mean(dim=(0, 1)).max())


def compute_agreement_distributions(speakers: list[FaceCodes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the peak agreement of each of `speakers` with the matching audio, and with other speakers' audio."""
    count = len(speakers)
    # Adjacent manifest rows are often variants of one recording, so the mismatched audio comes from distant rows.
    offsets = {count // 4 + index * count // (2 * MISMATCHED_PAIR_COUNT) for index in range(MISMATCHED_PAIR_COUNT)}
    matched = [_compute_peak_agreement(speaker.face, speaker.audio) for speaker in speakers]
    mismatched = [
        _compute_peak_agreement(speaker.face, speakers[(index + offset) % count].audio)
        for offset in sorted(offsets - {0})
        for index, speaker in enumerate(speakers)
    ]
    return np.array(matched), np.array(mismatched)

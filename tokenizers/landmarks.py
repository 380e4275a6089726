"""A stem with one token per frame of landmarks. The tokens encode motion and exclude the face's shape."""

from typing import Literal

import torch
from torch import Tensor, nn

from avdetect.faces.mesh import LANDMARK_COUNT
from avdetect.recipes.talking import TalkingRecipe

from .base import Stem, StemOutput, StemSettings, create_position_embedding

MIN_STD = 0.004  # as a fraction of the crop's side; smaller motion is landmark jitter
MOTION_GAIN = 0.1  # the coordinates are highly correlated, which would make the projection's updates too large

BAND_EDGES = (0.04, 0.12, 0.24, 0.4, 0.64, 1.0)  # fractions of the Nyquist frequency


class BandEnergy(nn.Module):
    """Maps [..., frames, signals] to each signal's mean DCT energy in five frequency bands, [..., bands, signals]."""

    cosines: Tensor
    bands: Tensor

    def __init__(self, frame_count: int) -> None:
        super().__init__()
        steps = torch.arange(frame_count)
        cosines = torch.cos(torch.pi * steps[1:, None] * (steps + 0.5) / frame_count) * (2 / frame_count) ** 0.5
        band_indices = torch.bucketize(steps[1:] / frame_count, torch.tensor(BAND_EDGES[1:-1]) - 1e-6)
        bands = (band_indices == torch.arange(len(BAND_EDGES) - 1)[:, None]).float()
        self.register_buffer("cosines", cosines, persistent=False)
        self.register_buffer("bands", bands / bands.sum(dim=1, keepdim=True).clamp(min=1), persistent=False)

    def forward(self, signals: Tensor) -> Tensor:
        return self.bands @ (self.cosines @ signals).square()


class LandmarkSettings(StemSettings):
    kind: Literal["landmark-frames"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "LandmarkStem":
        return LandmarkStem(self, recipe, width)


class LandmarkStem(Stem):
    """A linear projection of all landmarks in each frame."""

    stream = "landmarks"
    per_step = True
    supports_fp16_features = False

    def __init__(self, settings: LandmarkSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.projection = nn.Linear(3 * LANDMARK_COUNT, width)
        self.positions = create_position_embedding(recipe.frames, width)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["landmarks"] - inputs["landmarks"].mean(dim=1, keepdim=True)

    def forward(self, features: Tensor) -> StemOutput:
        std = features.square().mean(dim=1, keepdim=True).sqrt()
        normalized = features / std.clamp(min=MIN_STD)
        return StemOutput(self.projection(MOTION_GAIN * normalized.flatten(2)))

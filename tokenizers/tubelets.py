"""A stem that splits the face crops into tubelets: patches that span several frames."""

from typing import Literal

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn

from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.backbones import IMAGENET_MEAN, IMAGENET_STD
from avdetect.utils.errors import AvdetectError

from .base import CropStem, StemOutput, StemSettings


class TubeletSettings(StemSettings):
    kind: Literal["tubelets"]
    field: int = Field(default=224, ge=2)  # side length of the central region that is read from each crop
    patch: int = Field(default=16, ge=2)  # side length of a tubelet, in pixels
    tubelet: int = Field(default=4, ge=1)  # crops per tubelet

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "TubeletStem":
        return TubeletStem(self, recipe, width)


class TubeletStem(CropStem):
    """A linear projection of each tubelet."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: TubeletSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        crop_count = len(recipe.crops)
        if crop_count % settings.tubelet:
            raise AvdetectError(f"a stem's tubelet ({settings.tubelet}) must divide the crop count ({crop_count})")
        if settings.field % settings.patch:
            raise AvdetectError(f"a stem's patch ({settings.patch}) must divide its field ({settings.field})")
        side = settings.field // settings.patch
        pixel_count = settings.tubelet * settings.patch**2
        self.grid = (crop_count // settings.tubelet, side, side)
        self.projection = nn.Linear(pixel_count * 3, width)
        self.space = nn.Parameter(0.02 * torch.randn(side * side, width))
        # These two are empty, but saved models contain them and saved optimizer states count them.
        self.class_tokens = nn.Parameter(torch.zeros(0, width))
        self.motion = nn.Parameter(torch.zeros(width, 0))
        self.time = nn.Parameter(0.02 * torch.randn(self.grid[0], 1, width))
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN).repeat(pixel_count), persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor(IMAGENET_STD).repeat(pixel_count), persistent=False)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        return rearrange(
            self.crop_center(inputs["video"]),
            "b (s t) (h p) (w q) c -> b s (h w) (t p q c)",
            t=self.settings.tubelet,
            p=self.settings.patch,
            q=self.settings.patch,
        )

    def forward(self, features: Tensor) -> StemOutput:
        return StemOutput(self.projection((features - self.mean) / self.deviation).flatten(1, 2))

    def add_positions(self, content: Tensor) -> Tensor:
        return content + (self.space + self.time).flatten(0, 1)

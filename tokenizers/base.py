"""Base classes of the stems. A stem converts one stream into tokens for the transformer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.backbones import Backbone
from avdetect.utils.errors import AvdetectError
from avdetect.utils.precision import disable_autocast
from avdetect.utils.settings import Settings

FEATURE_GAIN = 0.25  # scales standardized features: many correlated inputs would make the optimizer's steps too large
MAP_CELLS = 14  # side length of a forgery map that covers the full crop


class StemSettings(Settings):
    share: float = Field(default=0.0, ge=0, le=1)  # weight of the auxiliary head in the stream's logit
    tokens: bool = True  # if false, the stem contributes only through its auxiliary head


@dataclass
class StemOutput:
    content: Tensor | None  # [rows, tokens, width], without position embeddings
    logit: Tensor | None = None  # [rows], from the auxiliary head
    token_logits: Tensor | None = None  # [rows, tokens], from the auxiliary head


class Stem(nn.Module, ABC):
    """A tokenizer in two steps: the expensive `extract_features`, whose result training can cache, and `forward`."""

    stream: ClassVar[str]
    lr_scale: ClassVar[float] = 1.0
    supports_fp16_features: ClassVar[bool] = True  # the features can be cached in half precision
    has_head = False  # the stem has an auxiliary classification head
    per_step = False  # the stem outputs one token per frame of the window, in temporal order
    # Layout of tokens that tile the stream: (slices, rows, columns) for video, (bands, times) for audio.
    grid: tuple[int, ...] | None = None
    positions: Tensor  # [tokens, width]

    def __init__(self, settings: Any, recipe: TalkingRecipe) -> None:
        super().__init__()
        self.settings = settings
        self.recipe = recipe

    @abstractmethod
    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        """Compute the cacheable features from the recipe's arrays in `inputs`."""

    @abstractmethod
    def forward(self, features: Tensor) -> StemOutput:
        """Convert `features` to tokens and auxiliary logits."""

    def add_positions(self, content: Tensor) -> Tensor:
        return content + self.positions

    def reshape_to_grid(self, values: Tensor) -> Tensor:
        """Reshape per-token `values` from [rows, tokens] to [rows, *grid]."""
        assert self.grid
        return values.unflatten(1, self.grid)

    def compute_grid_targets(self, mask: Tensor) -> Tensor:
        """Return the forged fraction of each grid cell, given an audio `mask` of shape [rows, frames]."""
        assert self.grid
        return F.adaptive_avg_pool1d(mask[:, None], self.grid[1]).expand(-1, self.grid[0], -1)

    def get_backbone(self) -> Backbone | None:
        return None

    def load_pretrained_state(self, path: Path) -> dict[str, Tensor]:
        """Return the entries of this stem's state dict that come from the backbone file at `path`."""
        return {}


class CropStem(Stem):
    """A stem whose tokens tile the central `settings.field` pixels of the face crops."""

    stream = "video"
    grid: tuple[int, int, int]

    def __init__(self, settings: Any, recipe: TalkingRecipe) -> None:
        super().__init__(settings, recipe)
        if settings.field > recipe.size:
            raise AvdetectError(f"a stem's field ({settings.field}) must fit in recipe.size ({recipe.size})")
        self._border = (recipe.size - settings.field) // 2
        self._center = slice(self._border, self._border + settings.field)

    def select_crops(self, crops: Tensor) -> Tensor:
        """Select the entries of `crops`, [rows, crops, ...], that this stem reads."""
        return crops

    def crop_center(self, crops: Tensor) -> Tensor:
        """Return the central field of the selected `crops`, [rows, crops, size, size, ...]."""
        return self.select_crops(crops)[:, :, self._center, self._center]

    def compute_grid_targets(self, mask: Tensor) -> Tensor:
        """Return the forged fraction of each grid cell, given a full-crop `mask`, [rows, crops, cells, cells]."""
        identity = torch.eye(mask.shape[-1], device=mask.device)
        cell_pixels = F.interpolate(identity[None], self.recipe.size)
        [overlap] = F.adaptive_avg_pool1d(cell_pixels[..., self._center], self.grid[1])  # [mask cells, grid cells]
        with disable_autocast(mask.device):
            fractions = overlap.T @ self.select_crops(mask) @ overlap
        slice_count = min(self.grid[0], fractions.shape[1])
        return fractions.unflatten(1, (slice_count, -1)).mean(dim=2)

    def project_to_crop(self, values: Tensor) -> Tensor:
        """Map non-negative per-token `values` to [rows, slices, cells, cells] over the full crop, padded with 0."""
        pixels = F.interpolate(self.reshape_to_grid(values), self.settings.field)
        return F.adaptive_avg_pool2d(F.pad(pixels, (self._border,) * 4), MAP_CELLS)


def create_position_embedding(token_count: int, width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(token_count, width))


def compute_log_mean_odds(logits: Tensor) -> Tensor:
    """Pool each row of `logits` as the log of the mean odds, which is sensitive to a small forged region."""
    return logits.flatten(1).float().logsumexp(dim=1) - math.log(logits[0].numel())

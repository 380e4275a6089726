"""Stems that apply a pretrained image model to face crops or to a spectrogram."""

from pathlib import Path
from typing import Any, Literal

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.backbones import IMAGENET_MEAN, IMAGENET_STD
from avdetect.utils.errors import AvdetectError
from avdetect.utils.indexing import copy_to_device

from .base import FEATURE_GAIN, CropStem, StemOutput, compute_log_mean_odds, create_position_embedding
from .pretrained import (
    EncoderSettings,
    EncoderStem,
    build_transformers_config,
    convert_transformers_state,
    read_checkpoint_tensors,
)
from .spectrogram import SpectrogramImage
from .standardize import Standardize

TRANSFORMERS_TYPES = ("dinov2", "dinov2_with_registers", "resnet", "convnext", "convnextv2")


class ImageSettings(EncoderSettings):
    kind: Literal["image"]
    field: int = Field(default=224, ge=16)  # side length of the central region that is read from each crop
    size: int | None = Field(default=None, ge=16, le=1024)  # side length to resize that region to; null for no resizing
    cells: int = Field(default=6, ge=1)  # tokens per side of a crop
    crops: tuple[int, ...] | None = None  # indices of the recipe's crops to read; null for all

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "ImageStem":
        return ImageStem(self, recipe, width)


class SpectrumSettings(EncoderSettings):
    kind: Literal["spectrogram-image"]
    cells: tuple[int, int] = (2, 8)  # tokens along frequency and time

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "SpectrumStem":
        return SpectrumStem(self, recipe, width)


def _build_timm_encoder(settings: EncoderSettings, size: tuple[int, int], weights_path: Path | None = None) -> Any:
    """Build a timm feature extractor for images of `size`. Its weights are random unless `weights_path` is given."""
    import timm

    assert settings.pin
    architecture = str(settings.pin.config["architecture"])
    if architecture not in timm.list_models():
        raise AvdetectError(
            f"backbone {settings.backbone} has the architecture {architecture}, which timm {timm.__version__} lacks"
        )
    options: dict[str, Any] = {"features_only": True, "out_indices": [(settings.depth or 0) - 1]}
    if settings.pin.config.get("pretrained_cfg", {}).get("fixed_input_size"):
        options["img_size"] = size
    if architecture.startswith(("mobilenet", "efficientnet", "tf_efficientnet", "tf_mobilenet")):
        options["feature_cls"] = "getter"  # the default wrapper would also run the stages after `depth`
    is_pretrained = weights_path is not None
    overlay = {"file": str(weights_path)} if is_pretrained else None
    with torch.random.fork_rng(devices=[], enabled=is_pretrained):
        return timm.create_model(architecture, pretrained=is_pretrained, pretrained_cfg_overlay=overlay, **options)


def _build_transformers_encoder(settings: EncoderSettings) -> Any:
    from transformers import AutoModel

    assert settings.pin
    config = build_transformers_config(settings.pin, TRANSFORMERS_TYPES)
    if settings.depth and hasattr(config, "hidden_size"):
        overrides = {"num_hidden_layers": settings.depth, "out_features": None, "out_indices": None}
        config = build_transformers_config(settings.pin, TRANSFORMERS_TYPES, **overrides)
    return AutoModel.from_config(config)


class _ImageEncoderStem(EncoderStem):
    """Each cell of the encoder's last feature map is a token. The auxiliary head outputs one logit per token."""

    has_head = True

    def _build_layers(self, size: tuple[int, int], token_count: int, width: int) -> None:
        self._size = size
        self._is_timm = "architecture" in self.settings.pin.config
        if self._is_timm:
            self.encoder = _build_timm_encoder(self.settings, size)
            [channels] = self.encoder.feature_info.channels()
        else:
            self.encoder = _build_transformers_encoder(self.settings)
            channels = getattr(self.encoder.config, "hidden_size", 0) or self.encoder.config.hidden_sizes[-1]
        self.encoder.to(memory_format=torch.channels_last)
        self.configure_tuning(self.encoder)
        self.standardise = Standardize(channels)
        self.projection = nn.Sequential(nn.Linear(channels, width), nn.GELU(), nn.Linear(width, width))
        self.head = nn.Linear(width, 1)
        self.positions = create_position_embedding(token_count, width)

    def _encode_cells(self, images: Tensor, cells: tuple[int, int]) -> Tensor:
        """Encode `images`, [n, 3, height, width], and pool to a grid of `cells`. Return [n, cells, channels]."""
        images = images.contiguous(memory_format=torch.channels_last)
        if self._is_timm:
            [maps] = self.encoder(images)
            if "NHWC" in str(getattr(self.encoder, "output_fmt", "")):
                maps = maps.movedim(-1, 1)
        else:
            maps = self.encoder(images).last_hidden_state
            if maps.dim() == 3:  # a ViT's sequence, in which the patch tokens come last
                row_count = self._size[0] // self.encoder.config.patch_size
                column_count = self._size[1] // self.encoder.config.patch_size
                maps = rearrange(maps[:, -row_count * column_count :], "b (h w) c -> b c h w", h=row_count)
        return F.adaptive_avg_pool2d(maps, cells).flatten(2).mT

    def forward(self, features: Tensor) -> StemOutput:
        content = self.projection(FEATURE_GAIN * self.standardise(features))
        token_logits = self.head(content)[..., 0]
        return StemOutput(content, compute_log_mean_odds(token_logits), token_logits)

    def load_pretrained_state(self, path: Path) -> dict[str, Tensor]:
        if self._is_timm:
            state = _build_timm_encoder(self.settings, self._size, path).state_dict()
        else:
            state = convert_transformers_state(self.encoder, read_checkpoint_tensors(path))
        return {f"encoder.{name}": tensor for name, tensor in state.items()}


class ImageStem(CropStem, _ImageEncoderStem):
    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: ImageSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self._crop_indices = list(settings.crops or range(len(recipe.crops)))
        if not all(0 <= index < len(recipe.crops) for index in self._crop_indices):
            raise AvdetectError(f"a stem's crops must be in 0..{len(recipe.crops) - 1}, got {self._crop_indices}")
        crop_count = len(self._crop_indices)
        self.grid = (crop_count, settings.cells, settings.cells)
        side = settings.size or settings.field
        self._build_layers((side, side), crop_count * settings.cells**2, width)
        pretrained_config = self.settings.pin.config.get("pretrained_cfg", {})
        mean = torch.tensor(pretrained_config.get("mean", IMAGENET_MEAN))
        std = torch.tensor(pretrained_config.get("std", IMAGENET_STD))
        self.register_buffer("mean", 255 * mean, persistent=False)
        self.register_buffer("deviation", 255 * std, persistent=False)

    def select_crops(self, crops: Tensor) -> Tensor:
        if crops.shape[1] == 1:  # stem training passes one crop per sample
            return crops
        return crops[:, copy_to_device(self._crop_indices, crops.device)]

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        pixels = (self.crop_center(inputs["video"]) - self.mean) / self.deviation
        images = rearrange(pixels, "b s h w c -> (b s) c h w")
        if self.settings.size:
            images = F.interpolate(images, self.settings.size, mode="bilinear", antialias=True)
        cells = self._encode_cells(images, self.grid[1:])
        return rearrange(cells, "(b s) n c -> b (s n) c", b=len(pixels))

    def reshape_to_grid(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (-1, *self.grid[1:]))


class SpectrumStem(_ImageEncoderStem):
    stream = "audio"
    grid: tuple[int, int]

    def __init__(self, settings: SpectrumSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.picture = SpectrogramImage(recipe.samples, multiple=16)
        self.grid = settings.cells
        self._build_layers(self.picture.size, self.grid[0] * self.grid[1], width)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._encode_cells(self.picture(inputs["audio"]), self.grid)

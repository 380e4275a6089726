"""A vision transformer that distinguishes a live face from a printed or replayed one."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from avdetect.models.base import Batch, Network, Output
from avdetect.models.linear import use_fast_linears
from avdetect.models.pixels import NormalizePixels
from avdetect.recipes.still import StillRecipe
from avdetect.utils.backbones import IMAGENET_MEAN, IMAGENET_STD, VIT_BASE, Backbone
from avdetect.utils.errors import AvdetectError
from avdetect.utils.precision import autocast_bf16, disable_autocast, has_fast_bf16
from avdetect.utils.settings import Settings

PATCH_SIZE = 16
BASE_WIDTH = 768
BASE_DEPTH = 12
BASE_HEADS = 12
BASE_SIZE = 224
LIVE_INDEX = 0
SPOOF_INDEX = 1
PIXEL_STATISTICS = {  # mean and std, by `normalization`
    "backbone": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "imagenet": (IMAGENET_MEAN, IMAGENET_STD),
}


class VitSettings(Settings):
    pretrained: bool = True  # initialize from the first `depth` blocks of the ImageNet ViT-B/16
    normalization: Literal["backbone", "imagenet"] = "backbone"  # the published checkpoint uses imagenet
    width: int = Field(default=BASE_WIDTH, ge=8)
    depth: int = Field(default=BASE_DEPTH, ge=1)
    heads: int = Field(default=BASE_HEADS, ge=1)
    hidden: int = Field(default=512, ge=1)  # hidden size of the classifier
    dropout: float = Field(default=0.1, ge=0, lt=1)
    frozen_blocks: int = Field(default=0, ge=0)  # count of leading blocks to freeze, along with the embeddings

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.frozen_blocks > self.depth:
            raise ValueError(f"frozen_blocks ({self.frozen_blocks}) must not exceed depth ({self.depth})")
        if self.pretrained and ((self.width, self.heads) != (BASE_WIDTH, BASE_HEADS) or self.depth > BASE_DEPTH):
            raise ValueError(
                f"pretrained requires width {BASE_WIDTH}, heads {BASE_HEADS} and a depth of at most {BASE_DEPTH}, "
                f"got {self.width}, {self.heads} and {self.depth}; for another size, set pretrained to false"
            )
        return self


def _build_vit(settings: VitSettings, size: int) -> VisionTransformer:
    """Build a ViT that outputs the class token, for images with side length `size`."""
    # timm's initialization takes seconds, and pretrained weights usually overwrite it.
    vit = VisionTransformer(
        size,
        PATCH_SIZE,
        num_classes=0,
        weight_init="skip",
        embed_dim=settings.width,
        depth=settings.depth,
        num_heads=settings.heads,
    )
    assert vit.cls_token is not None and vit.pos_embed is not None
    nn.init.zeros_(vit.cls_token)
    nn.init.normal_(vit.pos_embed, std=0.02)
    use_fast_linears(vit)
    if settings.frozen_blocks:
        for component in (vit.cls_token, vit.pos_embed, vit.patch_embed, vit.blocks[: settings.frozen_blocks]):
            component.requires_grad_(False)
    return vit


class VitSpoof(Network):
    streams = ("image",)
    settings_type = VitSettings
    recipe_type = StillRecipe
    detects = "print and replay attacks on a face camera, not deepfakes"
    cpu_batch = 4
    gpu_batch = 128

    def __init__(self, settings: VitSettings, recipe: StillRecipe) -> None:
        super().__init__(settings, recipe)
        if recipe.size % PATCH_SIZE:
            raise AvdetectError(f"recipe.size must be a multiple of {PATCH_SIZE} for the ViT, got {recipe.size}")
        self.normalise = NormalizePixels(*PIXEL_STATISTICS[settings.normalization])
        self.vit = _build_vit(settings, recipe.size)
        self.classifier = nn.Sequential(
            nn.LayerNorm(settings.width),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.width, settings.hidden),
            nn.GELU(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.hidden, 2),
        )
        self._fast = False

    def forward(self, batch: Batch) -> Output:
        pixels = self.normalise(batch.inputs["image"])
        with autocast_bf16(pixels.device, self._fast):
            features = self.vit(pixels).float()
        with disable_autocast(pixels.device):
            class_logits = self.classifier(features)
        return Output((class_logits[:, SPOOF_INDEX] - class_logits[:, LIVE_INDEX])[:, None], {"features": features})

    def backbones(self) -> list[Backbone]:
        return [VIT_BASE] if self.settings.pretrained else []

    def pretrained_state(self, files: dict[Backbone, Path]) -> dict[str, Tensor]:
        if not self.settings.pretrained:
            return {}
        state = load_file(files[VIT_BASE])
        if self.recipe.size != BASE_SIZE:
            state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], [self.recipe.size // PATCH_SIZE] * 2)
        return {f"vit.{name}": state[name] for name in self.vit.state_dict()}

    def is_pretrained(self, parameter: str) -> bool:
        return self.settings.pretrained and parameter.startswith("vit.")

    def optimise(self, fast: bool) -> None:
        self._fast = fast and has_fast_bf16(self.normalise.scale.device)

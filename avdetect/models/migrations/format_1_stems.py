"""The stems that only models migrated from format 1 use."""

from pathlib import Path
from typing import Literal

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.recipes.talking import TalkingRecipe
from avdetect.tokenizers.base import FEATURE_GAIN, Stem, StemOutput, StemSettings
from avdetect.tokenizers.landmarks import BandEnergy, LandmarkSettings, LandmarkStem
from avdetect.tokenizers.spectrogram import SpectrogramImage
from avdetect.tokenizers.speech import SpeechSettings, SpeechStem
from avdetect.tokenizers.standardize import Standardize
from avdetect.tokenizers.tubelets import TubeletSettings, TubeletStem
from avdetect.utils.backbones import DINOV2_SMALL, Backbone, read_tensors
from avdetect.utils.precision import disable_autocast

MOTION_GAIN = 0.1

# Landmark indices in MediaPipe's face mesh.
RIGID_LANDMARKS = [6, 168, 197, 33, 263]  # nose bridge and eye corners
# Nose, chin, sides, forehead, mouth corners, brows and cheek.
MOVING_LANDMARKS = [1, 152, 234, 454, 10, 61, 291, 105, 334, 50]
# The ends of four segments: lip opening, eyelid opening, mouth width and eye distance.
SEGMENT_STARTS = [13, 159, 61, 33]
SEGMENT_ENDS = [14, 145, 291, 263]


def resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """Interpolate `positions`, the position embedding of a square grid of patches, to `grid`."""
    square = rearrange(positions, "(h w) d -> 1 d h w", h=round(len(positions) ** 0.5))
    return rearrange(F.interpolate(square, grid, mode="bicubic", antialias=True), "1 d h w -> (h w) d")


def read_dinov2_embedding(path: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return DINOv2's patch kernel, its bias, its class token plus position, and the patches' position embedding."""
    state = read_tensors(path)
    positions = state["pos_embed"][0]
    class_token = state["cls_token"][0] + positions[:1]
    return state["patch_embed.proj.weight"], state["patch_embed.proj.bias"], class_token, positions[1:]


class Dinov2TubeletSettings(TubeletSettings):
    kind: Literal["tubelets-dinov2"]  # type: ignore[assignment]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "Dinov2TubeletStem":
        return Dinov2TubeletStem(self, recipe, width)


class Dinov2TubeletStem(TubeletStem):
    """DINOv2-S's frozen patch kernel on tubelets, for a transformer initialized from DINOv2-S.

    Each slice begins with a class token, without which DINOv2's features collapse. A second kernel learns from the
    differences between frames, so that the first can stay frozen.
    """

    def __init__(self, settings: Dinov2TubeletSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe, width)
        self.class_tokens = nn.Parameter(torch.zeros(1, width))
        self.requires_grad_(False)
        self.motion = nn.Parameter(torch.zeros(width, (settings.tubelet - 1) * settings.patch**2 * 3))
        self.time = nn.Parameter(torch.zeros_like(self.time))

    def forward(self, features: Tensor) -> StemOutput:
        tubelets = (features - self.mean) / self.deviation
        differences = tubelets.unflatten(-1, (self.settings.tubelet, -1)).diff(dim=-2).flatten(-2)
        content = self.projection(tubelets) + MOTION_GAIN * F.linear(differences, self.motion)
        class_tokens = self.class_tokens.expand(*content.shape[:2], -1, -1)
        return StemOutput(torch.cat([class_tokens, content], dim=2).flatten(1, 2))

    def add_positions(self, content: Tensor) -> Tensor:
        return content + (F.pad(self.space, (0, 0, 1, 0)) + self.time).flatten(0, 1)

    def reshape_to_grid(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self.grid[0], -1))[..., 1:].unflatten(2, self.grid[1:])

    def get_backbone(self) -> Backbone:
        return DINOV2_SMALL

    def load_pretrained_state(self, path: Path) -> dict[str, Tensor]:
        """Apply the kernel to the tubelet's central frame only, because averaging frames would blur a moving face."""
        kernel, bias, class_token, positions = read_dinov2_embedding(path)
        weight = torch.zeros(len(kernel), self.settings.tubelet, self.settings.patch, self.settings.patch, 3)
        weight[:, self.settings.tubelet // 2] = kernel.permute(0, 2, 3, 1)
        state = {"projection.weight": weight.flatten(1), "projection.bias": bias, "class_tokens": class_token}
        return state | {"space": resize_positions(positions, self.grid[1:])}


class Dinov2SpectrogramSettings(StemSettings):
    kind: Literal["spectrogram-dinov2"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "Dinov2SpectrogramStem":
        return Dinov2SpectrogramStem(self, recipe, width)


class Dinov2SpectrogramStem(Stem):
    """DINOv2-S's frozen patch kernel on a spectrogram image, for a transformer initialized from DINOv2-S."""

    PATCH_SIZE = 14
    stream = "audio"
    grid: tuple[int, int]

    def __init__(self, settings: Dinov2SpectrogramSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.picture = SpectrogramImage(recipe.samples, self.PATCH_SIZE)
        self.grid = (self.picture.size[0] // self.PATCH_SIZE, self.picture.size[1] // self.PATCH_SIZE)
        self.projection = nn.Linear(3 * self.PATCH_SIZE**2, width).requires_grad_(False)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.space = nn.Parameter(torch.zeros(self.grid[0] * self.grid[1], width), requires_grad=False)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        pattern = "b c (f p) (t q) -> b (f t) (c p q)"
        return rearrange(self.picture(inputs["audio"]), pattern, p=self.PATCH_SIZE, q=self.PATCH_SIZE)

    def forward(self, features: Tensor) -> StemOutput:
        return StemOutput(torch.cat([self.class_token.expand(len(features), -1, -1), self.projection(features)], dim=1))

    def add_positions(self, content: Tensor) -> Tensor:
        return content + F.pad(self.space, (0, 0, 1, 0))

    def reshape_to_grid(self, values: Tensor) -> Tensor:
        return values[:, 1:].unflatten(1, self.grid)

    def get_backbone(self) -> Backbone:
        return DINOV2_SMALL

    def load_pretrained_state(self, path: Path) -> dict[str, Tensor]:
        kernel, bias, class_token, positions = read_dinov2_embedding(path)
        state = {"projection.weight": kernel.flatten(1), "projection.bias": bias, "class_token": class_token[None]}
        return state | {"space": resize_positions(positions, self.grid)}


class LateMergeSpeechSettings(SpeechSettings):
    kind: Literal["speech-late-merge"]  # type: ignore[assignment]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "LateMergeSpeechStem":
        return LateMergeSpeechStem(self, recipe, width)


class LateMergeSpeechStem(SpeechStem):
    """A speech stem that averages each token's two states after the projection, and not before it."""

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.compute_states(inputs["audio"])

    def forward(self, features: Tensor) -> StemOutput:
        output = super().forward(features)
        if output.content is None:
            return output
        return StemOutput(self.merge_state_pairs(output.content), output.logit)


class LandmarkHeadSettings(LandmarkSettings):
    kind: Literal["landmark-frames-with-head"]  # type: ignore[assignment]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "LandmarkHeadStem":
        return LandmarkHeadStem(self, recipe, width)


class LandmarkHeadStem(LandmarkStem):
    """A landmark stem with an auxiliary head, which reads the energy of the points' motion by frequency."""

    has_head = True

    def __init__(self, settings: LandmarkHeadSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe, width)
        self.energy = BandEnergy(recipe.frames)
        feature_count = len(self.energy.bands) * 3 * (1 + len(MOVING_LANDMARKS) + len(SEGMENT_STARTS))
        self.standardise = Standardize(feature_count)
        self.head = nn.Linear(feature_count, 1)

    def forward(self, features: Tensor) -> StemOutput:
        return StemOutput(super().forward(features).content, self._compute_logit(features))

    def _compute_logit(self, motion: Tensor) -> Tensor:
        with disable_autocast(motion.device):
            head_motion = motion[:, :, RIGID_LANDMARKS].mean(dim=2, keepdim=True)
            relative_motion = motion[:, :, MOVING_LANDMARKS] - head_motion
            segment_motion = motion[:, :, SEGMENT_STARTS] - motion[:, :, SEGMENT_ENDS]
            signals = torch.cat([head_motion, relative_motion, segment_motion], dim=2).flatten(2)
            energies = (self.energy(signals) + 1e-7).log().flatten(1)
            return self.head(FEATURE_GAIN * self.standardise(energies))[:, 0]


Format1Stem = Dinov2TubeletSettings | Dinov2SpectrogramSettings | LateMergeSpeechSettings | LandmarkHeadSettings

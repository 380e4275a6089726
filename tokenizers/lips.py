"""Stems that encode lip motion at the full frame rate, for the hash codes that match lips to speech."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.faces.mesh import MOUTH_SIZE
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import AvdetectError
from avdetect.utils.precision import disable_autocast

from .base import Stem, StemOutput, StemSettings, create_position_embedding
from .movement import remove_head_pose, select_landmarks

# Landmark indices in MediaPipe's face mesh.
OUTER_LIPS = [61, 185, 40, 39, 37, 0, 267, 269, 270, 409, 291, 375, 321, 405, 314, 17, 84, 181, 91, 146]
INNER_LIPS = [78, 191, 80, 81, 82, 13, 312, 311, 310, 415, 308, 324, 318, 402, 317, 14, 87, 178, 88, 95]
JAW = [152, 148, 377, 176, 400, 175, 199, 200]
MOUTH_LANDMARKS = OUTER_LIPS + INNER_LIPS + JAW

MIN_MOTION = 5e-4  # in head coordinates; smaller motion is landmark jitter
MIN_CONTRAST = 2.0  # in 8-bit levels; smaller changes are sensor noise
MAX_SHIFT = 4  # largest random translation of the mouth images in training, in pixels


class MouthSettings(StemSettings):
    kind: Literal["mouth"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "MouthStem":
        return MouthStem(self, recipe, width)


class LipsSettings(StemSettings):
    kind: Literal["lips"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "LipsStem":
        return LipsStem(self, recipe, width)


def _normalize_motion(signal: Tensor, noise_floor: float) -> Tensor:
    """Subtract the temporal mean of `signal`, [rows, frames, ...], and divide by the RMS plus `noise_floor`.

    The temporal mean carries the person's identity.
    """
    motion = signal - signal.mean(dim=1, keepdim=True)
    rms = motion.square().mean(dim=tuple(range(1, motion.dim())), keepdim=True).sqrt()
    return motion / (rms + noise_floor)


class TemporalConv(nn.Module):
    """Two residual convolutions along the time axis of [rows, frames, width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.GELU(), nn.Dropout(0.1), nn.Conv1d(width, width, 3, padding=1)) for _ in range(2)
        )

    def forward(self, steps: Tensor) -> Tensor:
        x = steps.mT
        for layer in self.layers:
            x = x + layer(x)
        return x.mT


class LipsStem(Stem):
    """Encodes the lip and jaw landmarks, with the head pose removed."""

    stream = "landmarks"
    per_step = True

    def __init__(self, settings: LipsSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.projection = nn.Linear(3 * len(MOUTH_LANDMARKS), width)
        self.over_time = TemporalConv(width)
        self.positions = create_position_embedding(recipe.frames, width)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        with disable_autocast(inputs["landmarks"].device):
            points, _ = remove_head_pose(inputs["landmarks"])
            return _normalize_motion(select_landmarks(points, MOUTH_LANDMARKS).flatten(2), MIN_MOTION)

    def forward(self, features: Tensor) -> StemOutput:
        return StemOutput(self.over_time(self.projection(features)))


class MouthStem(Stem):
    """Encodes tubelets of three consecutive grayscale mouth images with a small CNN."""

    stream = "video"
    per_step = True

    def __init__(self, settings: MouthSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        if not recipe.mouth:
            raise AvdetectError("a stem of kind mouth requires recipe.mouth=true")
        layers: list[nn.Module] = []
        for in_channels, out_channels, kernel_size, stride in ((3, 32, 6, 4), (32, 48, 3, 2), (48, 64, 3, 2)):
            conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1)
            layers += [conv, nn.GroupNorm(1, out_channels), nn.GELU()]
        self.cnn = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (MOUTH_SIZE // 16) ** 2, width))
        self.over_time = TemporalConv(width)
        self.positions = create_position_embedding(recipe.frames, width)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["mouth"]

    def forward(self, features: Tensor) -> StemOutput:
        images = _normalize_motion(features.float(), MIN_CONTRAST)
        if self.training:  # augment here, because cached features are the same in every epoch
            left, top, flip_draw = torch.randint(2 * MAX_SHIFT + 1, (3,)).tolist()
            images = F.pad(images, (MAX_SHIFT,) * 4)[..., top : top + MOUTH_SIZE, left : left + MOUTH_SIZE]
            if flip_draw % 2:
                images = images.flip(-1)
        padded = torch.cat([images[:, :1], images, images[:, -1:]], dim=1)
        neighbors = torch.stack([padded[:, :-2], images, padded[:, 2:]], dim=-1)  # channels-last convolves faster
        tubelets = neighbors.flatten(0, 1).movedim(-1, 1)
        steps = self.cnn(tubelets).unflatten(0, features.shape[:2])
        return StemOutput(self.over_time(steps))

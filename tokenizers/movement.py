"""A stem that summarizes head motion, and the motion of each face region relative to the head."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.indexing import copy_to_device
from avdetect.utils.precision import disable_autocast

from .base import FEATURE_GAIN, Stem, StemOutput, StemSettings, create_position_embedding
from .landmarks import BandEnergy
from .standardize import Standardize

# Landmark indices in MediaPipe's face mesh.
LEFT = [33, 133, 234, 127, 116, 67]
RIGHT = [263, 362, 454, 356, 345, 297]
TOP = [10, 151, 109, 338, 67, 297]
BOTTOM = [5, 195, 116, 345, 234, 454]
SKULL = sorted({*LEFT, *RIGHT, *TOP, *BOTTOM, 6, 8, 9, 168, 197})
REGIONS = {
    "upper lip": [13, 82, 312, 0],
    "lower lip": [14, 87, 317, 17],
    "mouth corners": [61, 291, 78, 308],
    "chin": [152, 148, 377, 175],
    "jaw": [172, 397, 136, 365],
    "sides": [234, 454, 93, 323],
    "cheeks": [50, 280, 205, 425],
    "nose": [1, 4, 98, 327],
    "upper lids": [159, 386, 158, 385],
    "lower lids": [145, 374, 153, 380],
    "eye corners": [33, 133, 263, 362],
    "brows": [105, 334, 107, 336],
    "forehead": [10, 109, 338, 151],
}
# Pairs of landmarks whose distance is tracked. The left and right pairs mirror each other.
LIP_PAIRS = [(13, 14), (61, 291), (0, 17), (0, 2), (17, 152), (0, 13), (14, 17)]
DISTANCE_PAIRS = [*LIP_PAIRS, (1, 152), (234, 454), (172, 397), (98, 327), (133, 362)]
LEFT_PAIRS = [(159, 145), (105, 33), (61, 133)]
RIGHT_PAIRS = [(386, 374), (334, 263), (291, 362)]

SIGNAL_COUNT = 6 + len(DISTANCE_PAIRS) + 2 * len(LEFT_PAIRS)
ENERGY_FLOOR = 1e-8


def select_landmarks(points: Tensor, indices: Sequence[Any]) -> Tensor:
    """Index the landmark axis of `points`, [batch, frames, landmarks, 3], with the possibly nested `indices`."""
    return points[:, :, copy_to_device(indices, points.device)]


def remove_head_pose(landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """Return `landmarks` in head coordinates, and the pose (position, log size, rotation) as [batch, frames, 6]."""
    skull = select_landmarks(landmarks, SKULL)
    center = skull.mean(dim=2, keepdim=True)
    size = (skull - center).square().mean(dim=(2, 3), keepdim=True).sqrt().clamp(min=1e-6)
    points = 0.1 * (landmarks - center) / size
    x_axis = F.normalize((select_landmarks(points, RIGHT) - select_landmarks(points, LEFT)).sum(dim=2), dim=-1)
    downward = (select_landmarks(points, BOTTOM) - select_landmarks(points, TOP)).sum(dim=2)
    z_axis = F.normalize(x_axis.cross(downward, dim=-1), dim=-1)
    axes = torch.stack([x_axis, z_axis.cross(x_axis, dim=-1), z_axis], dim=-1)
    relative_axes = axes.mean(dim=1, keepdim=True).mT @ axes
    rotation = torch.cat([relative_axes[..., 0, 1:], relative_axes[..., 1, 2:]], dim=-1)  # the upper triangle
    pose = torch.cat([center[:, :, 0, :2], 0.3 * size[:, :, 0].log(), 0.3 * rotation], dim=-1)
    return points @ axes, pose


def _compute_distances(points: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
    return select_landmarks(points, pairs).diff(dim=3)[:, :, :, 0].norm(dim=-1)


def _compute_skewness(series: Tensor) -> Tensor:
    centered = series - series.mean(dim=1, keepdim=True)
    return centered.pow(3).mean(dim=1) / (centered.square().mean(dim=1) + ENERGY_FLOOR) ** 1.5


class MovementSettings(StemSettings):
    kind: Literal["movement"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "MovementStem":
        return MovementStem(self, recipe, width)


class MovementStem(Stem):
    """Outputs one token of motion statistics: energy by frequency band, velocity, acceleration and skewness."""

    stream = "landmarks"
    has_head = True

    def __init__(self, settings: MovementSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.energy = BandEnergy(recipe.frames)
        feature_count = len(self.energy.bands) * (SIGNAL_COUNT + 3 * len(REGIONS)) + 6 * SIGNAL_COUNT
        self.standardise = Standardize(feature_count)
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(feature_count, 1)
        if settings.tokens:
            self.projection = nn.Linear(feature_count, width)
            self.positions = create_position_embedding(1, width)

    def compute_motion_features(self, landmarks: Tensor) -> Tensor:
        points, pose = remove_head_pose(landmarks)
        left = _compute_distances(points, LEFT_PAIRS)
        right = _compute_distances(points, RIGHT_PAIRS)
        signals = torch.cat([pose, _compute_distances(points, DISTANCE_PAIRS), left + right, left - right], dim=-1)

        region_points = select_landmarks(points, [*REGIONS.values()])
        region_energy = self.energy(region_points.movedim(3, 0).flatten(3)).mean(dim=0)
        magnitudes = [region_energy.flatten(1) + ENERGY_FLOOR, self.energy(signals).flatten(1) + ENERGY_FLOOR]
        for derivative in (signals.diff(dim=1).abs(), signals.diff(2, dim=1).abs()):
            magnitudes.append(derivative.mean(dim=1) + ENERGY_FLOOR**0.5)
            magnitudes.append(derivative.amax(dim=1) + ENERGY_FLOOR**0.5)
        log_magnitudes = torch.cat(magnitudes, dim=1).log()
        return torch.cat([log_magnitudes, _compute_skewness(signals), _compute_skewness(signals.diff(dim=1))], dim=1)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        with disable_autocast(inputs["landmarks"].device):
            return self.compute_motion_features(inputs["landmarks"])

    def forward(self, features: Tensor) -> StemOutput:
        features = self.dropout(FEATURE_GAIN * self.standardise(features))
        content = self.projection(features)[:, None] if self.settings.tokens else None
        return StemOutput(content, self.head(features)[:, 0])

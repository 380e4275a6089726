"""A stem that measures how facial texture changes between frames, after motion compensation.

Skin that is generated independently in each frame changes too much, and skin that is warped from a photograph changes
too little. The learned layers receive no pixels, only the magnitudes of detail and change in coarse cells.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.media.frame import LUMA_WEIGHTS
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import AvdetectError
from avdetect.utils.indexing import copy_to_device
from avdetect.utils.precision import disable_autocast

from .base import Stem, StemOutput, StemSettings, create_position_embedding
from .flow import (
    PYRAMID_LEVELS,
    blur_images,
    build_pyramid,
    compute_laplacian_bands,
    estimate_flow,
    upsample_2x,
    warp_images,
)
from .standardize import Whiten

TRIPLET_SIZE = 3  # consecutive frames
GRID_SIZE = 14  # cells per side of a crop
CROP_SIZE = GRID_SIZE << PYRAMID_LEVELS
# Per cell: the brightness change, the detail of four images, and the deformation of three flow fields.
FEATURE_COUNT = 1 + 4 * 2 * PYRAMID_LEVELS + 3 * 8

# Boxes are (top, bottom, left, right), in cells.
FACE_BOX = (2, 12, 3, 11)
HEAD_BOX = (2, 13, 3, 11)
INNER_BOX = (1, 13, 1, 13)
FULL_BOX = (0, GRID_SIZE, 0, GRID_SIZE)
REGION_BOXES = {
    "mouth": (9, 11, 5, 9),
    "eyes": (4, 6, 3, 11),
    "cheeks": (6, 9, 3, 11),
    "brow": (2, 4, 4, 10),
    "chin": (11, 13, 4, 10),
}


def _build_box_mask(top: int, bottom: int, left: int, right: int) -> Tensor:
    box = torch.ones(bottom - top, right - left)
    return F.pad(box, (left, GRID_SIZE - right, top, GRID_SIZE - bottom)).flatten()


def _pool_cells(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, maps.shape[-1] // GRID_SIZE)


def _crop_center(maps: Tensor) -> Tensor:
    quarter = maps.shape[-1] // 4
    return maps[..., quarter:-quarter, quarter:-quarter]


def _compute_detail_maps(images: Tensor) -> list[Tensor]:
    """Return each Laplacian band's mean magnitude and RMS per cell. Their ratio separates sparse edges from noise."""
    maps = []
    for band in compute_laplacian_bands(build_pyramid(images)):
        maps.append(_pool_cells(band.abs()))
        maps.append(_pool_cells(band.square()).sqrt())
    return maps


def _compute_deformation_maps(flows: Tensor) -> list[Tensor]:
    """Return, per cell, the magnitude of `flows`, their residuals at four smoothing scales, and their strains."""
    quarter_size = blur_images(blur_images(flows, 2), 2)
    eighth_size = blur_images(quarter_size, 2)
    smoothed_flows = [
        blur_images(flows),
        upsample_2x(upsample_2x(quarter_size)),
        upsample_2x(upsample_2x(upsample_2x(eighth_size))),
        _crop_center(flows).mean(dim=(2, 3), keepdim=True),
    ]
    fields = [flows, *(flows - smoothed for smoothed in smoothed_flows)]
    magnitudes = [field[:, ::2].hypot(field[:, 1::2]) for field in fields]
    gradient_y, gradient_x = torch.gradient(flows, spacing=0.1, dim=(2, 3))
    shear = gradient_y[:, ::2] + gradient_x[:, 1::2]
    strains = [gradient_x[:, ::2].abs(), gradient_y[:, 1::2].abs(), shear.abs()]
    return [_pool_cells(values) for values in magnitudes + strains]


def _stack_references(triplets: Tensor) -> Tensor:
    """For each of the `triplets`, stack its first frame, its last frame, and the previous triplet's middle frame."""
    distant = triplets[:, :, 1].roll(1, 1)
    return torch.stack([triplets[:, :, 0], triplets[:, :, 2], distant], dim=2).flatten(0, 1)


def compute_texture_features(crops: Tensor) -> Tensor:
    """Map uint8 `crops`, [batch, frames, side, side, 3], to log magnitudes, [batch, triplets, cells, FEATURE_COUNT].

    Each triplet's middle frame is compared with its two neighbors, and with the middle frame of another triplet.
    """
    gray = crops.float() @ copy_to_device(LUMA_WEIGHTS, crops.device).float()
    gray *= 100 / (_crop_center(gray).mean(dim=(1, 2, 3), keepdim=True) + 10)
    levels = [level.unflatten(1, (-1, TRIPLET_SIZE)) for level in build_pyramid(gray)]
    middles = [level[:, :, 1].flatten(0, 1)[:, None] for level in levels]
    references = [_stack_references(level) for level in levels]

    sources = [level.flatten(0, 1)[:, None] for level in references]
    targets = [level.repeat_interleave(3, dim=0) for level in middles]
    flow = estimate_flow(targets, sources)
    warped = warp_images(sources[0], 2 * upsample_2x(flow), "bicubic").view_as(references[0])
    previous, following, distant = warped.split(1, dim=1)
    backward_flow, forward_flow, distant_flow = flow.unflatten(0, (-1, 3)).unbind(dim=1)

    middle = middles[0]
    residuals = [middle - (previous + following) / 2, middle - distant, middle - references[0][:, 1:2]]
    images = torch.cat([middle, *residuals], dim=1)
    flows = torch.cat([(forward_flow - backward_flow) / 2, forward_flow + backward_flow, distant_flow], dim=1)
    brightness_change = _pool_cells((middle - distant).abs())
    magnitudes = torch.cat([brightness_change, *_compute_detail_maps(images), *_compute_deformation_maps(flows)], dim=1)
    return (magnitudes + 0.01).log().flatten(2).mT.unflatten(0, (len(crops), -1))


class TextureSettings(StemSettings):
    kind: Literal["texture"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "TextureStem":
        return TextureStem(self, recipe, width)


class TextureStem(Stem):
    """Encodes each cell together with the face's mean features, and outputs one token per region and triplet."""

    HIDDEN_WIDTH = 48
    OUTPUT_WIDTH = 24
    stream = "video"
    has_head = True
    lr_scale = 3.0
    face: Tensor
    regions: Tensor

    def __init__(self, settings: TextureSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        triplet_count, remainder = divmod(len(recipe.crops), TRIPLET_SIZE)
        if recipe.size != CROP_SIZE or remainder or triplet_count < 2:
            raise AvdetectError(
                f"a stem of kind texture requires recipe.size={CROP_SIZE} and recipe.crop_frames in two or more runs "
                f"of {TRIPLET_SIZE}, got size {recipe.size} and {len(recipe.crops)} crops"
            )
        region_masks = [_build_box_mask(*box) for box in REGION_BOXES.values()]
        inner_ring = _build_box_mask(*INNER_BOX) - _build_box_mask(*HEAD_BOX)
        outer_ring = _build_box_mask(*FULL_BOX) - _build_box_mask(*INNER_BOX)
        regions = torch.stack([*region_masks, inner_ring, outer_ring])
        self.register_buffer("face", F.normalize(_build_box_mask(*FACE_BOX)[None], p=1), persistent=False)
        self.register_buffer("regions", F.normalize(regions, p=1), persistent=False)

        region_width = self.OUTPUT_WIDTH + FEATURE_COUNT
        self.whiten = Whiten(FEATURE_COUNT)
        self.cell = nn.Linear(FEATURE_COUNT, self.HIDDEN_WIDTH)
        self.context = nn.Linear(FEATURE_COUNT, self.HIDDEN_WIDTH, bias=False)
        self.place = nn.Parameter(torch.zeros(len(regions), self.HIDDEN_WIDTH))  # the region embedding
        self.findings = nn.Linear(self.HIDDEN_WIDTH, self.OUTPUT_WIDTH)  # the second layer of the per-cell MLP
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(len(regions) * region_width, 1))
        if settings.tokens:
            self.projection = nn.Linear(region_width, width)
            self.positions = create_position_embedding(triplet_count * len(regions), width)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        crops = inputs["video"]
        with disable_autocast(crops.device):
            # Some torch releases have no bicubic `grid_sample` on MPS.
            return compute_texture_features(crops.cpu() if crops.is_mps else crops).to(crops.device)

    def forward(self, features: Tensor) -> StemOutput:
        with disable_autocast(features.device):
            cells = self.whiten(features)
            hidden = self.cell(cells) + self.context(self.face @ cells) + self.regions.sign().T @ self.place
            cell_outputs = F.gelu(self.findings(F.gelu(hidden)))
            region_features = self.regions @ torch.cat([cell_outputs, 0.3 * cells], dim=-1)
            content = self.projection(region_features).flatten(1, 2) if self.settings.tokens else None
            return StemOutput(content, self.head(region_features.flatten(2)).mean(dim=(1, 2)))

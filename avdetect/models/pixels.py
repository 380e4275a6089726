"""Normalization of uint8 pixels."""

import torch
from torch import Tensor, nn

from avdetect.utils.backbones import IMAGENET_MEAN, IMAGENET_STD


class NormalizePixels(nn.Module):
    """Maps uint8 [n, height, width, 3] to normalized float32 [n, 3, height, width] in channels-last memory format."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        # Process full image rows, because broadcasting over three channels does not vectorize.
        width = pixels.shape[2]
        rows = torch.addcmul(self.shift.repeat(width), pixels.flatten(2).float(), self.scale.repeat(width))
        return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)

"""Adaptive average pooling that also runs on MPS and in ONNX."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _compute_cell_weights(length: int, cell_count: int, reference: Tensor) -> Tensor:
    """Return the averaging matrix, [cell_count, length], with the device and dtype of `reference`.

    A cell covers every position that it overlaps, as in torch's adaptive pooling.
    """
    cells = torch.arange(cell_count, device=reference.device)[:, None]
    positions = torch.arange(length, device=reference.device)
    overlaps = ((positions + 1) * cell_count > cells * length) & (positions * cell_count < (cells + 1) * length)
    return (overlaps / overlaps.sum(1, keepdim=True)).to(reference.dtype)


def pool_to_grid(maps: Tensor, side: int) -> Tensor:
    """Return `adaptive_avg_pool2d(maps, side)`, which MPS and ONNX support only for sizes divisible by `side`."""
    height, width = maps.shape[2:]
    if height % side == width % side == 0:
        return F.avg_pool2d(maps, (height // side, width // side))
    row_weights = _compute_cell_weights(height, side, maps)
    column_weights = _compute_cell_weights(width, side, maps)
    weights = (row_weights[:, None, :, None] * column_weights[:, None]).reshape(side**2, height * width)
    return (weights @ maps.flatten(2).mT).mT.unflatten(2, (side, side))


class GridPool(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        return pool_to_grid(maps, self.side)

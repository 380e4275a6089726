"""Per-channel standardization, with statistics that are fitted once before training and then frozen."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """Centers and scales pretrained features, whose large constant offsets would slow a new layer's training."""

    mean: Tensor
    scale: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))
        self.is_fitting = False

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fitting:
            self._fit_statistics(x.flatten(0, -2))
        return self._apply_scale(x - self.mean)

    def _fit_statistics(self, rows: Tensor) -> None:
        if len(rows) < 2:
            return
        rows = rows.float()
        std = rows.std(dim=0)
        self.mean.copy_(rows.mean(dim=0))
        self.scale.copy_(std + 0.1 * std.mean() + 1e-3)

    def _apply_scale(self, centered: Tensor) -> Tensor:
        return centered / self.scale


class Whiten(Standardize):
    """Also decorrelates the channels, so that a small difference between two correlated ones is learned quickly."""

    VARIANCE_FLOOR = 0.01  # added to every eigenvalue of the covariance

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.scale = torch.eye(channels)

    def _fit_statistics(self, rows: Tensor) -> None:
        if len(rows) < 2:
            return
        rows = rows.cpu().double()  # MPS has no float64
        eigenvalues, eigenvectors = torch.linalg.eigh(rows.T.cov())
        self.mean.copy_(rows.mean(dim=0))
        self.scale.copy_(eigenvectors * (eigenvalues + self.VARIANCE_FLOOR).rsqrt() @ eigenvectors.T)

    def _apply_scale(self, centered: Tensor) -> Tensor:
        return centered @ self.scale


@contextmanager
def enable_fitting(network: nn.Module) -> Iterator[None]:
    """Within this context, a forward pass fits every `Standardize` layer of `network` to that layer's input."""
    layers = [module for module in network.modules() if isinstance(module, Standardize)]
    for layer in layers:
        layer.is_fitting = True
    with torch.no_grad():
        yield
    for layer in layers:
        layer.is_fitting = False

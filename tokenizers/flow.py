"""Image pyramids and dense optical flow in torch. Images are square float tensors, [n, channels, side, side]."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

PYRAMID_LEVELS = 4
# Per level, coarsest first: the iteration count, and the damping that is added to the gradient energy.
FLOW_SCHEDULE = (3, 0.3), (3, 0.3), (2, 0.3), (1, 1.0)
MAX_STEP = 1.5  # pixels per iteration


@cache
def _build_gaussian_matrix(side: int, stride: int, device: torch.device) -> Tensor:
    centers = torch.arange(side // stride) * stride + (stride - 1) / 2
    sigma = 1.1 if stride == 2 else 1.5
    weights = torch.exp(-((torch.arange(side) - centers[:, None]) / sigma).square() / 2)
    return F.normalize(F.threshold(weights, 1e-4, 0), p=1).to(device)


def blur_images(images: Tensor, stride: int = 1) -> Tensor:
    """Apply a Gaussian blur as one matrix product per axis. A `stride` of 2 halves the resolution."""
    weights = _build_gaussian_matrix(images.shape[-1], stride, images.device)
    return weights @ (images @ weights.T)


def upsample_2x(images: Tensor) -> Tensor:
    return F.interpolate(images, scale_factor=2, mode="bilinear")


def build_pyramid(images: Tensor) -> list[Tensor]:
    """Return the Gaussian pyramid of `images`, finest level first."""
    levels = [images]
    for _ in range(PYRAMID_LEVELS):
        levels.append(blur_images(levels[-1], 2))
    return levels


def compute_laplacian_bands(levels: list[Tensor]) -> list[Tensor]:
    """Return the difference between each of the pyramid's `levels` and the upsampled next level."""
    return [fine - upsample_2x(coarse) for fine, coarse in pairwise(levels)]


def warp_images(images: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `images` at each pixel's position plus its `flow`, which is (right, down) in pixels."""
    side = images.shape[-1]
    axis = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    base_grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    grid = torch.add(base_grid, flow, alpha=2 / side)
    return F.grid_sample(images, grid.movedim(1, -1), mode, "border", align_corners=False)


def estimate_flow(targets: list[Tensor], sources: list[Tensor]) -> Tensor:
    """Estimate the half-resolution flow that warps `sources` onto `targets`, by coarse-to-fine Lucas–Kanade.

    Both arguments are pyramids of grayscale images.
    """
    side = targets[-1].shape[-1] // 2
    flow = targets[0].new_zeros(len(targets[0]), 2, side, side)
    for target, source, (iteration_count, damping) in zip(targets[:0:-1], sources[:0:-1], FLOW_SCHEDULE, strict=True):
        flow = 2 * upsample_2x(flow)
        gradient = torch.cat(torch.gradient(target, dim=(3, 2)), dim=1)
        # The entries of each pixel's 2×2 structure tensor.
        diagonal = blur_images(gradient.square()) + damping
        off_diagonal = blur_images(gradient[:, :1] * gradient[:, 1:])
        determinant = diagonal[:, :1] * diagonal[:, 1:] - off_diagonal.square()
        for _ in range(iteration_count):
            residual = blur_images(gradient * (target - warp_images(source, flow)))
            step = (diagonal.flip(1) * residual - off_diagonal * residual.flip(1)) / determinant
            flow = blur_images(flow + step.clamp(-MAX_STEP, MAX_STEP))
    return flow

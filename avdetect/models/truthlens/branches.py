"""TruthLens's three branches, which encode an image's pixels, spectra and noise residual."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.models.linear import Linear
from avdetect.models.pooling import GridPool
from avdetect.utils.precision import disable_autocast

BRANCH_WIDTHS = {"spatial": 512, "frequency": 512, "noise": 256}  # embedding sizes
PHASE_FLOOR = 0.01  # the phase of a smaller coefficient is mostly rounding error, so it is attenuated


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, relu: bool = True
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True) if relu else nn.Identity())


class ResidualBlock(nn.Module):
    """A residual block that halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _build_conv(in_channels, out_channels, stride=2), _build_conv(out_channels, out_channels, relu=False)
        )
        self.skip = _build_conv(in_channels, out_channels, kernel_size=1, stride=2, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def _build_downsampling(*channels: int) -> list[nn.Module]:
    """Return one convolution with stride 2 for each consecutive pair of `channels`."""
    return [_build_conv(in_channels, out_channels, stride=2) for in_channels, out_channels in pairwise(channels)]


def _append_pooling(layers: list[nn.Module], grid_size: int = 1) -> nn.Sequential:
    return nn.Sequential(*layers, GridPool(grid_size), nn.Flatten())


def _build_embedding(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(Linear(in_features, out_features), nn.LayerNorm(out_features), nn.ReLU())


class FrequencyBranch(nn.Module):
    dct: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        indices = torch.arange(size, dtype=torch.float64)
        basis = F.normalize(torch.cos(math.pi * indices[:, None] * (indices + 0.5) / size), dim=1)
        self.register_buffer("dct", basis.float(), persistent=False)
        # Pool to a grid and not to a single mean, because a position in a spectrum is a frequency.
        self.blocks = nn.ModuleList(
            _append_pooling(_build_downsampling(channels, 16, 32, 64), grid_size=4) for channels in (3, 6, 3)
        )
        self.embed = _build_embedding(3 * 64 * 4 * 4, BRANCH_WIDTHS["frequency"])

    def compute_spectra(self, x: Tensor) -> list[Tensor]:
        """Return the log FFT magnitude, the FFT phase and the log DCT magnitude of `x`.

        The phase is encoded as its cosine and sine, which are continuous at ±π.
        """
        with disable_autocast(x.device):
            spectrum = torch.fft.fftshift(torch.fft.fft2(x, norm="ortho"), (2, 3))
            fft_power = spectrum.real.square() + spectrum.imag.square() + PHASE_FLOOR**2
            phase = torch.cat([spectrum.real, spectrum.imag], 1) * fft_power.rsqrt().repeat(1, 2, 1, 1)
            dct_power = (self.dct @ x @ self.dct.T).square() + PHASE_FLOOR**2
            return [fft_power.log() / 2 + 3, phase, dct_power.log() / 2 + 3]

    def forward(self, x: Tensor) -> Tensor:
        features = [
            block(spectrum.contiguous(memory_format=torch.channels_last))
            for block, spectrum in zip(self.blocks, self.compute_spectra(x), strict=True)
        ]
        return self.embed(torch.cat(features, 1))


class HighPass(nn.Module):
    """Subtracts the mean of each pixel's 3×3 neighborhood, and scales the residual to about the range of an image."""

    def forward(self, x: Tensor) -> Tensor:
        return 8 * (x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False))


def build_branches(size: int) -> nn.ModuleList:
    """Build the branches for images with side length `size`, in the order of `BRANCH_WIDTHS`."""
    spatial_layers = [_build_conv(3, 32), ResidualBlock(32, 32), ResidualBlock(32, 64), ResidualBlock(64, 192)]
    noise_layers = [HighPass(), _build_conv(3, 32), *_build_downsampling(32, 48, 96)]
    spatial = nn.Sequential(_append_pooling(spatial_layers), _build_embedding(192, BRANCH_WIDTHS["spatial"]))
    frequency = FrequencyBranch(size)
    noise = nn.Sequential(_append_pooling(noise_layers), _build_embedding(96, BRANCH_WIDTHS["noise"]))
    return nn.ModuleList([spatial, frequency, noise])

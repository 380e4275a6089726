"""Spectrogram layers, and the stems that project spectrogram patches linearly."""

from typing import Literal

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import melscale_fbanks

from avdetect.media.audio import SAMPLE_RATE
from avdetect.recipes.talking import TalkingRecipe

from .base import Stem, StemOutput, StemSettings, create_position_embedding

# FFT size, window length, hop length and mel band count.
SPECTROGRAMS = {"log-mel": (512, 400, 160, 80), "published": (128, 24, 8, None)}
TARGET_RMS = 0.05  # every window's waveform is normalized to this level


class LogSpectrogram(nn.Module):
    """Maps [batch, samples] to [batch, bands, samples // hop_length], with Whisper's scaling and 80 dB range."""

    window: Tensor
    bank: Tensor

    def __init__(self, fft_size: int, window_length: int, hop_length: int, mel_count: int | None) -> None:
        super().__init__()
        self.fft_size = fft_size
        self.hop_length = hop_length
        bin_count = fft_size // 2 + 1
        if mel_count:
            bank = melscale_fbanks(bin_count, 0, 8000, mel_count, SAMPLE_RATE, "slaney", "slaney").T
        else:
            bank = torch.eye(bin_count)
        self.register_buffer("window", torch.hann_window(window_length), persistent=False)
        self.register_buffer("bank", bank, persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        with torch.autocast(waveform.device.type, enabled=False):
            waveform = waveform - waveform.mean(dim=-1, keepdim=True)
            waveform = TARGET_RMS * waveform.shape[-1] ** 0.5 * F.normalize(waveform, dim=-1)
            spectrum = torch.stft(
                waveform, self.fft_size, self.hop_length, len(self.window), self.window, return_complex=True
            )
            log_power = (self.bank @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
            floor = log_power.amax(dim=(1, 2), keepdim=True) - 8
            return (torch.maximum(log_power, floor) + 4) / 4


class SpectrogramImage(nn.Module):
    """Maps [batch, samples] to an image, [batch, 3, frequency, time], whose sides are divisible by `multiple`.

    Each channel has a different window length. The longest resolves harmonics, and the shortest glottal pulses.
    """

    FFT_SIZE = 512
    WINDOW_LENGTHS = (512, 256, 64)
    HOP_LENGTH = 126
    windows: Tensor

    def __init__(self, sample_count: int, multiple: int) -> None:
        super().__init__()
        height = self.FFT_SIZE // 2 // multiple * multiple
        width = (sample_count // self.HOP_LENGTH + 1) // multiple * multiple
        self.size = (height, width)
        windows = [
            F.pad(torch.hann_window(length), ((self.FFT_SIZE - length) // 2,) * 2) / length**0.5
            for length in self.WINDOW_LENGTHS
        ]
        self.register_buffer("windows", torch.stack(windows), persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        with torch.autocast(waveform.device.type, enabled=False):
            normalized = F.layer_norm(waveform, waveform.shape[1:], eps=1e-9)
            padded = F.pad(normalized, (self.FFT_SIZE // 2,) * 2, "reflect")
            frames = padded.unfold(1, self.FFT_SIZE, self.HOP_LENGTH)[:, None, : self.size[1]]
            spectra = torch.fft.rfft(frames * self.windows[:, None])[..., : self.size[0]]
            log_power = (spectra.real.square() + spectra.imag.square() + 1e-7).log10()
            return (log_power - log_power.mean(dim=(2, 3), keepdim=True)).mT / 1.5


class PatchSettings(StemSettings):
    kind: Literal["spectrogram-patches"]
    spectrogram: Literal["log-mel", "published"] = "log-mel"

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "PatchStem":
        return PatchStem(self, recipe, width)


class PatchStem(Stem):
    """A linear projection of each 16×16 spectrogram patch."""

    PATCH_SIZE = 16
    stream = "audio"
    grid: tuple[int, int]

    def __init__(self, settings: PatchSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.spectrogram = LogSpectrogram(*SPECTROGRAMS[settings.spectrogram])
        band_count = len(self.spectrogram.bank)
        column_count = recipe.samples // self.spectrogram.hop_length
        self.grid = (band_count // self.PATCH_SIZE, column_count // self.PATCH_SIZE)
        self.projection = nn.Linear(self.PATCH_SIZE**2, width)
        self.frequency = nn.Parameter(0.02 * torch.randn(self.grid[0], 1, width))
        self.time = nn.Parameter(0.02 * torch.randn(self.grid[1], width))

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        spectrogram = self.spectrogram(inputs["audio"])
        cropped = spectrogram[:, : self.grid[0] * self.PATCH_SIZE, : self.grid[1] * self.PATCH_SIZE]
        return rearrange(cropped, "b (f p) (t q) -> b (f t) (p q)", p=self.PATCH_SIZE, q=self.PATCH_SIZE)

    def forward(self, features: Tensor) -> StemOutput:
        return StemOutput(self.projection(features))

    def add_positions(self, content: Tensor) -> Tensor:
        return content + (self.frequency + self.time).flatten(0, 1)


class StepSettings(StemSettings):
    kind: Literal["spectrogram-steps"]

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "StepStem":
        return StepStem(self, recipe, width)


class StepStem(Stem):
    """Outputs one log-mel token per video frame, which gives audio hash codes without a pretrained encoder."""

    COLUMNS_PER_STEP = 4
    stream = "audio"
    per_step = True

    def __init__(self, settings: StepSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        self.spectrogram = LogSpectrogram(*SPECTROGRAMS["log-mel"])
        self.grid = (1, recipe.frames)
        self.projection = nn.Linear(self.COLUMNS_PER_STEP * len(self.spectrogram.bank), width)
        self.positions = create_position_embedding(recipe.frames, width)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        columns = F.adaptive_avg_pool1d(self.spectrogram(inputs["audio"]), self.COLUMNS_PER_STEP * self.recipe.frames)
        return rearrange(columns, "b f (t c) -> b t (c f)", c=self.COLUMNS_PER_STEP)

    def forward(self, features: Tensor) -> StemOutput:
        return StemOutput(self.projection(features))

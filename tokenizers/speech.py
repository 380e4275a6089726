"""A stem with a pretrained speech encoder: Whisper, wav2vec 2.0, HuBERT or WavLM."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.recipes.talking import TalkingRecipe

from .base import FEATURE_GAIN, StemOutput, create_position_embedding
from .pretrained import (
    EncoderSettings,
    EncoderStem,
    build_transformers_config,
    convert_transformers_state,
    read_checkpoint_tensors,
)
from .spectrogram import LogSpectrogram
from .standardize import Standardize

MODEL_TYPES = ("whisper", "wav2vec2", "hubert", "wavlm")
WHISPER_FFT_SIZE = 400
WHISPER_HOP_LENGTH = 160


class SpeechSettings(EncoderSettings):
    kind: Literal["speech"]
    head_width: int = Field(default=0, ge=0)  # hidden size of the auxiliary head; 0 for a linear head

    def build_stem(self, recipe: TalkingRecipe, width: int) -> "SpeechStem":
        return SpeechStem(self, recipe, width)


class SpeechStem(EncoderStem):
    """Each token covers 40 ms, and is projected from the convolutional features and every layer's hidden states."""

    stream = "audio"
    has_head = True
    grid: tuple[int, int]

    def __init__(self, settings: SpeechSettings, recipe: TalkingRecipe, width: int) -> None:
        super().__init__(settings, recipe)
        assert settings.pin
        self._state_count = (recipe.samples // WHISPER_HOP_LENGTH + 1) // 2  # one hidden state per 20 ms
        self.grid = (1, self._state_count // 2)
        self.per_step = self.grid[1] == recipe.frames
        self._is_whisper = settings.pin.config.get("model_type") == "whisper"
        channels = self._build_whisper() if self._is_whisper else self._build_wav2vec2()
        self.standardise = Standardize(channels)
        hidden_layers = [nn.Linear(channels, settings.head_width), nn.GELU()] if settings.head_width else []
        self.head = nn.Sequential(nn.Dropout1d(0.1), *hidden_layers, nn.Linear(settings.head_width or channels, 1))
        if settings.tokens:
            self.projection = nn.Linear(channels, width)
            self.positions = create_position_embedding(self.grid[1], width)

    def _build_whisper(self) -> int:
        """Create the encoder, and return the channel count of `compute_states`."""
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        overrides: dict[str, Any] = {"max_source_positions": self._state_count}
        if self.settings.depth:  # Whisper's config has two keys for the depth
            overrides["encoder_layers"] = self.settings.depth
            overrides["num_hidden_layers"] = self.settings.depth
        config = build_transformers_config(self.settings.pin, MODEL_TYPES, **overrides)
        self.encoder = WhisperEncoder(config)
        self.encoder.layer_norm = nn.Identity()
        self.spectrogram = LogSpectrogram(WHISPER_FFT_SIZE, WHISPER_FFT_SIZE, WHISPER_HOP_LENGTH, config.num_mel_bins)
        self.configure_tuning(self.encoder.layers)
        return (config.encoder_layers + 1) * config.d_model

    def _build_wav2vec2(self) -> int:
        """Create the encoder, and return the channel count of `compute_states`."""
        from transformers import AutoModel

        overrides: dict[str, Any] = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0}
        if self.settings.depth:
            overrides["num_hidden_layers"] = self.settings.depth
        config = build_transformers_config(self.settings.pin, MODEL_TYPES, **overrides)
        self.encoder = AutoModel.from_config(config)
        self.configure_tuning(self.encoder.encoder.layers)
        conv_channels = config.hidden_size if config.model_type == "hubert" else config.conv_dim[-1]
        return conv_channels + config.num_hidden_layers * config.hidden_size

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.merge_state_pairs(self.compute_states(inputs["audio"]))

    def compute_states(self, waveform: Tensor) -> Tensor:
        """Return every layer's hidden state for each 20 ms of `waveform`, as [rows, states, channels]."""
        if self._is_whisper:
            mel = self.spectrogram(waveform)
            mel = F.pad(mel, (0, 2 * self._state_count - mel.shape[-1]))
            hidden_states = self.encoder(mel, output_hidden_states=True).hidden_states
            conv_features = hidden_states[0] - self.encoder.embed_positions.weight
        else:
            output = self.encoder(F.layer_norm(waveform, waveform.shape[1:], eps=1e-9), output_hidden_states=True)
            hidden_states = output.hidden_states
            conv_features = output.get("extract_features", hidden_states[0])
        return torch.cat([conv_features, *hidden_states[1:]], dim=-1)

    def merge_state_pairs(self, states: Tensor) -> Tensor:
        """Average consecutive pairs of `states`. wav2vec 2.0 outputs one state too few, so its last is repeated."""
        states = torch.cat([states, states[:, -1:]], dim=1)[:, : 2 * self.grid[1]]
        return states.unflatten(1, (-1, 2)).mean(dim=2)

    def forward(self, features: Tensor) -> StemOutput:
        features = FEATURE_GAIN * self.standardise(features)
        logit = self.head(features).float().mean(dim=(1, 2))
        if not self.settings.tokens:
            return StemOutput(None, logit)
        return StemOutput(F.gelu(self.projection(features)), logit)

    def load_pretrained_state(self, path: Path) -> dict[str, Tensor]:
        if self._is_whisper:
            tensors = read_checkpoint_tensors(path, "encoder.")
            # Truncate the position embedding to the window's length.
            tensors["embed_positions.weight"] = tensors["embed_positions.weight"][: self._state_count]
            prefixes = ("conv", "embed", *(f"layers.{index}." for index in range(len(self.encoder.layers))))
            state = {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
        else:
            state = convert_transformers_state(self.encoder, read_checkpoint_tensors(path))
        return {f"encoder.{name}": tensor.float() for name, tensor in state.items()}

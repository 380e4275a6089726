"""SHIELD-V: MobileNetV3 tokens of a face crop, two Gated DeltaNet stages, one SISA layer and a readout token."""

import hashlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.models.base import Batch, Network, Output
from avdetect.models.convolution import fold_batch_norms
from avdetect.models.linear import Linear
from avdetect.models.pixels import NormalizePixels
from avdetect.models.pooling import pool_to_grid
from avdetect.models.shield_v.gated_delta import (
    EPS,
    DeltaRule,
    GatedDeltaNet,
    apply_delta_rule,
    apply_fused_delta_rule,
    can_use_fused_kernels,
)
from avdetect.models.shield_v.mobilenet import CHANNELS, build_mobilenet_features, convert_timm_state
from avdetect.models.shield_v.sisa import LastTokenSisa
from avdetect.recipes.shield import MAX_FRAMES, ShieldRecipe
from avdetect.utils.backbones import MOBILENET_V3, Backbone
from avdetect.utils.precision import autocast_bf16, disable_autocast, has_fast_bf16
from avdetect.utils.settings import Settings

WIDTH = 384
HIDDEN_SIZE = 960
GRID_SIZE = 4
# In CPU inference, the CNN's early blocks process few frames at a time, so that their large feature maps fit in the
# processor's cache. The late blocks have small maps and large weights, so they process more.
EARLY_BLOCK_COUNT = 8
EARLY_CHUNK_SIZE = 2
LATE_CHUNK_SIZE = 10
MEMO_KEY = "shield-v frames"


class ShieldSettings(Settings):
    freeze_cnn: bool = False  # freeze all parameters and statistics of the CNN
    freeze_batch_norm: bool = False  # freeze the CNN's running statistics, which helps on a small dataset


class SwiGlu(nn.ModuleDict):
    """A feed-forward layer. `prefix` reproduces the published checkpoint's layer names, which differ between stages."""

    def __init__(self, prefix: str = "") -> None:
        shapes = {"gate": (WIDTH, HIDDEN_SIZE), "up": (WIDTH, HIDDEN_SIZE), "down": (HIDDEN_SIZE, WIDTH)}
        super().__init__({prefix + name: Linear(*shape, bias=False) for name, shape in shapes.items()})

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.values()
        return down(F.silu(gate(x)) * up(x))


class DeltaStage(nn.Module):
    """Applies one Gated DeltaNet mixer `repeats` times with shared weights, and then a feed-forward layer."""

    def __init__(self, repeats: int) -> None:
        super().__init__()
        self.repeats = repeats
        self.mixer = GatedDeltaNet(WIDTH)
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.ffn_norm = nn.RMSNorm(WIDTH, EPS)
        self.ffn = SwiGlu()

    def forward(self, hidden: Tensor, rule: DeltaRule) -> Tensor:
        for _ in range(self.repeats):
            hidden = hidden.add(self.mixer(self.norm(hidden), rule), alpha=self.repeats**-0.5)
        return hidden + self.ffn(self.ffn_norm(hidden))


class SisaStage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn = LastTokenSisa(WIDTH)
        self.attn_norm = nn.RMSNorm(WIDTH, EPS)
        self.ffn_norm = nn.RMSNorm(WIDTH, EPS)
        self.ffn = SwiGlu("w_")
        for parameter in self.ffn.parameters():
            nn.init.normal_(parameter, std=0.02)

    def forward(self, hidden: Tensor) -> Tensor:
        last_token = hidden[:, -1] + self.attn(self.attn_norm(hidden))
        return last_token + self.ffn(self.ffn_norm(last_token))


class ShieldV(Network):
    streams = ("video",)
    settings_type = ShieldSettings
    recipe_type = ShieldRecipe
    detects = "face swaps in video"
    attention_caption = "Attention of the readout token in SISA (the linear-attention layers have no map)"
    cpu_batch = 2
    gpu_batch = 32

    def __init__(self, settings: ShieldSettings, recipe: ShieldRecipe) -> None:
        super().__init__(settings, recipe)
        self.normalise = NormalizePixels()
        self.cnn = build_mobilenet_features().requires_grad_(not settings.freeze_cnn)
        self.projection = Linear(CHANNELS, WIDTH, bias=False)
        self.time_embedding = nn.Parameter(0.02 * torch.randn(MAX_FRAMES, WIDTH))
        self.row_embedding = nn.Parameter(0.02 * torch.randn(GRID_SIZE, WIDTH))
        self.col_embedding = nn.Parameter(0.02 * torch.randn(GRID_SIZE, WIDTH))
        self.readout = nn.Parameter(0.02 * torch.randn(1, 1, WIDTH))
        self.gdn_a = DeltaStage(repeats=1)
        self.gdn_b = DeltaStage(repeats=2)
        self.sisa = SisaStage()
        self.final_norm = nn.RMSNorm(WIDTH, EPS)
        self.head = nn.Sequential(nn.Linear(WIDTH, 128), nn.SiLU(), nn.Linear(128, 1))
        self._fast = False
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.settings.freeze_cnn or self.settings.freeze_batch_norm:
            self.cnn.eval()
        return self

    def forward(self, batch: Batch) -> Output:
        with autocast_bf16(self.readout.device, self._fast):
            readout = self.sisa(self._encode_sequence(batch))
        with disable_autocast(readout.device):  # a 16-bit logit is too coarsely quantized
            features = self.final_norm(readout)
            return Output(self.head(features), {"features": features})

    def attention_by_head(self, batch: Batch) -> dict[str, Tensor]:
        with autocast_bf16(self.readout.device, self._fast):
            weights = self.sisa.attn.compute_attention(self.sisa.attn_norm(self._encode_sequence(batch)))
        return {"video": weights[:, :-1].mT.unflatten(2, (-1, GRID_SIZE, GRID_SIZE))[:, None]}

    def _encode_sequence(self, batch: Batch) -> Tensor:
        """Run the CNN and both Gated DeltaNet stages on `batch`."""
        video = batch.inputs["video"]
        if any(memo is not None for memo in batch.memos):
            tokens = self._compute_memoized_tokens(video, batch.memos)
        else:
            tokens = self._compute_frame_tokens(video.flatten(0, 1)).unflatten(0, video.shape[:2])
        prefers_fused_kernels = video.is_cuda and (self.training or self._fast)
        use_fused_kernels = prefers_fused_kernels and can_use_fused_kernels(video.device, torch.is_grad_enabled())
        rule = apply_fused_delta_rule if use_fused_kernels else apply_delta_rule
        hidden = self.gdn_a(self.build_sequence(tokens), rule)
        return self.gdn_b(hidden, rule)

    def build_sequence(self, tokens: Tensor) -> Tensor:
        """Add position embeddings to `tokens`, [batch, frames, 4, 4, width], flatten them and append the readout."""
        time_embedding = self.time_embedding[: tokens.shape[1], None, None]
        tokens = tokens + (time_embedding + self.row_embedding[:, None] + self.col_embedding)
        return torch.cat([tokens.flatten(1, 3), self.readout.expand(tokens.shape[0], -1, -1)], 1)

    def _compute_frame_tokens(self, frames: Tensor) -> Tensor:
        use_chunks = frames.is_cpu and not self.training and not torch.compiler.is_exporting()
        with disable_autocast(frames.device) if self._fast else nullcontext():  # `optimise` has set the CNN's dtype
            maps = self._run_cnn_in_chunks(frames) if use_chunks else self.cnn(self.normalise(frames))
            pooled = pool_to_grid(maps, GRID_SIZE)
        return self.projection(pooled.permute(0, 2, 3, 1))

    def _run_cnn_in_chunks(self, frames: Tensor) -> Tensor:
        early_blocks = self.cnn[:EARLY_BLOCK_COUNT]
        late_blocks = self.cnn[EARLY_BLOCK_COUNT:]
        maps = []
        for late_chunk in frames.split(LATE_CHUNK_SIZE):
            early_maps = [early_blocks(self.normalise(chunk)) for chunk in late_chunk.split(EARLY_CHUNK_SIZE)]
            maps.append(late_blocks(torch.cat(early_maps)))
        return torch.cat(maps)

    def _compute_memoized_tokens(self, video: Tensor, memos: list[dict[Any, Any] | None]) -> Tensor:
        """Run the CNN only on the frames of `video` that are not in `memos`, keyed by the hash of their pixels.

        Each memo then holds the tokens of its latest window.
        """
        windows = video.cpu().contiguous().numpy()
        window_keys = [[hashlib.sha256(frame.data).digest() for frame in window] for window in windows]
        tokens_by_key = {key: tokens for memo in memos if memo for key, tokens in memo.get(MEMO_KEY, {}).items()}
        new_frames = {
            key: video[window_index, frame_index]
            for window_index, keys in enumerate(window_keys)
            for frame_index, key in enumerate(keys)
            if key not in tokens_by_key
        }
        if new_frames:
            new_tokens = self._compute_frame_tokens(torch.stack(list(new_frames.values())))
            tokens_by_key |= {key: tokens.clone() for key, tokens in zip(new_frames, new_tokens, strict=True)}
        for memo, keys in zip(memos, window_keys, strict=True):
            if memo is not None:
                memo[MEMO_KEY] = {key: tokens_by_key[key] for key in keys}
        return torch.stack([tokens_by_key[key] for keys in window_keys for key in keys]).unflatten(0, video.shape[:2])

    def backbones(self) -> list[Backbone]:
        return [MOBILENET_V3]

    def pretrained_state(self, files: dict[Backbone, Path]) -> dict[str, Tensor]:
        return convert_timm_state(files[MOBILENET_V3], list(self.cnn.state_dict(prefix="cnn.")))

    def is_pretrained(self, parameter: str) -> bool:
        return parameter.startswith("cnn.")

    def optimise(self, fast: bool) -> None:
        self._fast = fast and has_fast_bf16(self.readout.device)
        dtype = torch.float32
        if self._fast:
            dtype = torch.float16 if self.readout.is_cuda else torch.bfloat16
        fold_batch_norms(self.cnn)
        self.cnn.to(dtype)

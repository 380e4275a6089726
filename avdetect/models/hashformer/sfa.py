"""The transformer with selective forgery alignment (SFA).

A stream's tokens attend only to that stream, and the fusion tokens attend to all streams.
"""

from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.models.linear import Linear, apply_linear
from avdetect.utils.indexing import copy_to_device, scatter_rows, select_rows

FUSION_GROUP = -1  # the group id of the fusion tokens in `build_sfa_mask`


class Block(nn.Module):
    """A pre-norm transformer layer on a flat list of tokens.

    The caller computes the attention between `project_qkv` and `apply_output_layers`.
    """

    def __init__(self, width: int, head_count: int, head_size: int, hidden_size: int, geglu: bool) -> None:
        super().__init__()
        self.heads = head_count
        self.geglu = geglu
        self.norm1 = nn.LayerNorm(width, 1e-6)
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.qkv = Linear(width, 3 * head_count * head_size)
        self.proj = Linear(head_count * head_size, width)
        self.fc1 = Linear(width, 2 * hidden_size if geglu else hidden_size)
        self.fc2 = Linear(hidden_size, width)
        self.scale1 = nn.Parameter(torch.ones(width))
        self.scale2 = nn.Parameter(torch.ones(width))

    def project_qkv(self, x: Tensor) -> Tensor:
        """Return the queries, keys and values of `x`, as [tokens, 3, heads, head size]."""
        return self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))

    def apply_output_layers(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add the projected attention output, `attended`, to `x`, and apply the feed-forward sublayer."""
        x = torch.addcmul(x, self.proj(attended), self.scale1)
        hidden = apply_linear(self.norm2(x), self.fc1.weight, self.fc1.bias, gelu=not self.geglu)
        if self.geglu:
            value, gate = hidden.chunk(2, dim=-1)
            hidden = value * F.gelu(gate)
        return torch.addcmul(x, self.fc2(hidden), self.scale2)


def _compute_attention(queries: Tensor, keys_values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend from `queries`, [b, n, heads, size], to `keys_values`, [b, m, 2, heads, size].

    The result is [b × n, heads × size].
    """
    keys, values = keys_values.transpose(1, 3).unbind(2)
    queries = queries.transpose(1, 2)
    if queries.is_cpu and queries.dtype == torch.bfloat16:  # twice as fast as the fused kernel
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        attended = scores.softmax(dim=-1) @ values
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
    return rearrange(attended, "b h n d -> (b n) (h d)")


def build_sfa_mask(group_ids: Tensor) -> Tensor:
    """Return the [queries, keys] attention mask, given each token's stream index or `FUSION_GROUP` in `group_ids`."""
    return (group_ids[:, None] == group_ids) | (group_ids[:, None] == FUSION_GROUP)


@dataclass
class KeyValueCache:
    """The keys and values to which the fusion tokens attend: per layer, [windows, tokens, 2, heads, size]."""

    streams: dict[str, list[Tensor]]  # zeros where a window lacks the stream
    missing: list[Tensor]  # one token per stream, shared by all windows

    def select_rows(self, indices: dict[str, Tensor]) -> "KeyValueCache":
        """Return a cache whose windows combine the rows at `indices`, which may differ between streams."""
        streams = {stream: [layer[indices[stream]] for layer in layers] for stream, layers in self.streams.items()}
        return KeyValueCache(streams, self.missing)


class SfaTransformer(nn.Module):
    """`forward` encodes each stream separately, and `run_fusion` then runs the fusion tokens.

    `run_masked` does both in one pass. A view is one subset of a window's streams. `visible`, [windows, views,
    streams], selects the streams to which each view's fusion tokens attend; a learned missing token replaces each
    other stream. `sync_embedding`, [windows, views, width], is added to each view's fusion tokens.
    """

    def __init__(self, streams: tuple[str, ...], width: int, fusion_tokens: int, blocks: list[Block]) -> None:
        super().__init__()
        self.streams = streams
        self.blocks = nn.ModuleList(blocks)
        self.missing = nn.Parameter(1e-3 * torch.randn(len(streams), width))
        self.fusion = nn.Parameter(0.02 * torch.randn(len(streams) * fusion_tokens, width))
        self.norm = nn.LayerNorm(width, 1e-6)

    def _build_key_mask(self, lengths: dict[str, int], visible: Tensor) -> Tensor:
        """Return [windows, views, stream tokens + missing tokens], given each stream's token count in `lengths`."""
        stream_masks = [
            visible[..., self.streams.index(stream), None].expand(-1, -1, length) for stream, length in lengths.items()
        ]
        return torch.cat([*stream_masks, ~visible], dim=-1)

    def forward(self, tokens: dict[str, Tensor], present: dict[str, Tensor]) -> tuple[dict[str, Tensor], KeyValueCache]:
        """Run unmasked attention within each stream. `tokens` has one row per window in which the stream is present."""
        groups = [*tokens.values(), self.missing[:, None]]
        shapes = [group.shape[:2] for group in groups]

        def split_groups(flat: Tensor) -> list[Tensor]:
            chunks = flat.split([shape.numel() for shape in shapes])
            return [chunk.unflatten(0, shape) for chunk, shape in zip(chunks, shapes, strict=True)]

        cache = KeyValueCache({stream: [] for stream in tokens}, [])
        x = torch.cat([group.flatten(0, 1).to(self.fusion.dtype) for group in groups])
        for block in self.blocks:
            assert isinstance(block, Block)
            *stream_qkvs, missing_qkv = split_groups(block.project_qkv(x))
            attended = []
            for stream, qkv in zip(tokens, stream_qkvs, strict=True):
                attended.append(_compute_attention(qkv[:, :, 0], qkv[:, :, 1:]))
                cache.streams[stream].append(scatter_rows(qkv[:, :, 1:], present[stream]))
            attended.append(missing_qkv[:, 0, 2].flatten(1))  # self-attention on a single token returns its value
            cache.missing.append(missing_qkv[:, :, 1:].transpose(0, 1))
            x = block.apply_output_layers(x, torch.cat(attended))
        stream_outputs = split_groups(self.norm(x))[:-1]
        return dict(zip(tokens, stream_outputs, strict=True)), cache

    def run_fusion(
        self, cache: KeyValueCache, visible: Tensor, sync_embedding: Tensor, attention_maps: list[Tensor] | None = None
    ) -> Tensor:
        """Return the fusion tokens, [windows, views, fusion tokens, width].

        If `attention_maps` is given, each layer's attention weights are appended to it.
        """
        window_count, view_count, _ = visible.shape
        fusion_count = len(self.fusion)
        lengths = {stream: layers[0].shape[1] for stream, layers in cache.streams.items()}
        same_view = torch.eye(view_count, dtype=torch.bool, device=visible.device).repeat_interleave(fusion_count, 1)
        mask = torch.cat([self._build_key_mask(lengths, visible), same_view.expand(window_count, -1, -1)], dim=-1)
        mask = mask.repeat_interleave(fusion_count, dim=1)[:, None]

        x = (self.fusion + sync_embedding[:, :, None]).flatten(0, 2)
        for layer_index, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            qkv = block.project_qkv(x).unflatten(0, (window_count, -1))
            missing = cache.missing[layer_index].expand(window_count, -1, -1, -1, -1)
            streams = [layers[layer_index] for layers in cache.streams.values()]
            keys_values = torch.cat([*streams, missing, qkv[:, :, 1:]], dim=1)
            queries = qkv[:, :, 0]
            if attention_maps is not None:
                scores = torch.einsum("bnhd,bmhd->bhnm", queries, keys_values[:, :, 0]) / qkv.shape[-1] ** 0.5
                attention_maps.append(scores.masked_fill(~mask, -torch.inf).softmax(dim=-1))
            x = block.apply_output_layers(x, _compute_attention(queries, keys_values, mask))
        return self.norm(x).unflatten(0, (window_count, view_count, -1))

    def run_masked(
        self,
        tokens: dict[str, Tensor],
        present: dict[str, Tensor],
        visible: Tensor,
        sync_embedding: Tensor,
        selective: bool,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Run one masked attention over all tokens, for a single view. Return the stream tokens and the fusion tokens.

        If `selective` is false, the streams also attend to each other.
        """
        window_count = len(visible)
        fusion_count = len(self.fusion)
        stream_lengths = {stream: rows.shape[1] for stream, rows in tokens.items()}
        groups = [scatter_rows(rows, present[stream]).to(self.fusion.dtype) for stream, rows in tokens.items()]
        groups += [self.missing.expand(window_count, -1, -1), self.fusion + sync_embedding]

        mask = F.pad(self._build_key_mask(stream_lengths, visible), (0, fusion_count), value=True)
        if selective:
            stream_ids = [index for index, length in enumerate(stream_lengths.values()) for _ in range(length)]
            missing_ids = range(len(tokens), len(tokens) + len(self.missing))
            group_ids = copy_to_device([*stream_ids, *missing_ids, *[FUSION_GROUP] * fusion_count], visible.device)
            mask = build_sfa_mask(group_ids) & (mask | (group_ids[:, None] != FUSION_GROUP))

        x = torch.cat(groups, dim=1).flatten(0, 1)
        for block in self.blocks:
            assert isinstance(block, Block)
            qkv = block.project_qkv(x).unflatten(0, (window_count, -1))
            x = block.apply_output_layers(x, _compute_attention(qkv[:, :, 0], qkv[:, :, 1:], mask[:, None]))
        group_lengths = [group.shape[1] for group in groups]
        *stream_outputs, _, fusion = self.norm(x).unflatten(0, (window_count, -1)).split(group_lengths, dim=1)
        outputs = {
            stream: select_rows(output, present[stream], tokens[stream].shape[0])
            for stream, output in zip(tokens, stream_outputs, strict=True)
        }
        return outputs, fusion[:, None]

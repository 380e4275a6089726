"""HashFormer: video, audio and landmark tokens from the stems, in one SFA transformer."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.losses.wfa import sign_straight_through
from avdetect.models.base import Batch, Network, Output, subsets_of
from avdetect.models.codes import StepCentering, compute_agreement
from avdetect.models.convolution import fold_batch_norms
from avdetect.models.hashformer.settings import HashFormerSettings
from avdetect.models.hashformer.sfa import Block, KeyValueCache, SfaTransformer
from avdetect.models.linear import use_fast_linears
from avdetect.recipes.talking import TalkingRecipe
from avdetect.tokenizers.base import CropStem, Stem, StemOutput
from avdetect.tokenizers.lora import add_lora, is_lora, map_to_lora_names, merge_lora
from avdetect.utils.backbones import DINOV2_SMALL, Backbone, read_tensors
from avdetect.utils.devices import can_compile_kernels
from avdetect.utils.errors import AvdetectError
from avdetect.utils.indexing import scatter_rows
from avdetect.utils.precision import autocast_bf16, disable_autocast, has_fast_bf16

VIDEO = "video"
AUDIO = "audio"
LANDMARKS = "landmarks"
STREAMS = (VIDEO, AUDIO, LANDMARKS)
FACE_STREAMS = (VIDEO, LANDMARKS)

DINOV2_KEY_REPLACEMENTS = {"attn.": "", "mlp.": "", "ls1.gamma": "scale1", "ls2.gamma": "scale2"}
ABSENT_LOGIT = -1e4  # the logit of a missing stream
INITIAL_LAYER_SCALE = 0.1  # makes an untrained block close to the identity
AGREEMENT_GAIN = 5.0  # scales the agreement of the hash codes to the magnitude of a token


class StreamHead(nn.Module):
    """Computes a logit from the mean and the std of a stream's tokens. The std is sensitive to a local artifact."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(2 * width, 1)
        nn.init.normal_(self.linear.weight, std=1e-3)

    def forward(self, tokens: Tensor) -> Tensor:
        with disable_autocast(tokens.device):
            mean = tokens.float().mean(dim=1)
            std = ((tokens - mean[:, None]).square().mean(dim=1) + 1e-6).sqrt()
            return self.linear(self.dropout(torch.cat([mean, std], dim=-1)))[:, 0]


@dataclass
class Encoding:
    """The transformer's output for each stream. A stream's tensors have one row per window in which it is present."""

    present: dict[str, Tensor]
    inputs: dict[str, Tensor]  # the input tokens, by stream
    tokens: dict[str, Tensor]  # the output tokens, by stream
    tokens_by_stem: dict[str, Tensor]  # the output tokens, by stem name
    memory: KeyValueCache
    codes: dict[str, Tensor]  # [rows, steps, bits], before binarization

    def compute_binary_codes(self, stream: str) -> Tensor:
        """Return the ±1 codes of `stream`, [windows, steps, bits], with 0 where a window lacks it."""
        return scatter_rows(sign_straight_through(self.codes[stream].detach().float()), self.present[stream])

    def compute_agreements(self) -> dict[str, Tensor]:
        """Return each face stream's agreement with the audio, as [windows, lags]."""
        return {
            stream: compute_agreement(self.compute_binary_codes(stream), self.compute_binary_codes(AUDIO))
            for stream in FACE_STREAMS
            if stream in self.codes and AUDIO in self.codes
        }


class HashFormer(Network):
    streams = STREAMS
    settings_type = HashFormerSettings
    recipe_type = TalkingRecipe
    detects = "swapped, lip-synced or generated faces, and synthetic voices"
    attention_caption = "Attention of each stream's fusion tokens"
    cpu_batch = 4
    subset_table: Tensor  # bool [subsets, streams]
    _fast = False

    def __init__(self, settings: HashFormerSettings, recipe: TalkingRecipe) -> None:
        super().__init__(settings, recipe)
        width = settings.width
        self.stems = nn.ModuleDict({name: stem.build_stem(recipe, width) for name, stem in settings.stems.items()})
        for stream in STREAMS:
            self._check_stems(stream)
        self.transformer = SfaTransformer(STREAMS, width, settings.fusion_tokens, self._build_blocks())

        self.stream_heads = nn.ModuleDict()
        if settings.readout == "streams":
            self.stream_heads.update({stream: StreamHead(width, settings.dropout) for stream in STREAMS})
        self.clip_head = nn.Linear(width, 1)
        nn.init.normal_(self.clip_head.weight, std=1e-3)

        hash_head_count = 1 if settings.shared_hash_head else len(STREAMS)
        self.hash_heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, settings.bits))
            for _ in range(hash_head_count)
        )
        self.step_centring = nn.ModuleDict()
        if settings.centre_steps:
            self.step_centring.update({stream: StepCentering(recipe.frames, settings.bits) for stream in STREAMS})
        self.token_heads = nn.ModuleDict()
        if settings.token_logits:
            self.token_heads.update({stream: nn.Linear(width, 1) for stream in (VIDEO, AUDIO)})
        if settings.codes == "steps":
            self.agreement_token = nn.Parameter(torch.randn(width))

        subset_table = [[stream in subset for stream in STREAMS] for subset in subsets_of(STREAMS)]
        self.register_buffer("subset_table", torch.tensor(subset_table), persistent=False)

    def _check_stems(self, stream: str) -> None:
        if not self.get_stream_stems(stream, tokens_only=True):
            raise AvdetectError(
                f"network.stems has no stem with tokens for {stream}; to train without that stream, set data.streams"
            )
        stems = self.get_stream_stems(stream)
        total_weight = sum(stem.settings.share for stem in stems.values())
        if total_weight > 1 + 1e-9:
            raise AvdetectError(f"the share values of the {stream} stems must sum to at most 1, got {total_weight:g}")
        for name, stem in stems.items():
            if stem.settings.share and not stem.has_head:
                raise AvdetectError(
                    f"network.stems.{name}.share is {stem.settings.share:g}, but that stem has no auxiliary head"
                )

    def _build_blocks(self) -> list[Block]:
        settings = self.settings
        blocks = [
            Block(settings.width, settings.heads, settings.head_size, settings.inner, settings.geglu)
            for _ in range(settings.depth)
        ]
        for block in blocks:
            if settings.readout == "streams":
                nn.init.constant_(block.scale1, INITIAL_LAYER_SCALE)
                nn.init.constant_(block.scale2, INITIAL_LAYER_SCALE)
            if settings.rank:
                for name, parameter in block.named_parameters():
                    parameter.requires_grad_(name.startswith("norm"))
                add_lora(block.qkv, settings.rank)
                add_lora(block.proj, settings.rank)
                if settings.inner_rank:
                    add_lora(block.fc1, settings.inner_rank)
                    add_lora(block.fc2, settings.inner_rank)
        return blocks

    def get_stem(self, name: str) -> Stem:
        return cast(Stem, self.stems[name])

    def get_stream_stems(self, stream: str, tokens_only: bool = False) -> dict[str, Stem]:
        """Return the stems of `stream` by name. `tokens_only` excludes those that output no tokens."""
        stems = {name: self.get_stem(name) for name in self.stems}
        return {
            name: stem
            for name, stem in stems.items()
            if stem.stream == stream and (stem.settings.tokens or not tokens_only)
        }

    def find_map_stem(self, stream: str) -> str | None:
        """Return the name of the first stem whose tokens tile `stream`. Its tokens give the stream's maps."""
        stems = self.get_stream_stems(stream, tokens_only=True)
        return next((name for name, stem in stems.items() if stem.grid), None)

    def extract_features(self, batch: Batch) -> dict[str, Tensor]:
        """Return the features of `batch` by stem name: its cached features if it has any, or else computed ones."""
        if batch.features:
            return batch.features
        return {
            name: stem.extract_features(batch.inputs)
            for stream in STREAMS
            if stream in batch.inputs
            for name, stem in self.get_stream_stems(stream).items()
        }

    def run_stems(self, batch: Batch) -> dict[str, StemOutput]:
        stem_outputs = {}
        for name, features in self.extract_features(batch).items():
            stem_outputs[name] = self.get_stem(name)(features.float() if features.dtype == torch.half else features)
        return stem_outputs

    def _add_stem_positions(self, name: str, content: Tensor) -> Tensor:
        """Apply stem dropout to `content`, so that training cannot rely on one stem, and add its positions."""
        stem = self.get_stem(name)
        dropout = self.settings.stem_dropout
        if self.training and dropout and not stem.per_step:
            content = content * (torch.rand(len(content), 1, 1, device=content.device) >= dropout)
        return stem.add_positions(content)

    def compute_step_tokens(self, stream: str, tokens_by_stem: dict[str, Tensor]) -> Tensor | None:
        """Return the mean of the per-step stems' tokens of `stream`, or None if it has no per-step codes.

        The temporal mean is subtracted, because it carries only the speaker's identity.
        """
        stems = self.get_stream_stems(stream, tokens_only=True)
        stem_tokens = [tokens_by_stem[name] for name, stem in stems.items() if stem.per_step]
        if not stem_tokens or self.settings.codes != "steps":
            return None
        steps = torch.stack(stem_tokens).mean(dim=0)
        return steps - steps.mean(dim=1, keepdim=True)

    def compute_relaxed_code(self, stream: str, embedding: Tensor) -> Tensor:
        """Return the hash code of `embedding` in (−1, 1), before binarization."""
        bits = self.hash_heads[STREAMS.index(stream) % len(self.hash_heads)](embedding)
        if self.settings.codes == "steps":
            bits = bits - bits.mean(dim=1, keepdim=True)  # otherwise most bits would be constant over time
            if self.settings.centre_steps:
                bits = self.step_centring[stream](bits)
        return bits.tanh()

    def build_stream_tokens(self, contents: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add position embeddings to the stems' `contents`, and concatenate them by stream."""
        tokens = {}
        for stream in STREAMS:
            if not contents.keys().isdisjoint(self.get_stream_stems(stream)):
                names = self.get_stream_stems(stream, tokens_only=True)
                tokens[stream] = torch.cat([self._add_stem_positions(name, contents[name]) for name in names], dim=1)
        return tokens

    def encode_streams(
        self, batch: Batch, contents: dict[str, Tensor], masked: dict[str, Tensor] | None = None
    ) -> Encoding:
        """Run each stream through the transformer. If `masked` is given, it replaces `contents` as the input."""
        inputs = self.build_stream_tokens(masked or contents)
        tokens, memory = self.transformer(inputs, batch.present)
        return self.build_encoding(batch, contents, inputs, tokens, memory)

    def build_encoding(
        self,
        batch: Batch,
        contents: dict[str, Tensor],
        inputs: dict[str, Tensor],
        tokens: dict[str, Tensor],
        memory: KeyValueCache,
    ) -> Encoding:
        """Split the transformer's output `tokens` by stem, and compute the hash codes from `contents`."""
        tokens_by_stem: dict[str, Tensor] = {}
        codes = {}
        for stream, rows in tokens.items():
            lengths = {name: contents[name].shape[1] for name in self.get_stream_stems(stream, tokens_only=True)}
            tokens_by_stem |= zip(lengths, rows.split(list(lengths.values()), dim=1), strict=True)
            # With position embeddings, the codes of any two streams could agree by encoding the step index.
            steps = self.compute_step_tokens(stream, contents)
            if steps is not None:
                codes[stream] = self.compute_relaxed_code(stream, steps)
        return Encoding(batch.present, inputs, tokens, tokens_by_stem, memory, codes)

    def compute_visibility(self, batch: Batch, subsets: Tensor) -> Tensor:
        """Return [windows, views, streams]: for each of `subsets`, its streams that are present in each window."""
        return torch.stack([batch.present[stream] for stream in STREAMS], dim=-1)[:, None] & subsets

    def compute_fusion_visibility(self, batch: Batch, visible: Tensor) -> Tensor:
        """Return `visible` for the fusion tokens: a voice-over is masked in the views that include a face."""
        video, audio, landmarks = visible.unbind(dim=-1)
        is_voice_over = batch.voice_over[:, None] & (video | landmarks)
        return torch.stack([video, audio & ~is_voice_over, landmarks], dim=-1)

    def compute_sync_embedding(self, agreements: dict[str, Tensor], fusion_visible: Tensor) -> Tensor:
        """Embed `agreements` at the best lag as [windows, views, width]. A view without a face or audio has zeros."""
        if not agreements:
            return self.clip_head.weight.new_zeros(*fusion_visible.shape[:2], self.settings.width)
        has_audio = fusion_visible[..., STREAMS.index(AUDIO)]
        pair_masks = [fusion_visible[..., STREAMS.index(stream)] & has_audio for stream in agreements]
        with disable_autocast(fusion_visible.device):
            pair_weights = F.normalize(torch.stack(pair_masks, dim=-1).float(), p=1, dim=-1)
            by_lag = pair_weights @ torch.stack(list(agreements.values()), dim=1)
        return AGREEMENT_GAIN * by_lag.amax(dim=-1, keepdim=True) * self.agreement_token

    def fuse_streams(self, encoding: Encoding, fusion_visible: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the stream tokens and the fusion tokens.

        With full attention, `fusion_visible` must have a single view. The hash codes still come from each stream
        separately, because they could otherwise copy each other.
        """
        sync_embedding = self.compute_sync_embedding(encoding.compute_agreements(), fusion_visible)
        if self.settings.attention == "sfa":
            return encoding.tokens, self.transformer.run_fusion(encoding.memory, fusion_visible, sync_embedding)
        return self.transformer.run_masked(
            encoding.inputs, encoding.present, fusion_visible, sync_embedding, selective=False
        )

    def compute_stream_logits(
        self, tokens: dict[str, Tensor], stem_outputs: dict[str, StemOutput], present: dict[str, Tensor]
    ) -> Tensor | None:
        """Return [windows, streams]: each stream's head, blended with its stems' auxiliary heads by their `share`.

        The video's logit is then scaled by `video_gain`. The result is None for the readout "fusion".
        """
        if not self.stream_heads:
            return None
        logits_by_stream = {stream: self.stream_heads[stream](rows)[:, None] for stream, rows in tokens.items()}
        head_logits = _concatenate_streams(logits_by_stream, present)
        blended = head_logits.clone()
        for name, stem_output in stem_outputs.items():
            stem = self.get_stem(name)
            if stem.settings.share and stem_output.logit is not None:
                column = STREAMS.index(stem.stream)
                stem_logits = scatter_rows(stem_output.logit.float(), present[stem.stream])
                blended[:, column] += stem.settings.share * (stem_logits - head_logits[:, column])
        blended[:, STREAMS.index(VIDEO)] *= self.settings.video_gain
        return blended

    def combine_streams(self, stream_logits: Tensor, visible: Tensor) -> Tensor:
        """Return [windows, views]: the log of the summed odds of a fake face and a fake voice."""
        video, audio, landmarks = stream_logits[:, None].masked_fill(~visible, ABSENT_LOGIT).unbind(dim=-1)
        has_video = visible[..., STREAMS.index(VIDEO)]
        has_landmarks = visible[..., STREAMS.index(LANDMARKS)]
        face = torch.where(has_video, video + self.settings.landmark_weight * landmarks * has_landmarks, landmarks)
        return torch.logaddexp(face, audio)

    def compute_clip_logits(
        self, stream_logits: Tensor | None, fusion: Tensor, visible: Tensor, fusion_visible: Tensor
    ) -> Tensor:
        """Return [windows, views]: the combined `stream_logits`, plus the fusion head in views with several streams."""
        fusion_logits = self.clip_head(fusion.mean(dim=2))[..., 0].float()
        if stream_logits is None:
            return fusion_logits
        has_several_streams = fusion_visible.sum(dim=-1) > 1
        return self.combine_streams(stream_logits, visible) + fusion_logits * has_several_streams

    def compute_token_logits(self, encoding: Encoding) -> dict[str, Tensor]:
        """Return [rows, tokens] for each stream's map stem, by stem name."""
        logits = {}
        for stream, head in self.token_heads.items():
            name = self.find_map_stem(stream)
            if name and stream in encoding.tokens:
                logits[name] = head(encoding.tokens_by_stem[name])[..., 0].float()
        return logits

    def forward(self, batch: Batch) -> Output:
        with autocast_bf16(self.subset_table.device, self._fast):
            stem_outputs = self.run_stems(batch)
            encoding = self.encode_streams(batch, get_contents(stem_outputs))
            visible = self.compute_visibility(batch, self.subset_table)
            # SFA computes all views in one pass. Full attention needs one pass per view.
            view_groups = [visible] if self.settings.attention == "sfa" else visible.split(1, dim=1)
            group_logits = []
            for views in view_groups:
                fusion_visible = self.compute_fusion_visibility(batch, views)
                tokens, fusion = self.fuse_streams(encoding, fusion_visible)
                stream_logits = self.compute_stream_logits(tokens, stem_outputs, batch.present)
                group_logits.append(self.compute_clip_logits(stream_logits, fusion, views, fusion_visible))
            logits = torch.cat(group_logits, dim=1).masked_fill(~visible.any(dim=-1), torch.nan)

            agreements = {}
            for stream, by_lag in encoding.compute_agreements().items():
                has_both = batch.present[stream] & batch.present[AUDIO]
                agreements[stream] = by_lag.masked_fill(~has_both[:, None], torch.nan)
            features = self._compute_embeddings(encoding, fusion[:, -1])
            return Output(logits, features, maps=self._compute_maps(encoding), agreement=agreements)

    def _compute_embeddings(self, encoding: Encoding, fusion: Tensor) -> dict[str, Tensor]:
        """Return the value of `Output.features`."""
        pooled = {stream: rows.mean(dim=1) for stream, rows in encoding.tokens.items()}
        if self.settings.codes == "steps":  # the middle step represents the window
            relaxed_codes = {stream: rows[:, rows.shape[1] // 2] for stream, rows in encoding.codes.items()}
        else:
            relaxed_codes = {stream: self.compute_relaxed_code(stream, rows) for stream, rows in pooled.items()}
        codes = {stream: sign_straight_through(rows) for stream, rows in relaxed_codes.items()}

        features = {"features": _concatenate_streams(pooled, encoding.present), "fusion": fusion.mean(dim=1)}
        for stream, rows in zip(STREAMS, features["features"].chunk(len(STREAMS), dim=1), strict=True):
            features[stream] = rows.masked_fill(~encoding.present[stream][:, None], torch.nan)
        features["codes"] = _concatenate_streams(codes, encoding.present, self.settings.bits)
        return features | {f"{stream}_codes": encoding.compute_binary_codes(stream) for stream in encoding.codes}

    def _compute_maps(self, encoding: Encoding) -> dict[str, Tensor]:
        """Return the value of `Output.maps`."""
        maps = {}
        for name, logits in self.compute_token_logits(encoding).items():
            stem = self.get_stem(name)
            probabilities = _reshape_to_map(stem, logits.sigmoid())
            maps[stem.stream] = scatter_rows(probabilities.mean(dim=1), encoding.present[stem.stream])
        return maps

    def attention_by_head(self, batch: Batch) -> dict[str, Tensor]:
        """Return the attention of each stream's fusion tokens on that stream, in the view with all streams."""
        if self.settings.attention != "sfa":
            return {}
        encoding = self.encode_streams(batch, get_contents(self.run_stems(batch)))
        fusion_visible = self.compute_fusion_visibility(batch, self.compute_visibility(batch, self.subset_table[-1:]))
        sync_embedding = self.compute_sync_embedding(encoding.compute_agreements(), fusion_visible)
        layer_weights: list[Tensor] = []
        self.transformer.run_fusion(encoding.memory, fusion_visible, sync_embedding, layer_weights)
        # [windows, layers, heads, streams, keys]
        weights = torch.stack(layer_weights, dim=1).unflatten(3, (len(STREAMS), -1)).mean(dim=4)

        maps = {}
        offset = 0
        for name, rows in encoding.tokens_by_stem.items():
            stem = self.get_stem(name)
            keys = slice(offset, offset + rows.shape[1])
            offset = keys.stop
            stem_weights = weights[batch.present[stem.stream]][..., STREAMS.index(stem.stream), keys]
            if name == self.find_map_stem(stem.stream):
                stem_map = _reshape_to_map(stem, stem_weights.flatten(0, 2))
                maps[stem.stream] = stem_map.unflatten(0, stem_weights.shape[:3])
            elif stem.stream == LANDMARKS and stem.per_step:
                maps[stem.stream] = stem_weights
        return maps

    def backbones(self) -> list[Backbone]:
        backbones: list[Backbone | None] = [DINOV2_SMALL] if self.settings.backbone else []
        backbones += [self.get_stem(name).get_backbone() for name in self.stems]
        return list(dict.fromkeys(filter(None, backbones)))

    def frozen_backbones(self) -> list[Backbone]:
        backbones: list[Backbone | None] = [DINOV2_SMALL] if self.settings.rank else []
        for stem in map(self.get_stem, self.stems):
            if not all(parameter.requires_grad for parameter in stem.parameters()):
                backbones.append(stem.get_backbone())
        return list(dict.fromkeys(filter(None, backbones)))

    def pretrained_state(self, files: dict[Backbone, Path]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name in self.stems:
            stem = self.get_stem(name)
            backbone = stem.get_backbone()
            if backbone and backbone in files:
                stem_state = stem.load_pretrained_state(files[backbone])
                state |= {f"stems.{name}.{key}": tensor for key, tensor in stem_state.items()}
        if self.settings.backbone and DINOV2_SMALL in files:
            for key, tensor in read_tensors(files[DINOV2_SMALL]).items():
                if key.startswith("blocks.") and int(key.split(".")[1]) < self.settings.depth:
                    for old, new in DINOV2_KEY_REPLACEMENTS.items():
                        key = key.replace(old, new)
                    state[f"transformer.{key}"] = tensor
        return map_to_lora_names(state, self)

    def is_pretrained(self, parameter: str) -> bool:
        is_backbone_block = bool(self.settings.backbone) and parameter.startswith("transformer.blocks.")
        return (is_backbone_block or ".encoder." in parameter) and not is_lora(parameter)

    def lr_scale(self, parameter: str) -> float:
        return self.get_stem(parameter.split(".")[1]).lr_scale if parameter.startswith("stems.") else 1.0

    def compile_hot_parts(self) -> None:
        # These methods take a flat list of tokens, so one dynamic graph serves every combination of streams.
        for block in self.transformer.blocks:
            for name in ("project_qkv", "apply_output_layers"):
                setattr(block, name, torch.compile(getattr(block, name), dynamic=True))

    def optimise(self, fast: bool) -> None:
        merge_lora(self)
        use_fast_linears(self)
        fold_batch_norms(self)
        self._fast = fast and has_fast_bf16(self.subset_table.device)
        if self._fast and can_compile_kernels(self.subset_table.device):
            self.compile_hot_parts()


def get_contents(stem_outputs: dict[str, StemOutput]) -> dict[str, Tensor]:
    """Return the tokens of each stem that outputs any."""
    return {name: output.content for name, output in stem_outputs.items() if output.content is not None}


def _reshape_to_map(stem: Stem, values: Tensor) -> Tensor:
    """Arrange per-token `values` over the full crop for a `CropStem`, and in the grid of any other `stem`."""
    return stem.project_to_crop(values) if isinstance(stem, CropStem) else stem.reshape_to_grid(values)


def _concatenate_streams(rows: dict[str, Tensor], present: dict[str, Tensor], width: int | None = None) -> Tensor:
    """Concatenate the streams' `rows` into one row per window, with `width` zeros for a missing stream."""
    scattered = {stream: scatter_rows(values.float(), present[stream]) for stream, values in rows.items()}
    width = width or next(iter(rows.values())).shape[1]
    zeros = torch.zeros(len(present[VIDEO]), width, device=present[VIDEO].device)
    return torch.cat([scattered.get(stream, zeros) for stream in STREAMS], dim=-1)

"""HashFormer's objective: classification, forgery maps, hash codes and distillation."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from avdetect.data.samples import Example
from avdetect.losses import wfa
from avdetect.losses.classification import MaskedLosses, compute_bce, compute_multiple_instance_bce, compute_token_bce
from avdetect.losses.distillation import embedding_error
from avdetect.models.base import Network
from avdetect.models.codes import compute_agreement
from avdetect.models.hashformer.network import (
    AUDIO,
    FACE_STREAMS,
    LANDMARKS,
    STREAMS,
    VIDEO,
    Encoding,
    HashFormer,
    get_contents,
)
from avdetect.tokenizers.base import StemOutput
from avdetect.training.distributed import compute_global_mean, gather_row_groups
from avdetect.training.multiple_instance import get_dropped_logits, get_other_logits
from avdetect.utils.errors import AvdetectError
from avdetect.utils.indexing import copy_to_device, scatter_rows, select_rows
from avdetect.utils.settings import Settings

# The aligned pairs of streams for `network.codes=windows`, as published, and for `network.codes=steps`.
WINDOW_PAIRS = [(s, s) for s in (AUDIO, VIDEO, LANDMARKS)] + [(AUDIO, VIDEO), (VIDEO, AUDIO), (LANDMARKS, VIDEO)]
STEP_PAIRS = [(VIDEO, AUDIO), (LANDMARKS, AUDIO)]
MAX_LAG_STEPS = 3  # the unknown audio-video offset that the step loss tolerates
LAG_START_PROGRESS = 1 / 3  # the fraction of training after which it tolerates an offset
MAX_SYNCED_WINDOWS = 128  # windows whose steps are each other's negatives

Losses = dict[str, Tensor]


class AlignmentSettings(Settings):
    kind: Literal["hashformer"]
    alignment: Literal["none", "contrastive", "weighted", "wfa"] = "wfa"  # weighted: WFA without hashing
    label_aware: bool = True
    identity_mix: float = Field(default=0.8, ge=0, le=1)
    normalise_rows: bool = True
    attention_temperature: float = Field(default=0.1, gt=0)
    masked_share: float = Field(default=0.1, gt=0, lt=1)
    smoothing: float = Field(default=0.0, ge=0, lt=1)
    classification_weight: float = Field(default=1.0, ge=0)
    token_weight: float = Field(default=0.5, ge=0)
    mismatch_weight: float = Field(default=0.3, ge=0)
    alignment_weight: float = Field(default=1.0, ge=0)  # per pair of streams
    distillation_weight: float = Field(default=0.1, ge=0)  # per pair of streams

    def count_views(self, network: Network) -> int:
        return 2 if network.settings.codes == "windows" else 1

    def build_objective(self, network: Network) -> nn.Module:
        if not isinstance(network, HashFormer):
            raise AvdetectError(
                f"objective.kind hashformer needs the hashformer architecture, got {type(network).__name__}"
            )
        return Alignment(self, network)


def _select_stream_targets(
    example: Example, other_logits: dict[str, Tensor], stream: str, row_count: int
) -> tuple[Tensor, Tensor]:
    """Return the targets and the `other_logits` of `stream`, for the `row_count` windows in which it is present."""
    present = example.batch.present[stream]
    targets = example.stream_targets[:, STREAMS.index(stream)]
    return select_rows(targets, present, row_count), select_rows(other_logits[stream], present, row_count)


class Alignment(nn.Module):
    """HashFormer's losses, with the parameters that only training needs: mask tokens and distillation predictors.

    No shape or branch depends on a value on the device: rows are selected by `Example.get_host_masks`, or masked.
    """

    def __init__(self, settings: AlignmentSettings, network: HashFormer) -> None:
        super().__init__()
        width = network.settings.width
        self.settings = settings
        self.view_count = settings.count_views(network)
        self.pairs = WINDOW_PAIRS if network.settings.codes == "windows" else STEP_PAIRS
        self.mask_tokens = nn.ParameterDict({stream: torch.zeros(width) for stream in STREAMS})
        predicted_pairs = dict.fromkeys([*((stream, stream) for stream in STREAMS), *self.pairs])
        self.predictors = nn.ModuleDict({f"{x}_{y}": nn.Linear(width, width) for x, y in predicted_pairs})

    def mask_contents(
        self, network: HashFormer, contents: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Replace random tokens of `contents` with the mask token. Return the new contents and the masks, by stem."""
        masked_contents = {}
        token_masks = {}
        for name, content in contents.items():
            token_mask = torch.rand(content.shape[:2], device=content.device) < self.settings.masked_share
            token_mask[: len(content) // 2 * (self.view_count - 1)] = False  # the first of two views is not masked
            mask_token = self.mask_tokens[network.get_stem(name).stream].to(content.dtype)
            masked_contents[name] = torch.where(token_mask[..., None], mask_token, content)
            token_masks[name] = token_mask
        return masked_contents, token_masks

    def forward(self, network: HashFormer, example: Example, epoch: int, progress: float) -> Losses:
        settings = self.settings
        batch = example.batch
        visible = example.stream_mask[:, None]
        stem_outputs = network.run_stems(batch)
        contents = get_contents(stem_outputs)
        masked_contents = contents
        token_masks: dict[str, Tensor] = {}
        if settings.distillation_weight:
            masked_contents, token_masks = self.mask_contents(network, contents)
        fusion_visible = network.compute_fusion_visibility(batch, visible)
        encoding = network.encode_streams(batch, contents, masked_contents)
        tokens, fusion = network.fuse_streams(encoding, fusion_visible)
        stream_logits = network.compute_stream_logits(tokens, stem_outputs, batch.present)
        logits_by_stream = None if stream_logits is None else dict(zip(STREAMS, stream_logits.T, strict=True))
        other_logits = {stream: get_other_logits(example, stream, logits_by_stream) for stream in STREAMS}

        clip_logits = network.compute_clip_logits(stream_logits, fusion, visible, fusion_visible)[:, 0]
        dropped_logits = get_dropped_logits(example, other_logits)
        errors = compute_multiple_instance_bce(clip_logits, example.target, dropped_logits, settings.smoothing)
        losses = {"clip": compute_global_mean(*errors)}
        losses["stems"] = self._compute_stem_loss(network, stem_outputs, example, other_logits)
        for stream, logits in (logits_by_stream or {}).items():
            targets = example.stream_targets[:, STREAMS.index(stream)]
            errors = compute_multiple_instance_bce(logits, targets, other_logits[stream], settings.smoothing)
            losses[stream] = compute_global_mean(*errors)
        total = settings.classification_weight * sum(losses.values(), clip_logits.new_zeros(()))

        losses["tokens"] = self._compute_token_loss(network, encoding, example, other_logits)
        if network.settings.codes == "steps":
            alignment, distillation = self._compute_step_losses(network, encoding, contents, example, progress)
            losses["mismatch"] = self._compute_mismatch_loss(network, encoding, stream_logits, example)
            total = total + settings.mismatch_weight * losses["mismatch"]
        else:
            alignment, distillation = self._compute_window_losses(network, encoding, contents, example)
        reconstruction = self._compute_reconstruction_loss(network, encoding, contents, token_masks)
        losses["alignment"] = alignment
        losses["distillation"] = distillation + reconstruction
        total = total + settings.token_weight * losses["tokens"] + settings.alignment_weight * alignment
        return losses | {"loss": total + settings.distillation_weight * losses["distillation"]}

    def _create_zero(self) -> Tensor:
        return self.mask_tokens[VIDEO].new_zeros(())

    def _find_indices(self, host_mask: np.ndarray) -> Tensor:
        """Return the indices of the true entries of `host_mask`, on the device."""
        return copy_to_device(np.flatnonzero(host_mask), self.mask_tokens[VIDEO].device)

    def _average_errors(self, errors: list[MaskedLosses]) -> Tensor:
        """Return the mean of `errors` over all ranks. This is a collective call, even for a rank without errors."""
        if not errors:
            return compute_global_mean(self.mask_tokens[VIDEO].new_zeros(0))
        values, masks = zip(*errors, strict=True)
        return compute_global_mean(torch.cat(values), torch.cat(masks))

    def _compute_stem_loss(
        self,
        network: HashFormer,
        stem_outputs: dict[str, StemOutput],
        example: Example,
        other_logits: dict[str, Tensor],
    ) -> Tensor:
        """Sum a loss for each auxiliary head, so that a stem keeps learning after another has fit the training set."""
        total = self._create_zero()
        for name in network.stems:
            stem = network.get_stem(name)
            if not stem.has_head:
                continue
            logits = stem_outputs[name].logit if name in stem_outputs else None
            errors = []
            if logits is not None:
                targets, row_other_logits = _select_stream_targets(example, other_logits, stem.stream, len(logits))
                errors.append(compute_multiple_instance_bce(logits, targets, row_other_logits, self.settings.smoothing))
            total = total + self._average_errors(errors)
        return total

    def _compute_token_loss(
        self, network: HashFormer, encoding: Encoding, example: Example, other_logits: dict[str, Tensor]
    ) -> Tensor:
        errors = []
        for name, logits in network.compute_token_logits(encoding).items():
            stem = network.get_stem(name)
            labels, row_other_logits = _select_stream_targets(example, other_logits, stem.stream, len(logits))
            targets = stem.compute_grid_targets(example.masks[stem.stream])
            errors.append(compute_token_bce(stem.reshape_to_grid(logits), targets, labels, row_other_logits))
        return self._average_errors(errors)

    def _compute_reconstruction_loss(
        self, network: HashFormer, encoding: Encoding, contents: dict[str, Tensor], token_masks: dict[str, Tensor]
    ) -> Tensor:
        """Return the error of predicting the masked tokens' `contents` from their encoding."""
        total = self._create_zero()
        for stream in STREAMS:
            predictor = self.predictors[f"{stream}_{stream}"]
            errors = []
            for name in network.get_stream_stems(stream):
                if name in token_masks:
                    prediction = predictor(encoding.tokens_by_stem[name].flatten(0, 1))
                    token_errors = embedding_error(prediction, contents[name].flatten(0, 1))
                    errors.append(MaskedLosses(token_errors, token_masks[name].flatten()))
            total = total + self._average_errors(errors)
        return total

    def _compute_step_losses(
        self, network: HashFormer, encoding: Encoding, contents: dict[str, Tensor], example: Example, progress: float
    ) -> tuple[Tensor, Tensor]:
        """Return the per-step alignment and cross-stream distillation losses, on real faces with matching audio."""
        host_masks = example.get_host_masks()
        present = host_masks.present
        is_eligible = host_masks.synced if self.settings.label_aware else ~host_masks.voice_over
        alignment = self._create_zero()
        distillation = self._create_zero()
        rows_by_pair = []
        for x, y in self.pairs:
            is_selected = present[x] & present[y] & is_eligible
            local_rows = None
            errors = self.mask_tokens[VIDEO].new_zeros(0)
            if x in encoding.codes and y in encoding.codes and is_selected.any():
                x_rows = self._find_indices(is_selected[present[x]])
                y_rows = self._find_indices(is_selected[present[y]])
                x_steps = network.compute_step_tokens(x, encoding.tokens_by_stem)
                y_steps = network.compute_step_tokens(y, encoding.tokens_by_stem)
                target = network.compute_step_tokens(y, contents)
                assert x_steps is not None and y_steps is not None and target is not None
                errors = embedding_error(self.predictors[f"{x}_{y}"](x_steps[x_rows]), target[y_rows])
                local_rows = [encoding.codes[x][x_rows], encoding.codes[y][y_rows]]
                local_rows += [x_steps[x_rows].detach(), y_steps[y_rows].detach()]
            distillation = distillation + compute_global_mean(errors)
            rows_by_pair.append(local_rows)
        if self.settings.alignment == "none":
            return alignment, distillation
        for global_rows in gather_row_groups(rows_by_pair, dimension_counts=(3, 3, 3, 3), device=alignment.device):
            if global_rows:
                limited_rows = [rows[:MAX_SYNCED_WINDOWS] for rows in global_rows]
                alignment = alignment + self._compute_step_alignment(progress, *limited_rows)
        return alignment, distillation

    def _compute_step_alignment(
        self, progress: float, x_codes: Tensor, y_codes: Tensor, x_steps: Tensor, y_steps: Tensor
    ) -> Tensor:
        settings = self.settings
        weights = None
        if settings.alignment != "contrastive":
            similarity = wfa.high_bit_similarity(x_steps.flatten(0, 1)[:, None], y_steps.flatten(0, 1)[:, None])
            weights = F.normalize(wfa.weighted_labels(similarity), p=1)
        max_lag = min(MAX_LAG_STEPS, x_codes.shape[1] // 3) if progress >= LAG_START_PROGRESS else 0
        quantize = settings.alignment == "wfa"
        return wfa.step_loss(x_codes, y_codes, weights, settings.identity_mix, quantize, max_lag)

    def _compute_mismatch_loss(
        self, network: HashFormer, encoding: Encoding, stream_logits: Tensor | None, example: Example
    ) -> Tensor:
        """Pair each real speaker with another one's audio, and train the fusion tokens to classify that as fake."""
        face_rows = self._find_indices(example.get_host_masks().synced)
        if len(face_rows) < 2 or not encoding.compute_agreements() or not self.settings.mismatch_weight:
            return self._average_errors([])
        rows = {stream: face_rows.roll(1) if stream == AUDIO else face_rows for stream in STREAMS}
        visible = torch.stack([encoding.present[stream][rows[stream]] for stream in STREAMS], dim=-1)[:, None]
        audio_codes = encoding.compute_binary_codes(AUDIO)[rows[AUDIO]]
        agreements = {
            stream: compute_agreement(encoding.compute_binary_codes(stream)[face_rows], audio_codes)
            for stream in FACE_STREAMS
            if stream in encoding.codes
        }
        sync_embedding = network.compute_sync_embedding(agreements, visible)
        fusion = network.transformer.run_fusion(encoding.memory.select_rows(rows), visible, sync_embedding)
        if stream_logits is not None:
            columns = [stream_logits[rows[stream], index] for index, stream in enumerate(STREAMS)]
            stream_logits = torch.stack(columns, dim=1).detach()  # each stream is real, so its head gets no gradient
        logits = network.compute_clip_logits(stream_logits, fusion, visible, visible)[:, 0]
        return self._average_errors([compute_bce(logits, torch.ones_like(logits))])

    def _compute_window_losses(
        self, network: HashFormer, encoding: Encoding, contents: dict[str, Tensor], example: Example
    ) -> tuple[Tensor, Tensor]:
        """Return the per-window alignment loss, across views and streams, and the cross-stream distillation loss."""
        present = encoding.present
        host_present = example.get_host_masks().present
        sample_count = len(example.target) // 2
        first_view = slice(sample_count)
        second_view = slice(sample_count, None)
        alignment = self._create_zero()
        distillation = self._create_zero()
        rows_by_pair = []
        for x, y in self.pairs:
            indices = self._find_indices(host_present[x][first_view] & host_present[y][first_view])
            local_rows = None
            errors = self.mask_tokens[VIDEO].new_zeros(0)
            if len(indices):
                y_view = second_view if x == y else first_view
                x_rows = scatter_rows(encoding.tokens[x], present[x])[first_view][indices]
                y_rows = scatter_rows(encoding.tokens[y], present[y])[y_view][indices]
                x_mixed, y_mixed = self.mix_tokens(x_rows, y_rows)
                if x != y:
                    y_contents = [contents[name] for name in network.get_stream_stems(y, tokens_only=True)]
                    target = scatter_rows(torch.cat(y_contents, dim=1), present[y])[first_view][indices]
                    errors = embedding_error(self.predictors[f"{x}_{y}"](x_mixed), target)
                labels = example.stream_targets[first_view][indices]
                if x != y and AUDIO in (x, y):  # real audio may still not belong to this face
                    labels = labels.masked_fill(~example.synced[first_view][indices, None], 1)
                x_codes = network.compute_relaxed_code(x, x_mixed.mean(dim=1))
                y_codes = network.compute_relaxed_code(y, y_mixed.mean(dim=1))
                local_rows = [x_codes, y_codes, x_mixed.detach(), y_mixed.detach(), labels]
            distillation = distillation + compute_global_mean(errors)
            rows_by_pair.append(local_rows)
        if self.settings.alignment == "none":
            return alignment, distillation
        global_rows_by_pair = gather_row_groups(rows_by_pair, dimension_counts=(2, 2, 3, 3, 2), device=alignment.device)
        for (x, y), global_rows in zip(self.pairs, global_rows_by_pair, strict=True):
            if global_rows and len(global_rows[0]) > 1:
                alignment = alignment + self._compute_window_alignment(x, y, *global_rows)
        return alignment, distillation

    def mix_tokens(self, x_rows: Tensor, y_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Apply mutual attention to `x_rows` and `y_rows`. The contrastive objective uses uniform weights."""
        is_uniform = self.settings.alignment == "contrastive"
        return wfa.mutual_attention(x_rows, y_rows, torch.inf if is_uniform else self.settings.attention_temperature)

    def _compute_window_alignment(
        self, x: str, y: str, x_codes: Tensor, y_codes: Tensor, x_rows: Tensor, y_rows: Tensor, labels: Tensor
    ) -> Tensor:
        settings = self.settings
        weights = torch.eye(len(labels), device=labels.device)
        if settings.alignment != "contrastive":
            x_fake = labels[:, STREAMS.index(x)]
            y_fake = labels[:, STREAMS.index(y)]
            allowed = wfa.allowed_pairs(x_fake, y_fake, x != y) if settings.label_aware else None
            weights = wfa.weighted_labels(wfa.high_bit_similarity(x_rows, y_rows))
            weights = wfa.mend_labels(weights, settings.identity_mix, settings.normalise_rows, allowed)
        quantize = wfa.sign_straight_through if settings.alignment == "wfa" else None
        return wfa.code_loss(x_codes, y_codes, weights, quantize)

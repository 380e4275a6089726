"""Validation clips, scored from the cache after each epoch."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from avdetect.data import pseudo
from avdetect.data.augment import reencode_inputs
from avdetect.data.samples import SampleDataset
from avdetect.evaluation.metrics import compute_auroc
from avdetect.models.base import Batch, Network, Output, subsets_of
from avdetect.models.codes import FaceCodes, compute_agreement_distributions
from avdetect.models.decision import pool_logits
from avdetect.models.serialization import format_subset
from avdetect.recipes.base import Window, select_evenly_spaced
from avdetect.training.multiple_instance import get_stem_label
from avdetect.utils.files import compute_digest

LIP_SYNC = "lip-sync"


@dataclass
class ValidationScores:
    logits: np.ndarray  # [clips, subsets]
    labels: np.ndarray  # [clips, subsets]; NaN if unknown, or if the clip lacks one of the subset's streams
    clip_indices: list[int]  # into the validation clips
    speakers: dict[int, FaceCodes]  # by clip index, for the real clips with a speaking face

    @classmethod
    def concatenate_scores(cls, batches: list["ValidationScores"]) -> "ValidationScores":
        speakers = {index: codes for batch in batches for index, codes in batch.speakers.items()}
        return cls(
            logits=np.concatenate([batch.logits for batch in batches]),
            labels=np.concatenate([batch.labels for batch in batches]),
            clip_indices=[index for batch in batches for index in batch.clip_indices],
            speakers=dict(sorted(speakers.items())),
        )

    def build_table(self, samples: SampleDataset) -> pd.DataFrame:
        """Return a row for each clip of `samples` and each subset of streams whose label is known."""
        positions, subset_indices = np.nonzero(~np.isnan(self.labels) & ~np.isnan(self.logits))
        rows = [samples.rows[self.clip_indices[position]] for position in positions]
        subsets = subsets_of(samples.streams)
        metadata = {key: [getattr(row, key) for row in rows] for key in ("name", "group", "dataset", "kind")}
        scores = {
            "streams": [format_subset(subsets[index]) for index in subset_indices],
            "fake": self.labels[positions, subset_indices].astype(int),
            "logit": self.logits[positions, subset_indices],
        }
        return pd.DataFrame(metadata | scores)

    def compute_aurocs(self, samples: SampleDataset) -> dict[str, float]:
        """Return each subset's macro AUROC, and the AUROC of matched against mismatched audio under `LIP_SYNC`."""
        aurocs = {}
        for name, rows in self.build_table(samples).groupby("streams", sort=False):
            auroc = compute_macro_auroc(rows.assign(kind="") if name == "audio" else rows)  # `kind` describes the face
            if not np.isnan(auroc):
                aurocs[str(name)] = auroc
        matched, mismatched = compute_agreement_distributions(list(self.speakers.values()))
        if len(mismatched):
            is_matched = np.repeat([True, False], [len(matched), len(mismatched)])
            aurocs[LIP_SYNC] = compute_auroc(is_matched, np.r_[matched, mismatched])
        return aurocs

    def compute_loss(self) -> float:
        """Return the mean binary cross-entropy over the known labels."""
        margins = self.logits * (1 - 2 * self.labels)
        known_margins = margins[~np.isnan(margins)]
        return float(np.logaddexp(0, known_margins).sum() / max(len(known_margins), 1))


def compute_macro_auroc(rows: pd.DataFrame) -> float:
    """Return the unweighted mean, over each `kind` of fake in `rows`, of its AUROC against all real rows."""
    real_rows = rows[rows["fake"] == 0]
    aurocs = []
    for _, fake_rows in rows[rows["fake"] == 1].groupby("kind"):
        compared = pd.concat([real_rows, fake_rows])
        aurocs.append(compute_auroc(compared["fake"].to_numpy() == 1, compared["logit"].to_numpy()))
    return float(np.mean(aurocs or np.nan))


@dataclass
class ClipBatch:
    """The windows of several validation clips."""

    batch: Batch
    window_counts: list[int]  # per clip
    labels: np.ndarray  # [clips, subsets]
    clip_indices: list[int]

    def to(self, device: torch.device) -> "ClipBatch":
        return replace(self, batch=self.batch.to(device))

    def pin_memory(self) -> "ClipBatch":
        return replace(self, batch=self.batch.map_tensors(torch.Tensor.pin_memory))

    def compute_scores(self, network: Network, temperature: float) -> ValidationScores:
        """Run `network`, and pool each clip's window logits at `temperature`."""
        output = network(self.batch)
        window_logits = output.logits.float().cpu().split(self.window_counts)
        clip_logits = np.stack([pool_logits(logits.numpy(), temperature) for logits in window_logits])
        return ValidationScores(clip_logits, self.labels, self.clip_indices, self._collect_speakers(output))

    def _collect_speakers(self, output: Output) -> dict[int, FaceCodes]:
        """Return the hash codes of each real clip that has at least two windows with a speaking face."""
        if not output.agreement:
            return {}
        lacks_agreement = torch.stack(list(output.agreement.values())).isnan().any(dim=0)[:, 0]
        is_speaking = ~self.batch.voice_over & ~lacks_agreement
        rows_by_clip = torch.arange(len(is_speaking), device=is_speaking.device).split(self.window_counts)
        speakers = {}
        for clip_index, clip_rows, labels in zip(self.clip_indices, rows_by_clip, self.labels, strict=True):
            rows = clip_rows[is_speaking[clip_rows]]
            if labels[-1] == 0 and len(rows) > 1:
                face_codes = [output.features[f"{stream}_codes"][rows].cpu() for stream in output.agreement]
                speakers[clip_index] = FaceCodes(torch.stack(face_codes), output.features["audio_codes"][rows].cpu())
        return speakers


def needs_pseudo_fakes(samples: SampleDataset) -> bool:
    return bool(samples.data.pseudo_share) and not any(row.fake for row in samples.rows)


class ValidationClips:
    """Batches of complete clips. If no clip is fake and training uses pseudo-fakes, each also appears as those."""

    def __init__(self, samples: SampleDataset, window_limit: int | None, batch_size: int) -> None:
        self.samples = samples
        self._window_limit = window_limit
        items: list[tuple[int, str | None]] = [(index, None) for index in range(len(samples.rows))]
        if needs_pseudo_fakes(samples):
            kinds = [kind for kind in samples.data.pseudo_kinds if kind != "mismatch"]
            for index, row in enumerate(samples.rows):
                items += [(index, kind) for kind in pseudo.list_applicable_kinds(row.streams, kinds)]
        max_window_count = max(len(row.entry.windows) for row in samples.rows)
        clips_per_batch = max(batch_size // min(max_window_count, window_limit or max_window_count), 1)
        self._batches = [items[start : start + clips_per_batch] for start in range(0, len(items), clips_per_batch)]

    def __len__(self) -> int:
        return len(self._batches)

    def compute_digest(self) -> str:
        """Hash everything that determines the batches."""
        samples = self.samples
        return compute_digest(
            f"{samples.compute_digest()} {self._window_limit} {samples.data.val_reencoded} {self._batches}"
        )

    def get_clip_indices(self, batch_index: int) -> list[int]:
        return [clip_index for clip_index, _ in self._batches[batch_index]]

    def _load_clip_windows(self, clip_index: int, pseudo_kind: str | None) -> list[Window]:
        samples = self.samples
        row = samples.rows[clip_index]
        requested_streams = row.streams.intersection(samples.streams)
        usable = [index for index, streams in enumerate(row.entry.streams) if requested_streams.intersection(streams)]
        # A partly fake clip keeps all of its cached windows, because a subset could miss its fake spans.
        limit = None if row.video_spans or row.audio_spans else self._window_limit
        indices = [usable[position] for position in select_evenly_spaced(len(usable), limit)]
        windows = [row.entry.load_window(index).select_streams(row.streams) for index in indices]
        if pseudo_kind:
            rng = np.random.default_rng(clip_index)
            windows = [
                samples.create_pseudo_fake(row, window, pseudo_kind, slice(None), rng) or window for window in windows
            ]
        if samples.data.val_reencoded and clip_index % 2:
            windows = [replace(window, inputs=reencode_inputs(window.inputs)) for window in windows]
        return windows

    def _get_subset_labels(self, clip_index: int, pseudo_kind: str | None, windows: list[Window]) -> list[float]:
        samples = self.samples
        labels = pseudo.LABELS[pseudo_kind] if pseudo_kind else samples.get_labels(samples.rows[clip_index])
        if len(samples.streams) == 1:
            # A face stem that is trained alone is validated on the clip's label if that names no stream.
            return [get_stem_label(labels, *samples.streams)]
        present = {stream for window in windows for stream in window.streams}
        subsets = subsets_of(samples.streams)
        return [labels.get_subset_label(subset) if present.issuperset(subset) else np.nan for subset in subsets]

    def load_windows(self, batch_index: int) -> tuple[list[Window], list[int], np.ndarray]:
        """Return a batch's windows, each clip's window count, and the labels as [clips, subsets]."""
        windows = []
        window_counts = []
        labels = []
        for clip_index, pseudo_kind in self._batches[batch_index]:
            clip_windows = self._load_clip_windows(clip_index, pseudo_kind)
            windows += clip_windows
            window_counts.append(len(clip_windows))
            labels.append(self._get_subset_labels(clip_index, pseudo_kind, clip_windows))
        return windows, window_counts, np.array(labels, float)

    def __getitem__(self, batch_index: int) -> ClipBatch:
        windows, window_counts, labels = self.load_windows(batch_index)
        batch = Batch.stack_windows(windows, self.samples.streams)
        return ClipBatch(batch, window_counts, labels, self.get_clip_indices(batch_index))

"""Load cached windows as augmented, labeled training samples, and collate them into batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from types import SimpleNamespace
from typing import Any, Protocol

import cv2
import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from avdetect.data import pseudo
from avdetect.data.augment import AUGMENTATIONS, AugmentationName, RandomGenerator, rescale_round_trip
from avdetect.data.augment_audio import mix_at_snr
from avdetect.data.batch import Batch
from avdetect.data.labels import Labels, overlaps_spans, select_label_tracks
from avdetect.data.sampling import SampleSpec
from avdetect.recipes.base import PARENT_STREAMS, Recipe, Window
from avdetect.utils.files import compute_digest
from avdetect.utils.settings import Settings

VERSION = 3  # increment it when augmentations or pseudo-fakes change, to invalidate cached features and stems
BACKGROUND_PROBABILITY = 0.25  # of background audio, per pair, with the `sharing` augmentation
MASK_CELLS = 14  # per side of a crop
MASK_STEPS = 25  # per window of audio
# The last element of a sample's seed, which gives each of these steps an independent generator
DROPOUT_SEED = 1
AUGMENTATION_SEED = 2
BACKGROUND_SEED = 3


class DataSettings(Settings):
    windows: int = Field(default=4, ge=1, le=10_000)  # cached per clip
    val_windows: int | None = Field(default=None, ge=1)  # cached windows used per validation clip; null for all
    val_reencoded: bool = False  # compress every second validation clip to the quality of a video call
    split_seed: int = Field(default=0, ge=0)
    augmentation: AugmentationName = "none"
    variants: tuple[int, int] | None = None  # a fixed count of augmented copies per (real, fake) clip
    unlabelled: bool = False  # treat a clip without a label as real
    streams: tuple[str, ...] | None = None  # train on only these streams
    stream_dropout: float = Field(default=0.0, ge=0, lt=1)
    audio_only_share: float | None = Field(default=None, ge=0, le=1)  # fraction of pairs; null: the fraction of clips
    pseudo_share: float = Field(default=0.0, ge=0, le=1)  # probability of pairing a real clip with its pseudo-fake
    pseudo_kinds: tuple[pseudo.PseudoKind, ...] = ("face", "mouth", "voice", "mismatch")


@dataclass
class Sample:
    """One augmented view of a training window, with its labels."""

    window: Window
    labels: Labels
    synced: bool = False  # the face is real, and the audio is its speech
    # The fake fraction at each position, or NaN if unknown: "video" [crops, cells, cells] and "audio" [steps].
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    retained_streams: list[str] | None = None  # after stream dropout; None for all
    other_views: list["Sample"] = field(default_factory=list)


@dataclass
class HostMasks:
    """The masks of an `Example` that determine tensor shapes in a loss, in host memory. Each is [windows]."""

    present: dict[str, np.ndarray]
    voice_over: np.ndarray
    synced: np.ndarray


@dataclass
class Example:
    """A training batch with its targets. With several views, the rows are ordered by view, then by sample."""

    batch: Batch
    stream_mask: Tensor  # [windows, streams]: true for the streams that remain after stream dropout
    target: Tensor  # [windows]: the label of the remaining streams
    stream_targets: Tensor  # [windows, streams]
    unattributed: Tensor  # [windows]: the face or the voice is fake, and it is unknown which
    synced: Tensor  # [windows]
    masks: dict[str, Tensor]  # by stream, with a row for each window that has the stream
    _host_masks: HostMasks | None = None  # set by `to`

    def get_host_masks(self) -> HostMasks:
        """Return the masks in host memory. After `to`, this does not read from the device."""
        return self._host_masks or HostMasks(
            {stream: mask.numpy(force=True) for stream, mask in self.batch.present.items()},
            self.batch.voice_over.numpy(force=True),
            self.synced.numpy(force=True),
        )

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Example":
        tensors = {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        masks = {stream: function(mask) for stream, mask in self.masks.items()}
        return Example(batch=self.batch.map_tensors(function), masks=masks, _host_masks=None, **tensors)

    def to(self, device: torch.device) -> "Example":
        example = self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))
        return replace(example, _host_masks=self.get_host_masks())

    def pin_memory(self) -> "Example":
        """Return a copy in page-locked memory. A DataLoader with `pin_memory=True` calls this."""
        return self.map_tensors(Tensor.pin_memory)


class LabeledSample(Protocol):
    labels: Labels
    synced: bool
    masks: dict[str, np.ndarray]


def build_example(batch: Batch, samples: Sequence[LabeledSample], retained_streams: Sequence[Sequence[str]]) -> Example:
    """Add the targets of `samples` to their `batch`. `retained_streams` lists each one's streams after dropout."""
    streams = list(batch.present)
    targets = [sample.labels.get_subset_label(names) for sample, names in zip(samples, retained_streams, strict=True)]
    stream_targets = [[sample.labels.get_subset_label([stream]) for stream in streams] for sample in samples]
    is_absent = ~torch.stack(list(batch.present.values()), dim=1)
    masks = {stream: [sample.masks[stream] for sample in samples if stream in sample.masks] for stream in streams}
    return Example(
        batch=batch,
        stream_mask=torch.tensor([[stream in names for stream in streams] for names in retained_streams]),
        target=torch.tensor(targets).float(),
        stream_targets=torch.tensor(stream_targets).float().masked_fill(is_absent, torch.nan),
        unattributed=torch.tensor([sample.labels.is_unattributed for sample in samples]),
        synced=torch.tensor([sample.synced for sample in samples]),
        masks={stream: torch.from_numpy(np.stack(arrays)) for stream, arrays in masks.items() if arrays},
    )


def collate_samples(samples: Sequence[Sample], streams: tuple[str, ...]) -> Example:
    """Stack the `streams` of `samples`, followed by those of their other views."""
    samples_by_view = zip(*(sample.other_views for sample in samples), strict=True)
    views = [*samples, *chain.from_iterable(samples_by_view)]
    batch = Batch.stack_windows([view.window for view in views], streams)
    return build_example(batch, views, [view.retained_streams or view.window.streams for view in views])


def drop_streams(streams: Sequence[str], probability: float, rng: RandomGenerator) -> list[str]:
    """Drop each of `streams` with `probability`, and return the rest. At least one stream always remains."""
    retained_streams = [stream for stream in streams if rng.random() >= probability]
    return retained_streams or [streams[int(rng.integers(len(streams)))]]


def filter_by_streams(clips: pd.DataFrame, streams: Sequence[str]) -> pd.DataFrame:
    """Return the prepared `clips` that have any of `streams`, with added `streams` and `face_size` columns."""
    available_streams = [frozenset(streams).intersection(chain(*entry.streams)) for entry in clips["entry"]]
    clips = clips.assign(streams=available_streams, face_size=[entry.face_size for entry in clips["entry"]])
    return clips[[bool(names) for names in available_streams]].reset_index(drop=True)


class SampleDataset:
    """A map-style dataset whose keys are `SampleSpec`s."""

    def __init__(
        self,
        clips: pd.DataFrame,
        streams: tuple[str, ...],
        recipe: Recipe,
        data: DataSettings,
        view_count: int = 1,
        single_crop: bool = False,
        model_streams: tuple[str, ...] | None = None,
    ) -> None:
        """Create a dataset over `clips`, which come from `filter_by_streams`.

        `single_crop` selects one crop per window, for a stem that encodes crops independently. When a stem is trained
        separately, `model_streams` are the streams of the full model, which determine the labels.
        """
        self.rows: list[Any] = [SimpleNamespace(**row) for row in clips.to_dict("records")]
        self.streams = streams
        self.recipe = recipe
        self.data = data
        self.view_count = view_count
        self.single_crop = single_crop
        self._model_streams = model_streams or streams
        self._background_windows = [
            (row.entry, index)
            for row in self.rows
            if row.audio_fake == 0 and "video" in row.entry.tracks
            for index, window_streams in enumerate(row.entry.streams)
            if "audio" in window_streams
        ]

    def __getitem__(self, spec: SampleSpec) -> Sample:
        """Return the sample for `spec` with its other views, after stream dropout."""
        views = [self.load_sample(spec, view) for view in range(self.view_count)]
        for view, sample in enumerate(views):
            rng = np.random.default_rng([*spec.seed, view, DROPOUT_SEED])
            sample.retained_streams = drop_streams(sample.window.streams, self.data.stream_dropout, rng)
        return replace(views[0], other_views=views[1:])

    def collate(self, samples: Sequence[Sample]) -> Example:
        return collate_samples(samples, self.streams)

    def compute_digest(self) -> str:
        """Return a digest of the clips and settings that determine the output of `load_sample`."""
        columns = ("fake", "video_fake", "audio_fake", "group", "method", "dataset", "original")
        clips = [
            (row.entry.file.parts[-3:], sorted(row.streams), *(getattr(row, column) for column in columns))
            for row in self.rows
        ]
        settings = self.data.model_dump_json(exclude={"stream_dropout", "val_windows", "val_reencoded"})
        return compute_digest(f"{VERSION} {clips} {settings} {self.streams} {self._model_streams} {self.single_crop}")

    def get_labels(self, row: Any, window: Window | None = None) -> Labels:
        """Return the labels of the clip in `row`, or of its `window`."""
        tracks = select_label_tracks(row.entry.tracks, self._model_streams)
        return Labels.derive_from_row(row, tracks, (window.start, window.end) if window else None)

    def load_sample(self, spec: SampleSpec, view: int = 0) -> Sample:
        """Return the augmented sample for `spec`, before stream dropout. Each `view` index has its own augmentation."""
        row = self.rows[spec.clip_index]
        window = self._load_window(spec)
        labels = self.get_labels(row, window)
        crops = slice(None)
        if self.single_crop:
            crop_index = int(spec.position * 1000) % len(window.inputs["video"])
            crops = slice(crop_index, crop_index + 1)
            window.inputs["video"] = window.inputs["video"][crops]

        rng = np.random.default_rng([*spec.seed, view])
        if spec.pseudo_kind:
            pseudo_fake = self.create_pseudo_fake(row, window, spec.pseudo_kind, crops, rng)
            if pseudo_fake:
                window = pseudo_fake
                labels = pseudo.LABELS[spec.pseudo_kind]
        has_smaller_partner = "video" in window.inputs and spec.face_size < 0.9 * row.face_size
        if has_smaller_partner and self.data.augmentation == "sharing":
            frames = window.inputs["video"]
            window.inputs["video"] = rescale_round_trip(frames, min(spec.face_size / frames.shape[2], 1))

        if self.data.variants:
            variant_index = int(rng.integers(self.data.variants[row.fake]))
            seed = [spec.seed[0], spec.clip_index, variant_index]
        else:
            # Both samples of a pair get this seed, so that the augmentation carries no information about the label.
            seed = [*spec.seed[:-1], view, AUGMENTATION_SEED]
        window = self._augment_window(window, seed)
        masks = self._extract_masks(row, window, labels)
        is_audiovisual = "audio" in window.inputs and len(window.streams) > 1
        synced = labels.joint == 0 and not window.voice_over and is_audiovisual
        return Sample(window, labels, synced, masks)

    def create_pseudo_fake(
        self, row: Any, window: Window, kind: str, crops: slice, rng: RandomGenerator
    ) -> Window | None:
        """Return a pseudo-fake of the real `window`, or None if it lacks an input that `kind` requires.

        `crops` says which of the recipe's crops `window` holds.
        """
        if not pseudo.list_applicable_kinds(window.inputs, [kind]):
            return None
        replacements: dict[str, np.ndarray] | None
        if kind == "voice":
            replacements = {"audio": pseudo.resynthesize_speech(window.inputs["audio"], rng)}
        elif kind == "mismatch":
            replacements = self._load_mismatched_audio(row, window, rng)
        else:
            replacements = self._blend_face(window, kind == "mouth", crops, rng)
        if replacements is None:
            return None
        return replace(window, inputs=window.inputs | replacements)

    def _load_window(self, spec: SampleSpec) -> Window:
        """Load the window for `spec`. In a partly fake clip, fake windows are preferred."""
        row = self.rows[spec.clip_index]
        required_streams = pseudo.REQUIRED_STREAMS[spec.pseudo_kind] if spec.pseudo_kind else set()
        allowed_streams = spec.streams & row.streams

        def compute_priority(index: int) -> tuple[bool, bool, bool]:
            streams = allowed_streams.intersection(row.entry.streams[index])
            is_usable = bool(streams.intersection(self.streams))
            is_fake = self.get_labels(row, row.entry.windows[index]).get_subset_label(streams) == 1
            return is_usable, required_streams <= streams, is_fake

        window_index = spec.window_index
        if window_index is None:
            priorities = [compute_priority(index) for index in range(len(row.entry.windows))]
            highest_priority = max(priorities)
            candidates = [index for index, priority in enumerate(priorities) if priority == highest_priority]
            window_index = candidates[int(spec.position * len(candidates))]
        names = set(allowed_streams)
        if not self.single_crop:
            names.update(name for name, stream in PARENT_STREAMS.items() if stream in allowed_streams)
        return row.entry.load_window(window_index, names)

    @staticmethod
    def _load_mismatched_audio(row: Any, window: Window, rng: RandomGenerator) -> dict[str, np.ndarray] | None:
        """Load the audio of another window of the same clip that does not overlap `window`, if there is one."""
        duration = window.end - window.start
        candidates = [
            index
            for index, other in enumerate(row.entry.windows)
            if abs(other.start - window.start) >= duration and "audio" in row.entry.streams[index]
        ]
        if window.voice_over or not candidates:
            return None
        return row.entry.load_window(rng.choice(candidates), ["audio"]).inputs

    def _blend_face(
        self, window: Window, mouth_only: bool, crops: slice, rng: RandomGenerator
    ) -> dict[str, np.ndarray] | None:
        """Return the `video` and `mask` of a self-blend of `window`, or None if no landmarks are found."""
        frames = window.inputs["video"]
        landmarks: np.ndarray | None
        if "landmarks" in window.inputs:
            landmarks = window.inputs["landmarks"][list(self.recipe.crops[crops])]  # type: ignore[attr-defined]
        else:
            landmarks = pseudo.detect_crop_landmarks(frames)
        if landmarks is None:
            return None
        resolution_ratio = 1.0
        if window.crop_box:
            crop_width = window.crop_box[2] - window.crop_box[0]
            resolution_ratio = min(crop_width / frames.shape[1], 1)
        video, mask = pseudo.create_self_blend(frames, landmarks, mouth_only, resolution_ratio, rng)
        return {"video": video, "mask": mask}

    def _augment_window(self, window: Window, seed: list[int]) -> Window:
        inputs = window.select_streams([*self.streams, "mask"]).inputs
        if "audio" in inputs and self.data.augmentation == "sharing":
            inputs["audio"] = self._add_background(inputs["audio"], np.random.default_rng([*seed, BACKGROUND_SEED]))
        augment, _ = AUGMENTATIONS[self.data.augmentation]
        return replace(window, inputs=augment(inputs, np.random.default_rng(seed)))

    def _add_background(self, samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
        """Randomly mix in the reversed audio of a real video. Otherwise only real voices would have ambient noise."""
        if not self._background_windows or rng.random() >= BACKGROUND_PROBABILITY:
            return samples
        entry, index = self._background_windows[rng.integers(len(self._background_windows))]
        background = entry.load_window(index, ["audio"]).inputs["audio"][::-1]
        return mix_at_snr(samples, background, snr_db=rng.uniform(2, 20))

    @staticmethod
    def _extract_masks(row: Any, window: Window, labels: Labels) -> dict[str, np.ndarray]:
        """Return the values of `Sample.masks`, and remove a self-blend's `mask` from `window.inputs`."""
        masks = {}
        blend_masks = window.inputs.pop("mask", None)
        if blend_masks is not None:
            size = (MASK_CELLS, MASK_CELLS)
            masks["video"] = np.stack([cv2.resize(mask, size, interpolation=cv2.INTER_AREA) for mask in blend_masks])
        elif "video" in window.inputs:
            # The label of a dataset's fake does not say which region of the face is manipulated.
            shape = (len(window.inputs["video"]), MASK_CELLS, MASK_CELLS)
            masks["video"] = np.full(shape, 0 if labels.video == 0 else np.nan, np.float32)
        if "audio" in window.inputs:
            masks["audio"] = np.full(MASK_STEPS, labels.audio, np.float32)
            if row.audio_spans:
                steps = pairwise(np.linspace(window.start, window.end, MASK_STEPS + 1))
                masks["audio"][:] = [overlaps_spans(row.audio_spans, *step, min_overlap=0.02) for step in steps]
        return masks

"""The stem encoders' outputs for a fixed set of samples, computed once and read from disk by memory map.

A shard is a directory. It holds the metadata of its windows, and one file of features for each encoder.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from torch.utils.data import Dataset

from avdetect.data.labels import Labels
from avdetect.data.samples import Example, SampleDataset, build_example, collate_samples, drop_streams
from avdetect.data.sampling import PairSampler
from avdetect.models.base import Batch
from avdetect.models.hashformer.network import STREAMS
from avdetect.recipes.base import Window
from avdetect.tokenizers.base import Stem
from avdetect.training.stages import compute_cache_key
from avdetect.training.validation import ClipBatch, ValidationClips
from avdetect.utils.files import compute_digest, write_atomic
from avdetect.utils.precision import autocast_bf16

log = logging.getLogger(__name__)
SHARD_SIZE = 256  # samples
SHARDS_PER_LOG_LINE = 16
ENCODER_BATCH_SIZE = 8
METADATA_FILE = "metadata.safetensors"
UNKNOWN_LABELS = Labels(*[np.nan] * 4)
MASKED_STREAMS = ("video", "audio")
# The stem settings that affect `Stem.extract_features`.
ENCODER_KEYS = {
    *("kind", "backbone", "depth", "field", "size", "cells", "crops"),
    *("patch", "tubelet", "spectrogram"),
}

Tensors = dict[str, Tensor]


def is_intact(path: Path) -> bool:
    """Return whether `path` is a safetensors file with the length that its header states."""
    if not path.exists():
        return False
    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        log.warning(f"The cache file {path} is damaged; computing it again")
        return False


@dataclass(frozen=True)
class FeatureFile:
    name: str  # within each shard
    stream: str  # the file has a row for each window with this stream


class FeatureCache:
    """Computes the missing and damaged files of shards. A lock makes concurrent processes compute each file once."""

    def __init__(self, stems: Mapping[str, Stem], directory: Path, device: torch.device, use_bf16: bool) -> None:
        self._stems = stems
        self._directory = directory
        self._device = device
        self._use_bf16 = use_bf16
        self.files = {name: FeatureFile(self._get_file_name(stem), stem.stream) for name, stem in stems.items()}

    def _get_file_name(self, stem: Stem) -> str:
        config = stem.settings.model_dump(mode="json", include=ENCODER_KEYS) | {"bf16": self._use_bf16}
        weights = {key: tensor for key, tensor in stem.state_dict().items() if key.startswith("encoder.")}
        return f"{compute_cache_key(config, weights=weights)}.safetensors"

    def _encode_windows(self, stem: Stem, windows: Sequence[Window]) -> Tensor:
        windows = [window.select_streams([stem.stream]) for window in windows if stem.stream in window.inputs]
        stem.eval().to(self._device)
        chunks = []
        for start in range(0, len(windows), ENCODER_BATCH_SIZE):
            batch = Batch.stack_windows(windows[start : start + ENCODER_BATCH_SIZE], STREAMS).to(self._device)
            with torch.no_grad(), autocast_bf16(self._device, self._use_bf16):
                rows = stem.extract_features(batch.inputs)
            if rows.is_floating_point():
                rows = rows.half() if stem.supports_fp16_features else rows.float()
            chunks.append(rows.cpu())
        return torch.cat(chunks).contiguous() if chunks else torch.zeros(0)

    def _fill_shard(self, key: str, load_windows: Callable[[], tuple[list[Window], Tensors]]) -> Path:
        """Return the shard's directory. `load_windows` returns its windows and their metadata."""
        shard = self._directory / key[:2] / key
        shard.mkdir(parents=True, exist_ok=True)
        with FileLock(shard / ".lock"):
            has_metadata = is_intact(shard / METADATA_FILE)
            missing = [name for name, file in self.files.items() if not is_intact(shard / file.name)]
            if missing or not has_metadata:
                windows, metadata = load_windows()
                for name in missing:
                    features = self._encode_windows(self._stems[name], windows)
                    write_atomic(shard / self.files[name].name, save({"features": features}))
                metadata["present"] = torch.tensor([[stream in w.inputs for stream in STREAMS] for w in windows])
                metadata["voice_over"] = torch.tensor([window.voice_over for window in windows])
                write_atomic(shard / METADATA_FILE, save(metadata))
        return shard

    def cache_samples(self, samples: SampleDataset, sampler: PairSampler, sample_count: int) -> list[Path]:
        """Return the shards that hold the first `sample_count` samples of `sampler`."""

        def load_windows(pairs: range) -> tuple[list[Window], Tensors]:
            if 2 * pairs.start % (SHARDS_PER_LOG_LINE * SHARD_SIZE) == 0:
                log.info(f"Caching stem features: {2 * pairs.start:,} of {sample_count:,} samples are done")
            draws = [draw for index in pairs for draw in sampler.sample_pair(index)]
            loaded = [samples.load_sample(draw) for draw in draws]
            entry_names = [samples.rows[draw.clip_index].entry.file.name for draw in draws]
            masks = collate_samples(loaded, STREAMS).masks
            metadata = {
                "labels": torch.tensor([astuple(sample.labels) for sample in loaded], dtype=torch.float32),
                "synced": torch.tensor([sample.synced for sample in loaded]),
                "clip_ids": torch.tensor([int(compute_digest(name)[:15], 16) for name in entry_names]),
            }
            metadata |= {f"mask.{stream}": mask.half() for stream, mask in masks.items()}
            return [sample.window for sample in loaded], metadata

        input_digest = samples.compute_digest()
        pair_count = sample_count // 2
        shards = []
        for start in range(0, pair_count, SHARD_SIZE // 2):
            pairs = range(start, min(start + SHARD_SIZE // 2, pair_count))
            key = compute_cache_key({"seed": sampler.seed, "pairs": [pairs.start, pairs.stop]}, [input_digest])
            shards.append(self._fill_shard(key, partial(load_windows, pairs)))
        return shards

    def cache_validation(self, validation: ValidationClips) -> list[Path]:
        """Return a shard for each batch of `validation`."""

        def load_windows(index: int) -> tuple[list[Window], Tensors]:
            windows, counts, labels = validation.load_windows(index)
            metadata = {"counts": counts, "labels": labels, "clips": validation.get_clip_indices(index)}
            return windows, {name: torch.tensor(values) for name, values in metadata.items()}

        input_digest = validation.compute_digest()
        return [
            self._fill_shard(compute_cache_key({"batch": index}, [input_digest]), partial(load_windows, index))
            for index in range(len(validation))
        ]


@dataclass(frozen=True)
class FeatureDraw:
    """A key of `FeatureDataset`."""

    index: int
    retained_streams: list[str] | None = None  # the streams that stream dropout left; None for all
    use_labels: bool = True


@dataclass
class FeatureSample:
    features: Tensors  # by stem
    streams: list[str]
    retained_streams: list[str]
    voice_over: bool
    labels: Labels
    synced: bool
    masks: dict[str, np.ndarray]


def _read_row(path: Path, name: str, row: int) -> np.ndarray:
    with safe_open(path, "numpy") as file:
        return file.get_slice(name)[row]


class FeatureDataset(Dataset[FeatureSample]):
    """Only the samples' labels and positions are in memory. Features and masks are read when a sample is requested."""

    def __init__(self, shards: Sequence[Path], files: Mapping[str, FeatureFile]) -> None:
        self.shards = list(shards)
        self._files = dict(files)
        self._streams = tuple(stream for stream in STREAMS if any(file.stream == stream for file in files.values()))
        tables = [self._read_metadata(index) for index in range(len(self.shards))]
        self._columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    def _read_metadata(self, shard_index: int) -> dict[str, np.ndarray]:
        with safe_open(self.shards[shard_index] / METADATA_FILE, "numpy") as file:
            columns = {key: file.get_tensor(key) for key in ("present", "voice_over", "labels", "synced", "clip_ids")}
        # A sample's row in a file is its rank among the shard's samples that have the file's stream.
        columns["rows"] = columns["present"].cumsum(axis=0) - 1
        columns["shard"] = np.full(len(columns["rows"]), shard_index)
        return columns

    def __len__(self) -> int:
        return len(self._columns["shard"])

    def get_streams(self, index: int) -> list[str]:
        return [stream for stream in self._streams if self._columns["present"][index, STREAMS.index(stream)]]

    def get_labels(self, index: int) -> Labels:
        return Labels(*self._columns["labels"][index].tolist())

    def find_synced(self) -> np.ndarray:
        """Return the indices of the real faces with matching audio."""
        return np.flatnonzero(self._columns["synced"])

    def count_clips(self, indices: Iterable[int]) -> int:
        return len(np.unique(self._columns["clip_ids"][list(indices)]))

    def __getitem__(self, draw: FeatureDraw) -> FeatureSample:
        index = draw.index
        shard = self.shards[self._columns["shard"][index]]
        streams = self.get_streams(index)
        rows = {stream: int(self._columns["rows"][index, STREAMS.index(stream)]) for stream in streams}
        features = {
            name: torch.from_numpy(_read_row(shard / file.name, "features", rows[file.stream]))
            for name, file in self._files.items()
            if file.stream in rows
        }
        masks = {
            stream: _read_row(shard / METADATA_FILE, f"mask.{stream}", rows[stream]).astype(np.float32)
            for stream in MASKED_STREAMS
            if stream in rows
        }
        return FeatureSample(
            features,
            streams,
            retained_streams=draw.retained_streams or streams,
            voice_over=bool(self._columns["voice_over"][index]),
            labels=self.get_labels(index) if draw.use_labels else UNKNOWN_LABELS,
            synced=bool(self._columns["synced"][index]),
            masks=masks if draw.use_labels else {stream: np.full_like(mask, np.nan) for stream, mask in masks.items()},
        )

    def collate(self, samples: Sequence[FeatureSample]) -> Example:
        rows = {name: [sample.features[name] for sample in samples if name in sample.features] for name in self._files}
        batch = Batch(
            inputs={},
            present={stream: torch.tensor([stream in s.streams for s in samples]) for stream in self._streams},
            voice_over=torch.tensor([sample.voice_over for sample in samples]),
            features={name: torch.stack(tensors) for name, tensors in rows.items() if tensors},
        )
        return build_example(batch, samples, [sample.retained_streams for sample in samples])


class ValidationFeatures(Dataset[ClipBatch]):
    """An item is the batch of clips in one shard."""

    def __init__(self, shards: Sequence[Path], files: Mapping[str, FeatureFile]) -> None:
        self._shards = list(shards)
        self._files = dict(files)

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: int) -> ClipBatch:
        shard = self._shards[index]
        metadata = load_file(shard / METADATA_FILE)
        features = {name: load_file(shard / file.name)["features"] for name, file in self._files.items()}
        batch = Batch(
            inputs={},
            present=dict(zip(STREAMS, metadata["present"].T.contiguous(), strict=True)),
            voice_over=metadata["voice_over"],
            features={name: rows for name, rows in features.items() if len(rows)},
        )
        # The scores keep a reference to the labels, so copy them to release the memory map.
        labels = metadata["labels"].numpy().copy()
        return ClipBatch(batch, metadata["counts"].tolist(), labels, metadata["clips"].tolist())


@lru_cache(4)
def _get_permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 2]).permutation(count)


def _get_shuffled_index(seed: int, position: int, count: int) -> int:
    """Return an entry of an endless series of permutations of `range(count)`."""
    epoch, offset = divmod(position, count)
    return int(_get_permutation(seed, epoch, count)[offset])


class FeaturePairSampler:
    """Draws each cached pair once per pass, with stream dropout, and adds `extra_speakers` samples to each batch."""

    def __init__(self, dataset: FeatureDataset, seed: int, stream_dropout: float, extra_speakers: int) -> None:
        self._dataset = dataset
        self._seed = seed
        self._stream_dropout = stream_dropout
        self._speakers = dataset.find_synced()
        self._extra_speakers = min(extra_speakers, len(self._speakers))

    def sample_batch(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> list[FeatureDraw]:
        start = (step * world_size + rank) * (batch_size // 2)
        draws = []
        for position in range(start, start + batch_size // 2):
            pair = _get_shuffled_index(self._seed, position, len(self._dataset) // 2)
            rng = np.random.default_rng([self._seed, position])
            for index in (2 * pair, 2 * pair + 1):
                retained_streams = drop_streams(self._dataset.get_streams(index), self._stream_dropout, rng)
                draws.append(FeatureDraw(index, retained_streams))
        speakers = np.random.default_rng([self._seed, start, 1]).choice(self._speakers, self._extra_speakers, False)
        # Without labels, so that the few sources with speech do not dominate the real class.
        return draws + [FeatureDraw(int(index), use_labels=False) for index in speakers]


class FeatureSubsetSampler:
    """Draws each entry of `indices` once per pass."""

    def __init__(self, indices: Sequence[int], seed: int) -> None:
        self._indices = indices
        self._seed = seed

    def sample_batch(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> list[FeatureDraw]:
        start = (step * world_size + rank) * batch_size
        offsets = (_get_shuffled_index(self._seed, i, len(self._indices)) for i in range(start, start + batch_size))
        return [FeatureDraw(self._indices[offset]) for offset in offsets]

"""A stage: a network, its data, and the config that holds its objective and optimizer settings."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd
import torch
from safetensors.torch import save
from torch import Tensor

from avdetect.data.manifest import select
from avdetect.data.samples import Example, SampleDataset
from avdetect.data.sampling import PairSampler
from avdetect.models.base import Network
from avdetect.tokenizers.base import Stem
from avdetect.tokenizers.standardize import Standardize, enable_fitting
from avdetect.training.config import RUNTIME_KEYS, Config
from avdetect.training.validation import ClipBatch, ValidationClips
from avdetect.utils.files import compute_digest

KEY_LENGTH = 32
PROBE_BATCH_SIZE = 16


class StepSampler(Protocol):
    def sample_batch(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> list[Any]:
        """Return the dataset keys of one rank's batch. They depend only on the arguments and the seed."""


class TrainingDataset(Protocol):
    def __getitem__(self, key: Any, /) -> Any: ...

    def collate(self, samples: Sequence[Any]) -> Example: ...


class ValidationDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> ClipBatch: ...


@dataclass
class StageData:
    sampler: StepSampler
    dataset: TrainingDataset
    validation: ValidationDataset | None  # without one, the stage keeps its last epoch
    training_clips: SampleDataset
    validation_clips: SampleDataset
    clip_count: int  # distinct clips that `sampler` draws from
    cached_sample_count: int | None = None  # None if each sample is augmented anew

    def load_batch(self, step: int, size: int) -> Example:
        return self.dataset.collate([self.dataset[key] for key in self.sampler.sample_batch(step, size)])


@dataclass
class Stage:
    """The parameters of `network` that require gradients are trained by `config.objective` and `config.training`."""

    name: str
    config: Config
    network: Network
    data: StageData

    @property
    def world_size(self) -> int:
        return self.config.training.devices * self.config.training.nodes

    @property
    def samples_per_update(self) -> int:
        return self.config.training.batch_size * self.config.training.accumulate * self.world_size

    @property
    def updates_per_epoch(self) -> int:
        return math.ceil((self.config.training.samples or len(self.data.training_clips.rows)) / self.samples_per_update)

    def describe_schedule(self) -> str:
        data = self.data
        source = f"{data.clip_count:,} of {len(data.training_clips.rows):,} training clips"
        if data.cached_sample_count is not None:
            source = f"{data.cached_sample_count:,} cached samples of {source}"
        sample_count = self.updates_per_epoch * self.samples_per_update
        return f"Stage {self.name}: {self.config.training.epochs} × {sample_count:,} samples, drawn from {source}"

    def compute_key(self, inputs: Sequence[str]) -> str:
        """Return the cache key of this stage's result. `inputs` identifies its data."""
        config = {
            "network": self.network.settings.model_dump(mode="json", exclude={"stem": {"share"}}),
            "objective": self.config.objective.model_dump(mode="json"),
            "training": self.config.training.model_dump(mode="json", exclude=RUNTIME_KEYS | {"stage_seed"}),
            "temperature": self.config.decision.temperature if self.data.validation else None,
        }
        return compute_cache_key(config, inputs, self.network.state_dict())


def compute_cache_key(
    config: Mapping[str, Any], inputs: Sequence[str] = (), weights: Mapping[str, Tensor] | None = None
) -> str:
    """Hash a stage's JSON `config`, the identities of its `inputs` and its initial `weights`."""
    weights_digest = compute_digest(serialize_weights(weights)) if weights else None
    return compute_digest(json.dumps([config, list(inputs), weights_digest], sort_keys=True))[:KEY_LENGTH]


def serialize_weights(weights: Mapping[str, Tensor]) -> bytes:
    return save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})


def build_window_data(
    config: Config,
    network: Network,
    clips: pd.DataFrame,
    seed: int,
    *,
    fake_fraction: float = 0.5,
    single_crop: bool = False,
    model_streams: tuple[str, ...] | None = None,
) -> StageData:
    """Return data that reads prepared windows and augments each sample anew.

    `fake_fraction` is passed to `PairSampler`, and `single_crop` and `model_streams` to `SampleDataset`.
    """
    data = config.data
    training_rows = select(clips, "train")
    sampler = PairSampler(
        training_rows, seed, data.audio_only_share, data.pseudo_share, data.pseudo_kinds, fake_fraction
    )
    view_count = config.objective.count_views(network)
    training = SampleDataset(
        training_rows, network.streams, network.recipe, data, view_count, single_crop, model_streams
    )
    held_out = SampleDataset(select(clips, "val"), network.streams, network.recipe, data, model_streams=model_streams)
    validation = ValidationClips(held_out, data.val_windows, config.training.batch_size)
    return StageData(sampler, training, validation, training, held_out, len(training_rows))


@torch.no_grad()
def fit_standardization(stems: Mapping[str, Stem], data: StageData, sample_count: int, device: torch.device) -> None:
    """Measure the feature statistics of `stems` on the first `sample_count` samples. All ranks get the same result."""
    stems = {name: stem for name, stem in stems.items() if any(isinstance(m, Standardize) for m in stem.modules())}
    if not stems:
        return
    features: dict[str, list[Tensor]] = {name: [] for name in stems}
    for step in range(math.ceil(sample_count / PROBE_BATCH_SIZE)):
        batch = data.load_batch(step, PROBE_BATCH_SIZE).batch.to(device)
        for name, stem in stems.items():
            if name in batch.features:
                features[name].append(batch.features[name].float())
            elif stem.stream in batch.inputs:
                features[name].append(stem.to(device).eval().extract_features(batch.inputs).float())
    for name, stem in stems.items():
        if features[name]:
            with enable_fitting(stem):
                stem.to(device).eval()(torch.cat(features[name]))
        stem.cpu().train()

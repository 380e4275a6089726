"""The stages of a run, in order: each stem alone, each stem's head on cached features, then the full network."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, Final

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from torch import nn

from avdetect.data.labels import Labels
from avdetect.data.manifest import select
from avdetect.data.samples import DataSettings, SampleDataset, filter_by_streams
from avdetect.data.sampling import PairSampler
from avdetect.models.base import Network
from avdetect.models.hashformer.network import HashFormer
from avdetect.models.stem_classifier import StemClassifier, StemClassifierSettings
from avdetect.tokenizers.base import Stem
from avdetect.training.config import Config, TrainingSettings
from avdetect.training.feature_cache import (
    FeatureCache,
    FeatureDataset,
    FeaturePairSampler,
    FeatureSubsetSampler,
    ValidationFeatures,
    is_intact,
)
from avdetect.training.module import TrainingModule
from avdetect.training.multiple_instance import get_stem_label
from avdetect.training.objectives import StemObjectiveSettings
from avdetect.training.run_directory import CHECKPOINT_FILE, DAMAGED_CHECKPOINT_PATTERN
from avdetect.training.stages import Stage, build_window_data, fit_standardization, serialize_weights
from avdetect.training.trainer import fit_stage
from avdetect.training.validation import ValidationClips
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_digest, write_atomic

log = logging.getLogger(__name__)
PSEUDO_KINDS = {"video": ("face", "mouth"), "audio": ("voice",), "landmarks": ()}
# Full augmentation removes the faintest cues. Without any, a beauty filter would be classified as fake.
LIGHT_AUGMENTATION: Final = "beauty"
NON_HEAD_PREFIXES = ("encoder.", "projection.", "positions")
STAGE_WEIGHTS_FILE = "weights.safetensors"


def check_stages(config: Config, network: Network, from_scratch: bool) -> None:
    """Raise if `config` describes stages that `network` cannot run."""
    if not config.training.kept_samples and not config.stem_training:
        return
    if not isinstance(network, HashFormer):
        raise AvdetectError(
            f"training.kept_samples and stem_training need the hashformer architecture, got {config.architecture}"
        )
    if not config.training.kept_samples:
        return
    for name in config.head_training:
        if name in network.stems and not network.get_stem(name).has_head:
            raise AvdetectError(f"head_training.{name}: the stem {name} has no auxiliary head")
    if network.settings.codes != "steps":
        raise AvdetectError("training.kept_samples caches one view of a sample, and network.codes=windows needs two")
    for name in network.stems if from_scratch else ():
        if getattr(network.get_stem(name).settings, "tune", "frozen") != "frozen" and name not in config.stem_training:
            raise AvdetectError(
                f"the stem {name} has trainable encoder weights, but its features are cached; "
                f"add stem_training.{name}, or set training.kept_samples=null"
            )


def check_voice_labels(config: Config, samples: SampleDataset) -> None:
    """Raise if an audio-only model would have no fake training example."""
    if set(config.data.streams or samples.streams) != {"audio"}:
        return
    has_pseudo_fakes = config.data.pseudo_share and "voice" in config.data.pseudo_kinds
    if not has_pseudo_fakes and not any(samples.get_labels(row).audio == 1 for row in samples.rows):
        raise AvdetectError(
            "no training clip is known to have a fake voice; the label of a video does not say which stream is fake, "
            "so fill in the manifest's audio_fake column"
        )


def select_stem_clips(clips: pd.DataFrame, stream: str) -> pd.DataFrame:
    """Return the clips that a stem of `stream` can learn from, with `fake` set to their class for that stem."""
    clips = clips[[stream in streams for streams in clips["streams"]]]
    labels = [Labels.derive_from_row(row, row.entry.tracks) for row in clips.itertuples()]
    classes = np.array([get_stem_label(label, stream) for label in labels], float)
    known = np.array([label.get_subset_label([stream]) for label in labels], float)
    track = "audio" if stream == "audio" else "video"
    other_track = "video" if stream == "audio" else "audio"
    # The other track counts as real, except under a multiple-instance label, where both stay unknown.
    columns = {f"{track}_fake": known, f"{other_track}_fake": np.where(np.isnan(known), np.nan, 0.0)}
    clips = clips.assign(fake=classes == 1, **columns, **{f"{other_track}_spans": ""})
    if stream == "audio":
        clips = clips.assign(kind="")  # `kind` describes the face
    # A self-blend needs the landmarks.
    return filter_by_streams(clips[~np.isnan(classes)], ["video", "landmarks"] if stream == "video" else [stream])


def select_paired_clips(clips: pd.DataFrame, with_blends: bool) -> pd.DataFrame:
    """Drop the training fakes of people without a real clip, which a stem could recognize by their source.

    Most other fakes have no blending boundary, so with `with_blends` validation uses self-blends in place of them.
    """
    is_paired = clips["group"].isin(clips.loc[~clips["fake"], "group"])
    is_selected = is_paired.where(clips["split"] == "train", ~(clips["fake"] & with_blends))
    return clips[is_selected].reset_index(drop=True)


def select_head_samples(dataset: FeatureDataset, stream: str) -> dict[int, float]:
    """Return the class of each sample that can train a head, by index. Self-blends, whose motion is real, cannot."""
    labels = {index: dataset.get_labels(index) for index in range(len(dataset)) if stream in dataset.get_streams(index)}
    classes = {index: get_stem_label(label, stream) for index, label in labels.items() if not label.is_blend}
    return {index: value for index, value in classes.items() if not math.isnan(value)}


def get_head_parameters(stem: Stem) -> list[nn.Parameter]:
    return [parameter for name, parameter in stem.named_parameters() if not name.startswith(NON_HEAD_PREFIXES)]


def set_head_trainable(stem: Stem, trainable: bool) -> None:
    for parameter in get_head_parameters(stem):
        parameter.requires_grad_(trainable)


@dataclass
class Pipeline:
    """Builds the stages that `config` describes, and runs those before the main one. Their results are cached."""

    config: Config
    network: Network
    clips: pd.DataFrame
    from_scratch: bool  # False when `network` has the weights of a trained model
    cache_directory: Path
    device: torch.device

    def __post_init__(self) -> None:
        modules = self.network.named_modules()
        self.stems = {name.rpartition(".")[2]: module for name, module in modules if isinstance(module, Stem)}

    def run_early_stages(self, log_directory: Path | None = None) -> None:
        """Bring `network` to the start of the main stage."""
        untrained = dict(self.stems)
        for name, stem in self.stems.items():
            is_tuned = name in self.config.stem_training and getattr(stem.settings, "tune", None) != "frozen"
            if is_tuned and self.train_stem(name, log_directory):
                del untrained[name]
        for name in self._list_heads():
            if name in untrained and self.train_head(name, log_directory):
                del untrained[name]
        if self.from_scratch:
            fit_standardization(untrained, self.main_stage.data, self.config.training.probe_samples, self.device)

    def restore_early_stages(self, checkpoint: dict[str, Any]) -> None:
        """Take the early stages' results from a `checkpoint` of the main stage, so that resuming needs no cache."""
        weights = {name.removeprefix("network."): tensor for name, tensor in checkpoint["state_dict"].items()}
        self.network.load_state_dict({name: weights[name] for name in self.network.state_dict()})
        # A checkpoint tells which heads were frozen only by the parameters in its optimizer state.
        module = TrainingModule(self.main_stage)
        heads = self._list_heads()
        for frozen in (names for count in range(len(heads), -1, -1) for names in combinations(heads, count)):
            for name in heads:
                set_head_trainable(self.stems[name], name not in frozen)
            if module.matches_optimizer_state(checkpoint):
                return
        raise AvdetectError("the checkpoint's optimizer state does not fit this network; give the run as --init")

    def _list_heads(self) -> list[str]:
        if not self.from_scratch or not self.config.training.kept_samples:
            return []
        return [name for name in self.config.head_training if name in self.stems]

    @cached_property
    def main_stage(self) -> Stage:
        """With `training.kept_samples` this caches the encoders' outputs, so the stems must be trained first."""
        config = self.config
        settings = config.training
        data = build_window_data(config, self.network, self.clips, settings.seed)
        check_voice_labels(config, data.training_clips)
        if settings.kept_samples:
            assert isinstance(data.validation, ValidationClips)
            cache = self._open_feature_cache(self.stems)
            dataset = FeatureDataset(self._training_shards, cache.files)
            data = replace(
                data,
                sampler=FeaturePairSampler(dataset, settings.seed, config.data.stream_dropout, settings.extra_speakers),
                dataset=dataset,
                validation=ValidationFeatures(cache.cache_validation(data.validation), cache.files),
                clip_count=dataset.count_clips(range(len(dataset))),
                cached_sample_count=len(dataset),
            )
            self.network.cpu()
        return Stage("main", config, self.network, data)

    def _open_feature_cache(self, names: Iterable[str]) -> FeatureCache:
        stems = {name: self.stems[name] for name in names}
        use_bf16 = self.config.training.uses_bf16(self.device)
        return FeatureCache(stems, self.cache_directory / "features", self.device, use_bf16)

    def _cache_samples(
        self, names: Iterable[str], clips: pd.DataFrame, data: DataSettings, seed: int, count: int
    ) -> list[Path]:
        """Return the shards with the features of the stems in `names`, for `count` samples of `clips`."""
        sampler = PairSampler(clips, seed, data.audio_only_share, data.pseudo_share, data.pseudo_kinds)
        samples = SampleDataset(clips, self.network.streams, self.network.recipe, data)
        return self._open_feature_cache(names).cache_samples(samples, sampler, count)

    @cached_property
    def _training_shards(self) -> list[Path]:
        settings = self.config.training
        assert settings.kept_samples
        clips = select(self.clips, "train")
        seed = settings.get_stage_seed()
        shards = self._cache_samples(self.stems, clips, self.config.data, seed, settings.kept_samples)
        if settings.plain_samples:
            light_data = self.config.data.model_copy(update={"augmentation": LIGHT_AUGMENTATION, "audio_only_share": 0})
            shards += self._cache_samples(self.stems, clips, light_data, seed + 1, settings.plain_samples)
        return shards

    def _build_classifier(self, name: str, seed: int) -> StemClassifier:
        torch.manual_seed(seed)
        settings = StemClassifierSettings(stem=self.stems[name].settings, width=self.network.settings.width)
        return StemClassifier(settings, self.network.recipe)

    def train_stem(self, name: str, log_directory: Path | None = None) -> bool:
        """Train a stem through its auxiliary head. Return False if the clips lack one of its classes."""
        stem = self.stems[name]
        settings = self.config.stem_training[name]
        pseudo_kinds = tuple(kind for kind in self.config.data.pseudo_kinds if kind in PSEUDO_KINDS[stem.stream])
        pseudo_probability = self.config.data.pseudo_share if pseudo_kinds else 0
        fake_fraction = 0.5
        if pseudo_probability and settings.real_share:
            pseudo_probability = 1
            fake_fraction = settings.real_share
        clips = select_stem_clips(self.clips, stem.stream)
        if settings.paired_only:
            clips = select_paired_clips(clips, with_blends=bool(pseudo_probability))
        classes = set(clips.loc[clips["split"] == "train", "fake"]) | ({True} if pseudo_probability else set())
        if classes != {False, True} or "val" not in set(clips["split"]):
            log.info(f"Stage stem {name} is skipped: it needs clips with real and with fake {stem.stream} labels")
            return False

        classifier = self._build_classifier(name, settings.seed)
        weights = stem.state_dict()
        if self.from_scratch:
            weights = {key: tensor for key, tensor in weights.items() if classifier.is_pretrained(f"stem.{key}")}
        classifier.stem.load_state_dict(weights, strict=False)
        data_changes = {"pseudo_kinds": pseudo_kinds, "pseudo_share": pseudo_probability, "audio_only_share": None}
        config = self.config.model_copy(
            update={
                "data": self.config.data.model_copy(update=data_changes),
                "training": settings,
                "objective": StemObjectiveSettings(kind="stem"),
            }
        )
        data = build_window_data(
            config,
            classifier,
            clips,
            settings.seed,
            fake_fraction=fake_fraction,
            single_crop=stem.settings.kind == "image",
            model_streams=self.network.streams,
        )
        assert isinstance(data.validation, ValidationClips)
        inputs = [data.training_clips.compute_digest(), data.validation.compute_digest()]
        self._run_cached_stage(Stage(f"stem {name}", config, classifier, data), name, inputs, log_directory)
        stem.load_state_dict(classifier.stem.state_dict())
        return True

    def train_head(self, name: str, log_directory: Path | None = None) -> bool:
        """Train a stem's head on cached features, and freeze it. Return False if they lack one of its classes."""
        stem = self.stems[name]
        head_settings = self.config.head_training[name]
        seed = self.config.training.get_stage_seed()
        files = self._open_feature_cache([name]).files
        dataset = FeatureDataset(self._training_shards, files)
        classes = select_head_samples(dataset, stem.stream)
        if set(classes.values()) != {0, 1}:
            log.info(f"Stage head {name} is skipped: it needs clips with real and with fake {stem.stream} labels")
            return False
        indices = list(classes)
        clips = filter_by_streams(select_stem_clips(select(self.clips, "train"), stem.stream), [stem.stream])
        if head_settings.plain_samples and clips["fake"].nunique() == 2:
            first_light_index = len(dataset)
            light_data = DataSettings(augmentation=LIGHT_AUGMENTATION)
            shards = self._cache_samples([name], clips, light_data, seed, head_settings.plain_samples)
            dataset = FeatureDataset(dataset.shards + shards, files)
            light_indices = [index for index in select_head_samples(dataset, stem.stream) if index >= first_light_index]
            indices += light_indices * head_settings.plain_repeats

        classifier = self._build_classifier(name, seed)
        classifier.stem.encoder = nn.Identity()  # its outputs are cached, so checkpoints need not hold it
        set_head_trainable(classifier.requires_grad_(False).stem, True)
        data = replace(
            self.main_stage.data,
            sampler=FeatureSubsetSampler(indices, seed),
            dataset=dataset,
            validation=None,
            clip_count=dataset.count_clips(indices),
            cached_sample_count=len(set(indices)),
        )
        changes = {
            "training": self._get_head_training(name, len(indices)),
            "objective": StemObjectiveSettings(kind="stem", token_weight=0),
        }
        stage = Stage(f"head {name}", self.config.model_copy(update=changes), classifier, data)
        inputs = [files[name].name, *(shard.name for shard in dataset.shards), compute_digest(str(indices))]
        self._run_cached_stage(stage, name, inputs, log_directory)
        stem.load_state_dict(classifier.stem.state_dict(), strict=False)
        set_head_trainable(stem, False)
        return True

    def _get_head_training(self, name: str, sample_count: int) -> TrainingSettings:
        head = self.config.head_training[name]
        main = self.config.training
        settings = TrainingSettings(
            **head.model_dump(include={"epochs", "rate", "weight_decay"}),
            **main.model_dump(include={"probe_samples", "devices", "nodes", "loaders"}),
            seed=main.get_stage_seed(),
            samples=sample_count,
            betas=(0.9, 0.95),
            clip=None,
            precision="32-true",
        )
        # A head's batches hold no pairs, so their size may be odd.
        return settings.model_copy(update={"batch_size": math.ceil(head.batch_size / (main.devices * main.nodes))})

    def _run_cached_stage(
        self, stage: Stage, stem_name: str, inputs: Sequence[str], log_directory: Path | None
    ) -> None:
        """Train the `StemClassifier` of `stage`, or load its weights from the cache. `inputs` identifies its data."""
        directory = self.cache_directory / "stems" / stage.compute_key(inputs)
        if is_intact(directory / STAGE_WEIGHTS_FILE):
            log.info(f"Stage {stage.name} is cached in {directory}")
            stage.network.load_state_dict(load_file(directory / STAGE_WEIGHTS_FILE))
            return
        if self.from_scratch:
            assert isinstance(stage.network, StemClassifier)
            stems = {stem_name: stage.network.stem}
            fit_standardization(stems, stage.data, stage.config.training.probe_samples, self.device)
        stage_logs = log_directory / stem_name if log_directory else directory / "logs"
        if fit_stage(stage, directory, stage_logs, self.device).is_global_zero:
            write_atomic(directory / STAGE_WEIGHTS_FILE, serialize_weights(stage.network.state_dict()))
            for path in [directory / CHECKPOINT_FILE, *directory.glob(DAMAGED_CHECKPOINT_PATTERN)]:
                path.unlink(missing_ok=True)

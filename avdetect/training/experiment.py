"""The network, data and objective of a config and a manifest, for `avdetect.train` or a custom training loop."""

import logging
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from avdetect.data.cache import WindowCache
from avdetect.data.dataset import WindowDataset
from avdetect.data.manifest import read_manifest, select
from avdetect.data.prepare import PreparedClips, prepare_clips
from avdetect.data.samples import SampleDataset, filter_by_streams
from avdetect.data.splits import describe_unknown_groups
from avdetect.models.base import Network
from avdetect.models.serialization import Model, build_network, load_pretrained_state, load_state_strict
from avdetect.training.config import Config, load_config
from avdetect.training.distributed import get_local_device
from avdetect.training.finalization import finalize_model, score_validation
from avdetect.training.pipeline import Pipeline, check_stages
from avdetect.training.run_directory import RECORD_FILE, load_initial_model, read_run_config
from avdetect.training.stages import build_window_data
from avdetect.utils.devices import find_device
from avdetect.utils.errors import AvdetectError
from avdetect.utils.locations import get_cache_directory
from avdetect.utils.outputs import create_output_directory

log = logging.getLogger(__name__)


def get_cache(config: Config, directory: str | Path | None) -> WindowCache:
    return WindowCache(Path(directory or get_cache_directory()).absolute(), config.build_recipe(), config.data.windows)


def resolve_config(name: str | Path, overrides: Iterable[str], initial_model: Model | None = None) -> Config:
    """Load a built-in config, a YAML file, or the config that a run's run.json records."""
    if Path(name).name != RECORD_FILE:
        return load_config(name, overrides, initial_model.config if initial_model else None)
    if overrides := list(overrides):
        raise AvdetectError(f"{name} gives a run's recorded config, which takes no overrides; got {overrides[0]}")
    return read_run_config(Path(name))


class Experiment:
    def __init__(
        self,
        config: str | Path,
        manifest: str | Path,
        overrides: Iterable[str] = (),
        init: str | Path | None = None,
        cache: str | Path | None = None,
        device: str | None = None,
    ) -> None:
        """The arguments are those of `avdetect.train`."""
        self.initial_model = load_initial_model(init) if init else None
        self.config = resolve_config(config, overrides, self.initial_model).pin_revisions()
        self.device = get_local_device(find_device(device), self.config.training.devices)
        self._rows = read_manifest(Path(manifest), self.config.data.split_seed, self.config.data.unlabelled)
        self._cache = get_cache(self.config, cache)
        torch.manual_seed(self.config.training.seed)
        self._network = self._build_network()

    def _build_network(self) -> Network:
        config = self.config
        initial_model = self.initial_model
        network = build_network(config.architecture, config.network, config.recipe, "config")
        if initial_model is None:
            network.load_state_dict(network.state_dict() | load_pretrained_state(network))
        elif (architecture := initial_model.config.architecture) != config.architecture:
            raise AvdetectError(f"--init is a {architecture} model, but the config is {config.architecture}")
        else:
            load_state_strict(network, initial_model.network.state_dict(), "--init")
        return network

    @cached_property
    def prepared(self) -> PreparedClips:
        """The training and validation clips, in the cache."""
        if warning := describe_unknown_groups(self._rows):
            log.warning(warning)
        rows = pd.concat([select(self._rows, "train"), select(self._rows, "val")], ignore_index=True)
        return prepare_clips(rows, self._cache)

    @cached_property
    def clips(self) -> pd.DataFrame:
        return filter_by_streams(self.prepared.clips, self.config.data.streams or self._network.streams)

    def check_stages(self) -> None:
        check_stages(self.config, self._network, from_scratch=self.initial_model is None)

    @cached_property
    def pipeline(self) -> Pipeline:
        self.check_stages()
        from_scratch = self.initial_model is None
        return Pipeline(self.config, self._network, self.clips, from_scratch, self._cache.directory, self.device)

    @cached_property
    def network(self) -> Network:
        """The network at the start of the main stage. The first access runs or loads the earlier stages."""
        self.pipeline.run_early_stages()
        return self._network.to(self.device).train()

    @cached_property
    def objective(self) -> nn.Module:
        """The config's losses. The optimizer must also update this module's parameters."""
        return self.config.objective.build_objective(self._network).to(self.device)

    def dataset(self, split: str) -> WindowDataset:
        """Return the cached windows of `split`. Those of `train` are augmented on each access."""
        network = self._network
        data = self.config.data
        if split != "train":
            data = data.model_copy(update={"augmentation": "none", "pseudo_share": 0, "stream_dropout": 0})
        prepared = prepare_clips(select(self._rows, split), self._cache)
        clips = filter_by_streams(prepared.clips, data.streams or network.streams)
        view_count = self.config.objective.count_views(network)
        return WindowDataset(SampleDataset(clips, network.streams, network.recipe, data, view_count))

    def save(self, folder: str | Path) -> Path:
        """Calibrate the current network on the validation clips, and write it to the new model directory `folder`."""
        with create_output_directory(Path(folder)) as staging_directory:
            data = build_window_data(self.config, self.network, self.clips, self.config.training.seed)
            scores = score_validation(self.config, self.network, data, self.device)
            model = finalize_model(self.config, self.network, data, scores, self.clips, self.initial_model, self.device)
            model.write_files(staging_directory)
        return Path(folder)

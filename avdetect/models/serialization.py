"""Saving and loading of models. A model directory contains `config.json` and `model.safetensors`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avdetect.models.base import Network
from avdetect.models.config import ModelConfig, Subset, format_subset, subsets_of
from avdetect.models.decision import Decision, Policy
from avdetect.models.migrations import migrate_model
from avdetect.models.onnx_network import OnnxNetwork
from avdetect.models.published import SHIELD_REPOSITORY, PublishedWeights, read_published_weights
from avdetect.models.registry import get_network_type
from avdetect.utils.backbones import download_file
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256, write_atomic
from avdetect.utils.outputs import create_output_directory

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
BUILT_IN_MODEL_DIRECTORY = Path(__file__).parents[1] / "weights"
DEFAULT_MODEL = "starter"
# By architecture, the non-default settings with which the published weights were trained.
PUBLISHED_RECIPES: dict[str, dict[str, Any]] = {"shield-v": {"bt601": True}}
PUBLISHED_NETWORKS: dict[str, dict[str, Any]] = {"vit-spoof": {"normalization": "imagenet"}}


def build_network(architecture: str, settings: dict[str, Any], recipe: dict[str, Any], source: str) -> Network:
    """Build a network with untrained weights. Validation errors for `settings` and `recipe` name `source`."""
    network_type = get_network_type(architecture)
    parsed_settings = network_type.settings_type.parse(settings, source, "network").pin_revisions()
    parsed_recipe = network_type.recipe_type.parse(recipe, source, "recipe")
    return network_type(parsed_settings, parsed_recipe)


class _SkipInitialization(TorchFunctionMode):
    """Layers that are created in this context skip their slow random initialization."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.kaiming_uniform_:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_pretrained_state(network: Network, frozen_only: bool = False) -> dict[str, Tensor]:
    """Return the state dict entries that come from all backbones of `network`, or from its frozen ones only."""
    backbones = network.frozen_backbones() if frozen_only else network.backbones()
    return network.pretrained_state({backbone: backbone.fetch_weights() for backbone in backbones})


def _load_frozen_state(network: Network) -> dict[str, Tensor]:
    """Return the pretrained values of the parameters of `network` that are not trained."""
    frozen_names = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    if not frozen_names:
        return {}
    pretrained_state = load_pretrained_state(network, frozen_only=True)
    return {name: pretrained_state[name] for name in frozen_names if name in pretrained_state}


def _get_backbone_checksums(network: Network) -> dict[str, str]:
    return {backbone.repository: backbone.sha256 for backbone in network.frozen_backbones()}


@dataclass
class Model:
    network: Network
    config: ModelConfig
    sha256: str = ""  # checksum of the weights file from which the model was loaded

    def get_decision(self, subset: Subset) -> Decision:
        return self.config.decisions[format_subset(subset)]

    def save(self, folder: Path, portable: bool = False) -> None:
        """Write the model to the new directory `folder`.

        If `portable` is true, the frozen tensors are included and the matrices are stored in half precision.
        """
        with create_output_directory(Path(folder)) as staging_directory:
            self.write_files(staging_directory, portable)

    def write_files(self, directory: Path, portable: bool = False) -> None:
        """Write the weights into `directory`, and then the config, whose presence marks the model as complete."""
        state = {name: tensor.detach().cpu() for name, tensor in self.network.state_dict().items()}
        omitted_names = set()
        if portable:
            matrix_names = {name for name, parameter in self.network.named_parameters() if parameter.dim() > 1}
            state = {name: tensor.half() if name in matrix_names else tensor for name, tensor in state.items()}
        else:
            frozen_state = _load_frozen_state(self.network)
            omitted_names = {name for name, tensor in frozen_state.items() if torch.equal(tensor, state[name])}
        tensors = {name: tensor.contiguous() for name, tensor in state.items() if name not in omitted_names}
        backbones = _get_backbone_checksums(self.network) if omitted_names else {}
        config = self.config.model_copy(update={"backbones": backbones})
        write_atomic(directory / WEIGHTS_FILENAME, save(tensors))
        write_atomic(directory / CONFIG_FILENAME, config.model_dump_json(indent=1))


def load_model(name: str | Path | None = None) -> Model:
    """Load a built-in model, a run or model directory, an ONNX file, a published checkpoint or a hub repository."""
    if name is None:
        name = DEFAULT_MODEL
    built_in_names = sorted(config.parent.name for config in BUILT_IN_MODEL_DIRECTORY.glob(f"*/{CONFIG_FILENAME}"))
    path = BUILT_IN_MODEL_DIRECTORY / name if name in built_in_names else Path(name).expanduser()
    for directory in (path / "model", path):
        if (directory / CONFIG_FILENAME).is_file():
            return _read_model_files(directory / CONFIG_FILENAME, directory / WEIGHTS_FILENAME)
    if path.suffix.lower() == ".onnx" and path.is_file():
        return _read_onnx(path)
    published = read_published_weights(str(name))
    if published:
        return _build_published_model(published, str(name))
    if path.is_dir():
        raise AvdetectError(
            f"{path} contains no finished model ({CONFIG_FILENAME} is missing); if it is a run, resume its training"
        )
    # A mistyped local path must not be sent to the hub as a repository name.
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists():
        hint = f"If it is a repository, save its {CONFIG_FILENAME} and {WEIGHTS_FILENAME} in a directory and pass that."
        config_path = download_file(name, CONFIG_FILENAME, hint)
        weights_path = download_file(name, WEIGHTS_FILENAME, hint)
        return _read_model_files(config_path, weights_path)
    raise AvdetectError(
        f"no model at {name}; pass a model or run directory, a repository, or one of: {', '.join(built_in_names)}. "
        f"SHIELD-V's published weights are in the repository {SHIELD_REPOSITORY}"
    )


def _build_published_model(published: PublishedWeights, source: str) -> Model:
    recipe = PUBLISHED_RECIPES.get(published.architecture, {})
    settings = PUBLISHED_NETWORKS.get(published.architecture, {})
    network = build_network(published.architecture, settings, recipe, source)
    load_state_strict(network, published.state, source)
    policy = "published with the weights; not calibrated"
    decision = Decision(
        threshold=published.threshold, real_threshold=published.threshold, policy=policy, real_policy=policy
    )
    config = ModelConfig(
        architecture=published.architecture,
        network=settings,
        recipe=recipe,
        policy=Policy(margin=0),
        decisions={format_subset(network.streams): decision},
        notes=published.notes,
    )
    return Model(network.eval(), config, compute_file_sha256(published.path))


def _read_onnx(path: Path) -> Model:
    network = OnnxNetwork(path)
    config = ModelConfig.parse(network.metadata.config, str(path))
    _check_decisions(network, config, str(path))
    return Model(network, config, compute_file_sha256(path))


def _check_decisions(network: Network, config: ModelConfig, source: str) -> None:
    missing_subsets = set(map(format_subset, subsets_of(network.streams))) - set(config.decisions)
    if missing_subsets:
        raise AvdetectError(f"{source} has no decision for {', '.join(sorted(missing_subsets))}")


def _read_model_files(config_path: Path, weights_path: Path) -> Model:
    source = str(config_path)
    try:
        values = json.loads(config_path.read_bytes())
        state = load_file(weights_path)
    except (OSError, ValueError, SafetensorError) as error:
        raise AvdetectError(f"the model in {config_path.parent} is damaged: {error}") from None
    if not isinstance(values, dict) or "format" not in values:
        raise AvdetectError(f"{source} is not the config of an avdetect model: it has no 'format' key")
    values, state = migrate_model(values, state, source)
    config = ModelConfig.parse(values, source)
    with _SkipInitialization():  # strict loading overwrites every tensor
        network = build_network(config.architecture, config.network, config.recipe, source)
    _check_decisions(network, config, source)
    if config.backbones:
        expected_backbones = _get_backbone_checksums(network)
        if config.backbones != expected_backbones:
            raise AvdetectError(
                f"{source} has backbones {config.backbones}, but its network requires {expected_backbones}"
            )
        state = _load_frozen_state(network) | state
    load_state_strict(network, state, str(weights_path))
    return Model(network.eval(), config, compute_file_sha256(weights_path))


def load_state_strict(network: Network, state: dict[str, Tensor], source: str) -> None:
    """Load `state` into `network`. Raise an error that names `source` if any tensor name or shape differs."""
    expected_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    actual_shapes = {name: tensor.shape for name, tensor in state.items()}
    mismatched_names = sorted(
        name for name in expected_shapes | actual_shapes if expected_shapes.get(name) != actual_shapes.get(name)
    )
    if mismatched_names:
        raise AvdetectError(
            f"{source} does not fit its architecture: "
            f"{len(mismatched_names)} tensors differ in name or shape, such as {mismatched_names[0]}"
        )
    network.load_state_dict(state)

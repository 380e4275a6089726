"""Training configs: a YAML file, which may extend another, with `key=value` overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from deepmerge import Merger
from pydantic import Field

from avdetect.data.augment import AUGMENTATIONS
from avdetect.data.samples import DataSettings
from avdetect.evaluation.perturbations import parse_conditions
from avdetect.models.decision import Policy
from avdetect.models.registry import get_network_type
from avdetect.models.serialization import ModelConfig
from avdetect.recipes.base import Recipe
from avdetect.training.objectives import ClassificationSettings, ObjectiveSettings
from avdetect.utils.errors import AvdetectError
from avdetect.utils.precision import has_fast_bf16
from avdetect.utils.settings import Settings

BUILT_IN_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
MAX_EXTENDS_DEPTH = 8
STAGE_KEYS = ("stem_training", "head_training")
RUNTIME_KEYS = {"loaders", "compile"}  # keys of `training` that do not change a result
# Merges its second argument into its first.
_merge_dicts = Merger([(dict, "merge")], ["override"], ["override"]).merge


class TrainingSettings(Settings):
    seed: int = Field(default=0, ge=0, lt=2**32)
    stage_seed: int | None = Field(default=None, ge=0, lt=2**32)  # of the stages before the main one; null for `seed`
    epochs: int = Field(default=10, ge=1)
    samples: int | None = Field(default=None, ge=2)  # per epoch; null for the training clip count
    probe_samples: int = Field(default=256, ge=2)  # used to measure the stems' feature statistics
    kept_samples: int | None = Field(default=None, ge=2)  # samples in the feature cache; null disables it
    plain_samples: int = Field(default=0, ge=0, multiple_of=2)  # additional lightly augmented cached samples
    extra_speakers: int = Field(default=0, ge=0)  # cached samples per batch that train only the hash codes
    batch_size: int = Field(default=16, ge=2, multiple_of=2)  # per device
    accumulate: int = Field(default=1, ge=1)
    rate: float = Field(default=1e-3, gt=0)
    backbone_rate: float = Field(default=1e-4, ge=0)
    final_rate: float = Field(default=0.0, ge=0)
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = Field(default=0.01, ge=0)
    warmup: float = Field(default=0.05, ge=0)  # a fraction of the steps if below 1, otherwise a step count
    clip: float | None = Field(default=1.0, gt=0)  # the maximum gradient norm
    patience: int = Field(default=5, ge=1)  # epochs without improvement before early stopping
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    compile: bool | None = None  # null: on a GPU, if there is a C compiler
    devices: int = Field(default=1, ge=1)
    nodes: int = Field(default=1, ge=1)
    loaders: int | None = Field(default=None, ge=0)  # DataLoader workers; null for the spare cores

    def get_stage_seed(self) -> int:
        return self.seed if self.stage_seed is None else self.stage_seed

    def uses_bf16(self, device: torch.device) -> bool:
        return has_fast_bf16(device) if self.precision == "auto" else self.precision == "bf16-mixed"


class StemTrainingSettings(TrainingSettings):
    # The fraction of pairs with a dataset fake. The other pairs have a self-blend.
    real_share: float | None = Field(default=None, gt=0, lt=1)
    paired_only: bool = False  # exclude the fakes of people without a real clip, and validate on self-blends


class HeadTrainingSettings(Settings):
    epochs: int = Field(default=10, ge=1)  # passes over the head's samples
    rate: float = Field(default=6e-3, gt=0)
    batch_size: int = Field(default=20, ge=1)  # over all devices
    weight_decay: float = Field(default=0.05, ge=0)
    plain_samples: int = Field(default=0, ge=0, multiple_of=2)  # additional lightly augmented samples
    plain_repeats: int = Field(default=1, ge=1)  # uses of each plain sample per epoch


class Config(Settings):
    architecture: str
    network: dict[str, Any] = {}
    recipe: dict[str, Any] = {}
    data: DataSettings = DataSettings()
    objective: ObjectiveSettings = ClassificationSettings()
    training: TrainingSettings = TrainingSettings()
    stem_training: dict[str, StemTrainingSettings] = {}  # by stem name: the stages that train a stem alone
    head_training: dict[str, HeadTrainingSettings] = {}  # by stem name: the stages that train only its head
    decision: Policy = Policy()
    conditions: list[str] = []  # degradations under which the thresholds are also fitted
    calibrate: bool = True  # false saves time in a sweep, and leaves a model that gives no verdict
    loggers: list[Literal["csv", "tensorboard", "wandb"]] = ["tensorboard"]  # CSV is always written

    def build_model_config(self) -> ModelConfig:
        """Return the config of the model that this config trains, without decisions."""
        fields = self.model_dump(include={"architecture", "network", "recipe", "conditions"})
        return ModelConfig(**fields, policy=self.decision, decisions={})

    def get_identity(self) -> dict[str, Any]:
        """Return the keys and values that must be unchanged when a run resumes."""
        return self.model_dump(
            mode="json", exclude={"loggers": True, "training": RUNTIME_KEYS, "stem_training": {"__all__": RUNTIME_KEYS}}
        )

    def pin_revisions(self) -> "Config":
        network = get_network_type(self.architecture).settings_type.model_validate(self.network).pin_revisions()
        return self.model_copy(update={"network": network.model_dump(mode="json")})

    def build_recipe(self) -> Recipe:
        return get_network_type(self.architecture).recipe_type.model_validate(self.recipe)


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} appears twice")
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise AvdetectError(f"{source} is not valid YAML: {' '.join(str(error).split())[:300]}") from None


def _read_config(name: str, directory: Path, depth: int = 0) -> dict[str, Any]:
    """Read the file `name` in `directory`, or the built-in config `name`, merged over the config that it extends."""
    candidates = (directory / name, BUILT_IN_CONFIG_DIRECTORY / f"{name}.yaml")
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        known = ", ".join(sorted(path.stem for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.yaml")))
        raise AvdetectError(f"no config {name}; give a YAML file or one of: {known}")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise AvdetectError(f"{path} must hold a mapping, such as `extends: hashformer`, got {type(values).__name__}")
    if depth > MAX_EXTENDS_DEPTH:
        raise AvdetectError(f"{path} extends itself, or `extends` is nested more than {MAX_EXTENDS_DEPTH} levels deep")
    parent = values.pop("extends", None)
    return values if parent is None else _merge_dicts(_read_config(str(parent), path.parent, depth + 1), values)


def load_config(name: str | Path, overrides: Iterable[str] = (), start: ModelConfig | None = None) -> Config:
    """Load the config `name` and apply the `key=value` strings in `overrides`.

    Unset keys come from `start`, the config of the model to fine-tune, or else from the section `without_init`.
    """
    values = _read_config(str(name), Path())
    source = f"config {name}"
    inherited = values.pop("without_init", {})
    if not isinstance(inherited, dict):
        raise AvdetectError(f"{source}: without_init must be a mapping, got {inherited!r}")
    if start and start.architecture == "hashformer" and start.network.get("codes") == "windows":
        # Window codes are aligned across two views of a sample, and the feature cache holds only one.
        values = _merge_dicts(values, {"training": {"kept_samples": None}})
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise AvdetectError(f"{override!r} is not key=value, such as training.epochs=5")
        update = _parse_yaml(text, override)
        for component in reversed(key.split(".")):
            update = {component: update}
        values = _merge_dicts(values, update)
    if start and start.architecture == values.get("architecture"):
        inherited = start.model_dump(mode="json", include={"network", "recipe", "conditions"})
        inherited["decision"] = start.policy.model_dump()
    return parse_config(_merge_dicts(inherited, values), source)


def _drop_null_stages(stages: Any) -> Any:
    """Remove the entries of `stages` that are null. A null `stages` removes all of them."""
    if not isinstance(stages, dict):
        return stages or {}
    return {name: settings for name, settings in stages.items() if settings is not None}


def _inherit_training(config: Config, name: str, source: str) -> StemTrainingSettings:
    """Return `stem_training[name]` with the run's processes, and with its stage seed unless the stem has a `seed`."""
    stem = config.stem_training[name]
    inherited = config.training.model_dump(include={"devices", "nodes"})
    for key in sorted(stem.model_fields_set & inherited.keys()):
        if getattr(stem, key) != inherited[key]:
            raise AvdetectError(
                f"{source}: stem_training.{name}.{key} is {getattr(stem, key)}, not {inherited[key]}; "
                f"all stages run on the same processes, so set only training.{key}"
            )
    if "seed" not in stem.model_fields_set:
        inherited["seed"] = config.training.get_stage_seed()
    return stem.model_copy(update=inherited)


def parse_config(values: dict[str, Any], source: str) -> Config:
    """Validate `values` and fill in the defaults. Error messages start with `source`."""
    config = Config.parse(values | {key: _drop_null_stages(values.get(key)) for key in STAGE_KEYS}, source)
    network_type = get_network_type(config.architecture)
    required_streams = {*(config.data.streams or ()), AUGMENTATIONS[config.data.augmentation][1]}
    if unknown := required_streams - {*network_type.streams, None}:
        raise AvdetectError(f"{source}: data needs a stream that {config.architecture} lacks: {unknown.pop()}")
    network = network_type.settings_type.parse(config.network, source, "network").model_dump(mode="json")
    parse_conditions(config.conditions)
    recipe = network_type.recipe_type.parse(config.recipe, source, "recipe").model_dump(mode="json")
    stem_training = {name: _inherit_training(config, name, source) for name in config.stem_training}
    return config.model_copy(update={"network": network, "recipe": recipe, "stem_training": stem_training})

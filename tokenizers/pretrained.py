"""Shared code of the stems with a pretrained encoder: backbone settings, revision pinning and fine-tuning modes."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from avdetect.utils.backbones import WEIGHT_FILES, Backbone, locate_backbone_file, read_tensors
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256
from avdetect.utils.settings import Settings

from .base import Stem, StemSettings
from .lora import add_lora

# Keys of a transformers config that can name code to download or import.
CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


class Pin(Settings):
    """A backbone's revision, checksum and config at the start of training. A saved model is rebuilt from these."""

    repository: str
    revision: str | None = None
    filename: str = WEIGHT_FILES[0]
    sha256: str
    config: dict[str, Any]


class EncoderSettings(StemSettings):
    backbone: str = Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")  # a Hugging Face repository
    depth: int | None = Field(default=None, ge=1)  # count of leading layers or CNN stages to use; null for all
    tune: Literal["frozen", "low-rank", "all"] = "frozen"
    rank: int = Field(default=16, ge=1, le=256)
    pin: Pin | None = None

    def pin_revisions(self) -> Self:
        if self.pin and self.pin.repository == self.backbone:
            return self
        config_path = locate_backbone_file(self.backbone, ["config.json"])
        weights_path = locate_backbone_file(self.backbone, WEIGHT_FILES)
        config = json.loads(config_path.read_bytes())
        is_in_hub_cache = weights_path.parent.parent.name == "snapshots"
        pin = Pin(
            repository=self.backbone,
            revision=weights_path.parent.name if is_in_hub_cache else None,
            filename=weights_path.name,
            sha256=compute_file_sha256(weights_path),
            config={key: value for key, value in config.items() if "label" not in key},
        )
        return self.model_copy(update={"pin": pin})


class EncoderStem(Stem):
    encoder: Any

    def get_backbone(self) -> Backbone:
        pin = self.settings.pin
        return Backbone(pin.repository, pin.revision, pin.sha256, pin.filename)

    def configure_tuning(self, layers: nn.Module) -> None:
        """Apply `settings.tune` to the encoder. The mode "low-rank" trains LoRA updates and norms within `layers`."""
        self.encoder.requires_grad_(self.settings.tune == "all")
        if self.settings.tune == "low-rank":
            for layer in list(layers.modules()):
                if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1):
                    add_lora(layer, self.settings.rank)
                elif isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
                    layer.requires_grad_(True)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Keep the encoder in evaluation mode, except for the BatchNorm layers of a fully tuned one.

        This disables dropout, LayerDrop and input masking.
        """
        super().train(mode)
        for layer in self.encoder.modules():
            layer.training = mode and self.settings.tune == "all" and isinstance(layer, nn.BatchNorm2d)
        return self


def build_transformers_config(pin: Pin, model_types: Collection[str], **overrides: Any) -> Any:
    """Build a config from `pin.config` and `overrides`, without `CODE_KEYS`. Its type must be in `model_types`."""
    from transformers import AutoConfig

    values = {key: value for key, value in pin.config.items() if not key.startswith("_") and key not in CODE_KEYS}
    model_type = values.get("model_type")
    if model_type not in model_types:
        raise AvdetectError(
            f"backbone {pin.repository} has model_type {model_type!r}, but this stem supports: {', '.join(model_types)}"
        )
    return AutoConfig.for_model(**values | overrides | {"dtype": "float32"})


def convert_transformers_state(encoder: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a checkpoint's `tensors` to a state dict for `encoder`, with the key mapping of transformers."""
    with _suppress_transformers_output(), torch.random.fork_rng(devices=[]):
        loaded, loading_info = type(encoder).from_pretrained(
            None, config=encoder.config, state_dict=tensors, output_loading_info=True
        )
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys:
        raise AvdetectError(f"the backbone's checkpoint lacks {len(missing_keys)} tensors, such as {missing_keys[0]}")
    return loaded.state_dict()


def read_checkpoint_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Read the tensors whose name contains `prefix`, keyed by the rest of the name.

    A checkpoint that was saved with a task head has further components before `prefix`.
    """
    tensors = read_tensors(path)
    if not prefix:
        return tensors
    return {name.partition(prefix)[2]: tensor for name, tensor in tensors.items() if prefix in name}


@contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    """Disable progress bars, and the warnings about the layers that `depth` omits."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()

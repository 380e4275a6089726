"""An exported network that runs on ONNX Runtime, without the libraries that define its layers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avdetect.models.base import Batch, Network, Output
from avdetect.models.registry import get_network_type
from avdetect.recipes.base import PARENT_STREAMS, Recipe
from avdetect.recipes.shield import ShieldRecipe
from avdetect.recipes.still import StillRecipe, ThumbnailRecipe
from avdetect.recipes.talking import TalkingRecipe
from avdetect.utils.errors import AvdetectError
from avdetect.utils.onnx_runtime import create_onnx_session
from avdetect.utils.settings import Settings

METADATA_KEY = "avdetect"
OUTPUT_GROUPS = ("features", "details", "maps", "agreement")
RECIPES = {recipe.__name__: recipe for recipe in (TalkingRecipe, ShieldRecipe, StillRecipe, ThumbnailRecipe)}


class OnnxMetadata(Settings):
    """The JSON that an exported file stores under `METADATA_KEY`."""

    streams: tuple[str, ...]
    detects: str
    recipe_type: str
    config: dict[str, Any]  # the content of the model's config.json

    def build_recipe(self, source: str) -> Recipe:
        recipe_type = RECIPES.get(self.recipe_type) or get_network_type(self.config.get("architecture", "")).recipe_type
        return recipe_type.parse(self.config.get("recipe", {}), source, "recipe")


def get_flag_inputs(batch: Batch) -> dict[str, Tensor]:
    """Return the graph's boolean inputs for `batch`. A single-stream network has none."""
    if len(batch.present) == 1:
        return {}
    return {f"has_{stream}": present for stream, present in batch.present.items()} | {"voice_over": batch.voice_over}


def flatten_output(output: Output) -> dict[str, Tensor]:
    """Return the tensors of `output` by their ONNX names: "logits" first, then "GROUP.NAME"."""
    tensors = {"logits": output.logits}
    for group in OUTPUT_GROUPS:
        tensors |= {f"{group}.{name}": tensor for name, tensor in getattr(output, group).items()}
    return tensors


class OnnxNetwork(Network):
    cpu_batch = 4

    def __init__(self, path: Path) -> None:
        try:
            session = create_onnx_session(path.read_bytes(), torch.get_num_threads())
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise AvdetectError(f"cannot load {path}: {error}") from None
        try:
            metadata = OnnxMetadata.model_validate_json(session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        except (KeyError, ValueError):
            raise AvdetectError(f"{path} was not written by `avdetect export`") from None
        super().__init__(None, metadata.build_recipe(str(path)))
        self.metadata = metadata
        self.streams = metadata.streams
        self.detects = metadata.detects
        self._session = session
        self._input_nodes = {node.name: node for node in session.get_inputs()}
        self._output_names = [node.name for node in session.get_outputs()]
        self._has_static_batch_size = session.get_inputs()[0].shape[0] == 1

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        raise AvdetectError("an ONNX file supports only inference; pass the model from which it was exported")

    def _build_feed(self, batch: Batch) -> dict[str, np.ndarray]:
        """Return the session's inputs. Each has one row per window, with zeros where a window lacks the stream."""
        feed = {name: flags.cpu().numpy() for name, flags in get_flag_inputs(batch).items()}
        for name in self._input_nodes.keys() - feed.keys():
            node = self._input_nodes[name]
            present = batch.present[PARENT_STREAMS.get(name, name)].cpu().numpy()
            dtype = np.uint8 if node.type == "tensor(uint8)" else np.float32
            feed[name] = np.zeros((len(present), *node.shape[1:]), dtype)
            if name in batch.inputs:
                feed[name][present] = batch.inputs[name].cpu().numpy()
        return feed

    def forward(self, batch: Batch) -> Output:
        feed = self._build_feed(batch)
        chunks = [slice(None)]
        if self._has_static_batch_size:
            chunks = [slice(index, index + 1) for index in range(len(batch.voice_over))]
        results = [self._session.run(None, {name: rows[chunk] for name, rows in feed.items()}) for chunk in chunks]
        logits, *tensors = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*results, strict=True))
        output = Output(logits)
        for output_name, tensor in zip(self._output_names[1:], tensors, strict=True):
            group, _, name = output_name.partition(".")
            getattr(output, group)[name] = tensor
        return output

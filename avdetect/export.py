"""Export of a model as one ONNX file, which contains the network and the config that scoring needs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from onnxscript import opset18 as op
from torch import Tensor, nn

from avdetect.data.toy_file import write_toy_file
from avdetect.models.base import Batch, Network
from avdetect.models.onnx_network import METADATA_KEY, OnnxMetadata, OnnxNetwork, flatten_output, get_flag_inputs
from avdetect.models.serialization import Model
from avdetect.recipes.base import Window
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_file

LOGIT_TOLERANCE = 2e-3
MAX_BYTES = 2**31  # size limit of an ONNX file without external data


def _translate_hypot(x: Any, y: Any) -> Any:
    return op.Sqrt(op.Add(op.Mul(x, x), op.Mul(y, y)))


# ONNX implementations of the operators that the exporter does not support.
TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.hypot.default: _translate_hypot}


class _ExportWrapper(nn.Module):
    """Wraps a network as a function from named tensors to a tuple of tensors."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
        inputs = {name: tensor for name, tensor in tensors.items() if tensor.dtype != torch.bool}
        first_input = next(iter(inputs.values()))
        all_true = first_input.new_ones(first_input.shape[0], dtype=torch.bool)
        present = {stream: tensors.get(f"has_{stream}", all_true) for stream in self.network.streams}
        output = self.network(Batch(inputs, present, tensors.get("voice_over", ~all_true)))
        return tuple(tensor.clone() for tensor in flatten_output(output).values())  # ONNX outputs cannot be aliases


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Hide the exporter's internal warnings, and the full graph that it prints when tracing fails."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _format_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]


def _read_toy_window(network: Network) -> Window:
    """Return a window of the toy file that has all streams of `network`."""
    with TemporaryDirectory(prefix="avdetect-") as directory:
        for event in network.recipe.read(write_toy_file(network.recipe, Path(directory)), 3):
            if isinstance(event, Window) and set(event.streams) >= set(network.streams):
                return event
    raise AvdetectError(
        f"cannot trace the network: its recipe finds no window with {', '.join(network.streams)} in the toy file"
    )


def _build_example_inputs(network: Network, window: Window, batch_size: int) -> dict[str, Tensor]:
    batch = Batch.stack_windows([window] * batch_size, network.streams)
    return batch.inputs | get_flag_inputs(batch)


def _trace_network(network: Network, window: Window) -> torch.export.ExportedProgram:
    """Trace `network` with a dynamic batch size, or with a batch size of 1 if its code requires a static one."""
    wrapper = _ExportWrapper(network).eval()
    inputs = _build_example_inputs(network, window, batch_size=2)
    batch_dimension = torch.export.Dim("windows")
    dynamic_shapes = {name: {0: batch_dimension} for name in inputs}
    try:
        return torch.export.export(wrapper, (inputs,), dynamic_shapes=(dynamic_shapes,))
    except torch._dynamo.exc.UserError:
        return torch.export.export(wrapper, (_build_example_inputs(network, window, batch_size=1),))


@torch.no_grad()
def export_onnx(model: Model, path: Path) -> None:
    """Write `model` to the new file `path`, provided that ONNX Runtime reproduces torch's logits.

    `model.network` is moved to the CPU and optimized for inference in place.
    """
    network = model.network.cpu().eval().requires_grad_(False)
    byte_count = sum(tensor.nbytes for tensor in network.state_dict().values())
    if byte_count >= MAX_BYTES:
        raise AvdetectError(f"the model's tensors take {byte_count / 2**30:.1f} GiB, but an ONNX file's limit is 2 GiB")
    with create_output_file(path) as staging_path:
        network.optimise(fast=False)
        window = _read_toy_window(network)
        single_stream_windows = [window.select_streams([stream]) for stream in network.streams]
        batch = Batch.stack_windows([window, *single_stream_windows], network.streams)
        expected = network(batch)
        try:
            with _suppress_exporter_output():
                # The exporter's optimizer removes additions of constants up to 1e-8, which guard divisions.
                program = torch.onnx.export(
                    _trace_network(network, window),
                    custom_translation_table=TRANSLATIONS,
                    optimize=False,
                    verbose=False,
                    input_names=[*batch.inputs, *get_flag_inputs(batch)],
                    output_names=list(flatten_output(expected)),
                )
        except RuntimeError as error:
            raise AvdetectError(f"this network cannot be exported: {_format_root_cause(error)}") from error
        assert program
        metadata = OnnxMetadata(
            streams=network.streams,
            detects=network.detects,
            recipe_type=type(network.recipe).__name__,
            config=model.config.model_dump(mode="json"),
        )
        program.model.metadata_props[METADATA_KEY] = metadata.model_dump_json()
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # these contain stack traces with local paths
        program.save(staging_path, external_data=False)

        logits = OnnxNetwork(staging_path)(batch).logits
        if not torch.allclose(logits, expected.logits, rtol=0, atol=LOGIT_TOLERANCE, equal_nan=True):
            max_error = (logits - expected.logits).nan_to_num().abs().max()
            raise AvdetectError(
                f"the exported network's logits differ from torch's by {max_error:.2g} "
                f"(tolerance: {LOGIT_TOLERANCE}), so {path} was not written"
            )

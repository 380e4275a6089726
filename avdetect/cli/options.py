"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

MODEL_HELP = (
    "A built-in name, a run or model directory, an exported .onnx file, a Hugging Face repository or a checkpoint."
)

Model = Annotated[str | None, typer.Option(help=f"{MODEL_HELP} [default: starter]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps. [default: a GPU if there is one]")]
Manifest = Annotated[Path, typer.Option(help="A CSV with the columns path and label.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Fast = Annotated[bool, typer.Option("--fast", help="Use 16-bit arithmetic, which changes scores slightly.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Windows in a batch.")]
Cluster = Annotated[
    str | None, typer.Option("--ray", help="Run on the Ray cluster at this address, `auto` or `local`.")
]
FullRead = Annotated[bool, typer.Option("--whole", help="With SHIELD-V, score all of a video, not only its center.")]

Command = Callable[..., None]
Runtime = dict[str, Any]  # keyword arguments of `avdetect.load`
RUNTIME_OPTIONS: dict[str, tuple[Any, Any]] = {  # the annotation and the default of each
    "whole": (FullRead, False),
    "device": (Device, None),
    "fast": (Fast, False),
    "batch_size": (BatchSize, None),
    "cluster": (Cluster, None),
}


def add_runtime_options(*, exclude: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command the RUNTIME_OPTIONS that are not in `exclude`, collected in its `runtime` parameter."""
    added_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in RUNTIME_OPTIONS.items()
        if name not in exclude
    ]

    def wrap_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            runtime = {parameter.name: arguments.pop(parameter.name) for parameter in added_parameters}
            command(**arguments, runtime=runtime)

        parameters = dict(inspect.signature(command).parameters)
        del parameters["runtime"]
        signature = inspect.Signature([*parameters.values(), *added_parameters])
        run_command.__signature__ = signature  # type: ignore[attr-defined]
        return run_command

    return wrap_command

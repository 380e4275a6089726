"""A run's directory: its lock, its record and its checkpoint."""

import io
import json
import logging
import os
import pickle
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from avdetect.models.base import subsets_of
from avdetect.models.config import MODEL_FORMAT
from avdetect.models.decision import UNTRAINED_DECISION
from avdetect.models.migrations import migrate_run_config
from avdetect.models.migrations.format_1 import convert_network_state
from avdetect.models.serialization import (
    CONFIG_FILENAME,
    Model,
    build_network,
    format_subset,
    load_model,
    load_pretrained_state,
    load_state_strict,
)
from avdetect.training.config import Config, parse_config
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256, remove_partial_files, write_atomic
from avdetect.utils.outputs import lock_resumable_directory

log = logging.getLogger(__name__)
RECORD_FILE = "run.json"
CHECKPOINT_FILE = "checkpoint.ckpt"
DAMAGED_CHECKPOINT_PATTERN = "checkpoint.damaged-*"
MODEL_DIRECTORY = "model"
VALIDATION_FILE = "validation.csv"
AUROC_FILE = "validation.json"
RESULT_NAMES = (CHECKPOINT_FILE, MODEL_DIRECTORY, VALIDATION_FILE)
RECORDED_LIBRARIES = ("avdetect", "torch", "lightning", "av", "numpy")


class DamagedCheckpointError(AvdetectError):
    """A checkpoint file cannot be parsed."""


def is_first_rank() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def _read_record(directory: Path) -> dict[str, Any]:
    """Return the contents of run.json in `directory`, or {} if it is missing or another program wrote it."""
    try:
        record = json.loads((directory / RECORD_FILE).read_bytes())
        return record if record["format"] in range(1, MODEL_FORMAT + 1) and "avdetect" in record["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _parse_recorded_config(record: dict[str, Any], directory: Path) -> Config:
    """Return the config in `record`, migrated to the current format."""
    values = migrate_run_config(record["config"], record["format"])
    return parse_config(values, str(directory / RECORD_FILE))


def read_run_config(path: Path) -> Config:
    """Return the config that the run.json at `path` records."""
    record = _read_record(path.parent)
    if not record:
        raise AvdetectError(f"{path} is not the record of an avdetect run")
    return _parse_recorded_config(record, path.parent)


def read_checkpoint(path: Path) -> dict[str, Any]:
    # A checkpoint is a ZIP archive. A truncated one makes torch raise an OSError, as if the disk had failed.
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise DamagedCheckpointError(f"the checkpoint {path} is damaged: it is not a complete archive")
    try:
        return torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise DamagedCheckpointError(f"the checkpoint {path} is damaged: {str(error).partition('.')[0]}") from None


def recover_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the checkpoint in `directory`, if it has one. A damaged one is renamed, so that its stage restarts."""
    path = directory / CHECKPOINT_FILE
    try:
        return read_checkpoint(path)
    except FileNotFoundError:
        return None
    except DamagedCheckpointError as error:
        if is_first_rank():
            renamed = path.rename(directory / DAMAGED_CHECKPOINT_PATTERN.replace("*", str(time.time_ns())))
            log.warning(f"Restarting from the first epoch, because {error}. The file is now {renamed}")
        return None


def load_initial_model(name: str | Path) -> Model:
    """Load the model to fine-tune. If `name` is an unfinished run, use the weights of its best epoch."""
    directory = Path(name)
    is_unfinished = (directory / CHECKPOINT_FILE).exists() and not (
        directory / MODEL_DIRECTORY / CONFIG_FILENAME
    ).exists()
    record = _read_record(directory) if is_unfinished else {}
    if not record:
        return load_model(name)
    config = _parse_recorded_config(record, directory)
    state = read_checkpoint(directory / CHECKPOINT_FILE)["best"]["state"]
    network = build_network(config.architecture, config.network, config.recipe, str(directory / RECORD_FILE))
    if record["format"] == 1 and config.architecture == "hashformer":
        # A checkpoint also holds the frozen tensors, under names that only format 1 had.
        state = convert_network_state(record["config"]["network"], state)
        expected_keys = network.state_dict().keys()
        state = {key: tensor for key, tensor in state.items() if key in expected_keys}
        state = load_pretrained_state(network, frozen_only=True) | state
    load_state_strict(network, state, str(directory / CHECKPOINT_FILE))
    decisions = {format_subset(subset): UNTRAINED_DECISION for subset in subsets_of(network.streams)}
    model_config = config.build_model_config().model_copy(update={"decisions": decisions})
    return Model(network, model_config, compute_file_sha256(directory / CHECKPOINT_FILE))


@contextmanager
def claim_run_directory(directory: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Lock `directory`, which must be empty or belong to the run with this `identity`."""
    if not is_first_rank():
        yield
        return
    record_path = directory / RECORD_FILE
    with lock_resumable_directory(directory, is_resumable=lambda: bool(_read_record(directory))):
        saved = _read_record(directory)
        # A run that failed before its first checkpoint has no results, so its record can be replaced.
        if any((directory / name).exists() for name in RESULT_NAMES):
            if "config" in saved:
                saved["config"] = _parse_recorded_config(saved, directory).get_identity()
            if changed := [key for key, value in identity.items() if saved.get(key) != value]:
                advice = "choose another --out, and give this directory as --init to start from its weights"
                if changed == ["config"] and (directory / CHECKPOINT_FILE).exists():
                    advice += f"; or give {record_path} as the config to resume it"
                raise AvdetectError(f"{directory} holds a run with another {' and '.join(changed)}; {advice}")
        else:
            versions = {name: version(name) for name in RECORDED_LIBRARIES}
            record = {"format": MODEL_FORMAT, **identity, "versions": versions}
            write_atomic(record_path, json.dumps(record, indent=1))
        remove_partial_files(directory)
        yield


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomic(Path(path), buffer.getvalue())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))

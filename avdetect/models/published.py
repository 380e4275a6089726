"""Readers for the published weights of SHIELD-V and of the anti-spoofing ViT. They execute no code from a file."""

import json
import pickle
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from avdetect.utils import backbones
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256

SHIELD_REPOSITORY = "koreashin/shield-sisa"
VIT_REPOSITORY = "ArchitRastogi/vit-spoof-detection-pda"
FLAT_FILENAME = "shield_v.weights"
VIT_FILENAME = "best_model_run_eif1jakb.pth"
FLAT_MAGIC = b"SHLDV001"
CARD_SHA256 = "8a9fcbf2208893e689818c3317a369c9c7b57256426b20f7e4f76fb5ab49d76d"
DOWNLOAD_HINT = "Download it manually and pass its path as the model."


@dataclass
class PublishedWeights:
    architecture: str
    state: dict[str, Tensor]
    threshold: float
    notes: list[str]
    path: Path


def read_published_weights(model: str) -> PublishedWeights | None:
    """Read the weights that `model` names. Return None if it is not a published file, directory or repository."""
    path = Path(model)
    try:
        if (path / FLAT_FILENAME).is_file():
            path /= FLAT_FILENAME
        if path.is_file() and path.suffix == ".weights":
            return _read_flat_weights(path, path.with_name(f"{path.name}.json"))
        if path.is_file() and path.suffix in (".pt", ".pth"):
            return _read_checkpoint(path)
        if path.exists():
            return None
        if model == SHIELD_REPOSITORY:
            weights_path = backbones.download_file(model, FLAT_FILENAME, DOWNLOAD_HINT)
            sidecar_path = backbones.download_file(model, f"{FLAT_FILENAME}.json", DOWNLOAD_HINT)
            return _read_flat_weights(weights_path, sidecar_path)
        if model == VIT_REPOSITORY:
            return _read_checkpoint(backbones.download_file(model, VIT_FILENAME, DOWNLOAD_HINT))
        return None
    except OSError as error:
        raise AvdetectError(f"cannot read {error.filename or model}: {error.strerror}") from None


def _read_checkpoint(path: Path) -> PublishedWeights:
    checkpoint = _load_tensors(path)
    if isinstance(checkpoint, dict) and "model" in checkpoint:
        digest = compute_file_sha256(path)
        if digest == CARD_SHA256:
            checksum_note = "this file has the SHA-256 of the model card's best.pt"
        else:
            checksum_note = f"this file's SHA-256 ({digest}) is not the model card's, whose results may not apply"
        license_note = (
            "the model card declares no license for these weights; their training data, RTFS-10K, is CC BY-SA 4.0"
        )
        threshold = _parse_threshold(checkpoint, path)
        return _convert_shield_weights(path, checkpoint["model"], threshold, [checksum_note, license_note])
    if isinstance(checkpoint, dict) and "model_state_dict" in checkpoint:
        return _convert_vit_weights(path, checkpoint["model_state_dict"])
    raise AvdetectError(f"{path} is not a published checkpoint: it has no 'model' or 'model_state_dict' entry")


def _load_tensors(path: Path) -> Any:
    """Unpickle the checkpoint at `path`, allowing only tensors, primitive types and NumPy scalars."""
    scalar_constructor = np.float64().__reduce__()[0]
    allowed_globals: list[Any] = [
        scalar_constructor,
        (scalar_constructor, "numpy.core.multiarray.scalar"),  # its name in NumPy 1
        np.dtype,
        *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
    ]
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise AvdetectError(f"{path} is a TorchScript file, which contains code, so it is not loaded")
            with torch.serialization.safe_globals(allowed_globals):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise AvdetectError(
                f"{path} contains objects other than tensors and primitive types; "
                "unpickling them could run code, so it is not loaded"
            ) from None
        except (zipfile.BadZipFile, RuntimeError, EOFError, LookupError, ValueError, struct.error):
            raise AvdetectError(f"{path} is truncated, damaged or not a PyTorch checkpoint") from None


def _read_flat_weights(path: Path, sidecar_path: Path) -> PublishedWeights:
    """Read SHIELD-V's flat binary format from `path`, and its threshold from the JSON file at `sidecar_path`."""
    with path.open("rb") as file:
        if file.read(len(FLAT_MAGIC)) != FLAT_MAGIC:
            raise AvdetectError(f"{path} is not a SHIELD-V weights file")
        try:
            state = _read_flat_tensors(file, path.stat().st_size)
        except ValueError:
            raise AvdetectError(f"{path} is truncated or damaged") from None
    if not sidecar_path.is_file():
        raise AvdetectError(f"{sidecar_path} is missing; it contains the threshold")
    try:
        metadata = json.loads(sidecar_path.read_bytes())
    except ValueError:
        raise AvdetectError(f"{sidecar_path} is not valid JSON") from None
    notes = [f"the weights of {SHIELD_REPOSITORY} are CC BY-NC 4.0: for non-commercial use only"]
    return _convert_shield_weights(path, state, _parse_threshold(metadata, sidecar_path), notes)


def _read_flat_tensors(file: BinaryIO, file_size: int) -> dict[str, Tensor]:
    def read_array(dtype: str, count: int) -> np.ndarray:
        byte_count = count * np.dtype(dtype).itemsize
        if byte_count > file_size - file.tell():
            raise ValueError(f"cannot read {byte_count} bytes at offset {file.tell()}")
        return np.frombuffer(file.read(byte_count), dtype)

    def read_integer(dtype: str) -> int:
        return read_array(dtype, 1).item()

    state = {}
    tensor_count = read_integer("<u4")
    for _ in range(tensor_count):
        name_length = read_integer("<u4")
        name = read_array("u1", name_length).tobytes().decode()
        dimension_count = read_integer("<u4")
        shape = read_array("<u4", dimension_count).tolist()
        element_count = read_integer("<u8")
        state[name] = torch.tensor(read_array("<f4", element_count).reshape(shape))
    if file.tell() != file_size:
        raise ValueError(f"{file_size - file.tell()} bytes follow the last tensor")
    return state


def _parse_threshold(values: Any, source: Path) -> float:
    threshold = values.get("threshold") if isinstance(values, dict) else None
    if not isinstance(threshold, float | np.floating) or not 0 < threshold < 1:
        raise AvdetectError(f"{source} has no threshold between 0 and 1")
    return float(threshold)


def _convert_shield_weights(path: Path, state: Any, threshold: float, notes: list[str]) -> PublishedWeights:
    state = _validate_state_dict(path, state)
    # The flat format omits BatchNorm's counters.
    norm_prefixes = [name.removesuffix("running_var") for name in state if name.endswith("running_var")]
    counters = {f"{prefix}num_batches_tracked": torch.tensor(0) for prefix in norm_prefixes}
    return PublishedWeights("shield-v", counters | state, threshold, notes, path)


def _convert_vit_weights(path: Path, state: Any) -> PublishedWeights:
    state = _validate_state_dict(path, state)
    # The checkpoint's class order is (spoof, live), and the network's is (live, spoof).
    state |= {name: tensor.flip(0) for name, tensor in state.items() if name.startswith("classifier.5.")}
    notes = [
        "the model card gives no threshold, so 0.5 is used",
        "the model card states no license; the training data, CelebA-Spoof, is for non-commercial research only",
    ]
    return PublishedWeights("vit-spoof", state, 0.5, notes, path)


def _validate_state_dict(path: Path, state: Any) -> dict[str, Tensor]:
    """Check that `state` maps names to finite tensors. `load_state_strict` checks the names and shapes."""
    is_state_dict = isinstance(state, dict) and all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in state.items()
    )
    if not is_state_dict:
        raise AvdetectError(f"{path} does not contain a state dict")
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise AvdetectError(f"{path} is damaged: {name} is not finite")
    return dict(state)

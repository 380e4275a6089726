"""Checks of an installation. Each imports what it needs, so a broken library fails only the checks that use it."""

import platform
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import avdetect
from avdetect.utils.errors import AvdetectError
from avdetect.utils.locations import get_cache_directory
from avdetect.utils.threads import CORE_COUNT
from avdetect.version import VERSION

LIBRARIES = ("torch", "av", "ai-edge-litert", "onnxruntime", "timm", "transformers")
DECODERS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "aac", "opus", "mp3", "flac")


@dataclass
class Check:
    name: str
    passed: bool
    detail: str


def _describe_versions() -> str:
    import cv2

    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    system = f"Python {platform.python_version()}, {platform.platform()}"
    return f"avdetect {VERSION} on {system}; {libraries}, OpenCV {cv2.__version__}"


def _check_device(name: str | None) -> str:
    import torch

    from avdetect.utils.devices import find_device

    device = find_device(name)
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return f"{device}: {properties.name}, {properties.total_memory / 2**30:.0f} GiB; {CORE_COUNT} CPU cores"
    return f"{device}; {CORE_COUNT} CPU cores; torch is built {'with' if torch.version.cuda else 'without'} CUDA"


def _check_decoders() -> str:
    import av

    if missing := [name for name in DECODERS if name not in av.codecs_available]:
        raise AvdetectError(f"this build of PyAV lacks {', '.join(missing)}")
    return ", ".join(DECODERS)


def _check_face_models() -> str:
    from avdetect.faces.model_files import NETWORK_NAMES, get_model_path

    return ", ".join(sorted({str(get_model_path(name).parents[1]) for name in NETWORK_NAMES}))


def _check_cache() -> str:
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=directory):
        return f"{directory}, with {shutil.disk_usage(directory).free / 1e9:.0f} GB free"


def _check_built_in_models() -> str:
    from avdetect.models.serialization import BUILT_IN_MODEL_DIRECTORY, CONFIG_FILENAME

    if names := sorted(config.parent.name for config in BUILT_IN_MODEL_DIRECTORY.glob(f"*/{CONFIG_FILENAME}")):
        return ", ".join(names)
    raise AvdetectError(f"{BUILT_IN_MODEL_DIRECTORY} contains no model; reinstall avdetect")


def _check_scoring(model: str | None, device: str | None) -> str:
    from avdetect.data.toy_file import write_toy_file

    with avdetect.load(model, device) as detector, TemporaryDirectory(prefix="avdetect-") as directory:
        toy_path = write_toy_file(detector.recipe, Path(directory))
        start_time = time.monotonic()
        result = detector.score(toy_path)
        seconds = time.monotonic() - start_time
    if result.status != "ok":
        raise AvdetectError(f"the toy file was not scored: {result.reason}")
    return f"{detector.model.config.architecture} scored a toy {detector.recipe.medium} in {seconds:.1f} s"


def run_checks(model: str | None = None, device: str | None = None) -> Iterator[Check]:
    checks: dict[str, Callable[[], str]] = {
        "versions": _describe_versions,
        "device": partial(_check_device, device),
        "decoders": _check_decoders,
        "face models": _check_face_models,
        "built-in models": _check_built_in_models,
        "cache": _check_cache,
        "scoring": partial(_check_scoring, model, device),
    }
    for name, check in checks.items():
        try:
            yield Check(name, True, check())
        except AvdetectError as error:
            yield Check(name, False, str(error))
        except Exception as error:  # a broken installation can raise any exception
            yield Check(name, False, f"{type(error).__name__}: {error}")

"""Device selection, and control of floating-point precision."""

import logging
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

from avdetect.utils.errors import AvdetectError

log = logging.getLogger(__name__)


def _find_incompatibility(gpu_index: int) -> str | None:
    """Return the reason if this build of torch has no kernels for the CUDA device `gpu_index`, and else None."""
    matches = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(match[1], int(match[2]), int(match[3])) for match in matches if match]
    if not targets:  # a ROCm build has other architecture names
        return None
    capability = torch.cuda.get_device_capability(gpu_index)
    # Binary code ("sm") runs on later GPUs with the same major version, and PTX ("compute") on every later GPU.
    for code_type, major, minor in targets:
        if (major, minor) <= capability and (code_type == "compute" or major == capability[0]):
            return None
    name = torch.cuda.get_device_name(gpu_index)
    return f"this build of torch has no kernels for the {name} (compute capability {capability[0]}.{capability[1]})"


def _find_default_device() -> torch.device:
    for gpu_index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if reason := _find_incompatibility(gpu_index):
            log.warning(f"Not using GPU {gpu_index}: {reason}")
        else:
            return torch.device(f"cuda:{gpu_index}" if gpu_index else "cuda")
    return torch.device("cpu")


def find_device(name: str | None = None) -> torch.device:
    """Return the device `name`. The default is the first CUDA GPU that torch can run on, or else the CPU."""
    if name is None:
        return _find_default_device()
    device_type, _, index = name.partition(":")
    if device_type not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise AvdetectError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps")
    if device_type == "cuda":
        device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    else:
        device_count = int(device_type == "cpu" or torch.backends.mps.is_available())
    if int(index or 0) >= device_count:
        raise AvdetectError(f"this machine has no device {name}; use --device cpu")
    if device_type == "cuda" and (reason := _find_incompatibility(int(index or 0))):
        raise AvdetectError(f"{reason}; install a build that has, or use --device cpu")
    return torch.device("cpu" if device_type == "cpu" else name)


def can_compile_kernels(device: torch.device) -> bool:
    """Return whether Triton can build kernels for `device`. It runs $CC if that is set, and otherwise gcc or clang."""
    if device.type != "cuda" or find_spec("triton") is None:
        return False
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(shutil.which(compiler) for compiler in compilers)


class _Fp32PrecisionContext:
    """Sets `operators` to IEEE fp32. Their settings are global, so the last thread to exit restores them.

    The older `allow_tf32` flags are not used: reading them raises once a program has set `fp32_precision`.
    """

    def __init__(self, *operators: Any) -> None:
        self._operators = operators
        self._active_count = 0
        self._lock = threading.Lock()
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._active_count += 1
            for operator in self._operators:
                if (precision := operator.fp32_precision) not in ("ieee", "none"):
                    self._restore_stack.callback(setattr, operator, "fp32_precision", precision)
                    operator.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count:
                self._restore_stack.close()


_backends: Any = torch.backends
_FP32_CONTEXTS = {
    "cuda": _Fp32PrecisionContext(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    "cpu": _Fp32PrecisionContext(_backends.mkldnn.matmul, _backends.mkldnn.conv),
}


@contextmanager
def use_exact_inference(device: torch.device) -> Iterator[None]:
    """Disable gradients, bf16 and TF32 (cuDNN's default) on `device`, and restore the previous settings on exit."""
    with _FP32_CONTEXTS.get(device.type, nullcontext()), torch.no_grad():
        yield


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise AvdetectError(f"the GPU ran out of memory; {advice}, or use --device cpu") from None

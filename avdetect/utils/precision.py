"""Helpers for bf16 autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 instructions. Without them, bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast_bf16(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """Return a bf16 autocast context if `enabled`, and otherwise one that keeps the caller's setting."""
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False)

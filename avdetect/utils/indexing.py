"""Indexing that does not make the host wait for the device.

On a GPU, a boolean index synchronizes, because the result's shape depends on the mask's values. A Python list as an
index, or as the data of a new tensor, also synchronizes, because its copy to the device blocks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def copy_to_device(values: Sequence[Any] | np.ndarray, device: torch.device) -> Tensor:
    """Return the host's `values` as a tensor on `device`. A copy to a CUDA device is asynchronous."""
    tensor = torch.tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _find_true_indices(mask: Tensor, true_count: int) -> Tensor:
    return mask.byte().argsort(descending=True, stable=True)[:true_count]


def select_rows(values: Tensor, mask: Tensor, row_count: int) -> Tensor:
    """Return `values[mask]`, given that `row_count` entries of `mask` are true."""
    if row_count == values.shape[0]:
        return values
    return values[_find_true_indices(mask, row_count)]


def scatter_rows(rows: Tensor, present: Tensor) -> Tensor:
    """Return one row per window: the next of `rows` where `present` is true, and zeros elsewhere."""
    if torch.compiler.is_exporting():  # an exported graph's inputs already have one row per window
        return rows * present.reshape(-1, *[1] * (rows.dim() - 1))
    if len(rows) == len(present):
        return rows
    return rows.new_zeros(len(present), *rows.shape[1:]).index_put((_find_true_indices(present, len(rows)),), rows)

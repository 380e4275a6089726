"""Collective operations for losses over the global batch."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from avdetect.utils.errors import AvdetectError
from avdetect.utils.indexing import copy_to_device


def check_world_size(strategy: Any, expected_size: int) -> None:
    """Raise if an external launcher, such as SLURM or torchrun, did not start `expected_size` processes."""
    launcher = getattr(strategy, "cluster_environment", None)
    is_external = type(launcher).__name__ != "LightningEnvironment"
    if launcher and is_external and launcher.world_size() != expected_size:
        raise AvdetectError(
            f"training.devices × training.nodes is {expected_size}, but the launcher started {launcher.world_size()} "
            "processes; under SLURM, set --ntasks-per-node to training.devices"
        )


def get_local_device(device: torch.device, device_count: int) -> torch.device:
    """Return this process's GPU, for the work that precedes Lightning's device assignment."""
    if device.type != "cuda" or device_count == 1:
        return device
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0))


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather_objects(value: Any) -> list[Any]:
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_row_groups(
    groups: Sequence[list[Tensor] | None], dimension_counts: Sequence[int], device: torch.device
) -> list[list[Tensor] | None]:
    """Concatenate each tensor of `groups` over all ranks. A group is None if it has no rows. This is a collective call.

    A group has one tensor for each of `dimension_counts`. The exchange of all shapes synchronizes with the host once.
    Only this rank's rows carry gradient, so the ranks' gradients of one global loss add up to its gradient.
    """
    if get_world_size() == 1:
        return list(groups)
    sizes = [
        [size for tensor in group for size in tensor.shape] if group else [0] * sum(dimension_counts)
        for group in groups
    ]
    sizes_by_rank = torch.stack(_gather_tensor(copy_to_device(sizes, device))).cpu().numpy()
    gathered_groups: list[list[Tensor] | None] = []
    for group_index, group in enumerate(groups):
        row_counts = sizes_by_rank[:, group_index, 0].tolist()
        if not any(row_counts):
            gathered_groups.append(None)
            continue
        if group is None:
            shapes = np.split(sizes_by_rank[:, group_index].max(axis=0), np.cumsum(dimension_counts)[:-1])
            group = [torch.zeros(0, *shape[1:], device=device) for shape in shapes]
        gathered_groups.append([_gather_rows(rows.float(), row_counts) for rows in group])
    return gathered_groups


def _gather_tensor(tensor: Tensor) -> list[Tensor]:
    tensors_by_rank = [torch.empty_like(tensor) for _ in range(get_world_size())]
    dist.all_gather(tensors_by_rank, tensor)
    return tensors_by_rank


def _gather_rows(local_rows: Tensor, row_counts: list[int]) -> Tensor:
    padding = local_rows.new_zeros(max(row_counts) - len(local_rows), *local_rows.shape[1:])
    rows_by_rank = _gather_tensor(torch.cat([local_rows.detach(), padding]).contiguous())
    rows_by_rank[dist.get_rank()] = local_rows
    return torch.cat([rows[:count] for rows, count in zip(rows_by_rank, row_counts, strict=True)])


def compute_global_mean(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean over all ranks of the `values` where `mask` is true, or 0 if there are none.

    This is a collective call. Only this rank's `values` carry gradient.
    """
    if mask is None:
        mask = torch.ones_like(values, dtype=torch.bool)
    total = values.float().masked_fill(~mask, 0).sum()
    count = mask.sum().float()
    if get_world_size() > 1:
        global_sums = torch.stack([total.detach(), count])
        dist.all_reduce(global_sums)
        total = global_sums[0] + (total - total.detach())
        count = global_sums[1]
    return total / count.clamp(min=1)

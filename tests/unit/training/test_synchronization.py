"""A training step does not synchronize the host with the device."""

from unittest.mock import patch

import pytest
import torch
from torch import distributed as dist

from avdetect.models.hashformer.network import STREAMS
from avdetect.training.distributed import compute_global_mean, gather_row_groups
from helpers.networks import build_hashformer, make_example, make_window
from helpers.synchronization import SyncCounter

WINDOW_STREAMS = [STREAMS, ["audio"], STREAMS, ["video", "landmarks"], ["audio", "landmarks"], STREAMS]
LABELS = [0, 1, 0, 0, 0, 1]
OVERRIDES = {
    "steps": ["recipe.mouth=true", "network.stems.mouth={kind: mouth}", "network.stems.movement={kind: movement}"],
    "windows": ["network.codes=windows"],
    "full-attention": ["network.attention=full"],
}


def build_step(variant, device):
    """Return a function that runs the forward and backward passes on `device`, on windows with missing streams."""
    network, config = build_hashformer(overrides=OVERRIDES[variant])
    objective = config.objective.build_objective(network).to(device)
    network.train().to(device)
    windows = [make_window(network.recipe, seed, streams) for seed, streams in enumerate(WINDOW_STREAMS)]
    example = make_example(windows, LABELS, objective.view_count).to(torch.device(device))
    return lambda: objective(network, example, 0, 0.5)["loss"].backward()


@pytest.mark.parametrize(
    "operation",
    [
        lambda values: values[values > 0],
        lambda values: values.index_put((values > 0,), values[:1]),
        lambda values: values.masked_select(values > 0),
        lambda values: values.nonzero(),
        lambda values: values.sum().item(),
        lambda values: bool(values.any()),
        lambda values: values.equal(values),
        lambda values: values[[0, 1]],
        lambda values: values.new_tensor([1, 2]),
    ],
)
def test_counter_detects_synchronizing_operator(operation):
    values = torch.ones(3)
    with SyncCounter() as counter:
        operation(values)
    assert counter.counts.total() == 1


@pytest.mark.parametrize("variant", OVERRIDES)
def test_step_has_no_synchronizing_operator(variant):
    run_step = build_step(variant, "cpu")
    with SyncCounter() as counter:
        run_step()
    assert counter.counts == {}


@pytest.mark.parametrize("variant", ["steps", "windows"])
def test_step_reads_no_device_values(variant):
    """A meta tensor has no values, so `tolist`, `numpy` and `cpu` raise. `SyncCounter` cannot detect those calls."""
    run_step = build_step(variant, "meta")
    autocast = torch.autocast
    with patch("torch.autocast", lambda device_type, **options: autocast("cpu", **options)):  # it rejects "meta"
        run_step()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", OVERRIDES)
def test_gpu_step_does_not_synchronize(variant):
    run_step = build_step(variant, "cuda")
    run_step()  # initializes the CUDA libraries
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compute_losses(variant, window_indices):
    """Return the losses that do not depend on the rank's random draws. The windows from index 3 on have no audio."""
    overrides = [*OVERRIDES[variant], "objective={distillation_weight: 0, mismatch_weight: 0}"]
    network, config = build_hashformer(overrides=overrides)
    objective = config.objective.build_objective(network)
    windows = [make_window(network.recipe, i, STREAMS if i < 3 else ["video", "landmarks"]) for i in window_indices]
    example = make_example(windows, [LABELS[index] for index in window_indices], objective.view_count)
    return objective(network, example, 0, 0.5)


def check_collectives(rank, store_path):
    expected_losses = {variant: compute_losses(variant, range(6)) for variant in ("steps", "windows")}
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    with patch.object(dist, "all_gather_object", side_effect=AssertionError("a step must not gather objects")):
        values = torch.tensor([[1.0, 9.0], [2.0, 6.0]][rank], requires_grad=True)
        mean = compute_global_mean(values, values < 9)
        mean.backward()
        assert mean == 3
        torch.testing.assert_close(values.grad, (values < 9) / 3)

        # The groups have rows on both ranks, on rank 1 only, and on no rank.
        local_group = [torch.full((rank + 1, 2), float(rank)), torch.ones(rank + 1, 3, 4)]
        groups = [local_group, local_group if rank else None, None]
        shared, partial, empty = gather_row_groups(groups, (2, 3), torch.device("cpu"))
        assert shared[0].tolist() == [[0, 0], [1, 1], [1, 1]]
        torch.testing.assert_close(partial, [torch.ones(2, 2), torch.ones(2, 3, 4)])
        assert empty is None

        for variant, expected in expected_losses.items():
            torch.testing.assert_close(compute_losses(variant, range(3 * rank, 3 * rank + 3)), expected)
    dist.destroy_process_group()


@pytest.mark.slow
def test_collectives_handle_uneven_ranks_without_gathering_objects(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_collectives, (str(tmp_path / "store"),), nprocs=2)

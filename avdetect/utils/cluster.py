"""Run a job for each file on a Ray cluster. Every node needs avdetect, and the files at the same paths."""

import json
import logging
import math
import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from avdetect.utils.errors import AvdetectError

CLIPS_PER_TASK = 8  # Ray retries the task of a killed worker


@contextmanager
def _start_local_cluster() -> Iterator[str]:
    """Start a cluster on this machine and yield its address.

    `ray.init` would also start Ray's API server, which queries cloud metadata endpoints even with usage
    reporting disabled. avdetect does not need that server.
    """
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    if not hasattr(Node, "start_api_server"):
        raise AvdetectError("this release of Ray cannot start without its API server; start a cluster and name it")

    class HeadWithoutApiServer(Node):
        def start_api_server(self, *args: Any, **kwargs: Any) -> None:
            pass

    ensure_token_if_auth_enabled(create_token_if_missing=True)  # as `ray.init` does
    parameters = RayParams(node_ip_address="127.0.0.1", include_dashboard=False)
    head = HeadWithoutApiServer(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    try:
        yield head.address
    finally:
        head.kill_all_processes(check_alive=False, allow_graceful=True)


@contextmanager
def connect_cluster(address: str) -> Iterator[Any]:
    """Yield `ray`, connected to `address` with usage reporting disabled. "local" starts a cluster on loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address  # as Ray does, and that may be "local"
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
    try:
        import ray
    except ImportError:
        raise AvdetectError("--ray needs Ray: install avdetect with its `ray` extra") from None

    with ExitStack() as stack:
        if not ray.is_initialized():
            logging.getLogger("ray").setLevel(logging.ERROR)
            target = stack.enter_context(_start_local_cluster()) if address == "local" else address
            try:
                ray.init(target, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise AvdetectError(f"cannot reach the Ray cluster at {address}: {error}") from None
            stack.callback(ray.shutdown)
        yield ray


def map_on_cluster(
    address: str, job: Callable[..., Any], arguments: tuple[Any, ...], paths: list[str], gpu_count: int = 0
) -> Generator[Any, None, None]:
    """Yield each path's result in order, as soon as it is available.

    Each actor calls `job(*arguments)` once, to get a function from a list of paths to their results.
    """
    with connect_cluster(address) as ray:
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        # JSON preserves file names that are not valid UTF-8.
        items = [{"index": index, "path": json.dumps(path)} for index, path in enumerate(paths)]
        inputs = ray.data.from_items(items, override_num_blocks=math.ceil(len(paths) / CLIPS_PER_TASK))
        outputs = inputs.map_batches(
            _Actor,
            batch_size=CLIPS_PER_TASK,
            fn_constructor_args=(job, arguments),
            compute=ray.data.ActorPoolStrategy(min_size=1),
            num_cpus=1,
            num_gpus=gpu_count,
        )
        out_of_order: dict[int, bytes] = {}
        next_index = 0
        for batch in outputs.iter_batches(batch_size=None):
            out_of_order.update(zip(batch["index"].tolist(), batch["result"], strict=True))
            while next_index in out_of_order:
                yield pickle.loads(out_of_order.pop(next_index))
                next_index += 1


class _Actor:
    def __init__(self, job: Callable[..., Callable[[list[str]], Iterable[Any]]], arguments: tuple[Any, ...]) -> None:
        self._process_paths = job(*arguments)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        results = self._process_paths([json.loads(path) for path in batch["path"]])
        return {"index": batch["index"], "result": [pickle.dumps(result) for result in results]}

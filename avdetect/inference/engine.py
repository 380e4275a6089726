"""The inference engine, which runs the network on one thread and batches windows from any number of threads."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from avdetect.inference.prediction import WindowPrediction
from avdetect.models.base import Batch, Network
from avdetect.recipes.base import Window
from avdetect.utils.devices import explain_out_of_memory, use_exact_inference

Memo = dict[Any, Any] | None  # a live session's cache of intermediate results, which the network fills


class _Request(NamedTuple):
    window: Window
    memo: Memo
    include_features: bool
    future: Future[WindowPrediction]


class Engine:
    def __init__(self, network: Network, device: torch.device, batch_size: int) -> None:
        # The network is optimized for inference, so training it must fail instead of updating only some layers.
        self.network = network.requires_grad_(False)
        self.device = device
        self.batch_size = batch_size
        self._queue = deque[_Request]()
        self._executor = ThreadPoolExecutor(1, "avdetect-network")

    def submit_window(self, window: Window, memo: Memo = None, features: bool = False) -> Future[WindowPrediction]:
        """Queue `window`. The engine never waits for a full batch: it runs whatever is queued when it becomes free."""
        future = Future[WindowPrediction]()
        self._queue.append(_Request(window, memo, features, future))
        self._executor.submit(self._run_batch)
        return future

    def compute_attention(self, windows: list[Window], by_head: bool = False) -> dict[str, np.ndarray]:
        """Return each stream's attention maps, with one row for each of `windows` that has the stream."""

        def compute_maps() -> dict[str, np.ndarray]:
            with use_exact_inference(self.device):
                attention = self.network.attention_by_head if by_head else self.network.attention
                maps = attention(Batch.stack_windows(windows, self.network.streams).to(self.device))
            return _convert_to_numpy(maps)

        return self._executor.submit(compute_maps).result()

    def _run_batch(self) -> None:
        request_count = min(len(self._queue), self.batch_size)
        requests = [self._queue.popleft() for _ in range(request_count)]
        if not requests:
            return
        try:
            with use_exact_inference(self.device), explain_out_of_memory(f"lower --batch-size from {self.batch_size}"):
                batch = Batch.stack_windows([request.window for request in requests], self.network.streams)
                batch = replace(batch, memos=[request.memo for request in requests])
                output = self.network(batch.to(self.device))
            logits = output.logits.float().cpu().numpy()
            details = {name: values.tolist() for name, values in output.details.items()}
            include_features = any(request.include_features for request in requests)
            features = _convert_to_numpy(output.features) if include_features else {}
            maps = _convert_to_numpy(output.maps)
            agreement = _convert_to_numpy(output.agreement)
        except Exception as error:
            for request in requests:
                request.future.set_exception(error)
            return
        for index, request in enumerate(requests):
            window = request.window
            predicted = WindowPrediction(
                window=replace(window, inputs={}),
                streams=window.streams,
                logits=logits[index].copy(),
                details={name: values[index] for name, values in details.items()},
                features={name: rows[index].copy() for name, rows in features.items() if request.include_features},
                maps={name: rows[index].astype(np.float16) for name, rows in maps.items() if name in window.inputs},
                agreement={
                    name: rows[index].copy() for name, rows in agreement.items() if not np.isnan(rows[index, 0])
                },
            )
            request.future.set_result(predicted)


def _convert_to_numpy(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}

"""Inference with MediaPipe's face networks on one image, by LiteRT on the CPU or by a batching server.

MediaPipe's graph is not used: it takes full frames, accepts no face region, and takes half a second to import.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from avdetect.faces.model_files import FAR_DETECTOR, MESH, NEAR_DETECTOR, get_model_path
from avdetect.utils.errors import AvdetectError

# The scale and offset that map uint8 pixels to each network's input range.
INPUT_SCALING = {MESH: (1 / 255, 0.0), NEAR_DETECTOR: (1 / 127.5, -1.0), FAR_DETECTOR: (1 / 127.5, -1.0)}

_stderr_lock = threading.RLock()


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard writes to file descriptor 2. LiteRT and MediaPipe have no setting for their startup messages."""
    with _stderr_lock, Path(os.devnull).open("wb") as devnull:
        sys.stderr.flush()
        saved_descriptor = os.dup(2)
        os.dup2(devnull.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)


class ServerAddress(NamedTuple):
    socket: str  # a named pipe on Windows
    key: bytes


class _LiteRtRunner:
    def __init__(self, name: str) -> None:
        self._interpreter = Interpreter(model_content=get_model_path(name).read_bytes(), num_threads=1)
        with suppress_native_stderr():
            self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [output["index"] for output in self._interpreter.get_output_details()]
        self._scale, self._offset = INPUT_SCALING[name]

    def compute_outputs(self, image: np.ndarray) -> list[np.ndarray]:
        pixels = np.multiply(image, self._scale, dtype=np.float32)
        if self._offset:
            pixels += self._offset
        self._interpreter.set_tensor(self._input_index, pixels[None])
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index)[0] for index in self._output_indices]


class _ServerRunner:
    def __init__(self, name: str, server: ServerAddress) -> None:
        self._name = name
        self._connection = Client(server.socket, authkey=server.key)

    def compute_outputs(self, image: np.ndarray) -> list[np.ndarray]:
        self._connection.send((self._name, image))
        response = self._connection.recv()
        if isinstance(response, AvdetectError):
            raise response
        return response


_server: ServerAddress | None = None
# Runners are pooled by network and server, because they are slow to create and not thread-safe.
_idle_runners = defaultdict[tuple[str, ServerAddress | None], SimpleQueue[_LiteRtRunner | _ServerRunner]](SimpleQueue)


def use_server(server: ServerAddress | None) -> None:
    """Send this process's later requests to `server`, or with None run them locally."""
    global _server
    _server = server


def run_network(name: str, image: np.ndarray) -> list[np.ndarray]:
    """Return the outputs of the network `name` for one uint8 RGB `image` of its input size."""
    pool = _idle_runners[name, _server]
    try:
        runner = pool.get_nowait()
    except Empty:
        runner = _ServerRunner(name, _server) if _server else _LiteRtRunner(name)
    outputs = runner.compute_outputs(image)
    pool.put(runner)
    return outputs

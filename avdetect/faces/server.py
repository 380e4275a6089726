"""A server that runs the face networks on a torch device, in batches, for all worker processes.

Each client thread waits for one image at a time, so a batch combines different clips and windows.
"""

import secrets
import threading
from collections import defaultdict
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from queue import SimpleQueue

import numpy as np
import torch

from avdetect.faces.model_files import get_model_path
from avdetect.faces.networks import INPUT_SCALING, ServerAddress
from avdetect.faces.tflite import TfliteModule
from avdetect.utils.devices import use_exact_inference
from avdetect.utils.errors import AvdetectError

MAX_BATCH_SIZE = 128


class FaceServer:
    """Listens on a local socket, authenticated by a random key, until this process exits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._networks = {name: TfliteModule(get_model_path(name)).to(device) for name in INPUT_SCALING}
        self._requests: SimpleQueue[tuple[str, np.ndarray, Connection]] = SimpleQueue()
        key = secrets.token_bytes(32)
        self._listener = Listener(backlog=MAX_BATCH_SIZE, authkey=key)
        self.address = ServerAddress(str(self._listener.address), key)
        for target in (self._accept_connections, self._serve_requests):
            threading.Thread(target=target, name="avdetect-faces", daemon=True).start()

    def run_batch(self, name: str, images: list[np.ndarray]) -> list[list[np.ndarray]]:
        """Return the outputs of the network `name` for each of the uint8 RGB `images`."""
        scale, offset = INPUT_SCALING[name]
        with use_exact_inference(self._device):
            pixels = torch.from_numpy(np.stack(images)).to(self._device).float() * scale + offset
            outputs = [output.cpu().numpy() for output in self._networks[name](pixels)]
        return [list(image_outputs) for image_outputs in zip(*outputs, strict=True)]

    def _accept_connections(self) -> None:
        while True:
            with suppress(AuthenticationError, EOFError, ConnectionError):  # a worker was killed while connecting
                connection = self._listener.accept()
                threading.Thread(target=self._receive_requests, args=(connection,), daemon=True).start()

    def _receive_requests(self, connection: Connection) -> None:
        with suppress(EOFError, OSError):  # the worker has exited
            while True:
                name, image = connection.recv()
                self._requests.put((name, image, connection))

    def _serve_requests(self) -> None:
        """Run batches without waiting for them to fill: the requests that arrive during one batch form the next."""
        while True:
            requests = [self._requests.get()]
            while len(requests) < MAX_BATCH_SIZE and not self._requests.empty():
                requests.append(self._requests.get())
            requests_by_network = defaultdict(list)
            for name, image, connection in requests:
                requests_by_network[name].append((image, connection))
            for name, batch in requests_by_network.items():
                self._serve_batch(name, batch)

    def _serve_batch(self, name: str, batch: list[tuple[np.ndarray, Connection]]) -> None:
        responses: list[list[np.ndarray]] | list[AvdetectError]
        try:
            responses = self.run_batch(name, [image for image, _ in batch])
        except Exception as error:  # each client raises it, instead of blocking forever
            responses = [AvdetectError(f"the face networks failed on {self._device}: {error}")] * len(batch)
        for (_, connection), response in zip(batch, responses, strict=True):
            with suppress(OSError):
                connection.send(response)

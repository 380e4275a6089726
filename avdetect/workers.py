"""Worker processes for reading media, so that a decoder that crashes or hangs fails only one file.

They are started with `subprocess`, because `multiprocessing` would import the user's script, and torch with it.
"""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from avdetect.utils.cancellation import get_cancellation_events, is_cancelled, raise_if_cancelled
from avdetect.utils.errors import AvdetectError, MediaError
from avdetect.utils.files import is_out_of_space
from avdetect.utils.threads import CORE_COUNT

FACE_DEVICE_VARIABLE = "AVDETECT_FACE_DEVICE"
DEFAULT_TIMEOUT = 120.0  # seconds between a worker's messages
WATCHDOG_INTERVAL = 0.2  # seconds
WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
    # By default glibc unmaps each frame's memory, and page-faults it in again for the next frame.
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(32 * 2**20)),
}


def serve_requests() -> None:
    """Run a worker's main loop: call each generator function from stdin, and write its items to stdout."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keep the output of libraries out of the response stream

    def send_response(kind: str, value: Any) -> None:
        pickle.dump((kind, value), responses, pickle.HIGHEST_PROTOCOL)
        responses.flush()

    import avdetect.recipes.talking  # noqa: F401  (preloaded while the parent imports torch)
    from avdetect.faces.networks import use_server

    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, arguments, face_server = pickle.load(requests)
        use_server(face_server)
        try:
            for item in function(*arguments):
                send_response("item", item)
            send_response("end", None)
        except AvdetectError as error:
            send_response("error", error)
        except Exception as error:
            # A full disk is not the file's fault, and a MediaError would drop the file from the results.
            media_error = MediaError(f"reading failed ({type(error).__name__}: {error})")
            send_response("error", error if is_out_of_space(error) else media_error)


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._watchdog = _Watchdog(self.process)
        self.stop = weakref.finalize(self, _kill_process, self.process)

    def send_request(self, *request: Any) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `receive_response` reports the crash
            self.process.stdin.write(pickle.dumps(request))
            self.process.stdin.flush()

    def receive_response(self, timeout: float) -> tuple[str, Any]:
        assert self.process.stdout
        self._watchdog.deadline = time.monotonic() + timeout
        self._watchdog.cancel_events = get_cancellation_events()
        try:
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise_if_cancelled()
            message = f"the decoder hung for {timeout:g} s" if self._watchdog.has_fired else "the decoder crashed"
            raise MediaError(message) from None
        finally:
            self._watchdog.deadline = math.inf
            self._watchdog.cancel_events = ()


class _Watchdog(threading.Thread):
    """Kills `process` at `deadline`, or when one of `cancel_events` is set. The thread exits with the process."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        super().__init__(daemon=True)
        self._process = process
        self.deadline = math.inf
        self.cancel_events: tuple[threading.Event, ...] = ()
        self.has_fired = False
        self.start()

    def run(self) -> None:
        while self._process.poll() is None:
            time.sleep(WATCHDOG_INTERVAL)
            if time.monotonic() > self.deadline or any(event.is_set() for event in self.cancel_events):
                self.has_fired = True
                self._process.kill()


def _kill_process(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # closes the pipes and reaps the process
        pass


_face_server_addresses: dict[str, Any] = {}  # by device name
_face_server_lock = threading.Lock()


def _get_face_server_address() -> Any:
    """Return the address of this process's face server, starting it if needed, or None if no device is configured."""
    device_name = os.environ.get(FACE_DEVICE_VARIABLE)
    if not device_name:
        return None
    from avdetect.faces.server import FaceServer
    from avdetect.utils.devices import find_device

    with _face_server_lock:
        if device_name not in _face_server_addresses:
            _face_server_addresses[device_name] = FaceServer(find_device(device_name)).address
    return _face_server_addresses[device_name]


class WorkerPool:
    """A thread-safe pool of up to `count` processes, started on demand."""

    def __init__(self, count: int = CORE_COUNT, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.count = count
        self._timeout = timeout
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        for _ in range(count - 1):
            self._idle.put(None)
        self._idle.put(_Worker())

    def stream_results[T](self, function: Callable[..., Iterable[T]], *arguments: Any) -> Iterator[T]:
        """Yield the items of `function(*arguments)` from a worker. Each item must arrive within the pool's timeout."""
        face_server = _get_face_server_address()
        worker = self._idle.get()
        kind = "idle"
        try:
            raise_if_cancelled()
            if worker is None or worker.process.poll() is not None:
                worker = _Worker()
            kind = "item"
            worker.send_request(function, arguments, face_server)
            while True:
                kind, value = worker.receive_response(self._timeout)
                if kind == "error":
                    raise value
                if kind == "end":
                    return
                yield value
                raise_if_cancelled()
        finally:
            # With "item", the worker died or the consumer stopped early. After a cancellation, the watchdog could
            # still kill the worker during its next request.
            if worker and kind != "idle" and (kind == "item" or is_cancelled()):
                worker.stop()
            self._idle.put(worker)

    def close(self) -> None:
        """Stop the idle processes. Later requests start new ones."""
        for worker in list(self._idle.queue):
            if worker:
                worker.stop()

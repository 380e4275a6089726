"""Receive uploads and process them on threads, with a bounded queue, a size limit and guaranteed cleanup."""

import asyncio
import shutil
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from avdetect.media.suffixes import MEDIA_SUFFIXES
from avdetect.service.limits import Limits
from avdetect.utils.cancellation import cancel_on_events, raise_if_cancelled
from avdetect.utils.files import name_write_errors

FORM_OVERHEAD_BYTES = 2**16  # allowed for a form's headers and boundaries
POLL_INTERVAL_SECONDS = 0.2

Event = dict[str, Any]
Emit = Callable[[Event], None]


@dataclass
class Upload:
    name: str  # from the client; never used as a path
    path: Path


Task = Callable[[list[Upload], Emit], Any]


class _FormParser(MultiPartParser):
    """Records whether the closing boundary arrived, since Starlette's parser silently drops a truncated part."""

    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


class Job:
    """A running task. It is cancelled when its consumer stops reading `stream_events`."""

    future: asyncio.Future[Any]

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self.cancel_event = threading.Event()

    def emit_event(self, event: Event) -> None:
        raise_if_cancelled()
        self._events.append(event)

    async def stream_events(self, request: Request | None = None) -> AsyncIterator[Event]:
        """Yield the task's events until it ends. Raise ClientDisconnect if the client of `request` disconnects."""
        try:
            while self._events or not self.future.done():
                await asyncio.wait([self.future], timeout=POLL_INTERVAL_SECONDS)
                if request and await request.is_disconnected():
                    raise ClientDisconnect
                while self._events:
                    yield self._events.popleft()
            self.future.result()
        finally:
            self.cancel_event.set()

    async def wait_for_result(self, request: Request) -> Any:
        async for _ in self.stream_events(request):
            pass
        return self.future.result()


class JobQueue:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._semaphore = threading.BoundedSemaphore(limits.max_requests)
        self._executor = ThreadPoolExecutor(limits.max_requests, "avdetect-request")
        self._shutdown_event = threading.Event()

    async def start_job(self, request: Request, field: str, max_files: int, task: Task) -> Job:
        """Receive up to `max_files` files in the form field `field`, and start `task` on them."""
        if not request.headers.get("content-type", "").startswith("multipart/form-data"):
            raise HTTPException(415, f"send multipart/form-data with the field {field!r}")
        self._check_size(int(request.headers.get("content-length", 0)) - FORM_OVERHEAD_BYTES)
        if not self._semaphore.acquire(blocking=False):
            raise HTTPException(503, "the queue is full; try again shortly", {"Retry-After": "2"})
        with ExitStack() as resources:
            resources.callback(self._semaphore.release)
            body = self._limit_request(request).stream()
            parser = _FormParser(request.headers, body, max_files=max_files, max_fields=0)
            try:
                with name_write_errors(Path(gettempdir())):  # the parser spools large files there
                    form = await parser.parse()
            except MultiPartException as error:
                raise HTTPException(400, error.message) from None
            files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
            for file in files:
                resources.callback(file.file.close)
            if not parser.is_complete:
                raise HTTPException(422, f"the form is truncated; send each complete file in the field {field!r}")
            if set(form) != {field}:
                raise HTTPException(422, f"send a complete file in the field {field!r}, and no other field")
            self._check_size(sum(file.size or 0 for file in files))
            job = Job()
            future = self._executor.submit(_run_task, resources.pop_all(), files, task, job, self._shutdown_event)
            job.future = asyncio.wrap_future(future)
            return job

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_upload_bytes:
            raise HTTPException(413, f"the upload is larger than {self._limits.max_upload_bytes / 2**20:g} MiB")

    def _limit_request(self, request: Request) -> Request:
        """Return `request` with the size limit and the timeout applied to its body."""
        timeout_seconds = self._limits.upload_timeout_seconds
        received_bytes = 0

        async def receive_message() -> Message:
            nonlocal received_bytes
            try:
                async with asyncio.timeout(timeout_seconds):
                    message = await request.receive()
            except TimeoutError:
                raise HTTPException(408, f"the upload timed out after {timeout_seconds:g} s without data") from None
            received_bytes += len(message.get("body", b""))
            self._check_size(received_bytes - FORM_OVERHEAD_BYTES)
            return message

        return Request(request.scope, receive_message)

    def close(self) -> None:
        self._shutdown_event.set()
        self._executor.shutdown()


def _decode_file_name(encoded_name: str) -> str:
    """Reverse the three escapes that browsers and curl apply to a file name in multipart/form-data."""
    return encoded_name.replace("%22", '"').replace("%0D", "\r").replace("%0A", "\n")


def _run_task(
    resources: ExitStack, files: list[UploadFile], task: Task, job: Job, shutdown_event: threading.Event
) -> Any:
    """Copy `files` to a temporary directory and run `task` on them.

    This thread releases `resources` (the files and the semaphore), so a dropped connection cannot leak them.
    """
    with (
        resources,
        TemporaryDirectory(prefix="avdetect-upload-") as directory,
        suppress(CancelledError),
        cancel_on_events(job.cancel_event, shutdown_event),
    ):
        uploads = []
        for index, file in enumerate(files):
            name = _decode_file_name(file.filename or "")
            suffix = Path(name).suffix.lower()  # FFmpeg uses it as a format hint
            path = Path(directory, f"{index}{suffix if suffix in MEDIA_SUFFIXES else ''}")
            with name_write_errors(Path(gettempdir())), file.file, path.open("wb") as target:
                shutil.copyfileobj(file.file, target)
            uploads.append(Upload(name, path))
        return task(uploads, job.emit_event)

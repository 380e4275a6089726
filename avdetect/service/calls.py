"""One live session for each WebSocket. Input that cannot be processed in time is dropped, and updates report it."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect

from avdetect.inference.detector import Detector
from avdetect.inference.live import LiveSession, Update
from avdetect.inference.live_input import MAX_TIMESTAMP_GAP_SECONDS
from avdetect.recipes.base import LIVE_UPDATE
from avdetect.service import wire
from avdetect.service.limits import Limits
from avdetect.service.views import build_live_view
from avdetect.utils.errors import AvdetectError
from avdetect.utils.threads import CORE_COUNT

MESSAGE_OVERHEAD_BYTES = 256  # added to each message's size, so that the limit also bounds the message count


class Backlog:
    """A thread-safe queue of messages from the socket to the session's thread."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._messages: deque[tuple[float, bytes]] = deque()  # with their arrival times
        self._byte_count = 0
        self._dropped_until: float | None = None

    def __bool__(self) -> bool:
        return bool(self._messages) or self._dropped_until is not None

    def add_message(self, message: bytes) -> None:
        """Enqueue `message`. If the queue then exceeds its size or age limit, drop all of its messages."""
        timestamp = wire.read_timestamp(message)
        arrival_time = time.monotonic()
        with self._lock:
            self._messages.append((arrival_time, message))
            self._byte_count += len(message) + MESSAGE_OVERHEAD_BYTES
            oldest_age = arrival_time - self._messages[0][0]
            if self._byte_count > self._limits.max_backlog_bytes or oldest_age > self._limits.max_backlog_seconds:
                self._messages.clear()
                self._byte_count = 0
                self._dropped_until = timestamp

    def process_messages(self, session: LiveSession) -> list[Update]:
        """Pass the queued messages to `session` until it returns updates, and return those."""
        for _ in range(len(self._messages) + 1):
            message = None
            with self._lock:
                dropped_until = self._dropped_until
                self._dropped_until = None
                if dropped_until is None and self._messages:
                    _, message = self._messages.popleft()
                    self._byte_count -= len(message) + MESSAGE_OVERHEAD_BYTES
            if dropped_until is not None:
                return session.record_dropped_input(dropped_until)
            if message and (updates := session.add_event(wire.decode_event(message))):
                return updates
        return []


class CallHandler:
    def __init__(self, detector: Detector, limits: Limits) -> None:
        self._detector = detector
        self._limits = limits
        self._participant_count = 0
        # Two threads for each core, since some threads block until their batch runs.
        self._executor = ThreadPoolExecutor(2 * CORE_COUNT, "avdetect-call")

    async def serve_call(self, socket: WebSocket, participant: str | None, include_view: bool) -> None:
        """Run a live session on `socket`. `include_view` adds the page's view to each update."""
        await socket.accept(wire.PROTOCOL if wire.PROTOCOL in socket.scope["subprotocols"] else None)
        with suppress(WebSocketDisconnect):
            if self._participant_count >= self._limits.max_participants:
                reason = f"the service is full, with {self._participant_count} participants"
                return await _close_with_error(socket, reason, status.WS_1013_TRY_AGAIN_LATER)
            self._participant_count += 1
            try:
                await self._run_session(socket, participant, include_view)
            except AvdetectError as error:
                await _close_with_error(socket, str(error), status.WS_1008_POLICY_VIOLATION)
            finally:
                self._participant_count -= 1

    async def _run_session(self, socket: WebSocket, participant: str | None, include_view: bool) -> None:
        loop = asyncio.get_running_loop()
        session = self._detector.live()
        backlog = Backlog(self._limits)
        message_received = asyncio.Event()
        receiver = asyncio.create_task(_receive_messages(socket, backlog, message_received))
        last_update_end = 0.0
        idle_seconds = 0.0

        async def send_updates(updates: list[Update]) -> None:
            if receiver.done():
                receiver.result()  # raises if the client disconnected or sent an invalid message
            for update in updates:
                view = {"view": build_live_view(self._detector, update)} if include_view else {}
                await socket.send_json({"participant": participant, **update.to_dict(), **view})

        try:
            while backlog or not receiver.done():
                message_received.clear()
                if backlog:
                    updates = await loop.run_in_executor(self._executor, backlog.process_messages, session)
                    idle_seconds = 0.0
                    if updates:
                        last_update_end = updates[-1].end
                    await send_updates(updates)
                    continue
                try:
                    await asyncio.wait_for(message_received.wait(), LIVE_UPDATE)
                except TimeoutError:
                    idle_seconds += LIVE_UPDATE
                    reason = f"nothing arrived for {idle_seconds:g} s"
                    if idle_seconds >= MAX_TIMESTAMP_GAP_SECONDS:
                        raise AvdetectError(reason) from None
                    await send_updates([Update("unavailable", reason, last_update_end, last_update_end)])
            receiver.result()
            await send_updates(await loop.run_in_executor(self._executor, session.finish))
            await socket.close()
        finally:
            receiver.cancel()
            await asyncio.gather(receiver, return_exceptions=True)

    def close(self) -> None:
        self._executor.shutdown()


async def _receive_messages(socket: WebSocket, backlog: Backlog, message_received: asyncio.Event) -> None:
    try:
        while (message := await socket.receive()).get("text") != wire.END:
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if message.get("bytes") is None:
                raise AvdetectError(f"the only text message is {wire.END!r}; send frames and audio as binary")
            backlog.add_message(message["bytes"])
            message_received.set()
    finally:
        message_received.set()


async def _close_with_error(socket: WebSocket, reason: str, close_code: int) -> None:
    await socket.send_json({"status": "error", "reason": reason})
    await socket.close(close_code)

"""A client that replays a recording to the service as a live call."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from avdetect.media.reader import Media
from avdetect.service import wire
from avdetect.utils.errors import AvdetectError


def generate_messages(path: Path, lossless: bool = False) -> Iterator[bytes]:
    return (wire.encode_event(event, lossless) for event in Media(path).read_events())


async def replay_call(
    url: str, messages: Iterable[bytes], token: str | None = None
) -> AsyncIterator[tuple[float, dict[str, Any]]]:
    """Send each of `messages` at its timestamp, and yield each update with the seconds since the call started."""
    address = f"{url.replace('http', 'ws', 1).rstrip('/')}/live"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        async with connect(address, additional_headers=headers, compression=None, proxy=None) as socket:
            start_time = time.monotonic()
            sender = asyncio.create_task(_send_messages(socket, messages, start_time))
            try:
                async for text in socket:
                    update = json.loads(text)
                    if update["status"] == "error":
                        raise AvdetectError(update["reason"])
                    yield time.monotonic() - start_time, update
                await sender
            finally:
                sender.cancel()
    except (OSError, WebSocketException) as error:
        raise AvdetectError(f"the call to {url} failed: {error}") from None


async def _send_messages(socket: ClientConnection, messages: Iterable[bytes], start_time: float) -> None:
    with suppress(ConnectionClosed):  # `replay_call` reports it
        try:
            for message in messages:
                await asyncio.sleep(start_time + wire.read_timestamp(message) - time.monotonic())
                await socket.send(message)
        finally:
            await socket.send(wire.END)

"""Run the application on a socket, under uvicorn."""

import asyncio
import socket
from collections.abc import Collection

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from avdetect.inference.detector import Detector
from avdetect.service.app import create_app
from avdetect.service.guard import build_error_response, check_binding
from avdetect.service.limits import Limits
from avdetect.utils.errors import AvdetectError

SHUTDOWN_TIMEOUT_SECONDS = 5  # for running requests to finish
CANCELLATION_TIMEOUT_SECONDS = 5  # for the requests that are then cancelled to send a response


class ShutdownMiddleware:
    """Completes the response of a request that shutdown cancels, so that no traceback is logged."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_message: Message | None = None

        async def send_and_record(message: Message) -> None:
            nonlocal last_message
            last_message = message
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except asyncio.CancelledError:
            if scope["type"] != "http":
                return
            if last_message is None:
                await build_error_response(503, "the server is stopping")(scope, receive, send)
            elif last_message["type"] == "http.response.start" or last_message.get("more_body"):
                await send({"type": "http.response.body"})


class Server(uvicorn.Server):
    """Listens at `url` once constructed, and responds during `run`. Port 0 selects a free port."""

    def __init__(
        self,
        detector: Detector,
        host: str = "127.0.0.1",
        port: int = 8000,
        token: str | None = None,
        allowed_hosts: Collection[str] = (),
        limits: Limits | None = None,
    ) -> None:
        check_binding(host, token)
        limits = limits or Limits()
        is_ipv6 = ":" in host
        self._app = create_app(detector, token, [host, *allowed_hosts], limits)
        config = uvicorn.Config(
            ShutdownMiddleware(self._app),
            lifespan="off",
            log_level="warning",
            ws_max_size=limits.max_message_bytes,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        try:
            self._listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except OSError as error:
            raise AvdetectError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        # Accepted connections inherit this option. asyncio sets it only on sockets that it creates.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url_host = f"[{host}]" if is_ipv6 else host
        self.url = f"http://{url_host}:{self._listener.getsockname()[1]}"

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run(sockets or [self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Also cancel the remaining tasks, so that their uploads are removed before the process exits."""
        await super().shutdown(sockets)
        remaining_tasks = list(self.server_state.tasks)
        if remaining_tasks:
            for task in remaining_tasks:
                task.cancel()
            await asyncio.wait(remaining_tasks, timeout=CANCELLATION_TIMEOUT_SECONDS)
        await asyncio.gather(*(asyncio.to_thread(pool.close) for pool in self._app.state.pools))

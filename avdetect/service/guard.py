"""Access control for requests and WebSockets: the Host, Origin and token checks."""

import re
import secrets
from collections.abc import Collection, Mapping
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from avdetect.utils.errors import AvdetectError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
TOKEN_PROTOCOL_PREFIX = "token."  # a browser's WebSocket cannot set headers, so it sends a subprotocol
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def build_error_response(status_code: int, reason: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"status": "error", "reason": reason}, status_code, headers)


def check_binding(host: str, token: str | None) -> None:
    """Raise AvdetectError if `token` is too weak, or if it is missing and `host` is not a loopback address."""
    if token is not None and not re.fullmatch(r"[A-Za-z0-9._~-]{16,}", token):
        raise AvdetectError("the token needs at least 16 characters, all letters, digits or . _ ~ -")
    try:
        is_loopback = ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not is_loopback and token is None:
        raise AvdetectError(f"other machines could reach {host!r}; set AVDETECT_TOKEN to serve there")


class AccessControlMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._token = token
        self._allowed_hosts = {name.lower() for name in (*LOOPBACK_HOSTS, *allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        error_response = None if scope["type"] == "lifespan" else self._check_access(scope)
        if error_response and scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # the handshake ends with 403
        else:
            await (error_response or self._app)(scope, receive, send_with_headers)

    def _check_access(self, scope: Scope) -> JSONResponse | None:
        """Return the error response for `scope`, or None if it is allowed."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        hostname = re.sub(r":\d+$", "", host).strip("[]")
        # An allowlist of host names prevents DNS rebinding.
        if hostname not in self._allowed_hosts and hostname != scope["server"][0]:
            return build_error_response(403, "the Host header names another server; --allow-host adds a name")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            return build_error_response(403, "the Origin header names another site")
        if self._token is None or scope["path"] in ("/", "/health") or scope["path"].startswith("/static/"):
            return None
        tokens = [protocol.removeprefix(TOKEN_PROTOCOL_PREFIX) for protocol in scope.get("subprotocols", ())]
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            tokens.append(bearer_token)
        if any(secrets.compare_digest(token.encode(), self._token.encode()) for token in tokens):
            return None
        return build_error_response(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})

"""Start a server on a loopback port, and send it raw requests."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx

from avdetect.service.limits import Limits
from avdetect.service.server import Server

TOKEN = "a-token-for-the-tests"
DEFAULT_LIMITS = {"max_backlog_seconds": 120}
FORM_HEADER = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.mp4"\r\n\r\n'
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=x"}


@contextmanager
def run_server(detector, token=None, allowed_hosts=(), **limits):
    """Serve `detector` on a free loopback port, and yield an HTTP client."""
    server = Server(
        detector, port=0, token=token, allowed_hosts=allowed_hosts, limits=Limits(**DEFAULT_LIMITS | limits)
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            client.get("/health").raise_for_status()
            yield client
    finally:
        server.should_exit = True
        thread.join()


def begin_upload(client, body, length=None, route="/predictions"):
    """Return a socket that has sent `body`, as the start of `length` bytes or, without `length`, as the first chunk."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    size = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    content_type = MULTIPART_HEADERS["Content-Type"]
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n{size}\r\n\r\n"
    connection.sendall(head.encode() + (body if length else b"%x\r\n%s\r\n" % (len(body), body)))
    return connection


def read_status(connection):
    with connection:
        return int(connection.recv(4096).split()[1])


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(0.05)

"""The resource limits of one server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_upload_bytes: int = 200 * 2**20  # of all the files in a request
    max_files: int = 64  # in a request
    max_requests: int = 16  # being received or scored
    upload_timeout_seconds: float = 30.0  # between two chunks of an upload
    max_participants: int = 16
    max_message_bytes: int = 8 * 2**20
    max_backlog_bytes: int = 32 * 2**20  # of one participant's queued messages
    max_backlog_seconds: float = 4.0  # the age of the oldest of them

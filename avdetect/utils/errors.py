"""Errors whose message is meant for the user. The command line shows them without a traceback."""

from avdetect.reasons import ReasonCode, format_reason
from avdetect.utils.text import escape_control_characters, escape_multiline_text


class AvdetectError(Exception):
    """Invalid input, or a failure that the user can act on."""

    def __str__(self) -> str:
        return escape_multiline_text(super().__str__())  # the message may contain untrusted text


class MediaError(AvdetectError):
    """A file cannot be read, or exceeds a limit."""

    def __init__(self, cause: str | ReasonCode) -> None:
        super().__init__(format_reason(cause) if isinstance(cause, ReasonCode) else cause)
        self.code = cause if isinstance(cause, ReasonCode) else ReasonCode.READ_ERROR


class Unavailable(AvdetectError):
    """A file is readable but contains nothing to score."""


def format_os_error(error: OSError) -> str:
    """Return the cause of `error` and, if it has one, its filename, as one escaped line."""
    cause = error.strerror or str(error)
    return escape_control_characters(f"{cause}: {error.filename}" if error.filename else cause)

"""Settings of Hugging Face's client. They also apply to transformers, timm and child processes."""

import os
import sys
from contextlib import suppress

TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
# The client passes its timeout to poll(), which raises OverflowError above 2**31 milliseconds.
MAX_TIMEOUT_SECONDS = 86_400


def _set_hub_constant(name: str, value: int) -> None:
    os.environ[name] = str(int(value))
    # The client reads the environment once, and the program may have imported it before avdetect.
    if constants := sys.modules.get("huggingface_hub.constants"):
        setattr(constants, name, value)


def configure_hub_client() -> None:
    """Disable telemetry, and limit each of `TIMEOUT_VARIABLES` to `MAX_TIMEOUT_SECONDS`."""
    _set_hub_constant("HF_HUB_DISABLE_TELEMETRY", True)
    os.environ["HF_XET_TELEMETRY_ENABLED"] = "0"  # the client's downloader has a separate setting
    for name in TIMEOUT_VARIABLES:
        with suppress(ValueError):  # the client itself rejects a value that is not an integer
            if int(os.environ.get(name, "0")) > MAX_TIMEOUT_SECONDS:
                _set_hub_constant(name, MAX_TIMEOUT_SECONDS)

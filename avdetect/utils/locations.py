"""The location of the cache."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("AVDETECT_CACHE") or cache_home / "avdetect")

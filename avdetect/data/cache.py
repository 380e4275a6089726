"""The window cache: one lossless file per clip, keyed by the clip's file state and the recipe."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from avdetect.data.labels import overlaps_spans
from avdetect.recipes.base import Progress, Recipe, Window, select_evenly_spaced, select_usable_windows
from avdetect.utils.errors import AvdetectError, Unavailable
from avdetect.utils.files import compute_digest, compute_file_key, write_atomic

VERSION = 4  # increment it when a recipe's output changes
UNLIMITED_WINDOW_COUNT = 10**6
NO_FACE_SIZE = 1e6  # larger than any face, so that no paired face is downscaled to it


@dataclass
class CachedClip:
    """A cache entry. Its `windows` hold only metadata; `load_window` reads their arrays."""

    file: Path
    windows: list[Window]
    streams: list[list[str]]  # for each window
    tracks: list[str]
    problem: str | None = None  # the reason why `windows` is empty

    @property
    def face_size(self) -> float:
        """The median width of the face crops in source pixels, or `NO_FACE_SIZE` if there are none."""
        widths = [window.crop_box[2] - window.crop_box[0] for window in self.windows if window.crop_box]
        return float(np.median(widths or NO_FACE_SIZE))

    def load_window(self, index: int, names: Collection[str] | None = None) -> Window:
        """Return the window at `index` with the arrays in `names`, or with all of its arrays if `names` is None."""
        prefix = f"{index}."
        inputs = {}
        with safe_open(self.file, "numpy") as arrays:
            for key in arrays.keys():  # noqa: SIM118
                name = key.removeprefix(prefix)
                if key.startswith(prefix) and (names is None or name in names):
                    inputs[name] = arrays.get_tensor(key)
        return replace(self.windows[index], inputs=inputs)


@dataclass(frozen=True)
class WindowCache:
    directory: Path
    recipe: Recipe
    window_count: int  # per clip
    spans: str = ""  # the fake spans of one clip; see `bind_spans`

    def bind_spans(self, spans: str) -> "WindowCache":
        """Return a view of the cache for a clip whose fake `spans` determine which windows are cached."""
        return replace(self, spans=spans)

    @property
    def window_limit(self) -> int:
        """The number of windows to read. A partly fake clip is read in full, and its windows are selected later."""
        return UNLIMITED_WINDOW_COUNT if self.spans else self.window_count

    def get_entry_path(self, clip: Path) -> Path | None:
        """Return the path of the entry for the current state of `clip`, or None if `clip` does not exist."""
        key = compute_file_key(clip)
        if not key:
            return None
        if self.spans:
            key = compute_digest(f"{key} {self.spans}")[:32]
        recipe_key = f"{VERSION} {type(self.recipe).__name__} {self.recipe.model_dump_json()} {self.window_count}"
        return self.directory / compute_digest(recipe_key)[:16] / key[:2] / f"{key}.safetensors"

    def find_entry(self, clip: Path) -> CachedClip | None:
        """Return the entry for `clip`, or None if it is missing or corrupt."""
        entry_path = self.get_entry_path(clip)
        if entry_path is None:
            return None
        try:
            with safe_open(entry_path, "numpy") as arrays:
                metadata = json.loads(arrays.metadata()["entry"])
        except (OSError, SafetensorError):
            return None
        metadata["windows"] = [Window(inputs={}, **fields) for fields in metadata["windows"]]
        return CachedClip(entry_path, **metadata)

    def write_entry(self, clip: Path, events: Iterable[Window | Progress]) -> None:
        """Cache the windows in `events`, which the recipe reads from `clip`.

        A decoding error propagates and writes no entry, so the next run retries the clip.
        """
        entry_path = self.get_entry_path(clip)
        windows: list[Window] = []
        tracks: tuple[str, ...] = ()
        skip_reason = None
        try:
            for event in events:
                if isinstance(event, Window):
                    windows.append(event)
                    if len(windows) > 16 * self.window_count:  # bounds the memory use of a long, partly fake clip
                        windows = self._select_windows(windows, 8 * self.window_count)
                else:
                    tracks = event.tracks
        except Unavailable as error:
            windows = []
            skip_reason = str(error)
        assert entry_path is not None
        windows = self._select_windows(select_usable_windows(windows), self.window_count)
        try:
            write_atomic(entry_path, _serialize_entry(windows, tracks, skip_reason))
        except OSError as error:
            raise AvdetectError(
                f"cannot write to the cache in {self.directory}: {error.strerror}. "
                "Free some space or choose another --cache, then run again; finished clips stay cached."
            ) from None

    def _select_windows(self, windows: list[Window], count: int) -> list[Window]:
        """Select `count` windows of a partly fake clip, half of them inside its spans if there are enough."""
        if not self.spans:
            return windows
        fake_windows = [window for window in windows if overlaps_spans(self.spans, window.start, window.end)]
        real_windows = [window for window in windows if not overlaps_spans(self.spans, window.start, window.end)]
        fake_count = max((count + 1) // 2, count - len(real_windows))
        selected = [fake_windows[index] for index in select_evenly_spaced(len(fake_windows), fake_count)]
        real_count = count - len(selected)
        selected += [real_windows[index] for index in select_evenly_spaced(len(real_windows), real_count)]
        return sorted(selected, key=lambda window: window.start)


def _serialize_entry(windows: list[Window], tracks: tuple[str, ...], skip_reason: str | None) -> bytes:
    arrays = {
        f"{index}.{name}": np.ascontiguousarray(array)
        for index, window in enumerate(windows)
        for name, array in window.inputs.items()
    }
    metadata = {
        "windows": [{key: value for key, value in vars(window).items() if key != "inputs"} for window in windows],
        "streams": [list(window.streams) for window in windows],
        "tracks": tracks,
        "problem": skip_reason,
    }
    return save(arrays, {"entry": json.dumps(metadata)})

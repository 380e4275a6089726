"""The output types of input recipes, and the interface that the cache, the scorer and live sessions use."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from avdetect.media.audio import AudioChunk
from avdetect.media.frame import Frame
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import AvdetectError
from avdetect.utils.settings import Settings

Box = tuple[float, float, float, float]  # left, top, right, bottom, in pixels of the upright frame
LIVE_UPDATE = 2.0  # seconds between a live session's updates
LIVE_SPAN = 10.0  # seconds that each update covers
PARENT_STREAMS = {"mouth": "video"}  # inputs that belong to a stream of another name
NO_FACE_NOTE = "no face was found"


@dataclass
class Window:
    """One input to a network, with an array for each stream that is present.

    A window with `weak` set and no arrays represents content that was found, but cannot be classified. The field
    names are keys in the window cache.
    """

    start: float
    end: float
    inputs: dict[str, np.ndarray]
    face: int | None = None  # the face ID, from 0
    box: Box | None = None
    voice_over: bool = False  # the lips are static or untracked, so the audio is not attributed to this face
    weak: ReasonCode | None = None  # why this window cannot support a verdict
    voice: int | None = None  # the ID, from 0, of the audio track or call channel
    crop_box: Box | None = None  # the crop's position in the middle frame
    lip_motion: float = 0.0  # the standard deviation of the gap between the lips, as a fraction of the face's size

    def __post_init__(self) -> None:
        self.weak = self.weak and ReasonCode(self.weak)  # a deserialized window holds the code's value

    @property
    def streams(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name not in PARENT_STREAMS)

    def select_streams(self, streams: Collection[str]) -> "Window":
        """Return a copy with only the arrays of `streams`."""
        inputs = {name: array for name, array in self.inputs.items() if PARENT_STREAMS.get(name, name) in streams}
        return replace(self, inputs=inputs)


@dataclass
class Progress:
    """The position that reading has reached, and the file's metadata so far."""

    seconds: float
    duration: float
    tracks: tuple[str, ...] = ()  # which of "video" and "audio" the file has
    notes: list[str] = field(default_factory=list)
    voices: tuple[str, ...] = ()  # the name of each `Window.voice` if there are several, such as "left channel"


class LiveWindower(Protocol):
    """Builds windows from frames and audio that arrive in time order."""

    def push(self, event: Frame | AudioChunk) -> list[Window]:
        """Add `event`, and return the windows that end at or before its time."""

    def advance(self, time: float) -> list[Window]:
        """Return the windows that end at or before `time`. No earlier event may follow."""


class Recipe(Settings, ABC):
    """How a detector reads a file. It is saved with the weights and is included in the cache key."""

    medium: ClassVar[str] = "clip"  # or "image"

    @abstractmethod
    def read(self, path: Path, limit: int | None = None) -> Iterator[Window | Progress]:
        """Yield every window of `path` in time order, or `limit` evenly spaced windows of the largest face.

        `Progress` is yielded at least once, and often enough to serve as a heartbeat. Raises `MediaError` for an
        unreadable file and `Unavailable` if there is no window.
        """

    def create_live_windower(self) -> LiveWindower:
        """Return a windower whose windows tile or span the last LIVE_SPAN seconds at every LIVE_UPDATE."""
        raise AvdetectError("this model does not judge live calls")

    def enable_full_read(self) -> "Recipe":
        """Return the variant of this recipe that reads all of a long file."""
        return self


def select_evenly_spaced(count: int, limit: int | None) -> list[int]:
    """Return at most `limit` indices out of `count`, at the centers of equal intervals."""
    if limit is None or count <= limit:
        return list(range(count))
    return [int((interval + 0.5) * count / limit) for interval in range(limit)]


def select_usable_windows(windows: list[Window]) -> list[Window]:
    """Return the `windows` that have arrays, excluding those with `weak` set unless there are no others."""
    windows = [window for window in windows if window.inputs]
    return [window for window in windows if not window.weak] or windows

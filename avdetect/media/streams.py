"""Selection of a file's video and audio streams, and the index of each stream's packets."""

from array import array
from collections.abc import Mapping
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

DEFAULT_FRAME_INTERVAL = 0.04  # seconds
MILLISECOND = 0.001  # the timestamp resolution of Matroska and FLV
STANDARD_FRAME_INTERVALS = [factor / rate for rate in (25, 30, 24, 50, 60, 48) for factor in (1, 1.001)]

MAX_VIDEO_TRACKS = 8
MAX_AUDIO_TRACKS = 32
IMAGE_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails
COMMENTARY_DISPOSITIONS = Disposition.comment | Disposition.visual_impaired
DOLBY_VISION_TAGS = ("dvh1", "dvhe", "dav1")  # these decode to wrong colors without Dolby's processing
MIN_PREVIEW_INTERVAL = 1.0  # seconds between the frames of a preview track


class PacketIndex:
    """The times and keyframe flags of one stream's packets, in decode order."""

    def __init__(self) -> None:
        self.start = np.inf
        self.end = -np.inf
        self.byte_count = 0
        self.has_exact_times = True  # every packet has a presentation time
        self.has_timestamps = False  # at least one packet has a timestamp
        self.has_decode_order_times = False  # the nth packet's time belongs to the nth frame in presentation order
        self.last_keyframe: av.Packet | None = None
        self._times = array("d")
        self._keyframe_flags = array("b")
        self._sorted_times = np.empty(0)
        self._grid_interval = MILLISECOND

    def __len__(self) -> int:
        return len(self._times)

    def add_packet(self, packet: av.Packet) -> None:
        time_base = float(packet.time_base or 0)
        has_presentation_time = packet.pts is not None and not self.has_decode_order_times
        timestamp = packet.pts if has_presentation_time else packet.dts
        if timestamp is None:
            time = max(self._times[-1], self.end) if len(self) else 0.0
        else:
            time = timestamp * time_base
            if not self.has_timestamps:  # discard the times that were estimated so far
                self._times = array("d", [time] * len(self))
                self.has_timestamps = True
                self.start = np.inf
                self.end = -np.inf
        self.has_exact_times &= has_presentation_time
        self._times.append(time)
        self._keyframe_flags.append(packet.is_keyframe)
        self.byte_count += packet.size
        if packet.is_keyframe:
            self.last_keyframe = packet
        if not packet.is_discard:  # an edit list marks hidden packets as discarded
            self.start = min(self.start, time)
            self.end = max(self.end, time + (packet.duration or 0) * time_base)

    def get_packet_time(self, position: int) -> float:
        return self._times[position]

    def is_reordered(self) -> bool:
        return bool((np.diff(self._times) < 0).any())

    def compute_frame_interval(self) -> float:
        """Return the median time between packets, in seconds."""
        intervals = np.diff(np.unique(self._times))
        return float(np.median(intervals)) if len(intervals) else DEFAULT_FRAME_INTERVAL

    def snap_times(self) -> None:
        """Round the times to a standard frame rate that fits, or to milliseconds, so that remuxing changes none."""
        offsets = np.array(self._times) - self.start
        errors = [
            np.abs(offsets - interval * np.round(offsets / interval)).max() for interval in STANDARD_FRAME_INTERVALS
        ]
        if min(errors) <= MILLISECOND:
            self._grid_interval = STANDARD_FRAME_INTERVALS[int(np.argmin(np.round(errors, 6)))]
        self._times = array("d", map(self.snap_time, self._times))
        self.end = self.snap_time(max(self.end, self.get_last_time() + self.compute_frame_interval()))

    def snap_time(self, time: float) -> float:
        return self.start + self._grid_interval * round((time - self.start) / self._grid_interval + 1e-4)

    def get_last_time(self) -> float:
        return min(max(self._times), self.end)

    def has_packets(self, starts: np.ndarray, seconds: float) -> np.ndarray:
        """Return whether there is a packet within `seconds` after each of `starts`."""
        if len(self._sorted_times) != len(self):
            self._sorted_times = np.sort(self._times)
        return np.searchsorted(self._sorted_times, starts + seconds) > np.searchsorted(self._sorted_times, starts)

    def plan_decoding(self, targets: np.ndarray, before: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the requested packets, and of all packets that are required to decode them.

        The first packet at or after each time in `targets` is requested, and with `before` its predecessor too.
        """
        times = np.array(self._times)
        order = np.argsort(times, kind="stable")
        ranks = np.searchsorted(times[order], targets - 1e-6)
        requested_mask = np.zeros(len(times), bool)
        requested_mask[order[np.clip(np.r_[ranks - before, ranks], 0, len(times) - 1)]] = True
        requested = np.flatnonzero(requested_mask)

        keyframe_mask = np.array(self._keyframe_flags, bool)
        keyframe_mask[0] = True
        gop_starts = np.flatnonzero(keyframe_mask)
        gops = np.cumsum(keyframe_mask)[requested] - 1
        gops -= (times[requested] < times[gop_starts[gops]]) & (gops > 0)  # an open GOP references the previous one
        range_starts = np.bincount(gop_starts[gops], minlength=len(times) + 1)
        range_ends = np.bincount(requested + 1, minlength=len(times) + 1)
        return requested_mask, np.cumsum(range_starts - range_ends)[:-1] > 0


def _count_pixels(stream: Any) -> int:
    return stream.codec_context.width * stream.codec_context.height if stream.type == "video" else 0


def _is_decodable(stream: Any) -> bool:
    if not stream.codec_context:
        return False
    try:
        return stream.codec_context.codec_tag not in DOLBY_VISION_TAGS
    except UnicodeDecodeError:  # the tag is numeric
        return True


def _get_sort_key(stream: Any) -> tuple[bool, int, bool]:
    is_commentary = bool(stream.disposition & COMMENTARY_DISPOSITIONS)
    is_default = bool(stream.disposition & Disposition.default)
    return is_commentary, -_count_pixels(stream), not is_default


def sort_streams(container: InputContainer) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the video streams and the audio streams of `container` by priority, and the unreadable streams."""
    all_streams = (*container.streams.video, *container.streams.audio)
    candidates = [stream for stream in all_streams if not stream.disposition & IMAGE_DISPOSITIONS]
    decodable = sorted(filter(_is_decodable, candidates), key=_get_sort_key)
    videos = [stream for stream in decodable if stream.type == "video"][:MAX_VIDEO_TRACKS]
    audios = [stream for stream in decodable if stream.type == "audio"][:MAX_AUDIO_TRACKS]
    return videos, audios, [stream for stream in candidates if stream not in videos + audios]


def drop_thumbnail_tracks(videos: list[Any], indexes: Mapping[int, PacketIndex]) -> list[Any]:
    """Return `videos` without single-frame tracks, and without small, slow previews of a larger track."""
    videos = [stream for stream in videos if len(indexes[stream.index]) > 1]
    max_pixel_count = max(map(_count_pixels, videos), default=0)

    def is_preview(stream: Any) -> bool:
        is_small = 2 * _count_pixels(stream) < max_pixel_count
        return is_small and indexes[stream.index].compute_frame_interval() >= MIN_PREVIEW_INTERVAL

    return [stream for stream in videos if not is_preview(stream)]

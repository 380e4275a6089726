"""Video decoding that skips unneeded packets, and yields only intact, timestamped, progressive frames."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.video.frame import PictureType

from avdetect.media.container import MAX_BACKWARD_STEP, MAX_PIXELS
from avdetect.media.streams import PacketIndex

INTERLACED_FIELD_ORDERS = (2, 3, 4, 5)  # values of FFmpeg's AVFieldOrder
MAX_PENDING_B_FRAMES = 4
OUT_OF_ORDER_NOTE = "frames whose timestamps are out of order were left out"

VideoFrames = Iterator[av.VideoFrame]


def get_presentation_time(frame: av.VideoFrame) -> float:
    """Return the time of a `frame` from `VideoDecoder`, which timestamps every frame."""
    assert frame.time is not None
    return frame.time


class VideoDecoder:
    """One decoding pass over `stream`. Each frame's `time` is its presentation time in the container."""

    def __init__(
        self,
        stream: Any,
        index: PacketIndex,
        threads: int,
        add_note: Callable[[str], None],
        on_damage: Callable[[], None],
    ) -> None:
        self._codec = stream.codec_context
        self._codec.options = {"max_pixels": str(MAX_PIXELS)}
        self._codec.thread_type = "AUTO"
        self._codec.thread_count = threads
        self._time_base = stream.time_base
        self._index = index
        self._add_note = add_note
        self._on_damage = on_damage
        self._has_started = False
        self._is_damaged = False
        # B-frames wait here, because they reference a later frame that may turn out to be corrupt.
        self._pending: deque[av.VideoFrame] = deque()
        self._last_dts = -np.inf
        self._error_dts = -np.inf  # `_last_dts` at the latest decoder error

    def decode_frames(self, packets: Iterable[av.Packet], times: np.ndarray | None, before: bool) -> VideoFrames:
        """Decode `packets`. With `times`, skip those that `PacketIndex.plan_decoding(times, before)` excludes."""
        requested_mask = np.ones(len(self._index), bool)
        required_mask = requested_mask
        is_seekable = self._index.has_exact_times and self._codec.field_order not in INTERLACED_FIELD_ORDERS
        if times is not None and is_seekable:
            requested_mask, required_mask = self._index.plan_decoding(times, before)
            last_required = np.flatnonzero(required_mask).max(initial=-1)
            required_mask = required_mask[: last_required + 1]
            if not required_mask.all() and not self._has_independent_keyframes():
                required_mask[:] = True
        frames = self._decode_packets(packets, requested_mask, required_mask)
        return _deinterlace_frames(self._drop_unordered_frames(self._assign_timestamps(frames)))

    def _has_independent_keyframes(self) -> bool:
        """Return False for intra refresh, as in low-delay streams, whose keyframes are not complete images."""
        try:
            frames = self._codec.decode(self._index.last_keyframe) + self._codec.decode(None)
        except av.FFmpegError:
            frames = []
        self._codec.flush_buffers()
        return any(frame.pict_type == PictureType.I for frame in frames)

    def _decode_packets(
        self, packets: Iterable[av.Packet], requested_mask: np.ndarray, required_mask: np.ndarray
    ) -> VideoFrames:
        is_decoding = False
        flagged_packets = zip(required_mask, requested_mask, packets, strict=False)
        for position, (is_required, is_requested, packet) in enumerate(flagged_packets):
            if self._index.has_decode_order_times:
                packet.pts = position
                packet.dts = position
            if is_required:
                # In H.264 nothing depends on a non-reference frame; HEVC's higher temporal layers may.
                self._codec.skip_frame = "NONREF" if not is_requested and self._codec.name == "h264" else "DEFAULT"
                yield from self._decode_packet(packet)
            elif is_decoding:
                yield from self._decode_packet(None)
                self._codec.flush_buffers()
            is_decoding = is_required
        if is_decoding:
            yield from self._decode_packet(None)

    def _decode_packet(self, packet: av.Packet | None) -> VideoFrames:
        """Decode `packet`, or flush on None. Errors propagate by prediction, so frames are dropped until a keyframe."""
        if packet is not None and packet.dts is not None:
            self._last_dts = packet.dts
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            # A capture may begin between keyframes. With threads, the error may belong to an earlier packet.
            if self._has_started:
                self._error_dts = self._last_dts
                self._mark_damaged()
            return
        for frame in frames:
            self._has_started = True
            if frame.is_corrupt:
                self._mark_damaged()
            elif frame.key_frame and (frame.pts is None or frame.pts >= self._error_dts):
                self._is_damaged = False
            if not self._is_damaged:
                self._pending.append(frame)
                max_pending = MAX_PENDING_B_FRAMES if frame.pict_type == PictureType.B else 0
                while len(self._pending) > max_pending:
                    yield self._pending.popleft()
        while packet is None and self._pending:
            yield self._pending.popleft()

    def _mark_damaged(self) -> None:
        self._is_damaged = True
        self._pending.clear()
        self._on_damage()

    def _assign_timestamps(self, frames: VideoFrames) -> VideoFrames:
        index = self._index
        frame_duration = max(round(index.compute_frame_interval() / self._time_base), 1)
        decoder_delay = None
        previous_timestamp = None
        for frame in frames:
            timestamp = frame.pts if index.has_exact_times else frame.best_effort_timestamp
            if index.has_decode_order_times:
                timestamp = None
                if frame.dts is not None and frame.pts is not None:
                    # The decoder outputs a frame a constant number of packets after the one that holds its time.
                    if decoder_delay is None:
                        decoder_delay = frame.dts - frame.pts
                    timestamp = round(index.get_packet_time(frame.dts - decoder_delay) / self._time_base)
            if timestamp is None:
                if previous_timestamp is not None:
                    timestamp = previous_timestamp + frame_duration
                elif index.has_timestamps and not index.has_decode_order_times:
                    continue  # Matroska omits negative timestamps
                else:
                    timestamp = round(index.start / self._time_base)
            frame.pts = timestamp
            frame.time_base = self._time_base
            previous_timestamp = timestamp
            yield frame

    def _drop_unordered_frames(self, frames: VideoFrames) -> VideoFrames:
        """Drop each frame whose timestamp is out of order, without retiming the others."""
        pending = None
        pending_time = -np.inf
        yielded_time = -np.inf
        for frame in frames:
            time = get_presentation_time(frame)
            if time > pending_time:
                if pending is not None:
                    yielded_time = pending_time
                    yield pending
                pending = frame
                pending_time = time
            elif time < pending_time - MAX_BACKWARD_STEP:
                self._add_note(OUT_OF_ORDER_NOTE)
                if time > yielded_time:  # the pending frame is the outlier
                    pending = frame
                    pending_time = time
        if pending is not None:
            yield pending


def _deinterlace_frames(frames: VideoFrames) -> VideoFrames:
    """Filter `frames` with bwdif, starting at the first interlaced one."""
    graph = None
    graph_format = None
    for frame in frames:
        frame_format = (frame.width, frame.height, frame.format.name)
        if graph and frame_format != graph_format:
            yield from _filter_frame(graph, None)
            graph = None
        if graph is None and frame.interlaced_frame:
            graph = Graph()
            graph_format = frame_format
            source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=frame.time_base)
            bwdif = graph.add("bwdif", "mode=send_frame:deint=interlaced")
            graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
        if graph:
            yield from _filter_frame(graph, frame)
        else:
            yield frame
    if graph:
        yield from _filter_frame(graph, None)


def _filter_frame(graph: Graph, frame: av.VideoFrame | None) -> VideoFrames:
    """Push `frame` into `graph`, or flush it on None, and yield the available output."""
    graph.vpush(frame)
    try:
        while True:
            yield graph.vpull()
    except (av.error.BlockingIOError, av.error.EOFError):
        return

"""The reader that every detector uses for video and audio files."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from avdetect.media.audio import SAMPLE_RATE, AudioChunk, Downmix, downmix_to_mono, resample_audio
from avdetect.media.container import (
    check_duration,
    check_file,
    check_size,
    get_declared_duration,
    open_container,
    read_packets,
)
from avdetect.media.frame import Frame
from avdetect.media.slots import TIMESTAMP_TOLERANCE
from avdetect.media.speech import is_muted
from avdetect.media.streams import PacketIndex, drop_thumbnail_tracks, sort_streams
from avdetect.media.video import VideoDecoder, get_presentation_time
from avdetect.reasons import ReasonCode, format_reason
from avdetect.utils.errors import MediaError

MAX_PRIMING_SECONDS = 0.3  # in some containers, an audio encoder's priming samples precede the first frame
MIN_GAP_SECONDS = 2.0  # a shorter gap in all streams is not skipped
MIN_READ_FRACTION = 0.5  # of a truncated file's bytes; below it, the file is reported as partly unreadable
DAMAGE_BIN_SECONDS = 0.1  # the resolution of damaged audio spans
REORDERING_CODECS = ("h264", "hevc")
UNREADABLE_TRACK_CODES = {"video": ReasonCode.VIDEO_TRACK_UNREADABLE, "audio": ReasonCode.AUDIO_TRACK_UNREADABLE}


def _repair_video_times(index: PacketIndex, codec: Any) -> None:
    # A stream copy from AVI or from a raw stream has B-frames, but monotonic timestamps.
    if codec.name in REORDERING_CODECS and codec.has_b_frames and index.has_exact_times and not index.is_reordered():
        index.has_decode_order_times = True
        index.has_exact_times = False
    index.snap_times()


class Media:
    """A video or audio file, decoded on demand.

    Time 0 is the first frame, or the first sample if there is no video or the audio starts MAX_PRIMING_SECONDS or
    more before it. `video_tracks` and `audio_tracks` hold stream indices, and a `track` parameter defaults to the
    first of them.
    """

    def __init__(self, path: Path) -> None:
        check_file(path)
        self.path = path
        self.notes: list[str] = []  # the file's defects; decoding appends more
        self.has_damaged_video = False  # in the packets decoded so far
        self._damaged_audio_bins: set[int] = set()
        with open_container(path) as container:
            videos, audios, unreadable = sort_streams(container)
            for video in videos:
                check_size(video.codec_context.width, video.codec_context.height)
            declared_duration = get_declared_duration(container)
            check_duration(declared_duration)
            self._stream_indices = [stream.index for stream in videos + audios]
            indexes = self._index_packets(container, all_streams=declared_duration > 0 or bool(unreadable))
            self._packet_indexes = indexes
            nonempty_videos = [video for video in videos if indexes[video.index].end >= indexes[video.index].start]
            videos = drop_thumbnail_tracks(nonempty_videos, indexes)
            nonempty_audio_tracks = [audio.index for audio in audios if len(indexes[audio.index])]
            self.video_tracks: list[int] = [stream.index for stream in videos]
            self.audio_tracks = self._drop_leading_muted_tracks(nonempty_audio_tracks)
            self.audio_track_ordinals = {
                stream.index: ordinal for ordinal, stream in enumerate(container.streams.audio, 1)
            }
            self.is_mono = all(stream.codec_context.layout.nb_channels == 1 for stream in audios)
            decoders = {stream.index: stream.codec_context for stream in videos + audios}
            self.codecs = {
                kind: decoders[tracks[0]].name
                for kind, tracks in (("video", self.video_tracks), ("audio", self.audio_tracks))
                if tracks
            }
            if not self.codecs:
                raise MediaError(
                    ReasonCode.EXPECTED_CLIP if nonempty_videos else "it holds no video or audio that can be decoded"
                )
            for video in videos:
                _repair_video_times(indexes[video.index], video.codec_context)
            unreadable_kinds = {stream.type for stream in unreadable if len(indexes[stream.index]) > 1}

        self._track_indexes = [indexes[track] for track in self.video_tracks + self.audio_tracks]
        self._origin = self._find_origin()
        self.duration = max(max(index.end for index in self._track_indexes) - self._origin, 0.0)
        check_duration(self.duration)
        self.video_start, self.video_end, self.frame_seconds = self.get_video_span() if videos else (0.0, 0.0, 0.0)
        self.unreadable_tracks = [(kind, UNREADABLE_TRACK_CODES[kind]) for kind in sorted(unreadable_kinds)]
        self._report_truncation(declared_duration)
        self.notes += [format_reason(code) for _, code in self.unreadable_tracks]

    def _report_truncation(self, declared_duration: float) -> None:
        indexes = self._packet_indexes.values()
        actual_duration = max(index.end for index in indexes) - min(index.start for index in indexes)
        if declared_duration > actual_duration * 1.05 + 0.2:
            self._add_note(f"the file is cut short: {actual_duration:.1f} s of {declared_duration:.1f} s are there")
            if sum(index.byte_count for index in indexes) < MIN_READ_FRACTION * self.path.stat().st_size:
                self.unreadable_tracks.append(("file", ReasonCode.FILE_PARTLY_UNREADABLE))

    def _find_origin(self) -> float:
        """Return the container time that becomes time 0."""
        start = min(index.start for index in self._track_indexes)
        if not self.video_tracks:
            return 0.0 if -MAX_PRIMING_SECONDS < start < 0 else start
        video_start = self._packet_indexes[self.video_tracks[0]].start
        return video_start if video_start - start < MAX_PRIMING_SECONDS else start

    def get_video_span(self, track: int | None = None) -> tuple[float, float, float]:
        """Return the start, the end and the median frame interval of the video `track`, in seconds."""
        index = self._packet_indexes[self.video_tracks[0] if track is None else track]
        return round(index.start - self._origin, 9), round(index.end - self._origin, 9), index.compute_frame_interval()

    @property
    def tracks(self) -> tuple[str, ...]:
        """Which of "video" and "audio" the file has."""
        return tuple(self.codecs)

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _record_video_damage(self) -> None:
        self.has_damaged_video = True
        self._add_note("damaged video was left out, up to the next keyframe")

    def _index_packets(self, container: InputContainer, all_streams: bool) -> dict[Any, PacketIndex]:
        """Index the decodable streams, or `all_streams`, since any stream may account for the declared duration."""
        indexes = {
            stream.index: PacketIndex()
            for stream in container.streams
            if all_streams or stream.index in self._stream_indices
        }
        for video in container.streams.video:
            if container.format.name == "avi" and video.index in self._stream_indices:  # AVI has no presentation times
                indexes[video.index].has_decode_order_times = bool(video.codec_context.has_b_frames)
        if self._stream_indices:
            for packet in read_packets(container, list(indexes)):
                index = indexes[packet.stream_index]
                index.add_packet(packet)
                check_duration(index.end - index.start)
        return indexes

    def _drop_leading_muted_tracks(self, tracks: list[int]) -> list[int]:
        """Return `tracks` from the first audible one, or all of them if none is audible."""
        if len(tracks) > 1:
            for position, track in enumerate(tracks):
                if not all(is_muted(chunk.samples) for chunk in self._read_audio_track(track, 0.0, downmix_to_mono)):
                    return tracks[position:]
        return tracks

    def _read_track_packets(self, container: InputContainer, track: int) -> Iterator[av.Packet]:
        return (packet for packet in read_packets(container, self._stream_indices) if packet.stream_index == track)

    def filter_recorded_starts(self, starts: list[float], seconds: float) -> list[float]:
        """Return the `starts` whose spans of `seconds` are near a packet. Timestamps may have gaps of hours."""
        padded_starts = np.array(starts) + self._origin - MIN_GAP_SECONDS / 2
        track_masks = [
            index.has_packets(padded_starts, seconds + MIN_GAP_SECONDS) | (not index.has_timestamps)
            for index in self._track_indexes
        ]
        recorded_mask = np.any(track_masks, axis=0)
        if not recorded_mask.all():
            gap_seconds = (~recorded_mask).sum() * seconds + MIN_GAP_SECONDS
            self._add_note(f"nothing is recorded for about {gap_seconds:.0f} s")
        return [start for start, is_recorded in zip(starts, recorded_mask, strict=True) if is_recorded]

    def has_frames(self, track: int, times: np.ndarray, seconds: float) -> np.ndarray:
        """Return whether `track` has a packet, decodable or not, within `seconds` after each of `times`."""
        index = self._packet_indexes[track]
        times = times + self._origin
        return index.has_packets(times - TIMESTAMP_TOLERANCE, seconds) & (index.start <= times) & (times < index.end)

    def get_damaged_audio_spans(self) -> list[tuple[float, float]]:
        """Return the start and end of each audio span that has failed to decode so far."""
        if not self._damaged_audio_bins:
            return []
        bins = np.array(sorted(self._damaged_audio_bins))
        runs = np.split(bins, np.flatnonzero(np.diff(bins) > 1) + 1)
        spans = np.array([(run[0], run[-1] + 1) for run in runs]) * DAMAGE_BIN_SECONDS - self._origin
        return [(start, end) for start, end in spans.clip(0, self.duration).tolist() if start < end]

    def read_audio(self, track: int | None = None, downmix: Downmix = downmix_to_mono) -> Iterator[AudioChunk]:
        """Yield the audio of `track` from time 0."""
        if not self.audio_tracks:
            return
        track = self.audio_tracks[0] if track is None else track
        for chunk in self._read_audio_track(track, self._origin, downmix):
            skip_count = round(-chunk.time * SAMPLE_RATE)
            if skip_count <= 0:
                yield AudioChunk(max(chunk.time, 0.0), chunk.samples)
            elif skip_count < chunk.samples.shape[-1]:
                yield AudioChunk(0.0, chunk.samples[..., skip_count:])

    def _read_audio_track(self, track: int, origin: float, downmix: Downmix) -> Iterator[AudioChunk]:
        with open_container(self.path) as container:
            frames = self._decode_audio(container.streams[track], self._read_track_packets(container, track))
            if self._packet_indexes[track].has_timestamps:
                frames = dropwhile(lambda frame: frame.pts is None, frames)  # Matroska omits negative timestamps
            yield from resample_audio(frames, origin, downmix)

    def _decode_audio(self, stream: Any, packets: Iterable[av.Packet]) -> Iterator[av.AudioFrame]:
        for packet in chain(packets, [None]):
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._add_note("damaged audio was left out")
                if packet is not None and packet.pts is not None:
                    self._damaged_audio_bins.add(int(packet.pts * stream.time_base // DAMAGE_BIN_SECONDS))
                continue
            for frame in frames:
                frame.time_base = stream.time_base
                yield frame

    def frames(
        self, times: np.ndarray | None = None, threads: int = 0, before: bool = True, track: int | None = None
    ) -> Iterator[Frame]:
        """Yield the frames of `track` in time order, decoded on `threads` threads (0 for automatic).

        With `times`, only the first frame at or after each time is guaranteed, and with `before` its predecessor too.
        """
        if not self.video_tracks:
            return
        track = self.video_tracks[0] if track is None else track
        with open_container(self.path) as container:
            stream: Any = container.streams[track]
            codec = stream.codec_context
            index = self._packet_indexes[track]
            declared_aspect = stream.sample_aspect_ratio or 1
            declared_size = (codec.width, codec.height)
            decoder = VideoDecoder(stream, index, threads, self._add_note, self._record_video_damage)
            target_times = None if times is None else times + self._origin
            orientation = None
            for decoded in decoder.decode_frames(self._read_track_packets(container, track), target_times, before):
                has_declared_size = (decoded.width, decoded.height) == declared_size
                aspect = declared_aspect if has_declared_size else codec.sample_aspect_ratio or 1
                time = round(index.snap_time(get_presentation_time(decoded)) - self._origin, 9)
                frame = Frame(time, decoded, aspect, orientation)
                check_size(frame.width, frame.height)
                orientation = frame.orientation
                yield frame

    def read_events(self, times: np.ndarray | None = None, threads: int = 0) -> Iterator[Frame | AudioChunk]:
        """Yield `frames(times, threads)` and the audio, merged in time order."""
        sources: list[Iterable[Frame | AudioChunk]] = [self.frames(times, threads), self.read_audio()]
        return heapq.merge(*sources, key=lambda event: event.time)

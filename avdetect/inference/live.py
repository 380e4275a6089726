"""Scoring one participant of a live call: timestamped frames and audio give an update every two seconds."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from avdetect.inference.engine import Engine
from avdetect.inference.live_input import MAX_SIZE_PER_SECOND, Event, ReorderBuffer, check_frame_size, get_stream_name
from avdetect.inference.postprocessor import Postprocessor
from avdetect.inference.prediction import ClipPrediction, WindowPrediction
from avdetect.inference.results import Assessment, Result, Status
from avdetect.media.audio import AudioChunk
from avdetect.media.frame import Frame
from avdetect.media.slots import TIMESTAMP_TOLERANCE
from avdetect.media.speech import is_muted
from avdetect.reasons import Reason, ReasonCode, format_reason
from avdetect.recipes.base import LIVE_SPAN, LIVE_UPDATE, LiveWindower, Window
from avdetect.utils.errors import AvdetectError


@dataclass
class Update(Assessment):
    """The result for one span of a call, in seconds since the first timestamp. Only a valid update has a score."""

    status: Literal["analyzing", "valid", "unavailable"]
    reason: str | None
    start: float
    end: float

    def to_result(self) -> Result:
        status: Status = "ok" if self.status == "valid" else "unavailable"
        return Result("live", status, self.reason, **self.get_shared_fields())


def _build_unscored_update(
    status: Literal["analyzing", "unavailable"], code: ReasonCode, start: float, end: float, notes: list[str]
) -> Update:
    return Update(status, format_reason(code), start, end, reasons=[Reason(code)], notes=notes, input_notes=notes)


@dataclass
class _InputStatistics:
    """The input that arrived since the last update."""

    streams: set[str] = field(default_factory=set)
    has_unmuted_audio: bool = False
    late_event_count: int = 0


class LiveSession:
    """Each method returns the updates that became due. Rejected input leaves the session usable. Not thread-safe."""

    def __init__(self, windower: LiveWindower, engine: Engine, postprocessor: Postprocessor) -> None:
        self._windower = windower
        self._engine = engine
        self._postprocessor = postprocessor
        self._streams = [stream for stream in MAX_SIZE_PER_SECOND if stream in engine.network.streams]
        self._buffer = ReorderBuffer(self._streams)
        self._origin: float | None = None  # the first timestamp
        self._last_dropped_timestamp = -math.inf
        self._current_time = 0.0  # in seconds since `_origin`, like the times of windows and updates
        self._next_update_time = LIVE_UPDATE
        self._memo: dict[Any, Any] = {}
        self._pending: list[Future[WindowPrediction]] = []
        self._predictions: list[WindowPrediction] = []
        self._skipped_windows: list[Window] = []
        self._statistics = _InputStatistics()

    def add_frame(self, time: float, rgb: np.ndarray) -> list[Update]:
        """Add a copy of `rgb`, an upright uint8 image of shape [height, width, 3], at `time` seconds."""
        if rgb.dtype != np.uint8 or rgb.shape[2:] != (3,):
            raise AvdetectError(f"rgb must be uint8 [height, width, 3], got {rgb.dtype} {list(rgb.shape)}")
        check_frame_size(rgb.shape[1], rgb.shape[0])
        return self.add_event(Frame.from_rgb(time, rgb.copy()))

    def add_audio(self, time: float, samples: np.ndarray) -> list[Update]:
        """Add a copy of `samples`, at most one second of 16 kHz mono audio within ±1, starting at `time` seconds."""
        return self.add_event(AudioChunk(time, np.array(samples, np.float32)))

    def add_event(self, event: Event) -> list[Update]:
        """Add a frame or an audio chunk. If the model does not read its stream, `event` only advances the clock."""
        self._buffer.check_timestamp(event.time)
        if get_stream_name(event) in self._streams:
            self._buffer.add_event(event)
        else:
            self._buffer.record_timestamp(event.time)
        return self._process_events(self._buffer.get_watermark())

    def record_dropped_input(self, time: float) -> list[Update]:
        """Record that input up to `time` was dropped. The affected updates get the reason code `overloaded`."""
        self._buffer.check_timestamp(time)
        self._buffer.record_timestamp(time)
        self._last_dropped_timestamp = max(self._last_dropped_timestamp, time)
        return self._process_events(time)

    def finish(self) -> list[Update]:
        """Process all buffered input, without waiting for the slower stream."""
        return self._process_events(self._buffer.end_time + TIMESTAMP_TOLERANCE)

    def _process_events(self, watermark: float) -> list[Update]:
        """Process the buffered events before the timestamp `watermark`."""
        updates = []
        for event in self._buffer.pop_events(watermark):
            if self._origin is None:
                self._origin = event.time
            event.time -= self._origin
            if event.time < self._current_time:
                self._statistics.late_event_count += 1
                continue
            updates += self._advance_clock(event.time)
            self._statistics.streams.add(get_stream_name(event))
            if isinstance(event, AudioChunk) and not is_muted(event.samples):
                self._statistics.has_unmuted_audio = True
            self._submit_windows(self._windower.push(event))
        if self._origin is None and watermark > self._buffer.first_timestamp:
            self._origin = self._buffer.first_timestamp
        if self._origin is not None:
            updates += self._advance_clock(watermark - self._origin)
        return updates

    def _submit_windows(self, windows: list[Window]) -> None:
        for window in windows:
            if window.inputs:
                self._pending.append(self._engine.submit_window(window, self._memo))
            else:
                self._skipped_windows.append(window)

    def _advance_clock(self, time: float) -> list[Update]:
        """Advance to `time` seconds since the origin, and return the updates that are due by then."""
        updates = []
        while self._next_update_time <= time:
            end = self._next_update_time
            start = max(end - LIVE_SPAN, 0.0)
            self._submit_windows(self._windower.advance(end))
            self._collect_predictions(start)
            updates.append(self._build_update(start, end))
            self._next_update_time += LIVE_UPDATE
            self._statistics = _InputStatistics()
        self._current_time = max(self._current_time, time)
        return updates

    def _collect_predictions(self, start: float) -> None:
        """Wait for the pending predictions, and discard the windows that begin before `start`."""
        futures = self._pending
        self._pending = []
        predictions = self._predictions + [future.result() for future in futures]
        min_start = start - TIMESTAMP_TOLERANCE
        self._predictions = [predicted for predicted in predictions if predicted.window.start >= min_start]
        self._skipped_windows = [window for window in self._skipped_windows if window.start >= min_start]

    def _build_update(self, start: float, end: float) -> Update:
        previous_end = end - LIVE_UPDATE + TIMESTAMP_TOLERANCE
        new_predictions = [predicted for predicted in self._predictions if predicted.window.end > previous_end]
        is_overloaded = self._last_dropped_timestamp - (self._origin or 0.0) > start
        late_count = self._statistics.late_event_count
        notes = [f"{late_count} frames or audio chunks arrived too late to use"] if late_count else []
        missing_stream_notes = self._explain_missing_streams(new_predictions)

        # An update needs a new usable window, because older ones do not describe the current input.
        if all(predicted.window.weak for predicted in new_predictions):
            if is_overloaded:
                return _build_unscored_update("unavailable", ReasonCode.OVERLOADED, start, end, notes)
            if end < LIVE_SPAN and not self._predictions:
                return _build_unscored_update("analyzing", ReasonCode.INSUFFICIENT_LIVE_INPUT, start, end, notes)
            new_windows = [predicted.window for predicted in new_predictions]
            new_windows += [window for window in self._skipped_windows if window.end > previous_end]
            codes = sorted({window.weak for window in new_windows if window.weak})
            update = _build_unscored_update("unavailable", ReasonCode.NO_USABLE_INPUT, start, end, notes)
            update.reason = "; ".join([*map(format_reason, codes), *missing_stream_notes])
            update.reasons += map(Reason, codes)
            return update

        windows = [predicted.window for predicted in self._predictions]
        usable_segments = {(window.start, window.end) for window in windows if not window.weak}
        usable_seconds = sum(segment_end - segment_start for segment_start, segment_end in usable_segments)
        gap_seconds = end - start - usable_seconds
        if gap_seconds > TIMESTAMP_TOLERANCE:
            notes.append(f"{gap_seconds:.1f} s of the last {end - start:g} s had nothing to judge")
        prediction = ClipPrediction(
            "live", windows=self._predictions, notes=notes + missing_stream_notes, unseen=self._skipped_windows
        )
        # Dropped input was never scored, so it rules out `real`.
        file_reasons = [Reason(ReasonCode.OVERLOADED)] if is_overloaded else []
        result = self._postprocessor.build_result(prediction, file_reasons=file_reasons)
        if result.status != "ok":
            return Update(
                "unavailable", result.reason, start, end, reasons=result.reasons, notes=notes, input_notes=notes
            )
        return Update("valid", None, start, end, **result.get_shared_fields())

    def _explain_missing_streams(self, new_predictions: list[WindowPrediction]) -> list[str]:
        """Return a note for each stream that none of `new_predictions` has."""
        notes = []
        for stream in self._streams:
            if any(stream in predicted.streams for predicted in new_predictions):
                continue
            if stream not in self._statistics.streams:
                notes.append(f"no {stream} arrived")
            elif stream == "video":
                notes.append("no face was found, or frames are missing")
            elif self._statistics.has_unmuted_audio:
                notes.append("the audio holds no speech")
            else:
                notes.append("the audio is muted")
        return notes

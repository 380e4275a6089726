"""HashFormer's input: windows of face crops, landmarks and the audio of the same time span."""

import heapq
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from avdetect.media.audio import SAMPLE_RATE, AudioChunk
from avdetect.media.dropouts import conceal_dropouts
from avdetect.media.frame import Frame
from avdetect.media.images import read_image
from avdetect.media.reader import Media
from avdetect.media.slots import MAX_HOLD_SECONDS, Slot, SlotBuffer, iterate_audio_blocks
from avdetect.media.speech import (
    MIN_SPEECH_FRACTION,
    compute_speech_fraction,
    fill_silent_ends,
    find_speech_segments,
    is_muted,
)
from avdetect.media.suffixes import IMAGE_SUFFIXES
from avdetect.media.utterances import MIN_TAIL_FRACTION, Utterance, find_utterances
from avdetect.media.voices import Voice, VoiceScanner
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import (
    LIVE_UPDATE,
    NO_FACE_NOTE,
    LiveWindower,
    Progress,
    Recipe,
    Window,
    select_evenly_spaced,
)
from avdetect.recipes.damage import report_damaged_frames, report_unreadable_tracks
from avdetect.recipes.face_windows import FaceWindowBuilder, Observation, observe_slot
from avdetect.utils.errors import AvdetectError, Unavailable
from avdetect.utils.threads import CORE_COUNT, map_in_threads

MIN_LIP_MOTION = 0.003  # of a face that may be speaking
MAX_SPEAKER_CANDIDATES = 2  # faces in a window that receive the audio; the model determines which one speaks
MIN_CLIP_FRACTION = 0.8  # of a window
HEARTBEAT_SECONDS = 60  # of audio between progress reports while the voices are scanned
THREAD_COUNT = min(CORE_COUNT, 4)
DECODER_THREAD_COUNT = min(max(CORE_COUNT // 2, 1), 8)  # face tracking uses the other cores


@dataclass
class _ContentSummary:
    """What has been found in a file so far."""

    slot_count: int = 0
    face_slot_count: int = 0
    has_audio: bool = False  # that is not muted
    has_speech: bool = False


class TalkingRecipe(Recipe):
    fps: float = Field(default=25, ge=1, le=120)
    frames: int = Field(default=25, ge=4, le=250)
    crop_frames: tuple[int, ...] | None = (6, 7, 18, 19)  # the indices of the frames to crop; null for all
    size: int = Field(default=224, ge=14, le=1024)
    margin: float = Field(default=1.25, ge=0.5, le=3)
    mouth: bool = False  # also output a mouth crop for every frame
    # Read an image file as one window of identical frames. False is not serialized, so it changes no cache key.
    photographs: bool = Field(default=False, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_crop_frames(self) -> Self:
        if not self.crops or not all(0 <= index < self.frames for index in self.crops):
            raise ValueError(f"crop_frames must lie within 0..{self.frames - 1}, got {list(self.crops)}")
        return self

    @property
    def seconds(self) -> float:
        return self.frames / self.fps

    @property
    def samples(self) -> int:
        return round(self.seconds * SAMPLE_RATE)

    @property
    def crops(self) -> tuple[int, ...]:
        return tuple(range(self.frames)) if self.crop_frames is None else self.crop_frames

    def compute_window_starts(self, duration: float) -> list[float]:
        """Return the start times of the windows that tile `duration` seconds from time 0."""
        full_count = math.floor((duration + 1 / self.fps) / self.seconds + 1e-9)
        starts = [index * self.seconds for index in range(max(full_count, 1))]
        if full_count and duration - full_count * self.seconds >= MIN_TAIL_FRACTION * self.seconds:
            starts.append(math.floor((duration - self.seconds) * self.fps + 1e-6) / self.fps)
        return starts

    def _plan_video_windows(self, media: Media) -> list[float]:
        """Return start times aligned to the first frame, so that windows hold the same frames in any container."""
        video_start = media.video_start
        min_tail = MIN_TAIL_FRACTION * self.seconds
        end = media.video_end if media.duration - media.video_end < min_tail else media.duration
        leading_starts = np.arange(video_start - self.seconds, min_tail - self.seconds, -self.seconds)[::-1].clip(0)
        video_starts = [video_start + offset for offset in self.compute_window_starts(end - video_start)]
        return media.filter_recorded_starts(leading_starts.tolist() + video_starts, self.seconds)

    def read(self, path: Path, limit: int | None = None) -> Iterator[Window | Progress]:
        if self.photographs and path.suffix.lower() in IMAGE_SUFFIXES:
            return self._read_photograph(path, largest_only=limit is not None)
        return self._read_clip(path, limit)

    def _read_photograph(self, path: Path, largest_only: bool) -> Iterator[Window | Progress]:
        image, notes = read_image(path)
        frame = Frame.from_rgb(0, np.asarray(image))
        slot = Slot(0, [frame] * self.frames, np.zeros(0, np.float32))
        windows = FaceWindowBuilder(count()).build_windows(observe_slot(slot, self, largest_only))
        if not windows:
            raise Unavailable(NO_FACE_NOTE)
        for window in windows:
            if window.weak is ReasonCode.FRAME_RATE_TOO_LOW:  # the slot has one distinct frame
                window.weak = ReasonCode.STATIC_FACE
            yield window
        yield Progress(self.seconds, self.seconds, ("video",), notes)

    def _read_clip(self, path: Path, limit: int | None) -> Iterator[Window | Progress]:
        media = Media(path)
        scanner = VoiceScanner(media)
        for second in scanner.scan_tracks():
            if second % HEARTBEAT_SECONDS == 0:
                yield Progress(0, media.duration, media.tracks)
        voices = scanner.get_voices()
        if limit is not None:
            voices = voices[:1]
        voice_names = tuple(voice.name for voice in voices) if len(voices) > 1 else ()
        yield Progress(0, media.duration, media.tracks, voices=voice_names)

        summary = _ContentSummary()
        read_windows = self._read_video_windows if media.video_tracks else self._read_audio_windows
        for item in read_windows(media, voices, limit, summary):
            if isinstance(item, Window):
                summary.has_speech |= item.voice is not None
                yield item
            else:
                yield Progress(item, media.duration, media.tracks, voices=voice_names)
        missing_notes = _describe_missing_content(media, summary)
        if not summary.face_slot_count and not summary.has_speech:
            raise Unavailable("; ".join([" and ".join(missing_notes), *media.notes]))
        if limit is None:
            yield from report_unreadable_tracks(media, include_audio=True)
        yield Progress(media.duration, media.duration, media.tracks, media.notes + missing_notes, voice_names)

    def _read_video_windows(
        self, media: Media, voices: list[Voice], limit: int | None, summary: _ContentSummary
    ) -> Iterator[Window | float]:
        """Yield windows and the time reached. This thread decodes while others track the faces of earlier slots."""
        is_sampled = limit is not None
        all_starts = self._plan_video_windows(media)
        starts = [all_starts[index] for index in select_evenly_spaced(len(all_starts), limit)]
        times = np.add.outer(starts, np.arange(self.frames) / self.fps).ravel()
        tracks = media.video_tracks[:1] if is_sampled else media.video_tracks
        face_ids = count()
        builders = [FaceWindowBuilder(face_ids) for _ in tracks]
        slot_iterators = []
        for track in tracks:
            frames = media.frames(times, DECODER_THREAD_COUNT, track=track)
            slot_iterators.append(SlotBuffer(starts, self.fps, self.frames, 0).split_events(frames))
        audio_iterators = [iterate_audio_blocks(voice.read_audio(media), starts, self.samples) for voice in voices]

        def observe_slots(slots: tuple[Slot, ...]) -> list[tuple[Slot, list[Observation]]]:
            if slots[0].start < media.video_start:  # the first track's frames belong to the next slot
                slots = (replace(slots[0], frames=[]), *slots[1:])
            return [(slot, observe_slot(slot, self, is_sampled) if slot.frames else []) for slot in slots]

        observed = map_in_threads(
            observe_slots, zip(*slot_iterators, strict=True), THREAD_COUNT, prefetch_count=THREAD_COUNT
        )
        for start, track_results, *waveforms in zip(starts, observed, *audio_iterators, strict=True):
            face_windows = []
            unscored_windows = []
            for track, builder, (slot, observations) in zip(tracks, builders, track_results, strict=True):
                face_windows += builder.build_windows(observations)
                unscored_windows += builder.report_faceless_motion(slot, observations, self.seconds)
                if not is_sampled:
                    gap_times = [start + index / self.fps for index, frame in enumerate(slot.frames) if frame is None]
                    unscored_windows += report_damaged_frames(media, track, gap_times, 1 / self.fps)
            summary.slot_count += 1
            summary.face_slot_count += bool(face_windows)
            summary.has_audio |= not all(map(is_muted, waveforms))
            for window in _attach_speech(start, start + self.seconds, face_windows, waveforms) + unscored_windows:
                if window.inputs and media.duration < MIN_CLIP_FRACTION * self.seconds:
                    window.weak = ReasonCode.CLIP_TOO_SHORT
                yield window
            yield start + self.seconds

    def _read_audio_windows(
        self, media: Media, voices: list[Voice], limit: int | None, summary: _ContentSummary
    ) -> Iterator[Window | float]:
        """Yield windows that are aligned to speech onsets, and the time reached."""

        def read_voice(voice_id: int) -> Iterator[Window | float]:
            for item in find_utterances(voices[voice_id].read_audio(media), self.samples):
                yield _create_utterance_window(item, voice_id) if isinstance(item, Utterance) else item

        summary.has_audio = not all(is_muted(chunk.samples) for chunk in media.read_audio())
        if limit is None:
            readers = map(read_voice, range(len(voices)))
            yield from heapq.merge(*readers, key=lambda item: item.start if isinstance(item, Window) else item)
            return
        # A first pass collects only the start times, so that memory stays bounded.
        usable_starts = []
        brief_starts = []
        for item in read_voice(0):
            if not isinstance(item, Window):
                yield 0.0
            elif item.weak:
                brief_starts.append(item.start)
            else:
                usable_starts.append(item.start)
        starts = usable_starts or brief_starts
        selected_starts = {starts[index] for index in select_evenly_spaced(len(starts), limit)}
        yield from (item for item in read_voice(0) if not isinstance(item, Window) or item.start in selected_starts)

    def create_live_windower(self) -> LiveWindower:
        if abs(math.remainder(LIVE_UPDATE, self.seconds)) > 1e-6:
            raise AvdetectError(f"live calls need windows that divide {LIVE_UPDATE:g} s, not {self.seconds:g} s")
        return _TalkingWindower(self)


class _TalkingWindower(LiveWindower):
    def __init__(self, recipe: TalkingRecipe) -> None:
        starts = (index * recipe.seconds for index in count())
        self._recipe = recipe
        self._builder = FaceWindowBuilder(count())
        self._buffer = SlotBuffer(starts, recipe.fps, recipe.frames, recipe.samples)

    def push(self, event: Frame | AudioChunk) -> list[Window]:
        return self._build_windows(self._buffer.push(event))

    def advance(self, time: float) -> list[Window]:
        return self._build_windows(self._buffer.advance(time))

    def _build_windows(self, slots: list[Slot]) -> list[Window]:
        windows = []
        for slot in slots:
            observations = observe_slot(slot, self._recipe)
            face_windows = self._builder.build_windows(observations)
            windows += _attach_speech(slot.start, slot.start + self._recipe.seconds, face_windows, [slot.samples])
            windows += self._builder.report_faceless_motion(slot, observations, self._recipe.seconds)
        return windows


def _repair_waveform(samples: np.ndarray) -> np.ndarray:
    """Return `samples` as a model's input. Unconcealed dropouts would make a synthetic voice score as real."""
    return fill_silent_ends(conceal_dropouts(samples))


def _attach_speech(
    start: float, end: float, face_windows: list[Window], waveforms: Iterable[np.ndarray]
) -> list[Window]:
    """Attach the first of `waveforms` to the `face_windows` with most lip motion, and add windows for other speech."""
    windows = list(face_windows)
    usable = sorted((window for window in face_windows if not window.weak), key=lambda window: -window.lip_motion)
    speakers = [window for window in usable if window.lip_motion >= MIN_LIP_MOTION and "landmarks" in window.inputs]
    for voice_id, samples in enumerate(waveforms):
        segments = find_speech_segments(samples)
        if not segments:
            continue
        if compute_speech_fraction(segments, 0, len(samples)) < MIN_SPEECH_FRACTION:
            speech_start = start + segments[0][0] / SAMPLE_RATE
            speech_end = start + segments[-1][1] / SAMPLE_RATE
            windows.append(Window(speech_start, speech_end, {}, voice=voice_id, weak=ReasonCode.SPEECH_TOO_BRIEF))
        elif voice_id == 0 and usable:
            audio = _repair_waveform(samples)
            for window in speakers[:MAX_SPEAKER_CANDIDATES] or usable[:1]:
                window.inputs["audio"] = audio
                window.voice = voice_id
                window.voice_over = not speakers
        else:
            windows.append(Window(start, end, {"audio": _repair_waveform(samples)}, voice=voice_id))
    return windows


def _create_utterance_window(utterance: Utterance, voice_id: int) -> Window:
    inputs = {"audio": _repair_waveform(utterance.samples)}
    skip_reason = ReasonCode.SPEECH_TOO_BRIEF if utterance.is_too_brief else None
    return Window(utterance.start, utterance.end, inputs, voice=voice_id, weak=skip_reason)


def _describe_missing_content(media: Media, summary: _ContentSummary) -> list[str]:
    notes = []
    faceless_count = summary.slot_count - summary.face_slot_count
    if "video" not in media.tracks:
        notes.append("the file has no video")
    elif not summary.face_slot_count and media.frame_seconds > 2 * MAX_HOLD_SECONDS:
        notes.append("the frame rate is too low to follow a face")
    elif not summary.face_slot_count:
        notes.append(NO_FACE_NOTE)
    elif faceless_count:
        notes.append(f"{NO_FACE_NOTE} in {faceless_count} of {summary.slot_count} windows")
    if "audio" not in media.tracks:
        notes.append("the file has no audio")
    elif not summary.has_speech:
        notes.append("the audio holds no speech" if summary.has_audio else "the audio is muted")
    return notes

"""Windows for the faces of one slot, before audio is attached."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from avdetect.faces.aspect import estimate_stretch
from avdetect.faces.face_ids import Appearance, FaceIdAssigner, sample_faces
from avdetect.faces.mesh import Region
from avdetect.faces.motion import create_gray_thumbnail, crop_face_patch, has_motion, is_static_face
from avdetect.faces.search import UntrackedFace, is_long_track, search_window
from avdetect.faces.tracks import StabilizedCrop, Track
from avdetect.media.slots import Slot
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Box, Window

MIN_SCORED_FACE_SIZE = 40  # pixels
MIN_FACE_BRIGHTNESS = 55  # of 255, at the 95th percentile
MIN_FRAME_RATE = 4.5
MIN_LANDMARK_COVERAGE = 0.9  # fraction of the window
STATIC_CHECK_FRAMES = 6  # that are compared with a track's middle frame
MOTION_CHECK_FRAMES = 5  # that are compared in a slot without a face


class CropSettings(Protocol):
    @property
    def fps(self) -> float: ...
    @property
    def size(self) -> int: ...
    @property
    def margin(self) -> float: ...
    @property
    def mouth(self) -> bool: ...
    @property
    def crops(self) -> tuple[int, ...]: ...


@dataclass
class Observation:
    """A face's window before it has an ID, and the appearance from which the ID is assigned."""

    window: Window
    appearance: Appearance


def round_box(box: np.ndarray) -> Box:
    left, top, right, bottom = (round(float(edge), 1) for edge in box)
    return left, top, right, bottom


def _is_photograph(slot: Slot, track: Track) -> bool:
    tracked = track.frame_indices
    compared_indices = np.linspace(tracked[0], tracked[-1], STATIC_CHECK_FRAMES).round().astype(int).tolist()
    indices = [tracked[len(tracked) // 2], *compared_indices]
    patches = (crop_face_patch(frame, track.get_face(index).box) for index in indices if (frame := slot.frames[index]))
    return is_static_face(patches)


def _find_skip_reason(slot: Slot, track: Track, fps: float) -> ReasonCode | None:
    frame_count = len(slot.frames)
    inner_template = track.get_face(frame_count // 2).template[2:-2, 2:-2]
    if np.percentile(inner_template.max(axis=-1), 95) < MIN_FACE_BRIGHTNESS:
        return ReasonCode.FACE_TOO_DARK
    if slot.count_distinct_frames() < min(math.floor(MIN_FRAME_RATE * frame_count / fps), frame_count // 2):
        return ReasonCode.FRAME_RATE_TOO_LOW
    if not is_long_track(track, frame_count):
        return ReasonCode.FACE_TOO_BRIEF
    if _is_photograph(slot, track):
        return ReasonCode.STATIC_FACE
    if track.size < MIN_SCORED_FACE_SIZE:
        return ReasonCode.FACE_TOO_SMALL
    return None


def _normalize_region(region: Region, slot: Slot, index: int) -> Region:
    """Return `region` in widths of the frame at `index`."""
    frame = slot.frames[index]
    assert frame
    return region.scale_by(1 / frame.width)


def _add_face_inputs(window: Window, slot: Slot, track: Track, recipe: CropSettings) -> None:
    frame_count = len(slot.frames)
    crop = StabilizedCrop(track, slot.frames, recipe.margin)
    window.inputs["video"] = np.stack([crop.crop_frame(index, recipe.size) for index in recipe.crops])
    if len(track.faces) >= MIN_LANDMARK_COVERAGE * frame_count:
        offsets = [track.clamp_index(index) - track.first_index for index in range(frame_count)]
        window.inputs["landmarks"] = crop.normalize_landmarks()[offsets]
    if recipe.mouth:
        window.inputs["mouth"] = np.array([track.get_face(index).mouth for index in range(frame_count)])
    window.crop_box = round_box(crop.get_box(frame_count // 2))
    window.lip_motion = track.measure_lip_motion()


def _observe_track(slot: Slot, track: Track, recipe: CropSettings) -> Observation:
    frame_count = len(slot.frames)
    first_index = track.frame_indices[0]
    last_index = track.frame_indices[-1]
    start = slot.start + first_index / recipe.fps
    end = slot.start + (last_index + 1) / recipe.fps
    box = round_box(track.get_face(frame_count // 2).box)
    window = Window(start, end, {}, box=box, weak=_find_skip_reason(slot, track, recipe.fps))
    if is_long_track(track, frame_count):
        window.start = slot.start
        window.end = slot.start + frame_count / recipe.fps
        _add_face_inputs(window, slot, track, recipe)
    first_region = _normalize_region(track.faces[0].compute_region(), slot, first_index)
    last_region = _normalize_region(track.faces[-1].compute_region(), slot, last_index)
    is_clear = window.weak in (None, ReasonCode.STATIC_FACE)
    return Observation(window, Appearance(start, end, (first_region, last_region), sample_faces(track.faces), is_clear))


def _observe_untracked_face(slot: Slot, face: UntrackedFace, fps: float) -> Observation:
    start = slot.start + min(face.frame_indices) / fps
    end = slot.start + (max(face.frame_indices) + 1) / fps
    region = _normalize_region(face.region, slot, face.frame_indices[0])
    window = Window(start, end, {}, box=round_box(face.region.box), weak=face.reason)
    return Observation(window, Appearance(start, end, (region, region), (), is_clear=False))


def _observe_faces(
    slot: Slot, recipe: CropSettings, tracks: list[Track], untracked: list[UntrackedFace]
) -> list[Observation]:
    observations = [_observe_track(slot, track, recipe) for track in tracks]
    return observations + [_observe_untracked_face(slot, face, recipe.fps) for face in untracked]


def _restore_box(box: Box | None, stretch: float) -> Box | None:
    """Map a `box` of a frame that was corrected by `stretch` to source pixels."""
    return box and round_box(np.multiply(box, (max(stretch, 1), max(1 / stretch, 1)) * 2))


def observe_slot(slot: Slot, recipe: CropSettings, largest_only: bool = False) -> list[Observation]:
    """Return the faces of `slot`. Those of a squeezed or stretched video are cropped at their restored proportions."""
    tracks, untracked = search_window(slot.frames, largest_only)
    long_tracks = [track for track in tracks if is_long_track(track, len(slot.frames))]
    if stretch := estimate_stretch(slot.frames, long_tracks):
        # The search and the tracker detect a repeated frame by identity, so each frame is corrected once.
        corrected_frames = {frame: frame.correct_stretch(stretch) for frame in slot.frames if frame}
        corrected = replace(slot, frames=[frame and corrected_frames[frame] for frame in slot.frames])
        corrected_tracks, corrected_untracked = search_window(corrected.frames, largest_only)
        if sum(is_long_track(track, len(slot.frames)) for track in corrected_tracks) >= max(len(long_tracks), 1):
            observations = _observe_faces(corrected, recipe, corrected_tracks, corrected_untracked)
            for observation in observations:
                observation.window.box = _restore_box(observation.window.box, stretch)
                observation.window.crop_box = _restore_box(observation.window.crop_box, stretch)
            return observations
    return _observe_faces(slot, recipe, tracks, untracked)


class FaceWindowBuilder:
    """Builds one window per face ID from the observations of consecutive slots of one video track."""

    def __init__(self, face_ids: Iterator[int]) -> None:
        self._id_assigner = FaceIdAssigner(face_ids)
        self._static_face_ids: set[int] = set()
        self._previous_thumbnails: list[np.ndarray] = []  # the last frame's, if its slot had no face

    def report_faceless_motion(self, slot: Slot, observations: list[Observation], seconds: float) -> list[Window]:
        """Return an unscored window if `slot` has no face while its video moves. Call it for every slot in order."""
        if observations:
            self._previous_thumbnails = []
            return []
        frames = list(dict.fromkeys(frame for frame in slot.frames if frame))
        indices = np.linspace(0, len(frames) - 1, min(MOTION_CHECK_FRAMES, len(frames))).round().astype(int)
        thumbnails = self._previous_thumbnails + [create_gray_thumbnail(frames[index]) for index in indices]
        self._previous_thumbnails = thumbnails[-1:]
        if not has_motion(thumbnails):
            return []
        return [Window(slot.start, slot.start + seconds, {}, weak=ReasonCode.NO_FACE_IN_MOVING_VIDEO)]

    def build_windows(self, observations: list[Observation]) -> list[Window]:
        """Assign IDs to one slot's `observations`, and merge those of each ID, preferring a window with arrays."""
        face_ids = self._id_assigner.assign_ids([observation.appearance for observation in observations])
        for observation, face_id in zip(observations, face_ids, strict=True):
            observation.window.face = face_id
        windows_by_id: dict[int | None, Window] = {}
        for observation in sorted(observations, key=lambda observation: not observation.window.inputs):
            window = windows_by_id.setdefault(observation.window.face, observation.window)
            if not window.inputs:
                window.start = min(window.start, observation.window.start)
                window.end = max(window.end, observation.window.end)
        for window in windows_by_id.values():
            self._propagate_static_reason(window)
        return list(windows_by_id.values())

    def _propagate_static_reason(self, window: Window) -> None:
        """Keep a photograph labeled as static while it cannot be tracked, as when a poster leaves the frame."""
        assert window.face is not None
        if window.weak == ReasonCode.STATIC_FACE:
            self._static_face_ids.add(window.face)
        elif window.weak is None:
            self._static_face_ids.discard(window.face)
        elif not window.inputs and window.face in self._static_face_ids:
            window.weak = ReasonCode.STATIC_FACE

"""The search for every face in a window, using only that window's frames.

The middle frame is searched in full. Other frames are searched where the image changes, or if a face is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from avdetect.faces.detect import find_dim_faces, find_faces_and_occlusions, find_faces_in_box, is_same_position
from avdetect.faces.mesh import Face, Region
from avdetect.faces.motion import create_gray_thumbnail, find_changed_boxes, is_scene_change
from avdetect.faces.tracks import Track, track_face
from avdetect.media.frame import Frame
from avdetect.reasons import ReasonCode

MAX_FACES = 64  # in a frame
MIN_COVERAGE = 0.5  # the fraction of the window that a track must cover to be classified
MIN_TRACK_LENGTH = 3  # frames; a shorter track may be a false positive
PROBE_POSITIONS = (0.16, 0.84)  # fractions of the window
EXTRA_PROBE_POSITIONS = (0.33, 0.67, 0.0, 1.0)  # searched while the tracks are unstable
PIXELS_PER_EXTRA_BOX = 1280 * 720  # one changed box is searched per probe, and more in a large frame
MAX_EXTRA_BOXES = 2


@dataclass
class UntrackedFace:
    """A face that was detected in some frames, but could not be tracked."""

    region: Region
    reason: ReasonCode
    frame_indices: list[int] = field(default_factory=list)


def is_long_track(track: Track, frame_count: int) -> bool:
    """Return whether `track` covers enough of a window of `frame_count` frames to be classified."""
    return len(track.faces) >= MIN_COVERAGE * frame_count


class _WindowSearch:
    def __init__(self, frames: Sequence[Frame | None], largest_only: bool) -> None:
        self._frames = frames
        self._largest_only = largest_only
        self._thumbnails: dict[int, np.ndarray] = {}  # by index, for the frames that were searched in full
        self.tracks: list[Track] = []
        self.untracked: list[UntrackedFace] = []

    @property
    def long_tracks(self) -> list[Track]:
        return [track for track in self.tracks if is_long_track(track, len(self._frames))]

    @property
    def is_done(self) -> bool:
        return self._largest_only and bool(self.long_tracks)

    @property
    def is_stable(self) -> bool:
        """Whether there are tracks, each spans the window, and each untracked face was detected more than once."""
        are_complete = all(len(track.faces) == len(self._frames) for track in self.tracks)
        return bool(self.tracks) and are_complete and all(len(face.frame_indices) > 1 for face in self.untracked)

    def _get_tracked_faces(self, index: int) -> list[Face]:
        return [track.get_face(index) for track in self.tracks if index in track.frame_indices]

    def probe_frame(self, index: int) -> None:
        """Search the frame at `index`, in full or only where it differs from the nearest fully searched frame."""
        frame = self._frames[index]
        if frame is None or self.is_done or any(frame is self._frames[other] for other in self._thumbnails):
            return
        thumbnail = create_gray_thumbnail(frame)
        nearest_index = min(self._thumbnails, key=lambda other: abs(other - index), default=None)
        if nearest_index is None or self._needs_full_search(index, nearest_index, thumbnail):
            self._search_full_frame(index, frame, thumbnail)
            return
        known_regions = [face.compute_region() for face in self._get_tracked_faces(index)]
        boxes = find_changed_boxes(frame, self._thumbnails[nearest_index], thumbnail, known_regions)
        box_count = 1 + min(frame.width * frame.height // PIXELS_PER_EXTRA_BOX, MAX_EXTRA_BOXES)
        for box in boxes[:box_count]:
            self._track_faces(find_faces_in_box(frame, box, self._get_tracked_faces(index)), index)

    def _needs_full_search(self, index: int, nearest_index: int, thumbnail: np.ndarray) -> bool:
        face_count = len(self._get_tracked_faces(index))
        nearest_thumbnail = self._thumbnails[nearest_index]
        if face_count < len(self._get_tracked_faces(nearest_index)) or thumbnail.shape != nearest_thumbnail.shape:
            return True
        for face in self.untracked:
            if nearest_index in face.frame_indices and (len(face.frame_indices) == 1 or not face_count):
                return True
        return not face_count and is_scene_change(nearest_thumbnail, thumbnail)

    def _search_full_frame(self, index: int, frame: Frame, thumbnail: np.ndarray) -> None:
        self._thumbnails[index] = thumbnail
        faces, occluded_regions = find_faces_and_occlusions(frame)
        self._track_faces(faces, index)
        if self._largest_only:
            return
        face_regions = [face.compute_region() for face in self._get_tracked_faces(index) + faces]
        dim_regions = find_dim_faces(frame, thumbnail, face_regions + occluded_regions)
        for region in occluded_regions:
            self._add_untracked(region, ReasonCode.FACE_OCCLUDED, index)
        for region in dim_regions:
            self._add_untracked(region, ReasonCode.FACE_TOO_DARK, index)

    def _add_untracked(self, region: Region, reason: ReasonCode, index: int) -> None:
        face = next((other for other in self.untracked if is_same_position(region, other.region)), None)
        if face is None:
            face = UntrackedFace(region, reason)
            self.untracked.append(face)
        face.frame_indices.append(index)

    def _track_faces(self, faces: list[Face], index: int) -> None:
        """Start a track at the frame `index` for each of `faces` that no track covers there."""
        for face in faces:
            if self.is_done:
                return
            region = face.compute_region()
            covered_indices: set[int] = set()
            for track in self.tracks:
                if is_same_position(region, track.get_face(index).compute_region()):
                    covered_indices.update(track.frame_indices)
            if index in covered_indices:
                continue
            if len(self._get_tracked_faces(index)) >= MAX_FACES:
                self._add_untracked(region, ReasonCode.TOO_MANY_FACES, index)
                continue
            frames = [None if position in covered_indices else frame for position, frame in enumerate(self._frames)]
            self.tracks.append(track_face(face, index, frames))

    def is_tracked(self, face: UntrackedFace) -> bool:
        index = face.frame_indices[0]
        return any(is_same_position(face.region, track.get_face(index).compute_region()) for track in self.long_tracks)


def search_window(
    frames: Sequence[Frame | None], largest_only: bool = False
) -> tuple[list[Track], list[UntrackedFace]]:
    """Return the tracks in `frames` and the untracked faces. With `largest_only`, return only the first long track."""
    search = _WindowSearch(frames, largest_only)
    last_index = len(frames) - 1
    search.probe_frame(len(frames) // 2)
    for position in PROBE_POSITIONS:
        search.probe_frame(round(position * last_index))
    for position in EXTRA_PROBE_POSITIONS:
        if not search.is_stable:
            search.probe_frame(round(position * last_index))
    if largest_only:
        return search.long_tracks, []
    tracks = [
        track for track in search.tracks if len(track.faces) >= MIN_TRACK_LENGTH or is_long_track(track, len(frames))
    ]
    untracked = [face for face in search.untracked if len(face.frame_indices) > 1 and not search.is_tracked(face)]
    return tracks, untracked

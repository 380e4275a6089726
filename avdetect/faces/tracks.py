"""Face tracking through a window's frames, and stabilized square crops along a track."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from avdetect.faces.mesh import INNER_LIPS, Face, find_mesh
from avdetect.media.frame import Frame

# Template distances between consecutive frames, in levels of 255.
CUT_THRESHOLD = 14.0  # a larger distance is a cut, unless motion explains it
CERTAIN_CUT_THRESHOLD = 21.0


def _measure_template_distance(a: Face, b: Face) -> float:
    return float(np.abs(a.template - b.template).mean())


@dataclass
class Track:
    """One person's face in consecutive frames of a window, starting at `first_index`."""

    first_index: int
    faces: list[Face]

    @property
    def frame_indices(self) -> range:
        return range(self.first_index, self.first_index + len(self.faces))

    def clamp_index(self, index: int) -> int:
        return min(max(index, self.first_index), self.first_index + len(self.faces) - 1)

    def get_face(self, index: int) -> Face:
        """Return the face in the tracked frame that is nearest to the window's frame `index`."""
        return self.faces[self.clamp_index(index) - self.first_index]

    @property
    def size(self) -> float:
        return float(np.median([face.size for face in self.faces]))

    def measure_lip_motion(self) -> float:
        """Return the standard deviation of the gap between the lips, as a fraction of the face's size."""
        gaps = [np.linalg.norm(face.points[INNER_LIPS[0]] - face.points[INNER_LIPS[1]]) for face in self.faces]
        return float(np.std(gaps)) / self.size


def _is_cut(previous_frame: Frame, previous_face: Face, frame: Frame, face: Face) -> bool:
    distance = _measure_template_distance(previous_face, face)
    if not CUT_THRESHOLD < distance <= CERTAIN_CUT_THRESHOLD:
        return distance > CUT_THRESHOLD
    # Fast motion also changes the template, but not after each face is realigned by its landmarks.
    before = find_mesh(previous_frame, previous_face.compute_region())
    after = find_mesh(frame, face.compute_region())
    return before is None or after is None or _measure_template_distance(before, after) > CUT_THRESHOLD


def _track_forward(face: Face, frames: Sequence[Frame | None]) -> list[Face]:
    """Return `face`, which is in `frames[0]`, in each later frame until it is lost or the shot changes."""
    faces = []
    for previous_frame, frame in pairwise(frames):
        if frame is None or previous_frame is None:
            break
        if frame is not previous_frame:
            scale = frame.width / previous_frame.width  # a call or broadcast may change resolution
            next_face = find_mesh(frame, face.compute_region().scale_by(scale))
            if next_face is None or _is_cut(previous_frame, face, frame, next_face):
                break
            face = next_face
        faces.append(face)
    return faces


def track_face(face: Face, index: int, frames: Sequence[Frame | None]) -> Track:
    """Track `face` backward and forward from `frames[index]`, in which it was detected."""
    earlier_faces = _track_forward(face, frames[index::-1])
    later_faces = _track_forward(face, frames[index:])
    return Track(index - len(earlier_faces), [*earlier_faces[::-1], face, *later_faces])


class StabilizedCrop:
    """A square of `margin` times the face's size that moves along a linear fit to the path of `track`."""

    def __init__(self, track: Track, frames: Sequence[Frame | None], margin: float) -> None:
        self._track = track
        self._frames = [frame for frame in frames[track.first_index : track.first_index + len(track.faces)] if frame]
        middle_frame = self._frames[self._get_track_offset(len(frames) // 2)]
        # All coordinates are in the middle frame's pixels, in case the resolution changes.
        self._scales = np.array([frame.width / middle_frame.width for frame in self._frames])
        self._points = np.stack([face.points for face in track.faces]) / self._scales[:, None, None]
        low = self._points[..., :2].min(axis=1)
        high = self._points[..., :2].max(axis=1)
        bounds = np.array([middle_frame.width, middle_frame.height])
        self._side = min(margin * float(np.median((high - low).max(axis=1))), *bounds)
        design_matrix = np.vander(np.arange(len(low)), 2)
        centers = design_matrix @ np.linalg.lstsq(design_matrix, (low + high) / 2)[0]
        self._corners = np.clip(centers - self._side / 2, 0, bounds - self._side)
        # A face that was filmed sideways without a rotation tag is rotated upright.
        self._quarter_turns = track.get_face(len(frames) // 2).compute_region().quarter_turns

    def _get_track_offset(self, index: int) -> int:
        return self._track.clamp_index(index) - self._track.first_index

    def crop_frame(self, index: int, size: int) -> np.ndarray:
        """Return the uint8 RGB crop, `size` pixels square, of the tracked frame that is nearest to `index`."""
        offset = self._get_track_offset(index)
        frame = self._frames[offset]
        scale = self._scales[offset]
        side = max(min(round(self._side * scale), frame.width, frame.height), 1)
        corner = np.minimum(self._corners[offset] * scale, (frame.width - side, frame.height - side))
        left, top = corner.round().astype(int).tolist()
        return np.rot90(frame.crop_region(left, top, left + side, top + side, (size, size)), self._quarter_turns)

    def get_box(self, index: int) -> np.ndarray:
        """Return the crop's left, top, right and bottom in the tracked frame that is nearest to `index`."""
        offset = self._get_track_offset(index)
        return np.r_[self._corners[offset], self._corners[offset] + self._side] * self._scales[offset]

    def normalize_landmarks(self) -> np.ndarray:
        """Return the landmarks as [tracked frames, 468, 3], in coordinates in which the crop spans 0..1."""
        points = (self._points - np.pad(self._corners, ((0, 0), (0, 1)))[:, None]) / self._side
        for _ in range(self._quarter_turns % 4):
            points = np.stack([points[..., 1], 1 - points[..., 0], points[..., 2]], axis=-1)
        return points.astype(np.float32)

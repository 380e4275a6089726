"""Estimation of the horizontal stretch of a video that was resized to another aspect ratio, from its largest face."""

from collections.abc import Sequence

import numpy as np

from avdetect.faces.detect import CONFIDENT_LOGIT, compute_face_logit, find_faces
from avdetect.faces.mesh import Face, Region, find_mesh
from avdetect.faces.tracks import Track
from avdetect.media.frame import Frame

# The mean x, y and z of some landmarks of undistorted faces, in percent of the face's width.
MEAN_FACE = {
    10: (0, -65, -1),
    168: (0, -29, -7),
    1: (0, 3, -24),
    152: (0, 60, -1),
    54: (-44, -49, 21),
    284: (44, -49, 21),
    33: (-33, -24, 9),
    263: (33, -24, 9),
    234: (-50, -6, 47),
    454: (50, -6, 47),
    61: (-18, 27, 0),
    291: (18, 27, 0),
    172: (-39, 37, 31),
    397: (39, 37, 31),
}
# Results of `measure_proportions` that need no estimate. The mesh understates a squeeze far more than a stretch.
NORMAL_PROPORTIONS = (0.92, 1.3)
TRIAL_STRETCHES = (0.4, 2.5)  # the detectors tolerate a factor of about 1.8 around each
MIN_DISTORTION = 1.4  # a smaller factor is indistinguishable from the variation between faces
MAX_DISTORTION = 5.0
MAX_REFINEMENT_STEPS = 12
REFINEMENT_TOLERANCE = 0.02
REFINEMENT_GAIN = 1.3

_FIT_MEAN_FACE = np.linalg.pinv(np.array([(*point, 1) for point in MEAN_FACE.values()]))[:3]


def measure_proportions(face: Face) -> float:
    """Return the horizontal over the vertical scale of the projection of MEAN_FACE onto `face`: 1 in any pose."""
    projection = _FIT_MEAN_FACE @ face.points[list(MEAN_FACE), :2]
    horizontal_scale, vertical_scale = np.linalg.norm(projection, axis=0)
    return float(horizontal_scale / vertical_scale)


def _transfer_region(face: Face, source: Frame, target: Frame) -> Region:
    """Return the region in `target` of a `face` of `source`, which is the same frame at another size."""
    scale = (target.width / source.width, target.height / source.height, 1)
    return Face(face.points * scale, face.template).compute_region()


def _refine_stretch(frame: Frame, stretch: float, face: Face) -> float | None:
    """Adjust `stretch` until `face`, of the frame corrected by it, has the mean proportions.

    Returns None unless the distortion is large and the detector prefers the corrected face to the original one.
    """
    corrected = frame.correct_stretch(stretch)
    for _ in range(MAX_REFINEMENT_STEPS):
        proportions = measure_proportions(face)
        if abs(proportions - 1) < REFINEMENT_TOLERANCE:
            break
        stretch *= proportions**REFINEMENT_GAIN
        previous = corrected
        corrected = frame.correct_stretch(stretch)
        refined = find_mesh(corrected, _transfer_region(face, previous, corrected))
        if refined is None:
            return None
        face = refined
    if not MIN_DISTORTION <= max(stretch, 1 / stretch) <= MAX_DISTORTION:
        return None
    original_logit = compute_face_logit(frame, _transfer_region(face, corrected, frame))
    return stretch if compute_face_logit(corrected, face.compute_region()) > original_logit else None


def _is_undistorted(track: Track, frame: Frame, face: Face) -> bool:
    """Return whether `track`, which has `face` in `frame`, shows no sign of distortion."""
    proportions = np.median([measure_proportions(tracked) for tracked in track.faces])
    if face.compute_region().quarter_turns % 2:  # the face's width is vertical
        proportions = 1 / proportions
    if not NORMAL_PROPORTIONS[0] < proportions < NORMAL_PROPORTIONS[1]:
        return False
    # The mesh may fit normal proportions to a heavily squeezed face, but its detection logit is low.
    detection_logit = min(tracked.logit for tracked in track.faces)
    return detection_logit > CONFIDENT_LOGIT or compute_face_logit(frame, face.compute_region()) > CONFIDENT_LOGIT


def estimate_stretch(frames: Sequence[Frame | None], tracks: Sequence[Track]) -> float | None:
    """Return the stretch of a window's `frames`, or None if they are undistorted or show no face.

    `tracks` are the long tracks of the uncorrected frames. Nothing is searched if the largest is undistorted.
    """
    track = max(tracks, key=lambda track: track.size, default=None)
    index = track.clamp_index(len(frames) // 2) if track else len(frames) // 2
    frame = frames[index]
    if frame is None or (track and _is_undistorted(track, frame, track.get_face(index))):
        return None
    for trial in TRIAL_STRETCHES:
        faces = find_faces(frame.correct_stretch(trial))
        if faces and (stretch := _refine_stretch(frame, trial, faces[0])):
            return stretch
    return None

"""The baseline for HashFormer's preparation: the steps of MediaPipe's FaceMesh graph, on each full frame."""

import math
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from avdetect.faces import networks
from avdetect.faces.model_files import MESH, NEAR_DETECTOR

MAX_FACES = 5
LANDMARK_COUNT = 468
EYE_CORNER_INDICES = [33, 263]
DETECTOR_SIZE = 128
MESH_SIZE = 192
CROP_SIZE = 224
MESH_MARGIN = 1.5
CROP_MARGIN = 1.25
# The detector's anchor centers in its input pixels: 2 for each cell of a 16×16 grid, then 6 for each of an 8×8 grid.
ANCHORS = np.array(
    [
        ((column + 0.5) * DETECTOR_SIZE / cell_count, (row + 0.5) * DETECTOR_SIZE / cell_count)
        for cell_count, anchor_count in ((16, 2), (8, 6))
        for row, column, _ in np.ndindex(cell_count, cell_count, anchor_count)
    ]
)


class BaselineFaces(NamedTuple):
    """One row for each frame that has a face."""

    times: np.ndarray  # seconds, by the file's timestamps
    landmarks: np.ndarray  # [frames, 468, 2], in pixels
    crops: np.ndarray  # [frames, 224, 224, 3], uint8 RGB


class _Square(NamedTuple):
    center: np.ndarray
    side: float
    roll: float = 0.0  # radians

    def has_overlap(self, other: "_Square") -> bool:
        return math.dist(self.center, other.center) < max(self.side, other.side) / 3


def _run_network(name: str, image: np.ndarray, square: _Square, size: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the network's outputs on `square`, and the 2×3 transform from its input pixels to those of `image`."""
    cos = math.cos(square.roll)
    sin = math.sin(square.roll)
    linear = square.side / size * np.array([[cos, -sin], [sin, cos]])
    transform = np.column_stack([linear, square.center - linear @ (size / 2, size / 2)])
    border = cv2.BORDER_REPLICATE if name == MESH else cv2.BORDER_CONSTANT
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return networks.run_network(
        name, cv2.warpAffine(image, transform, (size, size), flags=flags, borderMode=border)
    ), transform


def _transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    return points @ transform[:, :2].T + transform[:, 2]


def _enclose_face(points: np.ndarray, eyes: np.ndarray) -> _Square:
    """Return the mesh network's input region: the bounds of `points` with a margin, rotated to level `eyes`."""
    low = points.min(axis=0)
    high = points.max(axis=0)
    dx, dy = eyes[1] - eyes[0]
    return _Square((low + high) / 2, MESH_MARGIN * (high - low).max(), math.atan2(dy, dx))


def _add_detections(image: np.ndarray, squares: list[_Square]) -> None:
    """Append to `squares` each detected face that overlaps none of them, up to `MAX_FACES`."""
    height, width = image.shape[:2]
    full_frame = _Square(np.array([width, height]) / 2, max(width, height))
    (boxes, logits), transform = _run_network(NEAR_DETECTOR, image, full_frame, DETECTOR_SIZE)
    for index in sorted(np.flatnonzero(logits[:, 0] > 0), key=lambda index: -logits[index, 0]):
        offset, size, *eyes = boxes[index, :8].reshape(4, 2)
        points = _transform_points(ANCHORS[index] + np.array([offset - size / 2, offset + size / 2, *eyes]), transform)
        square = _enclose_face(points[:2], points[2:])
        if len(squares) < MAX_FACES and not any(map(square.has_overlap, squares)):
            squares.append(square)


def _track_faces(image: np.ndarray, previous_faces: list[np.ndarray]) -> list[np.ndarray]:
    """Return each face's landmarks. As in MediaPipe, the detector runs while fewer than `MAX_FACES` are tracked."""
    squares = [_enclose_face(points, points[EYE_CORNER_INDICES]) for points in previous_faces]
    if len(squares) < MAX_FACES:
        _add_detections(image, squares)
    faces = []
    for square in squares:
        (coordinates, presence_logit), transform = _run_network(MESH, image, square, MESH_SIZE)
        if presence_logit.item() > 0:
            faces.append(_transform_points(coordinates.reshape(LANDMARK_COUNT, 3)[:, :2], transform))
    return faces


def crop_face(image: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return the square around `landmarks`, resized to `CROP_SIZE`."""
    low = landmarks.min(axis=0)
    high = landmarks.max(axis=0)
    bounds = np.array(image.shape[1::-1])
    side = round(min(CROP_MARGIN * (high - low).max(), *bounds))
    left, top = np.clip((low + high - side) / 2, 0, bounds - side).round().astype(int)
    interpolation = cv2.INTER_AREA if side > CROP_SIZE else cv2.INTER_LINEAR
    return cv2.resize(image[top : top + side, left : left + side], (CROP_SIZE, CROP_SIZE), interpolation=interpolation)


def prepare_baseline_faces(path: Path) -> BaselineFaces:
    """Decode every frame of `path` to RGB, track up to `MAX_FACES` faces in it, and crop the largest."""
    times = []
    landmarks = []
    crops = []
    faces: list[np.ndarray] = []
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for frame in container.decode(video=0):
            image = frame.to_ndarray(format="rgb24")
            faces = _track_faces(image, faces)
            if faces:
                largest = max(faces, key=lambda points: np.ptp(points, axis=0).max())
                times.append(frame.time)
                landmarks.append(largest)
                crops.append(crop_face(image, largest))
    return BaselineFaces(
        np.array(times),
        np.array(landmarks, np.float32).reshape(-1, LANDMARK_COUNT, 2),
        np.array(crops, np.uint8).reshape(-1, CROP_SIZE, CROP_SIZE, 3),
    )

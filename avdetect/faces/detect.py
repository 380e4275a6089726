"""Face detection in one frame, with a short-range detector and a full-range detector that also runs on tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from avdetect.faces import networks
from avdetect.faces.mesh import REGION_MARGIN, Face, Region, find_mesh
from avdetect.faces.model_files import FAR_DETECTOR, NEAR_DETECTOR
from avdetect.media.frame import Frame, resize_image

MIN_FACE_SIZE = 16  # pixels
TILE_SCALE_FACTOR = 2.5  # between consecutive tile sizes
MIN_TILE_SIZE = 280  # pixels; at this size the far detector finds faces of 24 pixels
FIRST_PASS_TILE_SIZE = 512  # pixels; the first pass over a large frame uses no smaller tiles
TILE_OVERLAP = 0.2
MIN_RELIABLE_FACE_FRACTION = 1 / 7  # of a tile; the far detector misses some smaller faces
UPRIGHT_LOGIT = 2.6  # the near detector stays below this on a rotated face
ROTATION_LOGIT_MARGIN = 0.3  # by which a rotated image must outscore the upright one
CONFIDENT_LOGIT = 1.3  # above this, a detection is reported even if the mesh rejects it
DARK_LEVEL = 56  # of 255
MIN_DARK_FRACTION = 0.25  # of a frame's pixels, for it to be searched again after brightening
MIN_DARK_RANGE = 6  # levels among the dark pixels
BRIGHTENED_SIZE = 384  # pixels on the longer side

Detection = tuple[float, Region]  # the logit comes first


def _create_anchors(*grids: tuple[int, int]) -> np.ndarray:
    """Return the anchor centers within 0..1, for `grids` of (cells per side, anchors per cell)."""
    centers = []
    for side, anchor_count in grids:
        cells = np.mgrid[:side, :side][::-1].reshape(2, -1).T
        centers.append((cells.repeat(anchor_count, axis=0) + 0.5) / side)
    return np.concatenate(centers)


@dataclass(frozen=True)
class _Detector:
    network_name: str
    input_size: int
    anchors: np.ndarray
    min_logit: float

    def detect_faces(self, image: np.ndarray, left: float, top: float, scale: float) -> Iterator[Detection]:
        """Yield detections in frame coordinates, for an `image` no larger than `input_size`.

        The image starts at (`left`, `top`) in the frame, and each of its pixels spans `scale` frame pixels.
        """
        height, width = image.shape[:2]
        pad_x = (self.input_size - width) // 2
        pad_y = (self.input_size - height) // 2
        canvas = np.zeros((self.input_size, self.input_size, 3), np.uint8)
        canvas[pad_y : pad_y + height, pad_x : pad_x + width] = image
        boxes, logits = networks.run_network(self.network_name, canvas)
        for index in np.flatnonzero(logits[:, 0] > self.min_logit):
            dx, dy, box_width, box_height, eye_x, eye_y, other_eye_x, other_eye_y = boxes[index, :8].tolist()
            center = (self.anchors[index] * self.input_size + (dx - pad_x, dy - pad_y)) * scale + (left, top)
            side = max(box_width, box_height) * scale * REGION_MARGIN
            roll = math.atan2(other_eye_y - eye_y, other_eye_x - eye_x)
            yield float(logits[index, 0]), Region(center[0], center[1], side, roll)


_NEAR = _Detector(NEAR_DETECTOR, 128, _create_anchors((16, 2), (8, 6)), 0.0)
_FAR = _Detector(FAR_DETECTOR, 192, _create_anchors((48, 1)), 0.4)


def _compute_tile_starts(length: int, tile_size: int) -> list[int]:
    last_start = max(length - tile_size, 0)
    tile_count = math.ceil(last_start / (tile_size * (1 - TILE_OVERLAP))) + 1
    return np.linspace(0, last_start, tile_count).round().astype(int).tolist()


def _compute_scaled_size(frame: Frame, scale: float) -> tuple[int, int]:
    return max(round(frame.width / scale), 1), max(round(frame.height / scale), 1)


def _detect_on_tiles(frame: Frame, tile_sizes: list[float]) -> tuple[list[Detection], np.ndarray]:
    """Return the far detector's results at descending `tile_sizes`, and the smallest copy of `frame` that it used."""
    detections: list[Detection] = []
    side = _FAR.input_size
    image = frame.rgb(_compute_scaled_size(frame, tile_sizes[-1] / side))
    for tile_size in reversed(tile_sizes):
        scale = tile_size / side
        image = resize_image(image, _compute_scaled_size(frame, scale))
        for top in _compute_tile_starts(image.shape[0], side):
            for left in _compute_tile_starts(image.shape[1], side):
                tile = image[top : top + side, left : left + side]
                detections += _FAR.detect_faces(tile, left * scale, top * scale, scale)
    return detections, image


def _detect_on_full_frame(
    detector: _Detector, frame: Frame, image: np.ndarray, quarter_turns: int = 0
) -> list[Detection]:
    """Run `detector` on `image`, a resized copy of `frame`, after `quarter_turns` counterclockwise rotations."""
    scale = max(frame.width, frame.height) / detector.input_size
    rotated = np.rot90(resize_image(image, _compute_scaled_size(frame, scale)), quarter_turns)
    frame_center = complex(frame.width, frame.height) / 2
    rotated_center = complex(*rotated.shape[1::-1]) * scale / 2
    detections = []
    for logit, region in detector.detect_faces(rotated, 0, 0, scale):
        position = complex(region.x, region.y)
        if quarter_turns:
            position = (position - rotated_center) * 1j**quarter_turns + frame_center
        roll = region.roll + quarter_turns * math.pi / 2
        detections.append((logit, Region(position.real, position.imag, region.side, roll)))
    return detections


def is_same_position(a: Region, b: Region) -> bool:
    return math.hypot(a.x - b.x, a.y - b.y) < 0.3 * max(a.side, b.side)


def _is_overlapping(a: Region, b: Region) -> bool:
    return math.hypot(a.x - b.x, a.y - b.y) < 0.5 * max(a.side, b.side)


def _get_max_logit(detections: list[Detection]) -> float:
    return max((logit for logit, _ in detections), default=0.0)


def _sort_detections(detections: list[Detection]) -> list[Detection]:
    return sorted(detections, key=lambda detection: -detection[0])


def _detect_rotated_faces(
    frame: Frame, image: np.ndarray, upright_near: list[Detection], upright_far: list[Detection]
) -> list[Detection]:
    """Return the detections of a `frame` that is sideways or upside down without a rotation tag, or else none.

    The mesh would accept such a face as upright, with every landmark misplaced.
    """
    if _get_max_logit(upright_near) > UPRIGHT_LOGIT:
        return []
    near = [upright_near, *(_detect_on_full_frame(_NEAR, frame, image, turns) for turns in (1, 2, 3))]
    if upright_near and max(near, key=_get_max_logit) is upright_near:
        return []
    far = [upright_far, *(_detect_on_full_frame(_FAR, frame, image, turns) for turns in (1, 2, 3))]
    scores = [_get_max_logit(near[turns]) + _get_max_logit(far[turns]) for turns in range(4)]
    best_turns = int(np.argmax(scores))
    if scores[best_turns] > scores[0] + ROTATION_LOGIT_MARGIN:
        return near[best_turns] + far[best_turns]
    return []


def _confirm_detections(frame: Frame, detections: list[Detection], known_faces: list[Face]) -> list[Face]:
    """Return the faces of the `detections` that the mesh accepts, excluding `known_faces`."""
    faces: list[Face] = []
    occupied = [face.compute_region() for face in known_faces]
    for logit, region in _sort_detections(detections):
        if any(is_same_position(region, other) for other in occupied):
            continue
        # A second pass, aligned by the first one's landmarks, removes most of the dependence on the detector.
        initial_face = find_mesh(frame, region)
        face = initial_face and find_mesh(frame, initial_face.compute_region())
        if face is None or face.size < MIN_FACE_SIZE:
            continue
        face_region = face.compute_region()
        if not any(is_same_position(face_region, other) for other in occupied):
            face.logit = logit
            faces.append(face)
            occupied.append(face_region)
    return faces


def _search_frame(frame: Frame) -> tuple[list[Face], list[Detection]]:
    """Return the faces of `frame`, largest first, and the raw detections.

    The finest tiles are searched only if the first pass finds no face, or a small one.
    """
    tile_sizes = [float(max(frame.width, frame.height))]
    min_first_pass_size = max(min(tile_sizes[0] / TILE_SCALE_FACTOR, FIRST_PASS_TILE_SIZE), MIN_TILE_SIZE)
    while tile_sizes[-1] > 2 * MIN_TILE_SIZE:
        tile_sizes.append(max(tile_sizes[-1] / TILE_SCALE_FACTOR, min_first_pass_size))
    far, image = _detect_on_tiles(frame, tile_sizes)
    near = _detect_on_full_frame(_NEAR, frame, image)
    faces = _confirm_detections(frame, _detect_rotated_faces(frame, image, near, far), [])
    faces += _confirm_detections(frame, far + near, faces)
    min_face_size = min((face.size for face in faces), default=0)
    if tile_sizes[-1] > 1.2 * MIN_TILE_SIZE and min_face_size < MIN_RELIABLE_FACE_FRACTION * tile_sizes[-1]:
        fine, _ = _detect_on_tiles(frame, [MIN_TILE_SIZE])
        faces += _confirm_detections(frame, fine, faces)
        far += fine
    return sorted(faces, key=lambda face: -face.size), far + near


def find_faces(frame: Frame) -> list[Face]:
    """Return every face in `frame` that the mesh accepts, largest first."""
    faces, _ = _search_frame(frame)
    return faces


def _select_confident_regions(detections: list[Detection], known_regions: list[Region]) -> list[Region]:
    regions: list[Region] = []
    for logit, region in _sort_detections(detections):
        if logit > CONFIDENT_LOGIT and not any(_is_overlapping(region, other) for other in known_regions + regions):
            regions.append(region)
    return regions


def find_faces_and_occlusions(frame: Frame) -> tuple[list[Face], list[Region]]:
    """Return the faces of `frame`, and the confident detections that the mesh rejects, as under a caption or a mask."""
    faces, detections = _search_frame(frame)
    return faces, _select_confident_regions(detections, [face.compute_region() for face in faces])


def find_faces_in_box(frame: Frame, box: tuple[int, int, int, int], known_faces: list[Face]) -> list[Face]:
    """Return the faces inside `box` (left, top, right, bottom), excluding `known_faces`."""
    left, top, right, bottom = box
    scale = max(right - left, bottom - top) / _FAR.input_size
    size = (max(round((right - left) / scale), 1), max(round((bottom - top) / scale), 1))
    detections = _FAR.detect_faces(frame.crop_region(*box, size), left, top, scale)
    return _confirm_detections(frame, list(detections), known_faces)


def compute_face_logit(frame: Frame, region: Region) -> float:
    """Return the near detector's highest logit around `region`, or 0 if it detects nothing."""
    left, top = np.clip((region.x - region.side, region.y - region.side), 0, (frame.width - 1, frame.height - 1))
    right, bottom = np.clip((region.x + region.side, region.y + region.side), 1, (frame.width, frame.height))
    scale = 2 * region.side / _NEAR.input_size
    size = (max(int((right - left) / scale), 1), max(int((bottom - top) / scale), 1))
    image = frame.crop_region(int(left), int(top), math.ceil(right), math.ceil(bottom), size)
    return _get_max_logit(list(_NEAR.detect_faces(np.rot90(image, region.quarter_turns), left, top, scale)))


def find_dim_faces(frame: Frame, thumbnail: np.ndarray, known_regions: list[Region]) -> list[Region]:
    """Return the faces that appear once the dark levels of `frame` are brightened. `thumbnail` is a gray copy of it."""
    dark_pixels = thumbnail[thumbnail < DARK_LEVEL]
    if dark_pixels.size < MIN_DARK_FRACTION * thumbnail.size:
        return []
    low, high = np.percentile(dark_pixels, (1, 99))
    if high - low < MIN_DARK_RANGE:
        return []
    image = frame.rgb(_compute_scaled_size(frame, max(frame.width, frame.height) / BRIGHTENED_SIZE))
    brightened = cv2.LUT(image, np.interp(range(256), (low, high), (0, 255)).astype(np.uint8))
    detections = _detect_on_full_frame(_FAR, frame, brightened)
    if not known_regions:
        detections += _detect_on_full_frame(_NEAR, frame, brightened)
    return _select_confident_regions(detections, known_regions)

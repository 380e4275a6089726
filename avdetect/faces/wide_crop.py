"""SHIELD-V's crop: a 16:9 rectangle of constant size that follows the largest face through letterboxed frames.

The face comes from OpenCV's Haar cascade, with the settings that SHIELD-V was trained with.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import cv2
import numpy as np
from PIL import Image

from avdetect.faces.detect import find_faces
from avdetect.faces.mesh import Face
from avdetect.faces.motion import create_gray_thumbnail, crop_face_patch
from avdetect.media.frame import Frame, resize_image

CASCADE_FILE = "haarcascade_frontalface_default.xml"
CASCADE_SCALE_FACTOR = 1.05
CASCADE_MIN_NEIGHBORS = 4
CASCADE_MIN_SIZE = (15, 15)

# The size of the cascade's input and of the output crop. A Rectangle is in these coordinates unless stated otherwise.
WIDTH = 320
HEIGHT = 180
SIZE = (WIDTH, HEIGHT)
CANVAS_SCALE = 4  # the crop is taken from a canvas this many times larger
CANVAS_SIZE = (CANVAS_SCALE * WIDTH, CANVAS_SCALE * HEIGHT)
CROP_MARGIN = 1.6
MIN_CROP_HEIGHT = 80

Rectangle = tuple[int, int, int, int]  # left, top, width, height

_idle_cascades: SimpleQueue[Any] = SimpleQueue()  # a cascade is slow to load and not thread-safe


def load_cascade() -> Any:
    return cv2.CascadeClassifier(str(Path(cv2.__file__).parent / "data" / CASCADE_FILE))


def select_largest_rectangle(detections: Any) -> Rectangle | None:
    """Return the largest of `detections`. Ties are broken by position, because OpenCV's order varies between runs."""
    rectangles = ((int(left), int(top), int(width), int(height)) for left, top, width, height in detections)
    return max(rectangles, key=lambda rectangle: (rectangle[2] * rectangle[3], rectangle), default=None)


def detect_largest_face(gray: np.ndarray) -> Rectangle | None:
    try:
        cascade = _idle_cascades.get_nowait()
    except Empty:
        cascade = load_cascade()
    detections = cascade.detectMultiScale(gray, CASCADE_SCALE_FACTOR, CASCADE_MIN_NEIGHBORS, minSize=CASCADE_MIN_SIZE)
    _idle_cascades.put(cascade)
    return select_largest_rectangle(detections)


def _fit_letterbox(size: tuple[int, int], bounds: tuple[int, int]) -> Rectangle:
    """Return the rectangle that an image of `size` occupies when it is scaled and centered within `bounds`."""
    scale = min(bounds[0] / size[0], bounds[1] / size[1])
    width, height = (max(round(side * scale), 1) for side in size)
    return (bounds[0] - width) // 2, (bounds[1] - height) // 2, width, height


def _pad_letterbox(pixels: np.ndarray, placement: Rectangle, bounds: tuple[int, int]) -> np.ndarray:
    left, top, width, height = placement
    if (width, height) == bounds:
        return pixels
    bottom = bounds[1] - height - top
    right = bounds[0] - width - left
    return cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_CONSTANT)


class SampledFrame:
    """The pixels of `frame`, no larger than the canvas, and its largest face if it is an `anchor`."""

    def __init__(self, frame: Frame, anchor: bool) -> None:
        rgb = frame.rgb()
        self._size = (frame.width, frame.height)
        self.face = self._detect_face(rgb) if anchor else None
        self._placement = _fit_letterbox(self._size, CANVAS_SIZE)
        self._rgb = resize_image(rgb, self._placement[2:]) if frame.width > self._placement[2] else rgb
        self._cached_crop: tuple[Rectangle, np.ndarray] | None = None

    def _detect_face(self, rgb: np.ndarray) -> Rectangle | None:
        placement = _fit_letterbox(self._size, SIZE)
        resized = np.asarray(Image.fromarray(rgb).resize(placement[2:], Image.Resampling.BILINEAR))
        return detect_largest_face(cv2.cvtColor(_pad_letterbox(resized, placement, SIZE), cv2.COLOR_RGB2GRAY))

    def crop_rectangle(self, rectangle: Rectangle) -> np.ndarray:
        cached_crop = self._cached_crop
        if cached_crop is not None and cached_crop[0] == rectangle:
            return cached_crop[1]
        canvas = _pad_letterbox(resize_image(self._rgb, self._placement[2:]), self._placement, CANVAS_SIZE)
        left, top, width, height = (CANVAS_SCALE * value for value in rectangle)
        pixels = cv2.resize(canvas[top : top + height, left : left + width], SIZE, interpolation=cv2.INTER_AREA)
        self._cached_crop = (rectangle, pixels)
        return pixels

    @property
    def width(self) -> int:
        return self._size[0]

    @cached_property
    def mesh_faces(self) -> list[Face]:
        """Every face, in source pixels. The cascade has too many false positives to count people."""
        scale = self.width / self._rgb.shape[1]
        return [replace(face, points=face.points * scale) for face in find_faces(Frame.from_rgb(0, self._rgb))]

    def create_thumbnail(self) -> np.ndarray:
        return create_gray_thumbnail(Frame.from_rgb(0, self._rgb))

    def crop_patch(self, box: Sequence[float]) -> np.ndarray:
        """Return the patch that `is_static_face` compares, for a `box` in source pixels."""
        return crop_face_patch(Frame.from_rgb(0, self._rgb), np.array(box) * self._rgb.shape[1] / self.width)

    def find_secondary_faces(self, primary_face: Rectangle, crop: Rectangle) -> list[Face]:
        """Return `mesh_faces` without the classified one: the face inside `crop` that is nearest to `primary_face`."""
        left, top, right, bottom = self.convert_to_box(crop)
        center = np.reshape(self.convert_to_box(primary_face), (2, 2)).mean(axis=0)

        def measure_offset(face: Face) -> float:
            region = face.compute_region()
            if not (left <= region.x <= right and top <= region.y <= bottom):
                return math.inf
            return math.dist((region.x, region.y), center)

        faces = sorted(self.mesh_faces, key=measure_offset)
        return faces[1:] if faces and measure_offset(faces[0]) < math.inf else faces

    def convert_to_box(self, rectangle: Rectangle) -> tuple[float, float, float, float]:
        """Return the left, top, right and bottom of `rectangle` in source pixels."""
        placement = np.array(_fit_letterbox(self._size, SIZE))
        corners = np.array([rectangle[:2], np.add(rectangle[:2], rectangle[2:])])
        fractions = (corners - placement[:2]) / placement[2:]
        left, top, right, bottom = (fractions.clip(0, 1) * self._size).round(1).ravel().tolist()
        return left, top, right, bottom


def interpolate_crops(faces: dict[int, Rectangle], frame_count: int) -> Sequence[Rectangle]:
    """Return a crop for each of `frame_count` frames, given `faces` by ascending frame index."""
    rectangles = np.array(list(faces.values()))
    height = min(max(round(CROP_MARGIN * float(np.median(rectangles[:, 3]))), MIN_CROP_HEIGHT), HEIGHT)
    width = min(WIDTH, round(16 * height / 9))
    centers = rectangles[:, :2] + rectangles[:, 2:] / 2
    x = np.interp(range(frame_count), list(faces), centers[:, 0])
    y = np.interp(range(frame_count), list(faces), centers[:, 1])
    lefts = np.rint(x - width / 2).clip(0, WIDTH - width)
    tops = np.rint(y - height / 2).clip(0, HEIGHT - height)
    return [(int(left), int(top), width, height) for left, top in zip(lefts, tops, strict=True)]

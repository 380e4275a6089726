"""An upright video frame with square pixels, which converts only the requested region to RGB."""

from copy import copy
from fractions import Fraction
from typing import Any

import av
import cv2
import numpy as np

from avdetect.media.color import ColorEncoding, convert_to_display, decode_matrix

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue
_PLANAR_420_DTYPES: dict[str, Any] = {"yuv420p": np.uint8, "yuvj420p": np.uint8, "yuv420p10le": np.uint16}

Orientation = tuple[bool, bool, bool]  # in order of application: transpose, flip horizontally, flip vertically


def _get_orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
    if abs(b) > abs(a):
        return True, c < 0, b < 0
    return False, a < 0, d < 0


def _crop_planes(frame: av.VideoFrame, left: int, top: int, right: int, bottom: int) -> av.VideoFrame:
    """Return a rectangle, with even coordinates, of a planar 4:2:0 `frame`."""
    cropped = av.VideoFrame(right - left, bottom - top, frame.format.name)
    cropped.colorspace = frame.colorspace
    cropped.color_range = frame.color_range
    dtype = _PLANAR_420_DTYPES[frame.format.name]
    planes: Any = zip(frame.planes, cropped.planes, (1, 2, 2), strict=True)
    for source, target, step in planes:
        source_pixels = np.frombuffer(source, dtype).reshape(source.height, -1)
        target_pixels = np.frombuffer(target, dtype).reshape(target.height, -1)
        target_pixels[:, : target.width] = source_pixels[top // step : bottom // step, left // step : right // step]
    return cropped


def _scale_interval(start: int, end: int, length: int, decoded_length: int) -> tuple[int, int]:
    """Map an interval on an axis of `length` pixels to a non-empty one on an axis of `decoded_length`."""
    scale = decoded_length / length
    start = min(round(start * scale), decoded_length - 1)
    return start, max(round(end * scale), start + 1)


class Frame:
    """A decoded frame. `width`, `height` and all coordinates refer to the image as a player displays it."""

    def __init__(
        self,
        time: float,
        decoded: av.VideoFrame,
        pixel_aspect: Fraction | float = 1,
        orientation: Orientation | None = None,
    ) -> None:
        self.time = time
        self.orientation = orientation or _get_orientation(decoded)
        self._decoded = decoded
        self._color = ColorEncoding.from_frame(decoded)
        size = (max(round(decoded.width * pixel_aspect), 1), decoded.height)
        self.width, self.height = size[::-1] if self.orientation[0] else size

    @classmethod
    def from_rgb(cls, time: float, rgb: np.ndarray) -> "Frame":
        return cls(time, av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24"))

    def force_bt601(self) -> "Frame":
        """Return a copy that converts by the BT.601 matrix regardless of its tag. HDR frames are unaffected."""
        frame = copy(self)
        frame._color = self._color.force_bt601()
        return frame

    def correct_stretch(self, stretch: float) -> "Frame":
        """Return a copy with a horizontal `stretch` undone. A `stretch` below 1 is a squeeze.

        The elongated axis shrinks, so that sizes in the result do not overstate the resolution.
        """
        frame = copy(self)
        frame.width = max(round(self.width / max(stretch, 1)), 1)
        frame.height = max(round(self.height * min(stretch, 1)), 1)
        return frame

    def rgb(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return the full image as uint8 RGB, resized to `size` (width, height) if given."""
        return self.crop_region(0, 0, self.width, self.height, size)

    def crop_region(
        self, left: int, top: int, right: int, bottom: int, size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """Return a rectangle inside the image as uint8 RGB, resized to `size` (width, height) if given."""
        transpose, flip_x, flip_y = self.orientation
        size = size or (right - left, bottom - top)
        x_axis = (self.width - right, self.width - left, self.width) if flip_x else (left, right, self.width)
        y_axis = (self.height - bottom, self.height - top, self.height) if flip_y else (top, bottom, self.height)
        left, right = _scale_interval(*(y_axis if transpose else x_axis), self._decoded.width)
        top, bottom = _scale_interval(*(x_axis if transpose else y_axis), self._decoded.height)
        pixels = self._decode_region(left, top, right, bottom)
        pixels = _resize_by_halving(pixels, size[::-1] if transpose else size)
        pixels = convert_to_display(pixels, self._color)
        if transpose:
            pixels = cv2.transpose(pixels)
        if flip_x or flip_y:
            pixels = cv2.flip(pixels, -1 if flip_x and flip_y else int(flip_x))
        return pixels

    def _decode_region(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """Return the non-linear RGB of a rectangle, in the coordinates of the decoded frame."""
        frame = self._decoded
        x_offset = 0
        y_offset = 0
        is_small = 2 * (right - left) * (bottom - top) < frame.width * frame.height
        if is_small and frame.format.name in _PLANAR_420_DTYPES and frame.width % 2 == frame.height % 2 == 0:
            x_offset = left & ~1
            y_offset = top & ~1
            frame = _crop_planes(frame, x_offset, y_offset, right + right % 2, bottom + bottom % 2)
        pixels = decode_matrix(frame, self._color)
        return pixels[top - y_offset : bottom - y_offset, left - x_offset : right - x_offset]


def _resize_by_halving(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Approximate `resize_image`. OpenCV's area interpolation is several times faster for a factor of exactly 2."""
    height, width = pixels.shape[:2]
    double_size = (2 * size[0], 2 * size[1])
    if width > 4 * size[0] and height > 4 * size[1]:
        pixels = _resize_by_halving(pixels, double_size)
    elif width > 2 * size[0] and height > 2 * size[1]:
        pixels = cv2.resize(pixels, double_size, interpolation=cv2.INTER_LINEAR)
    return resize_image(pixels, size)


def resize_image(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `pixels` to `size` (width, height), with area interpolation to shrink and linear to enlarge."""
    if pixels.shape[1::-1] == size:
        return pixels
    is_shrinking = size[0] * size[1] < pixels.shape[0] * pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR)

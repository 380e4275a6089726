"""Face crops and other images as data URLs, so that a page needs no other file."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from tempfile import gettempdir
from typing import IO

import numpy as np
from PIL import Image

from avdetect.recipes.base import Box, Window
from avdetect.utils.files import name_write_errors

JPEG_QUALITY = 85
MAX_OPACITY = 0.7  # of a forgery map, so that the face shows through


def encode_image(rgb: np.ndarray, lossless: bool = False, quality: int = 90) -> bytes:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "PNG" if lossless else "JPEG", quality=quality, compress_level=1)
    return file.getvalue()


def build_data_url(content: bytes, image_format: str = "jpeg") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def build_image_url(rgb: np.ndarray) -> str:
    return build_data_url(encode_image(rgb, quality=JPEG_QUALITY))


def build_heatmap_url(probabilities: list[list[float]], score: float) -> str:
    """Color `probabilities` from transparent through yellow to red.

    They are multiplied by the window's `score`, so the heatmap of a face with a low score is transparent.
    """
    intensity = score * np.array(probabilities).clip(0, 1)
    red = np.ones_like(intensity)
    green = 0.9 - 0.8 * intensity
    blue = np.zeros_like(intensity)
    rgba = np.stack([red, green, blue, MAX_OPACITY * intensity], axis=-1)
    return build_data_url(encode_image((255 * rgba).astype(np.uint8), lossless=True), "png")


class FaceCrops:
    """Collects each face's boxes and crops during scoring, so that the file is decoded only once.

    Pass `add_window` to `Detector.score` as `on_window`. Crops are written to `spool`, as a long video has thousands.
    """

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        # By face ID and window start: the offset and length of a JPEG in the spool.
        self._byte_ranges: dict[int, dict[float, tuple[int, int]]] = defaultdict(dict)
        # By face ID: each window's start, end and box.
        self.boxes: dict[int, list[tuple[float, float, Box]]] = defaultdict(list)

    def add_window(self, window: Window) -> None:
        if window.face is None:
            return
        if window.box:
            self.boxes[window.face].append((window.start, window.end, window.box))
        crops = window.inputs.get("video")
        if crops is not None and crops.dtype == np.uint8 and crops.shape[3:] == (3,):  # a recipe may give other arrays
            jpeg = encode_image(crops[len(crops) // 2], quality=JPEG_QUALITY)
            offset = self._spool.seek(0, io.SEEK_END)
            self._byte_ranges[window.face][window.start] = (offset, len(jpeg))
            with name_write_errors(Path(gettempdir())):
                self._spool.write(jpeg)
                self._spool.flush()

    def read_url(self, face_id: int, start: float | None = None) -> str | None:
        """Return the middle crop of the face's window that begins at `start`, by default of its middle window."""
        byte_ranges = self._byte_ranges[face_id]
        if not byte_ranges:
            return None
        if start is None:
            start = list(byte_ranges)[len(byte_ranges) // 2]
        offset, length = byte_ranges[start]
        self._spool.seek(offset)
        return build_data_url(self._spool.read(length))

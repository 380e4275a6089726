"""Motion between frames: whether a video moves, where a face may have appeared, and whether a face is a photograph.

A photograph is planar, so a homography explains all of its change between frames.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np

from avdetect.faces.mesh import Region
from avdetect.media.frame import Frame

THUMBNAIL_SIZE = 160  # pixels on the longer side
CHANGE_THRESHOLD = 20  # levels of 255
MIN_CHANGED_PIXELS = 4  # of a thumbnail
SCENE_CHANGE_FRACTION = 0.15  # of a thumbnail's pixels
MIN_BOX_SIZE = 160  # frame pixels on each side of a box that is searched for faces
BOX_MARGIN = 1.4
MOTION_CONTRAST = 1 / 3  # the fraction of an image's standard deviation by which a moving pixel changes
MOTION_LEVELS = (4, 16)  # the bounds of that change; the lower one exceeds a codec's flicker in flat areas

PATCH_SIZE = 64  # pixels of a face patch, including its border
PATCH_BORDER = 8
MAX_STATIC_RESIDUAL = 0.12  # the largest local change of a photograph beyond noise, relative to the face's contrast
NOISE_FACTOR = 2.0  # the multiple of the median change that counts as noise
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)

PixelBox = tuple[int, int, int, int]  # left, top, right, bottom


def create_gray_thumbnail(frame: Frame) -> np.ndarray:
    scale = THUMBNAIL_SIZE / max(frame.width, frame.height)
    size = (max(round(frame.width * scale), 1), max(round(frame.height * scale), 1))
    return cv2.cvtColor(frame.rgb(size), cv2.COLOR_RGB2GRAY)


def is_scene_change(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether much of the thumbnail `after` differs from `before`, relative to their contrast."""
    if before.shape != after.shape:
        return True
    threshold = np.clip(max(before.std(), after.std()), 3, 2 * CHANGE_THRESHOLD)
    return bool(np.mean(cv2.absdiff(before, after) > threshold) > SCENE_CHANGE_FRACTION)


def has_motion(thumbnails: Sequence[np.ndarray]) -> bool:
    """Return whether any of `thumbnails` differs from the first by more than coding noise."""
    for thumbnail in thumbnails[1:]:
        if thumbnail.shape != thumbnails[0].shape:
            return True
        threshold = np.clip(MOTION_CONTRAST * thumbnail.std(), *MOTION_LEVELS)
        if np.count_nonzero(cv2.absdiff(thumbnail, thumbnails[0]) > threshold) >= MIN_CHANGED_PIXELS:
            return True
    return False


def find_changed_boxes(frame: Frame, before: np.ndarray, after: np.ndarray, faces: list[Region]) -> list[PixelBox]:
    """Return boxes of `frame` around the changes between the thumbnails `before` and `after`, largest change first.

    Changes on the known `faces`, and small ones on the bodies below them, are ignored.
    """
    scale = max(frame.width, frame.height) / THUMBNAIL_SIZE
    change_mask = (cv2.absdiff(before, after) > CHANGE_THRESHOLD).astype(np.uint8)
    heads = [face.scale_by(1 / scale) for face in faces]
    for head in heads:
        cv2.circle(change_mask, (round(head.x), round(head.y)), round(0.75 * head.side), 0, cv2.FILLED)
    closed_mask = cv2.morphologyEx(change_mask, cv2.MORPH_CLOSE, np.ones((5, 5)))
    _, _, stats, centroids = cv2.connectedComponentsWithStats(closed_mask)
    boxes = []
    for label in np.argsort(-stats[1:, cv2.CC_STAT_AREA]) + 1:
        left, top, width, height, area = stats[label]
        x, y = centroids[label]
        is_body = any(y > head.y and abs(x - head.x) < 1.2 * head.side and area < head.side**2 / 8 for head in heads)
        if area >= MIN_CHANGED_PIXELS and not is_body:
            half_size = max(BOX_MARGIN * scale * max(width, height), MIN_BOX_SIZE) / 2
            box = scale * np.array([left + width / 2, top + height / 2] * 2) + half_size * np.array([-1, -1, 1, 1])
            boxes.append(tuple(box.clip(0, [frame.width, frame.height] * 2).astype(int).tolist()))
    return boxes


def crop_face_patch(frame: Frame, box: np.ndarray) -> np.ndarray:
    """Return a blurred gray patch of `box` and its border. Pixels outside `frame` are NaN."""
    center = (box[:2] + box[2:]) / 2
    extent = (box[2:] - box[:2]) * PATCH_SIZE / (PATCH_SIZE - 2 * PATCH_BORDER)
    corner = center - extent / 2
    bounds = np.array([frame.width, frame.height])
    low = np.clip(corner, 0, bounds - 1).astype(int)
    high = np.clip(corner + extent, low + 1, bounds).astype(int)
    side = 2 * PATCH_SIZE
    x, y = np.clip((low - corner) / extent * side, 0, side - 1).astype(int).tolist()
    width, height = np.clip(np.round((high - low) / extent * side), 1, (side - x, side - y)).astype(int).tolist()
    left, top = low.tolist()
    right, bottom = high.tolist()
    pixels = frame.crop_region(left, top, right, bottom, (width, height))
    canvas = np.full((side, side), np.nan, np.float32)
    canvas[y : y + height, x : x + width] = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.GaussianBlur(cv2.resize(canvas, (PATCH_SIZE, PATCH_SIZE), interpolation=cv2.INTER_AREA), (5, 5), 0.95)


def _standardize_patch(patch: np.ndarray) -> np.ndarray:
    return (patch - patch.mean()) / (patch.std() + 1e-3)


def _measure_residual(reference: np.ndarray, patch: np.ndarray) -> float:
    """Return the largest local change from `reference` to `patch` that viewpoint, exposure and noise do not explain."""
    valid_mask = np.isfinite(reference + patch)
    rows = np.flatnonzero(valid_mask.any(axis=1))
    columns = np.flatnonzero(valid_mask.any(axis=0))
    if min(len(rows), len(columns)) < PATCH_SIZE // 2:
        return np.inf
    valid_patch = patch[np.ix_(rows, columns)]
    top = max(int(rows[0]) + 2, PATCH_BORDER)
    left = max(int(columns[0]) + 2, PATCH_BORDER)
    bottom = min(rows[-1] - 1, PATCH_SIZE - PATCH_BORDER)
    right = min(columns[-1] - 1, PATCH_SIZE - PATCH_BORDER)
    inner = reference[top:bottom, left:right].copy()
    warp: Any = np.array([[1, 0, left - columns[0]], [0, 1, top - rows[0]], [0, 0, 1]], np.float32)
    no_mask: Any = None
    try:
        _, warp = cv2.findTransformECC(inner, valid_patch, warp, cv2.MOTION_HOMOGRAPHY, _ECC_CRITERIA, no_mask, 1)
    except cv2.error:  # the alignment did not converge
        return np.inf
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpPerspective(valid_patch, warp, inner.shape[::-1], None, flags, cv2.BORDER_REPLICATE)
    difference = _standardize_patch(aligned) - _standardize_patch(inner)
    residuals = cv2.blur(np.abs(difference - cv2.blur(difference, (15, 15))), (5, 3))[3:-3, 6:-6]
    return float(residuals.max() - NOISE_FACTOR * np.median(residuals))


def is_static_face(patches: Iterable[np.ndarray]) -> bool:
    """Return whether all `patches` match the first up to a homography. Iteration stops at the first mismatch."""
    remaining = iter(patches)
    reference = next(remaining)
    return all(_measure_residual(reference, patch) < MAX_STATIC_RESIDUAL for patch in remaining)

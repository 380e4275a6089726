"""MediaPipe's 468 landmarks for a face whose approximate region is known."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from avdetect.faces import networks
from avdetect.faces.model_files import MESH
from avdetect.media.frame import Frame

LANDMARK_COUNT = 468
MESH_INPUT_SIZE = 192
REGION_MARGIN = 1.5  # the ratio of the mesh's input region to the face's box
MIN_REGION_SIZE = 8  # pixels inside the frame
MAX_FRONTAL_YAW = math.radians(20)
MOUTH_REGION_SIZE = 64  # pixels around the lips in the mesh's input
MOUTH_SIZE = 48  # pixels of the mouth crop
TEMPLATE_SIZE = 12

# Landmark indices.
EYE_CORNERS = (33, 263)
INNER_LIPS = (13, 14)
OUTER_LIPS = [61, 291, 0, 17]
CHEEKS = (234, 454)


@dataclass(frozen=True)
class Region:
    """A square around a face, centered at (`x`, `y`) and rotated by `roll` radians so that the eyes are level."""

    x: float
    y: float
    side: float
    roll: float

    @property
    def box(self) -> np.ndarray:
        """The left, top, right and bottom of the square without its margin."""
        return np.array([self.x, self.y] * 2) + self.side / REGION_MARGIN / 2 * np.array([-1, -1, 1, 1])

    @property
    def quarter_turns(self) -> int:
        """The counterclockwise quarter turns of the image that bring the face nearest to upright."""
        return round(self.roll / (math.pi / 2))

    def scale_by(self, factor: float) -> "Region":
        return Region(self.x * factor, self.y * factor, self.side * factor, self.roll)


@dataclass
class Face:
    points: np.ndarray  # [468, 3], in pixels
    template: np.ndarray  # a 12×12 aligned RGB image, for detecting cuts and matching faces
    mouth: np.ndarray | None = None  # an aligned gray crop of the lips
    colors: np.ndarray | None = None  # [468, 3], the smoothed RGB at each landmark
    logit: float = math.inf  # the detector's; infinite for a face that came from tracking

    @cached_property
    def texture(self) -> np.ndarray:
        """The standardized `colors`. They exclude the background, and change little with pose and exposure."""
        assert self.colors is not None
        centered = self.colors - self.colors.mean(axis=0)
        return centered / (centered.std() + 1e-3)

    @property
    def is_frontal(self) -> bool:
        """Whether the yaw is small. At a large yaw the landmarks, and so the texture, are unstable between frames."""
        dx, dy, dz = self.points[CHEEKS[1]] - self.points[CHEEKS[0]]
        return math.atan2(abs(dz), math.hypot(dx, dy)) < MAX_FRONTAL_YAW

    @cached_property
    def box(self) -> np.ndarray:
        """The left, top, right and bottom of the landmarks."""
        x, y, _ = self.points.T
        return np.array([x.min(), y.min(), x.max(), y.max()])

    @property
    def size(self) -> float:
        left, top, right, bottom = self.box
        return float(max(right - left, bottom - top))

    def compute_region(self) -> Region:
        left, top, right, bottom = self.box.tolist()
        dx, dy, _ = self.points[EYE_CORNERS[1]] - self.points[EYE_CORNERS[0]]
        side = REGION_MARGIN * max(right - left, bottom - top)
        return Region((left + right) / 2, (top + bottom) / 2, side, math.atan2(dy, dx))


def _sample_colors(aligned: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the float32 RGB of a smoothed, half-size copy of `aligned` at each of `points`."""
    positions = points[None, :, :2] / 2
    colors = cv2.remap(cv2.pyrDown(aligned), positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return colors[0].astype(np.float32)


def _crop_mouth(aligned: np.ndarray, points: np.ndarray) -> np.ndarray:
    center = points[OUTER_LIPS, :2].mean(axis=0).tolist()
    lips = cv2.getRectSubPix(aligned, (MOUTH_REGION_SIZE, MOUTH_REGION_SIZE), center)
    return cv2.resize(cv2.cvtColor(lips, cv2.COLOR_RGB2GRAY), (MOUTH_SIZE, MOUTH_SIZE))


def find_mesh(frame: Frame, region: Region) -> Face | None:
    """Return the face in `region` of `frame`, or None if the mesh network finds none."""
    cos = math.cos(region.roll)
    sin = math.sin(region.roll)
    half_extent = region.side / 2 * (abs(cos) + abs(sin)) + 1
    left = max(int(region.x - half_extent), 0)
    top = max(int(region.y - half_extent), 0)
    right = min(int(region.x + half_extent) + 1, frame.width)
    bottom = min(int(region.y + half_extent) + 1, frame.height)
    if min(right - left, bottom - top) < MIN_REGION_SIZE:
        return None

    scale = region.side / MESH_INPUT_SIZE
    rotation = scale * np.array([[cos, -sin], [sin, cos]])
    corner = np.array([region.x, region.y]) - rotation @ (MESH_INPUT_SIZE / 2, MESH_INPUT_SIZE / 2)
    aligned = cv2.warpAffine(
        frame.crop_region(left, top, right, bottom),
        np.column_stack([rotation, corner - (left, top)]),
        (MESH_INPUT_SIZE, MESH_INPUT_SIZE),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    coordinates, presence_logit = networks.run_network(MESH, aligned)
    if presence_logit.item() < 0:
        return None

    points = coordinates.reshape(LANDMARK_COUNT, 3)
    mouth = _crop_mouth(aligned, points)
    colors = _sample_colors(aligned, points)
    template = cv2.resize(aligned[::4, ::4], (TEMPLATE_SIZE, TEMPLATE_SIZE), interpolation=cv2.INTER_AREA)
    points[:, :2] = points[:, :2] @ rotation.T + corner
    points[:, 2] *= scale
    return Face(points, template.astype(np.float32), mouth, colors)

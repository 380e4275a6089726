"""Assignment of face IDs within a video, by template, position and facial texture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from avdetect.faces.detect import is_same_position
from avdetect.faces.mesh import Face, Region

# The largest template distance, in levels of 255, at which two faces match.
MAX_TEMPLATE_DISTANCE = 14.0
MAX_RECENT_DISTANCE = 24.0  # at a position where that person was within RECENT_SECONDS
MAX_RECENT_UNCLEAR_DISTANCE = 30.0  # the same, if either appearance is not clear
INNER_WEIGHT = 1.4  # a template without its border differs less between people
# The largest texture distance, in standard deviations, at which two faces match.
MAX_TEXTURE_DISTANCE = 0.27
MAX_UNCLEAR_TEXTURE_DISTANCE = 0.3
TEXTURE_CUT_THRESHOLD = 0.38  # between consecutive frames; unstable landmarks on one face reach 0.36
SAME_SHOT_DISTANCE = 0.2  # below this template distance, in standard deviations, the texture is not compared
SAMPLE_STRIDE = 5  # frames
RECENT_SECONDS = 2.5
MAX_PEOPLE = 256  # that are remembered
MAX_FACES_PER_PERSON = 36


@dataclass
class Appearance:
    """A face during a segment of one window."""

    start: float
    end: float
    regions: tuple[Region, Region]  # at the start and the end, in frame widths
    faces: Sequence[Face]  # from a sample of its frames; empty if the mesh rejected it
    is_clear: bool  # its quality is sufficient for classification


def _measure_template_distance(templates: np.ndarray, references: np.ndarray) -> float:
    """Return the smallest distance between any of `templates` and any of `references`."""
    differences = np.abs(templates[:, None] - references)
    full_distances = differences.mean(axis=(2, 3, 4))
    inner_distances = differences[:, :, 2:-2, 2:-2].mean(axis=(2, 3, 4))
    return float(min(full_distances.min(), INNER_WEIGHT * inner_distances.min()))


def _match_exposure(templates: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return `templates` with the mean and standard deviation of `references`."""
    axes = (1, 2, 3)
    standardized = (templates - templates.mean(axes, keepdims=True)) / (templates.std(axes, keepdims=True) + 1e-3)
    return standardized * references.std() + references.mean()


def _stack_templates(faces: Sequence[Face]) -> np.ndarray:
    return np.array([face.template for face in faces])


def _measure_texture_distance(faces: Sequence[Face], reference_faces: Sequence[Face]) -> float:
    textures = np.array([face.texture for face in faces])
    reference_textures = np.array([face.texture for face in reference_faces])
    return float(np.abs(textures[:, None] - reference_textures).mean(axis=(2, 3)).min())


def sample_faces(faces: Sequence[Face]) -> list[Face]:
    """Return a sample of a track's `faces`, up to the first abrupt change of texture.

    In low light the tracker may miss a cut, and a sample of both people would merge their IDs from then on.
    """
    shot_faces = [faces[0]]
    for previous, face in pairwise(faces):
        are_frontal = previous.is_frontal and face.is_frontal
        if are_frontal and _measure_texture_distance([face], [previous]) > TEXTURE_CUT_THRESHOLD:
            break
        shot_faces.append(face)
    return [*shot_faces[:-1:SAMPLE_STRIDE], shot_faces[-1]]


@dataclass
class _Person:
    last_appearance: Appearance
    faces: list[Face] = field(default_factory=list)
    has_clear_faces: bool = False

    def add_appearance(self, appearance: Appearance) -> None:
        if appearance.end > self.last_appearance.end:
            self.last_appearance = appearance
        if appearance.is_clear and not self.has_clear_faces:
            self.faces = []
            self.has_clear_faces = True
        if appearance.is_clear == self.has_clear_faces:
            self.faces += appearance.faces
            del self.faces[MAX_FACES_PER_PERSON // 3 : -2 * MAX_FACES_PER_PERSON // 3]  # retain the first and latest

    def is_at_position(self, appearance: Appearance) -> bool:
        last_regions = self.last_appearance.regions
        return any(is_same_position(region, other) for region in appearance.regions for other in last_regions)

    def is_recently_at_position(self, appearance: Appearance) -> bool:
        return appearance.start - self.last_appearance.end < RECENT_SECONDS and self.is_at_position(appearance)

    def compute_match_cost(self, appearance: Appearance) -> float:
        """Return a cost below 1 if `appearance` may be this person. It is lowest if they were recently there."""
        is_recent = self.is_recently_at_position(appearance)
        if not appearance.faces or not self.faces:
            return 0.5 if is_recent else np.inf
        reference_faces = [*self.faces, *(self.last_appearance.faces if is_recent else ())]
        references = _stack_templates(reference_faces)
        templates = _stack_templates(appearance.faces)
        raw_distance = _measure_template_distance(np.concatenate([templates, templates[:, :, ::-1]]), references)
        distance = raw_distance
        max_distance = MAX_TEMPLATE_DISTANCE
        if is_recent:
            exposure_matched = _match_exposure(templates, references)
            distance = min(distance, INNER_WEIGHT * _measure_template_distance(exposure_matched, references))
            are_clear = appearance.is_clear and self.last_appearance.is_clear
            max_distance = MAX_RECENT_DISTANCE if are_clear else MAX_RECENT_UNCLEAR_DISTANCE
        if distance >= max_distance:
            return np.inf
        # Background and lighting dominate a template, so it cannot separate two people filmed in turn on one set.
        is_same_shot = raw_distance < SAME_SHOT_DISTANCE * references.std(axis=(1, 2)).mean()
        if not is_same_shot and self._has_different_texture(appearance, reference_faces):
            return np.inf
        position_bonus = 1 if is_recent else self.is_at_position(appearance) / 2
        return distance / max_distance - position_bonus

    def _has_different_texture(self, appearance: Appearance, reference_faces: list[Face]) -> bool:
        if appearance.is_clear and self.has_clear_faces:
            max_distance = MAX_TEXTURE_DISTANCE
        elif all(face.is_frontal for face in appearance.faces) and any(face.is_frontal for face in reference_faces):
            max_distance = MAX_UNCLEAR_TEXTURE_DISTANCE
        else:
            return False
        return _measure_texture_distance(appearance.faces, reference_faces) > max_distance


class FaceIdAssigner:
    """Matches faces by thumbnail, which is not face recognition. Assigners that share `face_ids` use distinct IDs."""

    def __init__(self, face_ids: Iterator[int]) -> None:
        self._unused_ids = face_ids
        self._people: dict[int, _Person] = {}  # least recently seen first

    def assign_ids(self, appearances: list[Appearance]) -> list[int]:
        """Return an ID for each of a window's `appearances`. Those that overlap in time get different IDs."""
        ids_by_index: dict[int, int] = {}
        for index in sorted(range(len(appearances)), key=lambda index: appearances[index].start):
            appearance = appearances[index]
            concurrent_ids = {
                face_id
                for other_index, face_id in ids_by_index.items()
                if appearances[other_index].start < appearance.end and appearance.start < appearances[other_index].end
            }
            face_id = self._select_id(appearance, concurrent_ids)
            ids_by_index[index] = face_id
            person = self._people.pop(face_id, None) or _Person(appearance)
            person.add_appearance(appearance)
            self._people[face_id] = person
        self._people = dict(list(self._people.items())[-MAX_PEOPLE:])
        return [ids_by_index[index] for index in range(len(appearances))]

    def _select_id(self, appearance: Appearance, excluded_ids: set[int]) -> int:
        available_ids = [face_id for face_id in self._people if face_id not in excluded_ids]
        nearby_ids = [face_id for face_id in available_ids if self._people[face_id].is_recently_at_position(appearance)]
        for candidate_ids in (nearby_ids, available_ids):
            costs = ((self._people[face_id].compute_match_cost(appearance), face_id) for face_id in candidate_ids)
            cost, best_id = min(costs, default=(np.inf, 0))
            if cost < 1:
                return best_id
        return next(self._unused_ids)

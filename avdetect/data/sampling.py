"""Class-balanced sampling in pairs: a fake with its original, or with the most closely related real clip."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from avdetect.data.pseudo import list_applicable_kinds
from avdetect.utils.errors import AvdetectError

# The number of unrelated clips compared by face size. A higher count would oversample clips with a rare size.
PARTNER_CANDIDATE_COUNT = 5


@dataclass(frozen=True)
class SampleSpec:
    """The specification of one training sample. All of its random values derive from `seed`."""

    clip_index: int
    seed: tuple[int, ...]
    position: float  # the relative position in the clip, in [0, 1); equal for both samples of a pair
    streams: frozenset[str]  # the streams that both clips of the pair have, so that absence does not reveal the label
    pseudo_kind: str | None = None
    window_index: int | None = None  # None selects the window by `position`
    face_size: float = math.inf  # in pixels; a larger face is downscaled to it


class _ClipPair(NamedTuple):
    first_index: int
    second_index: int
    pseudo_kind: str | None  # of the pseudo-fake to generate from the second clip
    streams: frozenset[str]


class _GroupSlot(NamedTuple):
    clips_by_method: list[list[int]]
    slot_index: int  # among the slots of its group
    slot_count: int


class _GroupSampler:
    """Samples each group in proportion to the square root of its clip count, and its methods in round-robin order."""

    def __init__(self, clips: pd.DataFrame, seed: int) -> None:
        groups: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for clip_index, group, method in zip(clips.index, clips["group"], clips["method"], strict=True):
            groups[group][method].append(clip_index)
        self._slots: list[_GroupSlot] = []
        for methods in groups.values():
            clips_by_method = list(methods.values())
            slot_count = math.ceil(math.sqrt(sum(map(len, clips_by_method))))
            self._slots += [_GroupSlot(clips_by_method, slot_index, slot_count) for slot_index in range(slot_count)]

        @lru_cache(1)
        def shuffle_slots(cycle: int) -> np.ndarray:
            return np.random.default_rng([seed, cycle]).permutation(len(self._slots))

        self._shuffle_slots = shuffle_slots

    def __len__(self) -> int:
        return len(self._slots)

    def sample_clip(self, sequence_index: int, rng: np.random.Generator) -> int:
        """Return the clip index at `sequence_index`. Each cycle of the sequence visits every slot once."""
        cycle, offset = divmod(sequence_index, len(self._slots))
        clips_by_method, slot_index, slot_count = self._slots[self._shuffle_slots(cycle)[offset]]
        clip_indices = clips_by_method[(cycle * slot_count + slot_index) % len(clips_by_method)]
        return clip_indices[rng.integers(len(clip_indices))]

    def sample_random_clip(self, rng: np.random.Generator) -> int:
        """Return a clip index with the distribution of `sample_clip`, independently of the sequence."""
        clips_by_method = self._slots[rng.integers(len(self._slots))].clips_by_method
        return int(rng.choice(clips_by_method[rng.integers(len(clips_by_method))]))


class _ClipPool:
    """Clips that can be paired with each other."""

    def __init__(
        self,
        clips: pd.DataFrame,
        seed: int,
        pseudo_probability: float,
        pseudo_kinds: Collection[str],
        fake_fraction: float,
    ) -> None:
        self._rows = dict(zip(clips.index, clips.itertuples(), strict=True))
        self._pseudo_probability = pseudo_probability
        self._pseudo_kinds = pseudo_kinds
        self._samplers_by_label = {fake: _GroupSampler(clips[clips["fake"] == fake], seed) for fake in (True, False)}
        self._nonempty_samplers = [sampler for sampler in self._samplers_by_label.values() if len(sampler)]
        self._has_both_classes = len(self._nonempty_samplers) == 2
        self._first_class_fraction = fake_fraction if self._has_both_classes else 1
        self._related_clips: dict[tuple[bool, str, str], list[int]] = defaultdict(list)
        for clip_index, row in self._rows.items():
            for key in self._get_relation_keys(row):
                self._related_clips[row.fake, *key].append(clip_index)

    def sample_pair(self, pair_index: int, rng: np.random.Generator) -> _ClipPair:
        first_class_count = math.ceil(pair_index * self._first_class_fraction)  # among the preceding pairs
        if math.ceil((pair_index + 1) * self._first_class_fraction) > first_class_count:
            first_index = self._nonempty_samplers[0].sample_clip(first_class_count, rng)
        else:
            first_index = self._nonempty_samplers[1].sample_clip(pair_index - first_class_count, rng)
        first = self._rows[first_index]

        if self._pseudo_probability and not first.fake:
            kinds = list_applicable_kinds(first.streams, self._pseudo_kinds)
            if kinds and (not self._has_both_classes or rng.random() < self._pseudo_probability):
                return _ClipPair(first_index, first_index, kinds[rng.integers(len(kinds))], first.streams)

        second_index = self._sample_partner(first, rng) if self._has_both_classes else first_index
        second = self._rows[second_index]
        fake_clip = first if first.fake else second
        streams = first.streams & second.streams
        # If the fake's face may be real, its audio must stay, even if the other clip has none.
        if fake_clip.video_fake != 1 or not streams:
            streams = first.streams | second.streams
        return _ClipPair(first_index, second_index, None, streams)

    @staticmethod
    def _get_relation_keys(row: pd.Series) -> list[tuple[str, str]]:
        """Return the keys that `row` shares with related clips, from the closest relation to the most distant."""
        return [("original", row.original or row.path), ("group", row.group), ("dataset", row.dataset)]

    def _sample_partner(self, row: pd.Series, rng: np.random.Generator) -> int:
        """Return the index of a clip of the other class: the most closely related, or one with a similar face size."""
        partner_label = not row.fake
        for key in self._get_relation_keys(row):
            related_indices = self._related_clips.get((partner_label, *key))
            if related_indices:
                return related_indices[rng.integers(len(related_indices))]
        sampler = self._samplers_by_label[partner_label]
        candidates = [sampler.sample_random_clip(rng) for _ in range(PARTNER_CANDIDATE_COUNT)]
        return min(candidates, key=lambda index: abs(math.log(self._rows[index].face_size / row.face_size)))


class PairSampler:
    """An infinite sequence of pairs, each of which depends only on the seed and its index.

    Published fakes have larger faces than most real footage, so both faces of a pair get the same resolution.
    """

    def __init__(
        self,
        clips: pd.DataFrame,
        seed: int,
        audio_only_fraction: float | None = None,
        pseudo_probability: float = 0.0,
        pseudo_kinds: Sequence[str] = (),
        fake_fraction: float = 0.5,
    ) -> None:
        """Create a sampler over `clips`.

        `audio_only_fraction` of the pairs are audio-only; the default is their fraction of `clips`. The first clip is
        fake in `fake_fraction` of the pairs. A real first clip is paired with its own pseudo-fake, of one of
        `pseudo_kinds`, with `pseudo_probability`.
        """
        if clips["fake"].all() or not (clips["fake"].any() or pseudo_probability):
            raise AvdetectError("training needs both real and fake clips; with only real ones, set data.pseudo_share=1")
        self.seed = seed
        self._face_sizes = clips["face_size"].to_dict()
        is_audio_only = clips["streams"].map(lambda streams: streams == {"audio"}).astype(bool)
        has_both_pools = is_audio_only.any() and not is_audio_only.all()
        if audio_only_fraction is None or not has_both_pools:
            audio_only_fraction = float(is_audio_only.mean())
        self._audio_only_fraction = audio_only_fraction
        self._visual_pool = _ClipPool(clips[~is_audio_only], seed, pseudo_probability, pseudo_kinds, fake_fraction)
        self._audio_pool = _ClipPool(clips[is_audio_only], seed, pseudo_probability, pseudo_kinds, fake_fraction)

    def sample_pair(self, pair_index: int) -> list[SampleSpec]:
        rng = np.random.default_rng([self.seed, pair_index])
        audio_pair_count = math.floor(pair_index * self._audio_only_fraction)  # among the preceding pairs
        if math.floor((pair_index + 1) * self._audio_only_fraction) > audio_pair_count:
            pair = self._audio_pool.sample_pair(audio_pair_count, rng)
        else:
            pair = self._visual_pool.sample_pair(pair_index - audio_pair_count, rng)
        first_index, second_index, pseudo_kind, streams = pair
        position = rng.random()
        face_size = min(self._face_sizes[first_index], self._face_sizes[second_index])
        return [
            SampleSpec(first_index, (self.seed, pair_index, 0), position, streams, face_size=face_size),
            SampleSpec(second_index, (self.seed, pair_index, 1), position, streams, pseudo_kind, face_size=face_size),
        ]

    def sample_batch(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> list[SampleSpec]:
        """Return the `batch_size` samples of `rank` at `step`.

        The batches of all ranks together equal that of a single process with `world_size` times the `batch_size`.
        """
        pair_count = batch_size // 2
        start = (step * world_size + rank) * pair_count
        return [spec for pair_index in range(start, start + pair_count) for spec in self.sample_pair(pair_index)]

"""Cached windows as a map-style torch Dataset."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from avdetect.data import pseudo
from avdetect.data.samples import Example, Sample, SampleDataset
from avdetect.data.sampling import SampleSpec


class WindowDataset(Dataset[Sample]):
    """One item per cached window. Augmentation uses torch's generator, which a DataLoader seeds in each worker."""

    def __init__(self, samples: SampleDataset) -> None:
        self._samples = samples
        self._indices = [
            (clip_index, window_index)
            for clip_index, row in enumerate(samples.rows)
            for window_index, streams in enumerate(row.entry.streams)
            if row.streams.intersection(streams)
        ]
        self.paths: list[str] = [samples.rows[clip_index].path for clip_index, _ in self._indices]  # one per item

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        clip_index, window_index = self._indices[index]
        row = self._samples.rows[clip_index]
        settings = self._samples.data
        seed = int(torch.randint(2**62, ()))
        rng = np.random.default_rng(seed)
        pseudo_kind = None
        kinds = [] if row.fake else pseudo.list_applicable_kinds(row.streams, settings.pseudo_kinds)
        # `pseudo_share` applies to pairs, and only one of a pair's two samples is the pseudo-fake.
        if kinds and rng.random() < settings.pseudo_share / 2:
            pseudo_kind = str(rng.choice(kinds))
        return self._samples[SampleSpec(clip_index, (seed, 0), rng.random(), row.streams, pseudo_kind, window_index)]

    def collate(self, samples: Sequence[Sample]) -> Example:
        return self._samples.collate(samples)

"""Which of a manifest's clips are evaluated, and whether a model was trained or calibrated on their groups."""

from collections.abc import Mapping, Sequence

import pandas as pd

from avdetect.data.manifest import select
from avdetect.data.splits import compute_group_digests, draw_splits, strip_overlap_marks
from avdetect.utils.errors import AvdetectError


def select_rows(
    manifest_rows: pd.DataFrame, split: str, split_seed: int, limit: int | None = None, real_only: bool = False
) -> tuple[pd.DataFrame, bool]:
    """Return the rows of `split`, and whether the splits were drawn from `split_seed` because the manifest has none.

    `limit` selects at most that many rows, round-robin over classes, datasets and methods.
    """
    is_drawn = split != "all" and bool((manifest_rows["split"] == "").all())
    rows = select(draw_splits(manifest_rows, split_seed) if is_drawn else manifest_rows, split)
    if real_only:
        rows = rows[~rows["fake"]]
        if rows.empty:
            raise AvdetectError(f"--genuine-only requires real clips, but the split '{split}' has none")
    if limit is not None:
        if limit < 1:
            raise AvdetectError(f"limit must be at least 1, got {limit}")
        rows = rows.sample(frac=1, random_state=0)
        for columns in (["fake", "dataset", "method"], ["fake"]):
            rows = rows.loc[rows.groupby(columns).cumcount().sort_values(kind="stable").index]
        rows = rows.head(limit).sort_index()
    return rows.reset_index(drop=True), is_drawn


def find_recorded_splits(recorded: Mapping[str, Sequence[str]], groups: pd.Series) -> pd.Series:
    """Return "train" or "val" for each group that is among a model's `recorded` digests of that split, or else ""."""
    digests_by_split = {split: set(recorded.get(split, ())) for split in ("train", "val")}

    def find_split(group: str) -> str:
        digests = compute_group_digests(group)
        return next((split for split, split_digests in digests_by_split.items() if digests & split_digests), "")

    names = strip_overlap_marks(groups)
    return names.map({group: find_split(group) for group in names.unique()})

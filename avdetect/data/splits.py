"""Assign clips to train, val and test so that related clips are in the same split.

A family is a set of clips that are connected by a shared group, a shared original or identical bytes.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from avdetect.data.identity import normalize_unicode
from avdetect.utils.errors import AvdetectError

SPLITS = ("train", "val", "test")  # from least to most held out; a split's index is its rank
SPLIT_FRACTIONS = {"train": 0.70, "val": 0.15, "test": 0.15}
OVERLAP_MARKS = ("", "@val", "@test")  # the suffixes that `mark_overlap` appends to a group
FILE_NAME_SOURCE = "file-name"  # the `group_source` of a group that does not identify a person
UNASSIGNED = -1  # the rank of an empty split

_SPLITS_BY_RANK = np.array([*SPLITS, ""], dtype=object)  # `UNASSIGNED` indexes the empty name

is_absolute = os.path.isabs  # building a Path for each of a million rows takes seconds


class Partition(NamedTuple):
    retained: pd.DataFrame
    dropped: pd.DataFrame  # with an added `reason` column


def hash_group(group: str) -> str:
    """Return the digest under which a model records `group`, whose text may be a person's name or a path."""
    return _hash_spelling(normalize_unicode(group))


def compute_group_digests(group: str) -> set[str]:
    """Return every digest under which a model may have recorded `group`, which has no overlap mark.

    Models saved before 0.6.0 hashed a group in the normalization form that their manifest had.
    """
    spellings = {group, normalize_unicode(group), unicodedata.normalize("NFD", group)}
    return {_hash_spelling(spelling + mark) for spelling in spellings for mark in OVERLAP_MARKS}


def has_known_group(frame: pd.DataFrame) -> pd.Series:
    """Return, for each row, whether its group names a person or recording, and is not derived from a file's path."""
    is_path = frame["group"].map(is_absolute).astype(bool)
    return ~is_path & (_get_column(frame, "group_source") != FILE_NAME_SOURCE)


def describe_unknown_groups(frame: pd.DataFrame) -> str | None:
    """Return the warning for rows without a known group, or None if there are none."""
    unknown_count = int((~has_known_group(frame)).sum())
    if not unknown_count:
        return None
    return (
        f"{unknown_count:,} of {len(frame):,} clips have no group that names their person, so it is unknown whether "
        "a person leaks across splits. Fill the manifest's `group` column, or give `import folders` a --group pattern."
    )


def get_source_paths(frame: pd.DataFrame) -> pd.Series:
    """Return each row's `original`, or its `path` if it has none."""
    return frame["original"].where(frame["original"] != "", frame["path"])


def compute_family_ids(frame: pd.DataFrame) -> np.ndarray:
    """Return each row's family id: its connected component in the graph of groups, sources and content digests."""
    group_ids, groups = pd.factorize(frame["group"])
    source_ids, sources = pd.factorize(get_source_paths(frame))
    digests = _get_column(frame, "content_digest")
    has_copy = (digests != "").to_numpy()
    content_ids, contents = pd.factorize(digests[has_copy])
    start_nodes = np.concatenate([group_ids, group_ids[has_copy]])
    end_nodes = len(groups) + np.concatenate([source_ids, content_ids + len(sources)])
    node_count = len(groups) + len(sources) + len(contents)
    graph = coo_array((np.ones(len(start_nodes), bool), (start_nodes, end_nodes)), shape=(node_count, node_count))
    _, component_ids = connected_components(graph, directed=False)
    family_ids, _ = pd.factorize(component_ids[group_ids])
    return family_ids


def draw_splits(frame: pd.DataFrame, seed: int = 0, fractions: Mapping[str, float] = SPLIT_FRACTIONS) -> pd.DataFrame:
    """Assign each family in `frame` to a new split, so that each class approximates `fractions`.

    As many splits as possible get both classes.
    """
    if frame.empty:
        return frame
    family_ids = _shuffle_family_ids(frame, seed)
    family_count = family_ids.max() + 1
    is_fake = frame["fake"].to_numpy(bool)
    counts = np.stack([np.bincount(family_ids[mask], minlength=family_count) for mask in (~is_fake, is_fake)], axis=1)
    quotas = np.outer(list(fractions.values()), counts.sum(axis=0).clip(min=1))
    split_indices = _assign_families(counts, quotas)[family_ids]
    return frame.assign(split=np.array(list(fractions), dtype=object)[split_indices])


def fill_missing_splits(frame: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Fill each empty split with the most held-out split of its family, or draw one if the family has none."""
    is_empty = frame["split"] == ""
    if not is_empty.any():
        return frame
    split = np.where(is_empty, _SPLITS_BY_RANK[_compute_family_ranks(frame)], frame["split"])
    is_unassigned = split == ""
    split[is_unassigned] = draw_splits(frame[is_unassigned], seed)["split"]
    return frame.assign(split=split)


def draw_from_train(frame: pd.DataFrame, target_splits: Sequence[str], seed: int = 0) -> pd.DataFrame:
    """Move training families to each of `target_splits`, in the proportions of `SPLIT_FRACTIONS`."""
    if not target_splits:
        return frame
    target_fractions = {name: SPLIT_FRACTIONS[name] for name in target_splits}
    fractions = {"train": 1 - sum(target_fractions.values()), **target_fractions}
    split = frame["split"].to_numpy(object, copy=True)
    is_train = split == "train"
    split[is_train] = draw_splits(frame[is_train], seed, fractions)["split"]
    return frame.assign(split=split)


def drop_rows(frame: pd.DataFrame, drop_mask: pd.Series, reason: str | np.ndarray) -> Partition:
    """Partition `frame` by `drop_mask`. `reason` is one string, or one for each row of `frame`."""
    dropped = frame.assign(reason=reason)[drop_mask]
    return Partition(frame[~drop_mask].reset_index(drop=True), dropped.reset_index(drop=True))


def drop_split_leaks(frame: pd.DataFrame) -> Partition:
    """Retain a family that crosses splits only in the most held-out of them."""
    family_ranks = _compute_family_ranks(frame)
    is_group_leak = _compute_family_ranks(frame.assign(content_digest="")) == family_ranks
    cause = np.where(is_group_leak, "its group or original is also in ", "it or its group has an identical file in ")
    family_splits = _SPLITS_BY_RANK[family_ranks]
    return drop_rows(frame, frame["split"] != family_splits, cause.astype(object) + family_splits)


def drop_label_conflicts(frame: pd.DataFrame) -> Partition:
    """Drop every copy of a file that is labeled both real and fake."""
    digests = frame["content_digest"]
    has_conflict = (digests != "") & (frame["fake"].groupby(digests).transform("nunique") > 1)
    return drop_rows(frame, has_conflict, "an identical file has the other label")


def drop_leaked_copies(frame: pd.DataFrame) -> Partition:
    """Retain byte-identical files only in the most held-out of their splits."""
    digests = frame["content_digest"]
    ranks = _get_split_ranks(frame)
    highest_ranks = ranks.groupby(digests).transform("max")
    reason = "an identical file is in " + _SPLITS_BY_RANK[highest_ranks]
    return drop_rows(frame, (digests != "") & (ranks < highest_ranks), reason)


def mark_overlap(frame: pd.DataFrame) -> pd.DataFrame:
    """Rename a group that is also in a less held-out split to `GROUP@val` or `GROUP@test`. No split changes.

    A fake's `original` is cleared if it is in another split, so that training never pairs it with a held-out clip.
    """
    crosses_splits = frame["split"].groupby(get_source_paths(frame)).transform("nunique") > 1
    original_splits = frame["original"].map(frame.set_index("path")["split"])
    originals = frame["original"].mask(crosses_splits & (original_splits != frame["split"]), "")
    ranks = _get_split_ranks(frame)
    is_in_earlier_split = ranks > ranks.groupby(frame["group"]).transform("min")
    groups = frame["group"].mask(is_in_earlier_split, frame["group"] + "@" + frame["split"])
    return frame.assign(group=groups, original=originals)


def strip_overlap_marks(groups: pd.Series) -> pd.Series:
    """Return `groups` without the suffixes that `mark_overlap` appends."""
    return groups.str.replace(r"@(val|test)$", "", regex=True)


def describe_overlap(frame: pd.DataFrame) -> list[str]:
    """Return a sentence for each pair of splits that have groups in common, with the group and clip counts."""
    sentences = []
    for rank, split in enumerate(SPLITS):
        groups = frame.loc[frame["split"] == split, "group"]
        for earlier_split in SPLITS[:rank]:
            overlap = groups[groups.isin(frame.loc[frame["split"] == earlier_split, "group"])]
            if len(overlap):
                sentences.append(
                    f"{overlap.nunique():,} of the {groups.nunique():,} groups in the official {split} split are also "
                    f"in {earlier_split}; they hold {len(overlap):,} of its {len(groups):,} clips."
                )
    return sentences


def by_source(frame: pd.DataFrame, val: Sequence[str], test: Sequence[str]) -> Partition:
    """Assign the datasets in `val` and `test` to those splits and the rest to train. Drop the rows that would leak."""
    datasets = set(frame["dataset"].unique())
    for name in (*val, *test):
        if name not in datasets:
            raise AvdetectError(f"no clip has the dataset '{name}'; there are {_format_names(datasets)}")
        if name in val and name in test:
            raise AvdetectError(f"the dataset '{name}' cannot be in both val and test")
    split = np.select([frame["dataset"].isin(test), frame["dataset"].isin(val)], ["test", "val"], "train")
    return drop_split_leaks(frame.assign(split=split))


def hold_out_methods(frame: pd.DataFrame, methods: Sequence[str]) -> Partition:
    """Drop fakes so that test has only those made with `methods`, and train and val have none of those."""
    available_methods = set(frame.loc[frame["fake"], "method"].unique())
    held_out_methods: set[str] = set()
    for method in methods:
        matches = {name for name in available_methods if uses_method(name, method)}
        if not matches:
            raise AvdetectError(f"no fake has the method {method!r}; there are {_format_names(available_methods)}")
        held_out_methods |= matches
    is_held_out = frame["fake"] & frame["method"].isin(held_out_methods)
    is_other_fake = frame["fake"] & ~is_held_out

    # A family whose fakes are all held out would contribute no fakes to training, so it moves to test.
    family_ids = compute_family_ids(frame)
    has_held_out_fake = is_held_out.groupby(family_ids).transform("any")
    has_other_fake = is_other_fake.groupby(family_ids).transform("any")
    frame = frame.assign(split=frame["split"].mask(has_held_out_fake & ~has_other_fake, "test"))

    is_test = frame["split"] == "test"
    if not (is_held_out & is_test).any():
        raise AvdetectError(
            f"no test group has a fake made with {_format_names(held_out_methods)}; draw another split with --seed"
        )
    reason = np.where(is_held_out, "a held-out method outside test", "a training method in test")
    return drop_rows(frame, (is_held_out & ~is_test) | (is_other_fake & is_test), reason)


def uses_method(name: str, method: str) -> bool:
    """Return whether `name` is `method` or a composite with it, as `fsgan-wav2lip` and `wav2lip+playht` are."""
    pattern = rf"(^|[-+]){re.escape(method)}($|[-+])"
    return bool(method) and re.search(pattern, name, re.IGNORECASE) is not None


def _hash_spelling(group: str) -> str:
    return hashlib.sha256(group.encode(errors="surrogateescape")).hexdigest()[:12]


def _get_column(frame: pd.DataFrame, column: str) -> pd.Series:
    """Return the optional text `column`, which is empty if `frame` lacks it."""
    return frame[column] if column in frame else pd.Series("", frame.index, dtype=object)


def _format_names(names: set[str]) -> str:
    return ", ".join(sorted(names - {""})) or "none"


def _get_split_ranks(frame: pd.DataFrame) -> pd.Series:
    """Return the rank of each row's split, or `UNASSIGNED` if it is empty."""
    return pd.Series(pd.Index(SPLITS).get_indexer(frame["split"]), frame.index)


def _compute_family_ranks(frame: pd.DataFrame) -> np.ndarray:
    """Return, for each row, the highest split rank in its family."""
    return _get_split_ranks(frame).groupby(compute_family_ids(frame)).transform("max").to_numpy()


def _shuffle_family_ids(frame: pd.DataFrame, seed: int) -> np.ndarray:
    """Return family ids whose order depends on `seed` and on group names, but not on row order or absolute paths."""
    names = [
        name if is_absolute(group) else group
        for group, name in zip(frame["group"].tolist(), frame["name"].tolist(), strict=True)
    ]
    hashes = pd.util.hash_array(np.array(names, dtype=object), hash_key=f"{seed % 10**16:016d}")
    group_ids, _ = pd.factorize(frame["group"], sort=True)
    row_order = np.lexsort((group_ids, hashes))
    family_ids = compute_family_ids(frame)
    return np.argsort(pd.unique(family_ids[row_order]))[family_ids]


def _assign_families(counts: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Greedily assign a split index to each family, from `counts` [family, class] and `quotas` [split, class]."""
    # A family's size relative to the smallest quota. Small families tie at 0, which preserves their shuffled order.
    relative_sizes = (counts / quotas.min(axis=0)).max(axis=1)
    relative_sizes[relative_sizes <= 0.5] = 0
    split_indices = _assign_initial_families(counts, relative_sizes, len(quotas))
    totals = [counts[split_indices == index].sum(axis=0).tolist() for index in range(len(quotas))]
    quota_pairs = quotas.tolist()
    # Large families are assigned first, so that the small ones can correct the imbalance.
    pending_ids = np.argsort(-relative_sizes, kind="stable")
    pending_ids = pending_ids[split_indices[pending_ids] == UNASSIGNED]
    for family_id, real_count, fake_count in zip(pending_ids.tolist(), *counts[pending_ids].T.tolist(), strict=True):
        costs = [
            real_count * (real_total + real_count / 2) / real_quota
            + fake_count * (fake_total + fake_count / 2) / fake_quota
            for (real_total, fake_total), (real_quota, fake_quota) in zip(totals, quota_pairs, strict=True)
        ]
        split_index = costs.index(min(costs))
        split_indices[family_id] = split_index
        totals[split_index][0] += real_count
        totals[split_index][1] += fake_count
    return split_indices


def _assign_initial_families(counts: np.ndarray, relative_sizes: np.ndarray, split_count: int) -> np.ndarray:
    """Give each split one or two small families that cover both classes, or else one class.

    Return a split index for each family, which is `UNASSIGNED` for the remaining ones.
    """
    ids_by_size = np.argsort(relative_sizes, kind="stable")
    has_real, has_fake = (counts[ids_by_size] > 0).T
    mixed_ids = ids_by_size[has_real & has_fake][:split_count].tolist()
    real_only_ids = ids_by_size[~has_fake][:split_count].tolist()
    fake_only_ids = ids_by_size[~has_real][:split_count].tolist()

    candidates = [[family_id] for family_id in mixed_ids]
    candidates += [list(pair) for pair in zip(real_only_ids, fake_only_ids, strict=False)]
    candidates.sort(key=lambda family_ids: (relative_sizes[family_ids].max(), min(family_ids)))
    candidates = candidates[:split_count][::-1]  # the first split is the largest, and takes the largest candidate
    pair_count = min(len(real_only_ids), len(fake_only_ids))
    candidates += [[family_id] for family_id in real_only_ids[pair_count:] + fake_only_ids[pair_count:]]

    split_indices = np.full(len(counts), UNASSIGNED)
    for split_index, family_ids in enumerate(candidates[:split_count]):
        split_indices[family_ids] = split_index
    return split_indices

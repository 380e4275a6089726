"""Another tool's scores, from a CSV of path and score."""

import math
import posixpath
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from avdetect.data.table import NULL_VALUES, parse_number, read_table
from avdetect.evaluation import metrics
from avdetect.evaluation.score_tables import WINDOW_COLUMNS
from avdetect.evaluation.scores import Scores
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256

SUFFIXES = (".csv", ".tsv", ".txt")
ALL_STREAMS = "all"  # the only subset of external scores
SELECTION_KEYS = ("split", "drawn", "reencoded")

PathComponents = tuple[str, ...]


def read_scores_for_run(file: Path, name: str, run: Scores) -> Scores:
    """Return the file's scores for the clips of `run`, with the same labels and file properties."""
    selection = {key: run.metadata[key] for key in SELECTION_KEYS}
    return replace(read_external_scores(file, name, run.clips, selection), properties=run.properties)


def read_external_scores(file: Path, name: str, clips: pd.DataFrame, selection: dict[str, Any]) -> Scores:
    """Return the file's scores for `clips`. Rows for other clips are ignored, and a clip without a row is unscored."""
    table = read_table(file, ("path", "score"), ("threshold",))
    parsed = pd.DataFrame({column: _parse_floats(table[column], file) for column in ("score", "threshold")})
    matched = parsed.reindex(_match_rows_to_clips(table, clips, file)).set_axis(clips.index)
    values = matched["score"]
    thresholds = matched["threshold"]
    is_scored = values.notna()
    if not is_scored.any():
        raise AvdetectError(f"{file} has a score for none of these clips; one of them is '{clips['name'].iloc[0]}'")

    notes = []
    if metrics.compute_auroc(clips["fake"][is_scored].to_numpy(), values[is_scored].to_numpy()) < 0.5:
        notes.append("These scores rank real clips above fakes. A higher score must mean fake.")
    are_probabilities = values[is_scored].between(0, 1).all()
    results = {
        "logit": values,  # only the order matters
        "score": values if are_probabilities else math.nan,
        "threshold": thresholds,
        "real_threshold": thresholds,
        "verdict": np.select([values >= thresholds, values < thresholds], ["fake", "real"], ""),
        "label": clips["fake"].astype(float),
    }
    metadata = selection | {
        "sha256": compute_file_sha256(file),
        "architecture": "another tool's scores",
        "detects": "",
        "streams": [],
        "subsets": [ALL_STREAMS],
        "trained_on": [],
        "knows_groups": False,
        "notes": notes,
    }
    return Scores(
        model=name,
        metadata=metadata,
        clips=clips.assign(
            seen="",
            status=np.where(is_scored, "ok", "unavailable"),
            reason=np.where(is_scored, "", f"{file.name} has no score for it"),
        ),
        results={ALL_STREAMS: pd.DataFrame(results)},
        windows=pd.DataFrame(columns=WINDOW_COLUMNS),
        properties=pd.DataFrame(index=clips.index),
        details=pd.DataFrame(index=clips.index),
        lip_sync=pd.DataFrame(index=clips.index),
    )


def _parse_floats(cells: pd.Series, file: Path) -> pd.Series:
    def parse_cell(row: int, text: str) -> float:
        if text.lower() in NULL_VALUES:
            return math.nan
        try:
            if math.isfinite(value := parse_number(text)):
                return value
        except ValueError:
            pass
        raise AvdetectError(f"{file}, row {row}: {cells.name}: {text!r} is not a number")

    return pd.Series([parse_cell(row, text) for row, text in cells.items()], cells.index, float)


def _split_path(path: str) -> PathComponents:
    """Return a path's components without the root and `..`, which depend on where it was written."""
    components = posixpath.normpath(path.replace("\\", "/")).split("/")
    return tuple(component for component in components if component not in ("", ".."))


def _list_suffixes(components: PathComponents) -> list[PathComponents]:
    """Return the non-empty suffixes of `components`, longest first."""
    return [components[start:] for start in range(len(components))]


def _match_rows_to_clips(table: pd.DataFrame, clips: pd.DataFrame, file: Path) -> list[int]:
    """Return each clip's row in `table`, or -1. An exact match takes precedence over a matching suffix."""
    by_path = {_split_path(path): index for index, path in enumerate(clips["path"])}
    by_name = defaultdict(list)
    by_suffix = defaultdict(list)
    for index, (name, path) in enumerate(zip(clips["name"], clips["path"], strict=True)):
        by_name[_split_path(name)].append(index)
        for suffix in _list_suffixes(_split_path(path)):
            by_suffix[suffix].append(index)

    directory = file.parent.resolve().as_posix()
    matches: dict[int, tuple[bool, int]] = {}  # by clip: whether the match is exact, and its row
    for row, path in table["path"].items():
        components = _split_path(path)
        resolved = _split_path(posixpath.join(directory, path.replace("\\", "/")))
        exact = by_name.get(components) or ([by_path[resolved]] if resolved in by_path else [])
        name_matches = (by_name[suffix] for suffix in _list_suffixes(components) if suffix in by_name)
        candidates = exact or by_suffix.get(components) or next(name_matches, [])
        if len(candidates) > 1:
            first, second = clips["name"].iloc[candidates[:2]]
            raise AvdetectError(f"{file}, row {row}: '{path}' could be '{first}' or '{second}'; use a longer path")
        for clip in candidates:
            was_exact, earlier_row = matches.setdefault(clip, (bool(exact), row))
            if exact and not was_exact:
                matches[clip] = (True, row)
            elif was_exact == bool(exact) and table.at[row, "score"] != table.at[earlier_row, "score"]:
                name = clips["name"].iloc[clip]
                raise AvdetectError(f"{file}, row {row}: '{name}' already has another score in row {earlier_row}")
    return [matches[clip][1] if clip in matches else -1 for clip in range(len(clips))]

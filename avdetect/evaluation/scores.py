"""A model's scores as the Python API returns them, and their file format."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from avdetect.data.splits import is_absolute
from avdetect.evaluation.metrics_frame import compute_metrics_frame
from avdetect.evaluation.score_tables import RESULT_COLUMNS, ScoreTables, get_forged_streams, to_json_value
from avdetect.evaluation.summary import build_evaluation_summary
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import write_output_file

FORMAT_VERSION = 2
SCORES_FILE_NAME = "scores.json"
# The file stores all per-clip tables as one, with columns named PREFIX:COLUMN. A subset's prefix is its name.
TABLE_PREFIXES = {"details": "detail", "lip_sync": "lip_sync", "properties": "fact"}


class Scores(ScoreTables):
    @cached_property
    def metrics(self) -> pd.DataFrame:
        """Every metric, one per row. See `metrics_frame`."""
        return compute_metrics_frame(self)

    def summary(self) -> dict[str, Any]:
        """Return the object that `evaluate --json` prints."""
        return build_evaluation_summary(self, self.metrics)

    def save(self, path: str | Path) -> None:
        """Write the scores to a new file at `path`."""
        values = {"format": FORMAT_VERSION} | _serialize_scores(self)
        write_output_file(Path(path), json.dumps(values, allow_nan=False).encode())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote, or the scores.json in a directory."""
        file = Path(path) / SCORES_FILE_NAME if Path(path).is_dir() else Path(path)
        try:
            values = json.loads(file.read_bytes())
            if values["format"] not in (1, FORMAT_VERSION):
                raise AvdetectError(f"{file} has format {values['format']}, expected 1 to {FORMAT_VERSION}")
            return cls._deserialize_scores(values, values["format"])
        except OSError as error:
            raise AvdetectError(f"{file}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise AvdetectError(f"{file} does not hold scores saved by evaluate or robustness") from None

    @classmethod
    def _deserialize_scores(cls, values: dict[str, Any], format_version: int) -> Self:
        metadata = values["about"]
        columns = _deserialize_table(values["clips"])
        if format_version == 1:
            columns = _migrate_format_1(columns, metadata["subsets"])
            metadata = metadata | {"records_real_threshold": False}
        if "has_known_group" not in columns:
            # Before 0.6.0, only the default value, which is a clip's absolute path, marked a missing group.
            columns["has_known_group"] = ~columns["group"].map(is_absolute)
        return cls(
            model=values["model"],
            metadata=metadata,
            clips=columns[[name for name in columns if ":" not in name]],
            results={subset: _select_prefixed(columns, subset)[RESULT_COLUMNS] for subset in metadata["subsets"]},
            windows=_deserialize_table(values["windows"]),
            degraded={name: cls._deserialize_scores(item, format_version) for name, item in values["degraded"].items()},
            **{table: _select_prefixed(columns, prefix) for table, prefix in TABLE_PREFIXES.items()},
        )


def _serialize_scores(scores: ScoreTables) -> dict[str, Any]:
    tables = scores.results | {prefix: getattr(scores, table) for table, prefix in TABLE_PREFIXES.items()}
    clips = scores.clips.join([table.add_prefix(f"{prefix}:") for prefix, table in tables.items()])
    return {
        "model": scores.model,
        "about": scores.metadata,
        "clips": to_json_value(clips.to_dict("list")),
        "windows": to_json_value(scores.windows.to_dict("list")),
        "degraded": {name: _serialize_scores(item) for name, item in scores.degraded.items()},
    }


def _deserialize_table(columns: dict[str, list[Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {name: [math.nan if value is None else value for value in column] for name, column in columns.items()}
    )


def _select_prefixed(columns: pd.DataFrame, prefix: str) -> pd.DataFrame:
    names = {name: name.removeprefix(f"{prefix}:") for name in columns if name.startswith(f"{prefix}:")}
    return columns[list(names)].rename(columns=names)


def _migrate_format_1(columns: pd.DataFrame, subsets: list[str]) -> pd.DataFrame:
    """Add the columns that format 1 lacks: `real_threshold`, `forged` and the positions of the fake spans."""
    labels = columns.reindex(columns=["video:label", "audio:label"])
    forged = get_forged_streams(labels["video:label"], labels["audio:label"])
    return columns.assign(spans="", forged=forged, **{f"{subset}:real_threshold": math.nan for subset in subsets})

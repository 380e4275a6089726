"""The embeddings of a manifest's clips, as named arrays."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from avdetect.data.manifest import read_rows
from avdetect.evaluation.cached_model import AnyModel, CachedModel
from avdetect.evaluation.selection import select_rows
from avdetect.inference.embeddings import (
    Arrays,
    average_window_embeddings,
    get_window_positions,
    stack_arrays,
    stack_window_embeddings,
)
from avdetect.models.decision import sigmoid
from avdetect.utils.errors import AvdetectError

log = logging.getLogger(__name__)
MANIFEST_COLUMNS = {"paths": "name", "groups": "group", "methods": "method", "datasets": "dataset"}  # by array name
DTYPES = {"clips": np.int64, "faces": np.int64, "voices": np.int64, "status": str}  # the other arrays are float


def embed(
    model: AnyModel,
    manifest: str | Path,
    split: str = "test",
    *,
    per_window: bool = False,
    limit: int | None = None,
    **options: Any,
) -> Arrays:
    """Return arrays with a row for each clip, or for each window that its score uses. `labels` has 1 for fake.

    A clip without a score has one row of NaN, and `status` gives the cause. `options` are for `CachedModel`.
    """
    manifest_rows = read_rows(Path(manifest))
    with closing(CachedModel(model, **options)) as cached_model:
        rows, _ = select_rows(manifest_rows, split, cached_model.info.config.split_seed, limit)
        vectors, metadata = embed_rows(cached_model, rows, per_window)
    clips = rows.iloc[metadata.pop("clips")]
    columns = {name: clips[column].to_numpy(str) for name, column in MANIFEST_COLUMNS.items()}
    return vectors | columns | {"labels": clips["fake"].to_numpy(np.int64)} | metadata


def embed_rows(model: CachedModel, rows: pd.DataFrame, per_window: bool = False) -> tuple[Arrays, Arrays]:
    """Return the embeddings, and arrays that describe their rows, in which `clips` is an index into `rows`."""
    vectors: list[Arrays] = []
    records: list[dict[str, Any]] = []
    with closing(model.get_predictions(rows["path"].tolist())) as predictions:
        for clip_index, (name, prediction) in enumerate(zip(rows["name"], predictions, strict=True)):
            result = model.get_result(prediction)
            evidence = model.postprocessor.select_evidence(prediction.windows, model.info.streams)
            record = {"clips": clip_index, "status": result.status}
            if result.status != "ok" or evidence is None:
                log.warning(f"{model.name} has no embedding of '{name}': {result.reason}")
                vectors.append({})
                records.append(record)
                continue
            by_window = stack_window_embeddings(evidence.windows, model.info.streams)
            if not per_window:
                vectors.append(average_window_embeddings(by_window))
                records.append(record | {"scores": result.score})
                continue
            positions = get_window_positions([predicted.window for predicted in evidence.windows])
            for index, predicted in enumerate(evidence.windows):
                score = sigmoid(model.postprocessor.get_window_logit(predicted, evidence.subset))
                vectors.append({key: values[index] for key, values in by_window.items()})
                records.append(record | {key: values[index] for key, values in positions.items()} | {"scores": score})
    shapes = {name: vector.shape for row in vectors for name, vector in row.items()}
    if not shapes:
        raise AvdetectError(f"{model.name} has no embedding for any of the {len(rows)} clips")
    table = pd.DataFrame(records).fillna({"faces": -1, "voices": -1})
    return stack_arrays(vectors, shapes), {name: table[name].to_numpy(DTYPES.get(name, float)) for name in table}

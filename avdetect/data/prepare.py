"""Fill the window cache for a manifest, with a size estimate before and a coverage report after."""

import logging
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from avdetect.data.cache import WindowCache
from avdetect.recipes.base import select_evenly_spaced
from avdetect.utils.cluster import map_on_cluster
from avdetect.utils.errors import AvdetectError, MediaError
from avdetect.utils.threads import CORE_COUNT, map_in_threads
from avdetect.workers import WorkerPool

log = logging.getLogger(__name__)
MAX_LISTED_FAILURES = 20

ErrorsByPath = dict[str, str | None]  # None for a clip that was prepared


@dataclass
class PreparedClips:
    clips: pd.DataFrame  # the manifest rows that have windows, with an `entry` column
    failed: pd.DataFrame  # the other rows, with a `reason` column

    def compute_coverage(self) -> pd.DataFrame:
        """Return, for each class, the clip count and the fraction of clips that have each stream."""
        records = [{stream: 1.0 for streams in entry.streams for stream in streams} for entry in self.clips["entry"]]
        records += [{}] * len(self.failed)
        table = pd.DataFrame(records).fillna(0).rename(columns={"video": "face"})
        labels = pd.concat([self.clips["fake"], self.failed["fake"]]).map({False: "real", True: "fake"})
        by_class = table.groupby(labels.to_numpy())
        return pd.concat([by_class.size().rename("clips"), by_class.mean()], axis=1)


def prepare_clips(rows: pd.DataFrame, cache: WindowCache, cluster: str | None = None) -> PreparedClips:
    """Add the clips in `rows` that `cache` lacks. `cluster` is the address of a Ray cluster that does the work."""
    joined_spans = (rows["video_spans"] + " " + rows["audio_spans"]).str.strip()
    spans_by_path = dict(zip(rows["path"], joined_spans, strict=True))
    entries = {path: cache.bind_spans(spans).find_entry(Path(path)) for path, spans in spans_by_path.items()}
    missing = {path: spans_by_path[path] for path, entry in entries.items() if entry is None}
    errors = _fill_cache(cache, missing, cluster) if missing else {}
    entries |= {path: cache.bind_spans(spans).find_entry(Path(path)) for path, spans in missing.items()}
    reasons = {
        path: entry.problem if entry else errors[path] or "it changed while being read"
        for path, entry in entries.items()
    }

    rows = rows.assign(entry=rows["path"].map(entries), reason=[reasons[path] for path in rows["path"]])
    is_usable = rows["reason"].isna()
    prepared = PreparedClips(
        clips=rows[is_usable].drop(columns="reason").reset_index(drop=True),
        failed=rows[~is_usable].drop(columns="entry"),
    )
    if len(prepared.failed):
        first_failures = prepared.failed.head(MAX_LISTED_FAILURES).itertuples()
        details = "".join(f"\n  row {row.row}, {row.name}: {row.reason}" for row in first_failures)
        if not is_usable.any():
            raise AvdetectError(f"none of the {len(rows)} clips can be used:{details}")
        log.warning(f"{len(prepared.failed)} of {len(rows)} clips cannot be used:{details}")
    coverage = prepared.compute_coverage().to_string(float_format="{:.0%}".format)
    log.info(f"Fraction of clips with each stream:\n{coverage}")
    return prepared


def prepare_clip(cache: WindowCache, workers: WorkerPool, path: str) -> str | None:
    """Add the clip at `path` to `cache`. Return the error message if it cannot be decoded."""
    clip = Path(path)
    try:
        if cache.find_entry(clip) is None:
            cache.write_entry(clip, workers.stream_results(cache.recipe.read, clip, cache.window_limit))
    except MediaError as error:
        return str(error)
    return None


def _fill_cache(cache: WindowCache, spans_by_path: dict[str, str], cluster: str | None) -> ErrorsByPath:
    """Prepare an evenly spaced sample of the clips, estimate the disk space for the rest, and prepare it if it fits."""
    paths = list(spans_by_path)
    sample_count = max(4 * CORE_COUNT, min(len(paths) // 50, 200))
    sample_paths = [paths[index] for index in select_evenly_spaced(len(paths), sample_count)]
    workers = WorkerPool()

    def prepare_path(path: str) -> str | None:
        return prepare_clip(cache.bind_spans(spans_by_path[path]), workers, path)

    try:
        start_time = time.monotonic()
        results = map_in_threads(prepare_path, sample_paths, CORE_COUNT, len(sample_paths))
        errors = dict(zip(sample_paths, results, strict=True))
        sample_seconds = time.monotonic() - start_time
        remaining_paths = [path for path in paths if path not in errors]
        if not remaining_paths:
            return errors

        entries = (cache.bind_spans(spans_by_path[path]).find_entry(Path(path)) for path in sample_paths)
        sample_bytes = sum(entry.file.stat().st_size for entry in entries if entry)
        scale = len(remaining_paths) / len(sample_paths)
        log.info(
            f"{len(remaining_paths)} clips left to prepare: about {sample_bytes * scale / 1e9:.2f} GB "
            f"and {sample_seconds * scale / 60:.1f} minutes on this machine"
        )
        _check_free_space(cache.directory, sample_bytes * scale)

        if cluster:
            return errors | _prepare_on_cluster(cluster, cache, {path: spans_by_path[path] for path in remaining_paths})
        results = map_in_threads(prepare_path, remaining_paths, CORE_COUNT, 64 * CORE_COUNT)
        progress = tqdm(results, "Preparing", len(remaining_paths), unit="clip", disable=None)
        return errors | dict(zip(remaining_paths, progress, strict=True))
    finally:
        workers.close()


def _check_free_space(directory: Path, required_bytes: float) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise AvdetectError(
            f"the cache needs about {required_bytes / 1e9:.1f} GB but {directory} has {free_bytes / 1e9:.1f} GB free; "
            "choose another --cache, or lower data.windows"
        )


def _prepare_on_cluster(address: str, cache: WindowCache, spans_by_path: dict[str, str]) -> ErrorsByPath:
    nonempty_spans = {path: spans for path, spans in spans_by_path.items() if spans}
    results = map_on_cluster(address, _create_preparer, (cache, nonempty_spans), list(spans_by_path))
    return dict(zip(spans_by_path, results, strict=True))


def _create_preparer(cache: WindowCache, spans_by_path: dict[str, str]) -> Callable[[list[str]], Iterable[str | None]]:
    """Return the function with which a cluster worker prepares a batch of paths."""
    workers = WorkerPool(1)

    def prepare_paths(paths: list[str]) -> Iterable[str | None]:
        for path in paths:
            yield prepare_clip(cache.bind_spans(spans_by_path.get(path, "")), workers, path)

    return prepare_paths

"""The manifest: a CSV that lists clips with their labels, groups and splits."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from avdetect.data import splits
from avdetect.data.identity import create_path_resolver, hash_identical_files, unify_spellings
from avdetect.data.table import NULL_VALUES, read_all_columns, read_table, write_table
from avdetect.utils.errors import AvdetectError

STREAMS = ("video", "audio")
OPTIONAL_COLUMNS = (
    *("video_fake", "audio_fake", "group", "split", "method", "kind", "dataset"),
    *("original", "video_spans", "audio_spans", "group_source"),
)
COLUMNS = ("path", "name", "row", "fake", *OPTIONAL_COLUMNS, "content_digest")
SPLIT_NAMES = {split: split for split in splits.SPLITS} | {
    "training": "train",
    "validation": "val",
    "valid": "val",
    "dev": "val",
    "testing": "test",
}

_LABEL_VALUES = {"real": False, "fake": True}
_LABEL_NAMES = {False: "real", True: "fake"}
_FLAG_VALUES = {
    **dict.fromkeys(("0", "false", "no"), 0.0),
    **dict.fromkeys(("1", "true", "yes"), 1.0),
    **dict.fromkeys(NULL_VALUES, math.nan),
}
_FLAG_NAMES = {0.0: "0", 1.0: "1"}
_SPAN_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)-(\d+\.?\d*|\.\d+)")


class _RowError(Exception):
    """An invalid row. The message starts with the spreadsheet's row number."""


def read_manifest(path: Path, split_seed: int = 0, unlabelled: bool = False) -> pd.DataFrame:
    """Read and validate the manifest at `path`, without decoding its media files.

    If it has no splits, they are drawn with `split_seed`. If `unlabelled`, a clip without a label is real.
    """
    frame = read_rows(path, unlabelled)
    if (frame["split"] == "").all():
        return splits.draw_splits(frame, split_seed)
    return frame


def read_rows(path: Path, unlabelled: bool = False) -> pd.DataFrame:
    """Read and validate the manifest at `path` as `read_manifest` does, but leave missing splits empty."""
    frame = parse_manifest(path, unlabelled)
    frame["content_digest"] = hash_identical_files(frame["path"])
    with _prefix_errors(path):
        _check_splits(frame, path)
        _check_identical_files(frame, path)
    return frame.reset_index(drop=True)


def parse_manifest(path: Path, unlabelled: bool = False) -> pd.DataFrame:
    """Parse the manifest at `path` into a frame indexed by row number, without checking it for leaks."""
    if unlabelled:
        table = read_table(path, ("path",), ("label", *OPTIONAL_COLUMNS))
        table["label"] = table["label"].replace("", "real")
    else:
        table = read_table(path, ("path", "label"), OPTIONAL_COLUMNS)
    if table.empty:
        raise AvdetectError(f"{path} lists no clips")
    with _prefix_errors(path):
        frame = _parse_table(table, path.parent.resolve())
        _check_duplicates(frame)
        if (frame["split"] != "").any():
            _reject_rows(frame["split"] == "", "the split is empty; set it in every row, or in none to have it drawn")
    return frame


def read_column(path: Path, rows: pd.DataFrame, column: str) -> pd.Series:
    """Return `column` of the manifest at `path` as text, for `rows` from `read_rows`.

    A column of the manifest format is normalized; any other is returned as written.
    """
    if column == "label":
        return rows["fake"].map(_LABEL_NAMES)
    if column in ("video_fake", "audio_fake"):
        return rows[column].map(_FLAG_NAMES).fillna("")
    if column in OPTIONAL_COLUMNS:
        return rows[column]
    table = read_table(path, tuple(dict.fromkeys(("path", column))))
    return rows["row"].map(table[column])


def write_manifest(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` to `path`, with clip paths relative to it.

    `frame` needs only the columns `path` and `fake`. Empty optional columns are omitted.
    """
    frame = frame.assign(**{column: "" for column in OPTIONAL_COLUMNS if column not in frame})
    columns = {"path": _make_paths_relative(frame["path"], path), "label": frame["fake"].map(_LABEL_NAMES)}
    columns |= {column: frame[column] for column in OPTIONAL_COLUMNS}
    columns |= {f"{stream}_fake": frame[f"{stream}_fake"].map(_FLAG_NAMES) for stream in STREAMS}
    columns["original"] = _make_paths_relative(frame["original"], path)
    columns["group"] = _clear_path_groups(frame)
    cells = {column: values.fillna("").tolist() for column, values in columns.items()}
    write_table(path, {name: values for name, values in cells.items() if any(values) or name not in OPTIONAL_COLUMNS})


def copy_rows(source_path: Path, rows: pd.DataFrame, output_path: Path) -> None:
    """Write `rows`, which were parsed from the manifest at `source_path`, to `output_path` with all of their cells."""
    table = read_all_columns(source_path, ("path",)).loc[rows["row"]].set_axis(rows.index)
    for column in ("path", "original"):
        if column in table:
            table[column] = _make_paths_relative(rows[column], output_path)
    if "group" in table:  # a fake may have inherited its group from a row that is not copied
        table["group"] = _clear_path_groups(rows)
    write_table(output_path, {name: table[name].tolist() for name in table.columns})


def select(frame: pd.DataFrame, split: str) -> pd.DataFrame:
    """Return the rows of `frame` in `split`, which is `train`, `val`, `test` or `all`."""
    if split not in (*splits.SPLITS, "all"):
        raise AvdetectError(f"unknown split {split!r}; use train, val, test or all")
    selected = frame if split == "all" else frame[frame["split"] == split]
    if selected.empty:
        counts = ", ".join(f"{count} in {name}" for name, count in frame["split"].value_counts().items())
        raise AvdetectError(f"the manifest has no clips in the split '{split}' (it has {counts or 'none'})")
    return selected.reset_index(drop=True)


def parse_spans(text: str) -> list[tuple[float, float]]:
    """Parse `text` such as `1.2-1.9 3-3.4` into (start, end) pairs in seconds."""
    spans = []
    for token in text.split():
        match = _SPAN_PATTERN.fullmatch(token)
        if not match or float(match[1]) >= float(match[2]):
            raise AvdetectError(f"{token!r} is not a span; write start-end in seconds, like 1.2-1.9 3-3.4")
        spans.append((float(match[1]), float(match[2])))
    return spans


def format_spans(spans: Iterable[tuple[float, float]]) -> str:
    """Format `spans` for a CSV cell, rounded to milliseconds. Zero-length spans are omitted."""
    rounded = [(round(start, 3), round(end, 3)) for start, end in spans]
    return " ".join(f"{start}-{end}" for start, end in rounded if start < end)


def fill_default_groups(frame: pd.DataFrame) -> pd.Series:
    """Return the groups of `frame`. An empty one becomes the original's group, the original's path or the clip's."""
    has_group = frame["group"] != ""
    if has_group.all():
        return unify_spellings(frame["group"])
    groups_by_path = frame[has_group].set_index("path")["group"].to_dict()
    defaults = _map_unique_values(splits.get_source_paths(frame), lambda source: groups_by_path.get(source, source))
    return unify_spellings(frame["group"].where(has_group, defaults))


def format_directory_prefix(directory: Path) -> str:
    """Return `directory` with exactly one trailing separator."""
    return str(directory).rstrip(os.sep) + os.sep


def _make_paths_relative(paths: pd.Series, manifest_path: Path) -> pd.Series:
    """Rewrite `paths` relative to the directory of `manifest_path`. This is many times faster than os.path.relpath."""
    directory = manifest_path.parent.resolve()
    relative_prefixes = {
        format_directory_prefix(ancestor): "../" * depth
        for depth, ancestor in enumerate((directory, *directory.parents))
    }

    def make_relative(path: str) -> str:
        if path and not splits.is_absolute(path):
            path = str(Path(path).resolve())
        for prefix, relative_prefix in relative_prefixes.items():
            if path.startswith(prefix):
                return relative_prefix + path.removeprefix(prefix).replace(os.sep, "/")
        return path

    return _map_unique_values(paths, make_relative)


def _clear_path_groups(frame: pd.DataFrame) -> pd.Series:
    """Return the groups without those that default to an absolute path, which would break if the directory moved."""
    return frame["group"].where(frame["group"] != splits.get_source_paths(frame), "")


def _parse_table(table: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Convert the text cells of `table` to `COLUMNS`. Relative paths are resolved against `directory`."""
    resolve_path = create_path_resolver()
    prefix = format_directory_prefix(directory)

    def make_absolute(path: str) -> str:
        if os.name != "nt" and path[1:3] == ":/":
            raise AvdetectError(f"{path!r} is on a Windows drive; write it relative to the manifest")
        if not splits.is_absolute(path):
            path = prefix + path
        return resolve_path(os.path.normpath(path))

    def parse_original(text: str) -> str:
        return "" if text.lower() in NULL_VALUES else make_absolute(_normalize_separators(text))

    _reject_rows(table["path"] == "", "the path is empty")
    frame = table.assign(row=table.index, name=_map_unique_values(table["path"], _normalize_separators))
    frame["path"] = _map_unique_values(frame["name"], make_absolute)
    frame["original"] = _map_unique_values(table["original"], parse_original)
    frame["fake"] = _parse_choices(table["label"], _LABEL_VALUES, "real or fake").astype(bool)
    frame["split"] = _parse_choices(table["split"], SPLIT_NAMES | {"": ""}, "train, val or test")
    # Some datasets list a real clip as its own original.
    frame["original"] = frame["original"].where(frame["fake"] | (frame["original"] != frame["path"]), "")
    _reject_rows(frame["original"] == frame["path"], "a fake cannot be its own original")
    frame = _infer_stream_labels(frame)
    return frame.assign(group=fill_default_groups(frame), content_digest="")[list(COLUMNS)]


def _infer_stream_labels(frame: pd.DataFrame) -> pd.DataFrame:
    """Validate `video_fake` and `audio_fake`, and fill those that the label, the spans or the other stream imply."""
    is_fake = frame["fake"]
    flags = {}
    for stream in STREAMS:
        flag = _parse_choices(frame[f"{stream}_fake"], _FLAG_VALUES, "0, 1 or empty").astype(float)
        has_spans = _map_unique_values(frame[f"{stream}_spans"], lambda text: bool(parse_spans(text))).astype(bool)
        _reject_rows(~is_fake & (flag == 1), f"the label is real but {stream}_fake is 1")
        _reject_rows(~is_fake & has_spans, f"the label is real but {stream}_spans lists fake spans")
        _reject_rows((flag == 0) & has_spans, f"{stream}_fake is 0 but {stream}_spans lists fake spans")
        flags[stream] = flag.mask(has_spans, 1.0).where(is_fake, 0.0)
    is_video_real = flags["video"] == 0
    is_audio_real = flags["audio"] == 0
    _reject_rows(is_fake & is_video_real & is_audio_real, "the label is fake but video_fake and audio_fake are both 0")
    return frame.assign(
        video_fake=flags["video"].mask(is_fake & is_audio_real, 1.0),
        audio_fake=flags["audio"].mask(is_fake & is_video_real, 1.0),
    )


def _check_duplicates(frame: pd.DataFrame) -> None:
    duplicates = frame[frame["path"].duplicated()]
    if not duplicates.empty:
        duplicate = duplicates.iloc[0]
        first_row = (frame["path"] == duplicate["path"]).idxmax()
        raise _RowError(f"row {duplicate['row']}: {duplicate['name']!r} is already listed in row {first_row}")


def _check_splits(frame: pd.DataFrame, path: Path) -> None:
    if (frame["split"] == "").all():
        return
    for keys, relation in (
        (frame["group"], "is in the same group"),
        (splits.get_source_paths(frame), "shares its original"),
    ):
        crosses_splits = frame["split"] != frame["split"].groupby(keys, sort=False).transform("first")
        if crosses_splits.any():
            clip = frame.loc[crosses_splits.idxmax()]
            key = keys[clip["row"]]
            other = frame.loc[(keys == key).idxmax()]
            raise _RowError(
                f"row {clip['row']}: this clip is in {clip['split']}, but row {other['row']} {relation} "
                f"({key!r}) and is in {other['split']}; related clips must not cross splits. "
                + _format_repair_advice(path)
            )


def _check_identical_files(frame: pd.DataFrame, path: Path) -> None:
    copies = frame[frame["content_digest"] != ""]
    copies = copies.assign(label=copies["fake"].map(_LABEL_NAMES))
    first_copies = copies.groupby("content_digest", sort=False)[["row", "name", "label", "split"]].transform("first")
    for column in ("label", "split"):
        differs = copies[column] != first_copies[column]
        if differs.any():
            clip = copies.loc[differs.idxmax()]
            other = first_copies.loc[differs.idxmax()]
            raise _RowError(
                f"row {clip['row']}: {clip['name']!r} has the {column} {clip[column]}, but the byte-identical "
                f"{other['name']!r} in row {other['row']} has the {column} {other[column]}. "
                + _format_repair_advice(path, "--drop-copies")
            )


def _format_repair_advice(path: Path, *options: str) -> str:
    """Return a sentence that ends with the `split` command, with `options`, that repairs the manifest at `path`."""
    path = path.absolute()
    output_path = path.with_name(f"{path.stem}-repaired.csv")
    command = shlex.join(["avdetect", "split", str(path), *options, "--out", str(output_path)])
    return f"To write a manifest without such rows, run: {command}"


def _normalize_separators(path: str) -> str:
    return path.replace("\\", "/")


def _parse_choices(column: pd.Series, choices: Mapping[str, Any], expected: str) -> pd.Series:
    """Map each cell of `column` through `choices`. `expected` describes the valid values in an error message."""

    def parse_choice(text: str) -> Any:
        key = re.sub(r"(?<=\d)[.,]0{1,2}$", "", text.lower())  # spreadsheets write 1 as 1.0 or 1,00
        if key not in choices:
            raise AvdetectError(f"{text!r} is not {expected}")
        return choices[key]

    return _map_unique_values(column, parse_choice)


def _map_unique_values(column: pd.Series, convert: Callable[[str], Any]) -> pd.Series:
    """Call `convert` once for each distinct value of `column`. An error names the first row that has the value."""
    codes, unique_values = pd.factorize(column, use_na_sentinel=False)
    converted = []
    try:
        for value in unique_values.tolist():
            converted.append(convert(value))
    except AvdetectError as error:
        row_number = column.index[codes == len(converted)][0]
        raise _RowError(f"row {row_number}: {column.name}: {error}") from None
    return pd.Series(converted, dtype=object, name=column.name).take(codes).set_axis(column.index)


def _reject_rows(is_invalid: pd.Series, reason: str) -> None:
    """Raise an error with `reason` that names the first row where `is_invalid` is true, if there is one."""
    invalid_count = is_invalid.sum()
    if invalid_count:
        suffix = f" (and in {invalid_count - 1} more rows)" if invalid_count > 1 else ""
        raise _RowError(f"row {is_invalid.idxmax()}: {reason}{suffix}")


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Convert a `_RowError` to an `AvdetectError` that starts with `path`."""
    try:
        yield
    except _RowError as error:
        raise AvdetectError(f"{path}, {error}") from None

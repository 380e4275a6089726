"""Read and write CSV files as spreadsheets save them, with any common separator, title rows and header spelling."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pandas as pd

from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import write_atomic
from avdetect.utils.outputs import write_output_file

SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
NULL_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "unknown")  # lower-case spellings of an empty cell
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class _Header(NamedTuple):
    separator: str
    row_number: int
    names: list[str]


def read_text(path: Path, newline: str | None = None) -> str:
    """Read the UTF-8 file at `path`, without its byte-order mark."""
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except OSError as error:
        raise AvdetectError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise _create_encoding_error(path) from error


def normalize_header(header: str) -> str:
    """Return the column name for `header`: lower case, with `_` for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def parse_number(text: str) -> float:
    """Parse `text`, which may have a decimal comma or a percent sign. Raise ValueError if it is not a number."""
    digits = text.removesuffix("%").replace(",", ".").replace("−", "-")
    divisor = 100 if text.endswith("%") else 1
    return float(digits) / divisor


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """Read the `required` and `optional` columns of `path` as stripped text, indexed by spreadsheet row number.

    An `optional` column that the file lacks is filled with empty strings.
    """
    text = read_text(path, newline="")
    header = _find_header(path, text, required)
    names = (*required, *optional)
    for name in names:
        if header.names.count(name) > 1:
            raise AvdetectError(f"{path}, row {header.row_number}: the column '{name}' appears twice")
    column_indices = {name: header.names.index(name) for name in names if name in header.names}
    row_numbers, columns = _read_cells(path, text, header, column_indices)
    return pd.DataFrame({name: columns.get(name, "") for name in names}, index=row_numbers, dtype=object)


def read_all_columns(path: Path, required: Sequence[str]) -> pd.DataFrame:
    """Read every column of `path` as `read_table` does. An empty or repeated name gets its column number appended."""
    text = read_text(path, newline="")
    header = _find_header(path, text, required)
    column_indices: dict[str, int] = {}
    for index, name in enumerate(header.names):
        while not name or name in column_indices:
            name = f"{name or 'column'}_{index + 1}"
        column_indices[name] = index
    row_numbers, columns = _read_cells(path, text, header, column_indices)
    return pd.DataFrame(columns, index=row_numbers, dtype=object)


def write_table(path: Path, columns: Mapping[str, Iterable[str]], escape: bool = False) -> None:
    """Write `columns` to the new file `path`. Cells that look like formulas are escaped; `read_table` unescapes them.

    A file name that is not valid UTF-8 is an error, or is written with backslash escapes if `escape` is true.
    """
    try:
        write_output_file(path, _format_csv(columns).encode(errors="backslashreplace" if escape else "strict"))
    except UnicodeEncodeError as error:
        context = error.object[max(error.start - 20, 0) : error.end + 20]
        raise AvdetectError(f"a manifest cannot hold a name that is not UTF-8; rename it: {context!r}") from None
    except OSError as error:
        raise AvdetectError(f"cannot write {path}: {error.strerror}") from error


def serialize_frame(frame: pd.DataFrame) -> bytes:
    """Return the CSV bytes of `frame`, whose cells may be numbers."""
    columns = {str(name): [_format_cell(value) for value in frame[name]] for name in frame}
    return _format_csv(columns).encode(errors="backslashreplace")


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` to `path`, replacing any file there. The caller must hold the lock of the directory."""
    write_atomic(path, serialize_frame(frame))


def _create_encoding_error(path: Path) -> AvdetectError:
    return AvdetectError(f"{path} is not UTF-8 text; from a spreadsheet, save it as 'CSV UTF-8'")


def _find_header(path: Path, text: str, required: Sequence[str]) -> _Header:
    """Find the first row of `text` that has all `required` columns, trying each separator."""
    if "\0" in text:
        raise _create_encoding_error(path)
    head = text[: csv.field_size_limit()]
    fewest_missing = list(required)
    for separator in SEPARATORS:
        records = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
        for row_number, cells in enumerate(islice(records, MAX_TITLE_ROWS + 1), 1):
            names = [normalize_header(cell) for cell in cells]
            missing = [name for name in required if name not in names]
            if not missing:
                return _Header(separator, row_number, names)
            fewest_missing = min(fewest_missing, missing, key=len)
    raise AvdetectError(f"{path} has no header row with the column {' or '.join(map(repr, fewest_missing))}")


def _read_cells(
    path: Path, text: str, header: _Header, column_indices: Mapping[str, int]
) -> tuple[list[int], dict[str, list[str]]]:
    """Return the numbers of the nonempty rows below `header`, and their cells in each of `column_indices`."""
    records = csv.reader(io.StringIO(text, newline=""), delimiter=header.separator, skipinitialspace=True, strict=True)
    column_count = len(header.names)
    columns: dict[str, list[str]] = {name: [] for name in column_indices}
    row_numbers = []
    row_number = header.row_number
    try:
        for row_number, cells in enumerate(islice(records, header.row_number, None), header.row_number + 1):
            if not "".join(cells).strip():
                continue
            if "".join(cells[column_count:]).strip():
                raise AvdetectError(
                    f"{path}, row {row_number}: more cells than the header has; "
                    f"put quotes around text with {header.separator!r}"
                )
            cells += [""] * (column_count - len(cells))
            row_numbers.append(row_number)
            for name, index in column_indices.items():
                cell = cells[index].strip()
                columns[name].append(cell[1:] if cell.startswith("'") and _is_formula_like(cell) else cell)
    except csv.Error as error:
        raise AvdetectError(f"{path}, row {row_number + 1}: broken quotes ({error})") from error
    return row_numbers, columns


def _format_csv(columns: Mapping[str, Iterable[str]]) -> str:
    lines: list[str] = []
    # The writer quotes only the line breaks that occur in its terminator, so it gets both, and they are then removed.
    sink = SimpleNamespace(write=lambda line: lines.append(line.removesuffix("\r\n")))
    writer = csv.writer(sink, lineterminator="\r\n")
    writer.writerow(columns)
    writer.writerows(zip(*(_escape_formulas(list(values)) for values in columns.values()), strict=True))
    return "\n".join([*lines, ""])


def _format_cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        # A leading space stops a minus sign from being escaped as a formula. Adding 0.0 normalizes -0.0.
        padding = " " if value < 0 else ""
        return f"{padding}{value + 0.0:.6g}"
    return str(value)


def _is_formula_like(text: str) -> bool:
    return text.lstrip("'").startswith(FORMULA_PREFIXES)


def _escape_formulas(values: list[str]) -> list[str]:
    formulas = {text for text in set(values) if _is_formula_like(text)}
    if not formulas:
        return values
    return [f"'{text}" if text in formulas else text for text in values]

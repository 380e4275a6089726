"""The types and helpers that importers share: the file index of a downloaded dataset, and the record of one clip."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from scipy.cluster.hierarchy import DisjointSet

from avdetect.data.table import read_table, read_text
from avdetect.utils.errors import AvdetectError

UNKNOWN = math.nan
MISSING_FILE_REASON = "listed but not found"
# Backslashes, carriage returns, undecodable bytes and outer whitespace do not survive a round trip through a manifest.
UNSUPPORTED_NAME_PATTERN = re.compile(r"[\\\r\ud800-\udfff]|^\s|\s$")


class Clip(NamedTuple):
    name: str  # relative to the download's root, or absolute; the same applies to `original`
    fake: bool
    group: str = ""
    split: str = ""
    video_fake: float = 1  # the stream labels of a real clip are ignored
    audio_fake: float = UNKNOWN
    method: str = ""
    original: str = ""
    video_spans: str = ""
    audio_spans: str = ""
    group_source: str = ""


class ImportOptions(NamedTuple):
    official: bool = False  # use the dataset's official split unchanged
    draw_val: bool = False  # with `official`: draw a missing val split from the training groups
    group: str | None = None  # for `folders`: a regular expression that finds the group in a file's path
    fake_streams: Sequence[str] = ()  # for `folders`: rules of the form STREAM or DIRECTORY=STREAM


class Download:
    """An index of the files under `root`. A file's name is its path relative to `root`, with forward slashes."""

    def __init__(self, root: Path, workspace: Path, options: ImportOptions) -> None:
        if not root.is_dir():
            raise AvdetectError(f"{root} is not a directory")
        self.root = root.resolve()
        self.options = options
        self.workspace = workspace.resolve()  # the output directory for assembled clips
        self.skipped: dict[str, str] = {}  # reasons by name
        self.consumed: set[str] = set()  # the names of the inputs of assembled clips
        self.notes: list[str] = []  # messages for the user
        self.names = sorted(self._walk_directory(str(self.root), "", (self.workspace.as_posix(),)))
        self._name_set = set(self.names)
        self._suffix_indexes: dict[int, dict[str, list[str]]] = {}  # by the suffix's count of path components

    def match_files(self, pattern: str) -> list[re.Match[str]]:
        """Return a match for each name whose last path components match `pattern`, ignoring case.

        A match's `string` is the file's name.
        """
        search = re.compile(rf"(?:^|(?<=/))(?:{pattern})$", re.IGNORECASE).search
        return [match for name in self.names if (match := search(name))]

    def find_by_name(self, *file_names: str, required: bool = True) -> list[str]:
        """Return every name whose last component is in `file_names`. If `required`, finding none is an error."""
        suffixes = tuple(f"/{file_name}" for file_name in file_names)
        matches = [name for name in self.names if name.endswith(suffixes) or name in file_names]
        if required and not matches:
            raise AvdetectError(f"no {' or '.join(file_names)} under {self.root}")
        return matches

    def find_by_suffix(self, suffix: str, directory: str = "") -> str:
        """Return the name whose last path components are `suffix`, or "". A match under `directory` is preferred."""
        if directory + suffix in self._name_set:
            return directory + suffix
        matches = self._get_suffix_index(suffix.count("/") + 1).get(suffix.lower(), [])
        matches = [name for name in matches if name.startswith(directory)] or matches
        if len(matches) > 1:
            raise AvdetectError(
                f"{suffix} matches both {matches[0]} and {matches[1]}; import a directory with only one of them"
            )
        return matches[0] if matches else ""

    def find_listed_file(self, suffix: str, directory: str = "") -> str:
        """Call `find_by_suffix` for a file that the metadata lists, and record it as skipped if it is missing."""
        name = self.find_by_suffix(suffix, directory)
        if not name:
            self.skipped[directory + suffix] = MISSING_FILE_REASON
        return name

    def read_json[T](self, name: str, schema: type[T]) -> T:
        """Read the JSON file `name`, and validate it against `schema`."""
        return parse_json(read_text(self.root / name), schema, name)

    def read_rows(
        self, name: str, required: Sequence[str], optional: Sequence[str] = ()
    ) -> list[tuple[str, dict[str, str]]]:
        """Return (location, cells) for each row of the CSV file `name`. Column names have `_` in place of `-`."""
        table = read_table(self.root / name, required, optional)
        return [(f"{name}, row {row_number}", cells) for row_number, cells in table.to_dict("index").items()]

    def read_lines(self, name: str) -> list[tuple[str, str]]:
        """Return (location, text) for each nonempty line of the file `name`."""
        lines = enumerate(read_text(self.root / name).split("\n"), 1)
        return [(f"{name}, line {line_number}", line.strip()) for line_number, line in lines if line.strip()]

    def _get_suffix_index(self, component_count: int) -> dict[str, list[str]]:
        """Return the names, keyed by their last `component_count` path components in lower case."""
        if component_count not in self._suffix_indexes:
            index = defaultdict(list)
            for name in self.names:
                suffix = "/".join(name.split("/")[-component_count:])
                index[suffix.lower()].append(name)
            self._suffix_indexes[component_count] = index
        return self._suffix_indexes[component_count]

    def _walk_directory(self, directory: str, prefix: str, excluded: tuple[str, ...]) -> Iterator[str]:
        """Yield the files under `directory`, each after `prefix`. Follow symlinks, except into `excluded`."""
        try:
            with os.scandir(directory) as scan:
                entries = [entry for entry in scan if not entry.name.startswith((".", "__MACOSX"))]
        except OSError as error:
            self.skipped[prefix] = f"cannot be listed: {error.strerror}"
            return
        for entry in entries:
            name = prefix + entry.name
            if UNSUPPORTED_NAME_PATTERN.search(name):
                self.skipped[ascii(name)] = "a manifest cannot hold this name; rename it"
            elif entry.is_dir():
                target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if target != directory and target not in excluded:
                    yield from self._walk_directory(target, f"{name}/", (*excluded, directory))
            elif entry.is_file():
                yield name
            else:
                self.skipped[name] = "not a regular file"


def parse_json[T](text: str, schema: type[T], location: str) -> T:
    """Parse `text`, and validate it against `schema`. An error message starts with `location`."""
    try:
        return TypeAdapter(schema).validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = "/".join(map(str, first_error["loc"])) or "content"
        raise AvdetectError(f"{location}: {field_path}: {first_error['msg']}") from None


def lookup_choice[T](choices: Mapping[str, T], text: str, location: str) -> T:
    """Return the value of `text` in `choices`, ignoring case. An unknown key is an error that names `location`."""
    if text.lower() not in choices:
        raise AvdetectError(f"{location}: {text!r} is not one of {', '.join(choices)}")
    return choices[text.lower()]


def get_directory_prefix(name: str) -> str:
    """Return the directory of `name` with its trailing slash, or "" for a file in the root."""
    return name[: name.rfind("/") + 1]


def map_connected_ids(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each id in `pairs` to the lowest id of its connected component."""
    components = DisjointSet()
    for first_id, second_id in pairs:
        components.add(first_id)
        components.add(second_id)
        components.merge(first_id, second_id)
    lowest_ids: dict[str, str] = {}
    for component in components.subsets():
        lowest_ids |= dict.fromkeys(component, min(component))
    return lowest_ids

"""A table of results, formatted as text, Markdown, CSV or LaTeX."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from avdetect.data.table import serialize_frame
from avdetect.utils.outputs import write_output_file
from avdetect.utils.text import escape_control_characters

# The columns "X low" and "X high" hold the interval of column X, and "X deviation" its standard deviation over runs.
LOW_SUFFIX = " low"
HIGH_SUFFIX = " high"
STD_SUFFIX = " deviation"
UNCERTAINTY_SUFFIXES = (LOW_SUFFIX, HIGH_SUFFIX, STD_SUFFIX)
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {'"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)
MARKDOWN_ESCAPES = str.maketrans({character: f"\\{character}" for character in "\\`*_[]<>|&"})


def _format_value(value: Any) -> str:
    if pd.isna(value):
        return "n/a"
    return f"{value:.3f}" if isinstance(value, float) else _format_single_line(str(value))


def _format_single_line(text: str) -> str:
    return escape_control_characters(text.replace("\n", " ").replace("\r", " "))


def _format_latex_text(value: Any) -> str:
    text = re.sub(r"\s", " ", _format_value(value))  # pdfLaTeX rejects spaces such as U+202F
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return re.sub(r"-(?=-)", "-{}", text.translate(LATEX_ESCAPES))  # two hyphens would become a dash


def _format_latex_numeric(value: Any, is_bold: bool) -> str:
    text = "--" if pd.isna(value) else _format_value(value).replace("-", "$-$")
    # Unlike \textbf, the series `b` keeps the width of the digits, so the decimal points stay aligned.
    return rf"{{\fontseries{{b}}\selectfont {text}}}" if is_bold else text


@dataclass
class Table:
    name: str  # the stem of its file names
    title: str
    frame: pd.DataFrame
    note: str = ""
    best: dict[str, Literal["max", "min"]] = field(default_factory=dict)  # columns whose best value is bold in LaTeX
    group_column: str | None = None  # groups the rows; the best value is found separately in each group
    omitted_latex_columns: tuple[str, ...] = ()  # these would make the table wider than a page

    def __str__(self) -> str:
        return "\n".join(self.format_lines())

    def format_cells(self) -> list[list[str]]:
        """Return the header and the rows as text. Each interval is in the same cell as its value."""
        columns = []
        for name in self._list_value_columns():
            uncertainties = self._format_uncertainties(name, "({:.3f} to {:.3f})", "± {:.3f}")
            pairs = zip(self.frame[name], uncertainties, strict=True)
            cells = [f"{_format_value(value)} {uncertainty}".strip() for value, uncertainty in pairs]
            columns.append([_format_value(name), *cells])
        return [list(row) for row in zip(*columns, strict=True)]

    def format_lines(self) -> list[str]:
        """Return the title, the aligned rows and the note, for a terminal."""
        rows = self.format_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [_format_single_line(self.title)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.note:
            lines.append(f"  {_format_single_line(self.note)}")
        return lines

    def markdown(self) -> str:
        """Return the table in Markdown."""
        header, *rows = ([cell.translate(MARKDOWN_ESCAPES) for cell in row] for row in self.format_cells())
        separator = ["---"] * len(header)
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, separator, *rows])

    def latex(self) -> str:
        """Return a `tabular` for the booktabs package, with the numbers aligned and the best values in bold."""
        names = [name for name in self._list_value_columns() if name not in self.omitted_latex_columns]
        alignments, columns = zip(*map(self._format_latex_column, names), strict=True)
        header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
        lines = [rf"\begin{{tabular}}{{{''.join(alignments)}}}", r"\toprule", header]
        groups = self._get_row_groups().tolist()
        for index, row in enumerate(rows):
            if index == 0 or groups[index] != groups[index - 1]:
                lines.append(r"\midrule")
            lines.append(row)
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def write_csv(self, path: Path) -> None:
        """Write every column to a new file at `path`."""
        write_output_file(Path(path), serialize_frame(self.frame))

    def _list_value_columns(self) -> list[str]:
        """Return the names of the columns that are not another column's interval or standard deviation."""
        uncertainty_columns = {name + suffix for name in self.frame for suffix in UNCERTAINTY_SUFFIXES}
        return [name for name in self.frame if name not in uncertainty_columns]

    def _get_row_groups(self) -> pd.Series:
        return self.frame[self.group_column] if self.group_column else pd.Series("", self.frame.index)

    def _format_uncertainties(self, name: str, interval_format: str, std_format: str) -> list[str]:
        """Return each row's standard deviation and interval for the column `name`, omitting any that is missing."""
        uncertainties = self.frame.reindex(columns=[name + suffix for suffix in UNCERTAINTY_SUFFIXES]).astype(float)
        texts = []
        for low, high, std in uncertainties.itertuples(index=False):
            std_text = "" if pd.isna(std) else std_format.format(std)
            interval_text = "" if pd.isna(low) else interval_format.format(low, high)
            texts.append(f"{std_text} {interval_text}".strip())
        return texts

    def _find_best_rows(self, name: str) -> pd.Series:
        """Return a mask of each group's best values in the column `name`, compared at the printed precision.

        A group with a single value has no best value.
        """
        if name not in self.best:
            return pd.Series(False, self.frame.index)
        values = self.frame[name].astype(float).map(lambda value: float(f"{value:.3f}"))
        by_group = values.groupby(self._get_row_groups())
        return (values == by_group.transform(self.best[name])) & (by_group.transform("count") > 1)

    def _format_latex_column(self, name: str) -> tuple[str, list[str]]:
        """Return the alignment of the column `name`, and its header followed by its cells."""
        values = self.frame[name]
        header = _format_latex_text(name)
        if not pd.api.types.is_numeric_dtype(values) and values.notna().any():
            return "l", [header, *map(_format_latex_text, values)]
        cells = list(map(_format_latex_numeric, values, self._find_best_rows(name)))
        uncertainties = self._format_uncertainties(name, "[{:.3f}, {:.3f}]", r"$\pm$\,{:.3f}")
        if not any(uncertainties):
            return "r", [header, *cells]
        uncertainties = [text.replace("-", "$-$") for text in uncertainties]
        cells = [rf"{cell} & {{\scriptsize {text}}}" for cell, text in zip(cells, uncertainties, strict=True)]
        return "r@{~}l", [rf"\multicolumn{{2}}{{c}}{{{header}}}", *cells]

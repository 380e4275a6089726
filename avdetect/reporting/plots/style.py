"""Colors, labels and output for all figures. Figures are built without pyplot, so they need no display."""

import io
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from avdetect.reporting.plots.fonts import apply_fallback_fonts
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_file
from avdetect.utils.text import escape_control_characters

DPI = 130
FORMATS = (".png", ".jpg", ".pdf", ".svg")
# The Okabe-Ito palette, which is distinguishable with the common forms of color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
REAL_COLOR = COLORS[0]
FAKE_COLOR = COLORS[1]
MARKERS = "os^DvP<X>*"
LINE_STYLES = ("-", "--", "-.", ":")


def get_distinct_colors(count: int, include_blue: bool = True) -> list[str]:
    """Return `count` different colors. If `include_blue` is False, none resembles the dark blue of real clips."""
    palette = COLORS if include_blue else (*COLORS[1:-1], "#999999", "#8C510A")
    if count <= len(palette):
        return list(palette[:count])
    # In tab20, dark and light shades alternate, and the first is dark blue.
    dark_indices = range(0 if include_blue else 2, 20, 2)
    light_indices = range(1, 20, 2)
    tab20_colors = [to_hex(colormaps["tab20"](index)) for index in (*dark_indices, *light_indices)]
    if count <= len(tab20_colors):
        return tab20_colors[:count]
    return [to_hex(color) for color in colormaps["turbo"](np.linspace(0.15, 1, count))]


def format_label(text: str, max_length: int = 40) -> str:
    """Return the last `max_length` characters of a user's `text`, escaped so that matplotlib draws them literally."""
    label = escape_control_characters(text)
    if len(label) > max_length:
        label = f"…{label[1 - max_length :]}"
    if label.startswith("_"):  # a legend omits such labels
        label = f" {label}"
    return label.replace("$", r"\$")  # a dollar sign starts mathtext


def format_model_labels(names: Iterable[str], max_length: int = 30) -> list[str]:
    """Return a label for each of `names`, without their common leading directories."""
    paths = [name.rstrip("/").removesuffix("/model").split("/") for name in names]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return [format_label("/".join(path), max_length) for path in paths]


def create_panels(count: int, max_columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of `count` panels. `width` and `height` are one panel's size in inches."""
    column_count = min(count, max_columns)
    row_count = math.ceil(count / column_count)
    figure = Figure((column_count * width, row_count * height), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def check_output_path(path: Path, formats: tuple[str, ...] = FORMATS) -> None:
    """Raise `AvdetectError` unless `path` has a suffix in `formats`, does not exist, and can be written."""
    if path.suffix.lower() not in formats:
        raise AvdetectError(f"out must end in one of {', '.join(formats)}, got '{path.suffix}'")
    with create_output_file(path):
        pass


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` encoded as `file_format`, such as "png"."""
    apply_fallback_fonts(figure)
    buffer = io.BytesIO()
    # Publishers reject the Type 3 fonts that matplotlib embeds in a PDF by default.
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=file_format, dpi=DPI)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> Path:
    """Write `figure` to a new file in the format of the suffix of `path`, and return `path`."""
    with create_output_file(path) as staged:
        staged.write_bytes(render_figure(figure, path.suffix[1:].lower()))
    return path

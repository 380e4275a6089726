"""t-SNE maps of clip embeddings, with one panel for each model."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from avdetect.data.manifest import read_column, read_rows
from avdetect.data.table import normalize_header, parse_number, write_frame
from avdetect.evaluation.cached_model import CachedModel, Models, open_models
from avdetect.evaluation.embeddings import embed_rows
from avdetect.evaluation.selection import select_rows
from avdetect.reporting.plots.style import (
    MARKERS,
    check_output_path,
    create_panels,
    format_label,
    format_model_labels,
    get_distinct_colors,
    save_figure,
)
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_digest
from avdetect.utils.outputs import create_output_file

log = logging.getLogger(__name__)
DEFAULT_LIMIT = 2000
MIN_CLIPS = 5
DEFAULT_PERPLEXITY = 30
PCA_COMPONENTS = 50
SOURCE_COLUMNS = ("dataset", "method")  # these color only the fakes, as is usual in papers
REAL_COLOR = "#14285A"
MAX_CATEGORIES = 10  # a numeric column with more distinct values gets a continuous color scale
MAX_LEGEND_ENTRIES = 60
MAX_LEGEND_ROWS = 15
MAX_LEGEND_LABEL_LENGTH = 28
EMPTY_LABEL = "(empty)"
OBJECTIVE_TITLES = {  # of the panels that compare HashFormer's objectives
    "cross-entropy": "(a) cross-entropy",
    "contrastive": "(b) contrastive",
    "weighted": "(c) weighted contrastive",
    "wfa": "(d) weighted, on hash codes (WFA)",
}


def plot_tsne(
    models: Models,
    manifest: str | Path,
    out: str | Path,
    split: str = "test",
    *,
    stream: str = "features",
    colour: str = "dataset",
    perplexity: float | None = None,
    seed: int = 0,
    csv: str | Path | None = None,
    limit: int = DEFAULT_LIMIT,
    **options: Any,
) -> Path:
    """Draw a point for each clip from the `embed` array named `stream`, colored by the manifest column `colour`.

    `csv` is the path of a new file for the points. `options` are passed to `CachedModel`.
    """
    check_output_path(Path(out))
    if perplexity is not None and not perplexity > 0:
        raise AvdetectError(f"perplexity must be greater than 0, got {perplexity:g}")
    manifest_rows = read_rows(Path(manifest))
    color_column = normalize_header(colour)
    manifest_rows["color_value"] = read_column(Path(manifest), manifest_rows, color_column)
    with (
        create_output_file(Path(csv)) if csv else nullcontext() as csv_path,
        open_models(models, **options) as cached_models,
    ):
        if not cached_models:
            raise AvdetectError("models must not be empty")
        rows, _ = select_rows(manifest_rows, split, cached_models[0].info.config.split_seed, limit)
        positions = {model.name: _compute_positions(model, rows, stream, perplexity, seed) for model in cached_models}
        if csv_path:
            write_frame(csv_path, _build_point_table(positions, rows, color_column))
        return save_figure(draw_tsne_maps(positions, rows, color_column, stream), Path(out))


def _compute_positions(
    model: CachedModel, rows: pd.DataFrame, stream: str, perplexity: float | None, seed: int
) -> pd.DataFrame:
    """Return the columns `x` and `y` for those of `rows` that have an embedding of `stream`."""
    arrays, _ = embed_rows(model, rows)
    if stream not in arrays:
        raise AvdetectError(f"stream must be one of {', '.join(arrays)} for {model.name}, got '{stream}'")
    has_embedding = np.isfinite(arrays[stream]).all(axis=1)
    embeddings = arrays[stream][has_embedding]
    clip_count = len(embeddings)
    if clip_count < MIN_CLIPS:
        raise AvdetectError(
            f"t-SNE needs {MIN_CLIPS} clips, but {model.name} has the embedding '{stream}' for only {clip_count}"
        )
    if perplexity is not None and perplexity >= clip_count:
        raise AvdetectError(f"perplexity must be less than the clip count, {clip_count}, got {perplexity:g}")
    if skipped_count := len(rows) - clip_count:
        log.warning(f"{skipped_count} of {len(rows)} clips have no {stream} from {model.name}, and are not drawn.")
    entry = model.cache.get_entry(
        f"t-SNE {compute_digest(embeddings.tobytes())} {embeddings.shape} {perplexity} {seed}"
    )
    positions = entry.read()
    if positions is None:
        positions = compute_tsne(embeddings, perplexity, seed)
        entry.write(positions)
    return pd.DataFrame(positions, rows.index[has_embedding], ["x", "y"])


def compute_tsne(embeddings: np.ndarray, perplexity: float | None = None, seed: int = 0) -> np.ndarray:
    """Return a 2D position for each row of `embeddings`, from a random initialization with `seed`.

    The default `perplexity` is `DEFAULT_PERPLEXITY`, or a third of the other rows if that is less.
    """
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    if not np.ptp(embeddings, axis=0).any():  # t-SNE is undefined if all rows are equal
        return np.zeros((len(embeddings), 2))
    reduced = PCA(min(PCA_COMPONENTS, *embeddings.shape), random_state=0).fit_transform(embeddings)
    perplexity = perplexity or min(DEFAULT_PERPLEXITY, (len(embeddings) - 1) / 3)
    return TSNE(perplexity=perplexity, init="random", random_state=seed % 2**32).fit_transform(reduced)


def _build_point_table(positions: dict[str, pd.DataFrame], rows: pd.DataFrame, color_column: str) -> pd.DataFrame:
    metadata = pd.DataFrame({"path": rows["name"], "label": rows["fake"].map({False: "real", True: "fake"})})
    metadata = metadata.assign(**{column: rows[column] for column in SOURCE_COLUMNS})
    if color_column not in metadata:
        is_reserved = color_column in ("model", "x", "y")
        metadata[f"manifest {color_column}" if is_reserved else color_column] = rows["color_value"]
    tables = {model_name: points.join(metadata) for model_name, points in positions.items()}
    return pd.concat(tables, names=["model"]).reset_index(level=0)


def draw_tsne_maps(positions: dict[str, pd.DataFrame], rows: pd.DataFrame, color_column: str, stream: str) -> Figure:
    """Draw a panel for each frame in `positions`, which has the columns `x` and `y` and is indexed like `rows`.

    `rows` has the columns `fake` and `color_value`, which holds the values of the manifest's `color_column`.
    """
    max_columns = 2 if len(positions) == 4 else 3
    figure, panels = create_panels(len(positions), max_columns, 3.8, 3.6)
    if color_column in SOURCE_COLUMNS:
        styles, handles = _assign_source_styles(rows)
    elif (values := _parse_continuous_values(rows["color_value"])) is not None:
        scale = ScalarMappable(Normalize(values.min(), values.max()), "viridis")
        row_colors = pd.Series(map(to_hex, scale.to_rgba(values.to_numpy())), rows.index)
        styles, handles = _assign_class_markers(rows, row_colors.where(values.notna(), "0.7"))
        figure.colorbar(scale, ax=panels, shrink=0.8).set_label(format_label(color_column))
    else:
        categories = sorted(set(rows["color_value"]))
        colors = dict(zip(categories, get_distinct_colors(len(categories)), strict=True))
        styles, handles = _assign_class_markers(rows, rows["color_value"].map(colors))
        for category, color in colors.items():
            label = format_label(category, MAX_LEGEND_LABEL_LENGTH) or EMPTY_LABEL
            handles.append(_create_legend_handle(label, color, "s"))

    for title, points, panel in zip(format_model_labels(positions, 36), positions.values(), panels, strict=True):
        size = np.clip(4000 / len(points), 6, 36)
        for marker, group in points.join(styles).groupby("marker"):
            panel.scatter(group["x"], group["y"], size, group["color"].tolist(), marker=marker, alpha=0.8, linewidths=0)
        panel.set(xticks=[], yticks=[], xlabel=f"t-SNE of {format_label(stream)}, {len(points)} clips")
        panel.set_title(title, fontsize=11)
    _add_legend(figure, handles)
    return figure


def _parse_continuous_values(cells: pd.Series) -> pd.Series | None:
    """Return `cells` as floats if all are finite or empty and over `MAX_CATEGORIES` are distinct, or else None."""
    try:
        values = cells.map(lambda text: parse_number(text) if text else np.nan).astype(float)
    except ValueError:
        return None
    return values if values.nunique() > MAX_CATEGORIES and not np.isinf(values).any() else None


def _create_legend_handle(label: str, color: str, marker: str) -> Line2D:
    return Line2D([], [], linestyle="", label=label, color=color, marker=marker)


def _assign_source_styles(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[Line2D]]:
    """Return each row's `color` and `marker`, and the legend handles. All real clips have the same style."""
    real_marker, *fake_markers = list(MARKERS)
    sources = sorted(set(rows.loc[rows["fake"], "color_value"]))
    colors = dict(zip(sources, get_distinct_colors(len(sources), include_blue=False), strict=True))
    markers = {source: fake_markers[index % len(fake_markers)] for index, source in enumerate(sources)}
    values = rows["color_value"]
    styles = pd.DataFrame({"color": values.map(colors), "marker": values.map(markers)}, dtype=object)
    styles.loc[~rows["fake"], "color"] = REAL_COLOR
    styles.loc[~rows["fake"], "marker"] = real_marker
    handles = [] if rows["fake"].all() else [_create_legend_handle("real", REAL_COLOR, real_marker)]
    for source in sources:
        label = f"fake: {format_label(source, MAX_LEGEND_LABEL_LENGTH)}" if source else "fake"
        handles.append(_create_legend_handle(label, colors[source], markers[source]))
    return styles, handles


def _assign_class_markers(rows: pd.DataFrame, colors: pd.Series) -> tuple[pd.DataFrame, list[Line2D]]:
    """Return each row's `color` from `colors` and `marker` from its class, and the markers' legend handles."""
    styles = pd.DataFrame({"color": colors, "marker": rows["fake"].map({False: "o", True: "X"})})
    return styles, [_create_legend_handle("real", "0.4", "o"), _create_legend_handle("fake", "0.4", "X")]


def _add_legend(figure: Figure, handles: Sequence[Line2D]) -> None:
    """Add a legend on the right, and widen `figure` to fit it."""
    if len(handles) > MAX_LEGEND_ENTRIES:
        visible_count = MAX_LEGEND_ENTRIES - 1
        overflow_handle = _create_legend_handle(f"and {len(handles) - visible_count} more", "none", "o")
        handles = [*handles[:visible_count], overflow_handle]
    column_count = 1 + (len(handles) - 1) // MAX_LEGEND_ROWS
    max_label_length = max(len(str(handle.get_label())) for handle in handles)
    figure.legend(handles=handles, loc="outside right center", frameon=False, ncols=column_count, fontsize=9)
    figure.set_figwidth(figure.get_figwidth() + column_count * (0.65 + 0.07 * max_label_length))

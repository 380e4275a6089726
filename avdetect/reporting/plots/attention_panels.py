"""The panels of the attention figures. Their positions are fixed in inches, which is faster than a layout engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from PIL import Image

from avdetect.evaluation.attention_maps import FORGERY_MAP, AttendedWindow
from avdetect.reporting.plots.style import COLORS, FAKE_COLOR, REAL_COLOR, format_label
from avdetect.utils.errors import AvdetectError

FACE_FORGERY_MAP = FORGERY_MAP + "video"
AUDIO_FORGERY_MAP = FORGERY_MAP + "audio"
ATTENTION_COLORMAP = colormaps["inferno"]
FORGERY_COLORMAP = colormaps["viridis"]
ATTENTION_LABEL = "attention (1 = panel maximum)"
FORGERY_LABEL = "forgery probability"
MAX_FACE_STEPS = 3  # time steps that are drawn for each window
SPECTROGRAM_RANGE_DB = 70

# Font sizes in points
HEADING_FONT_SIZE = 10
TITLE_FONT_SIZE = 9
LABEL_FONT_SIZE = 8
TICK_FONT_SIZE = 7

# Lengths in inches. A pitch is the distance between the same edges of adjacent panels.
FOOTER_HEIGHT = 0.65  # for the colorbars
HEADER_HEIGHT = 0.6
LEFT_MARGIN = 0.6
PANEL_SIZE = 1.9
FACE_PITCH = 2.05
CHART_PITCH = 3.0
FACE_ROW_HEIGHT = PANEL_SIZE + 0.45
CHART_ROW_HEIGHT = PANEL_SIZE + 0.75
COLORBAR_PITCH = 2.6
GRID_CELL_SIZE = 1.5
GRID_GAP = 0.05
GRID_COLORBAR_PITCH = 2.4
GRID_COLUMN_COUNT = 6

DrawPanel = Callable[[Axes], None]


@dataclass(frozen=True)
class AttentionView:
    """The indices of the layer and the head to draw. None selects the mean over all of them."""

    layer: int | None = None
    head: int | None = None

    def get_weights(self, attended: AttendedWindow, stream: str) -> np.ndarray | None:
        return attended.get_attention(stream, self.layer, self.head)

    def get_face_weights(self, attended: AttendedWindow) -> np.ndarray:
        weights = self.get_weights(attended, "video")
        if weights is None:
            raise AvdetectError("the model has no attention map for the video stream")
        return weights

    def __str__(self) -> str:
        layer = "mean of layers" if self.layer is None else f"layer {self.layer}"
        head = "mean of heads" if self.head is None else f"head {self.head}"
        return f"{layer}, {head}"


def overlay_heatmap(
    crop: np.ndarray, values: np.ndarray, colormap: Colormap = ATTENTION_COLORMAP, max_value: float | None = None
) -> np.ndarray:
    """Blend a grayscale `crop` with a heatmap of `values`, scaled from 0 to `max_value` or to their maximum."""
    max_value = max_value or max(values.max(), 1e-30)
    normalized = Image.fromarray((values / max_value).astype(np.float32))
    height, width = crop.shape[:2]
    heatmap = np.asarray(normalized.resize((width, height), Image.Resampling.BILINEAR))
    grayscale = np.asarray(Image.fromarray(crop).convert("L"))
    return (0.5 * grayscale[..., None] + 127 * colormap(heatmap)[..., :3]).astype(np.uint8)


def draw_face_grid(
    windows: Sequence[AttendedWindow], view: AttentionView, row_titles: Sequence[str], show_forgery: bool
) -> Figure:
    """Draw each window's face at the time step with the most attention. `show_forgery` adds its forgery map."""
    if show_forgery and any(FACE_FORGERY_MAP not in attended.arrays for attended in windows):
        raise AvdetectError("--forgery requires a model with a forgery map for the video stream")
    map_count = 2 if show_forgery else 1
    default_column_count = min(len(windows), GRID_COLUMN_COUNT // map_count)
    column_count = len(windows) // len(row_titles) if row_titles else default_column_count
    row_count = math.ceil(len(windows) / column_count)
    left_margin = 0.35 if row_titles else 0.15
    row_pitch = GRID_CELL_SIZE + GRID_GAP
    column_pitch = 2 * GRID_CELL_SIZE + 3 * GRID_GAP if show_forgery else row_pitch
    content_width = max(column_count * column_pitch, map_count * GRID_COLORBAR_PITCH)
    figure = Figure((left_margin + content_width, row_count * row_pitch + FOOTER_HEIGHT))

    for window_index, attended in enumerate(windows):
        row_index, column_index = divmod(window_index, column_count)
        weights = view.get_face_weights(attended)
        top_step = int(weights.sum(axis=(1, 2)).argmax())
        images = [_overlay_attention(attended, weights, top_step)]
        if show_forgery:
            images.append(_overlay_forgery_map(attended))
        top = GRID_GAP + row_index * row_pitch
        for image_index, image in enumerate(images):
            left = left_margin + column_index * column_pitch + image_index * GRID_CELL_SIZE
            _draw_image(_add_panel(figure, left, top, GRID_CELL_SIZE, GRID_CELL_SIZE), image)
    for row_index, title in enumerate(row_titles):
        top = (row_index + 0.5) * row_pitch
        label = format_label(title, 22)
        _add_text(figure, left_margin / 2, top, label, ha="center", va="center", rotation=90, fontsize=TITLE_FONT_SIZE)
    _add_colorbars(figure, show_forgery, left_margin, GRID_COLORBAR_PITCH)
    return figure


def draw_all_streams(windows: Sequence[AttendedWindow], view: AttentionView, caption: str) -> Figure:
    """Draw two rows for each window: its face images, and its charts over time."""
    face_rows = [_list_face_panels(attended, view) for attended in windows]
    chart_rows = [_list_chart_panels(attended, view) for attended in windows]
    section_heights = [
        0.35 + FACE_ROW_HEIGHT * bool(face_row) + CHART_ROW_HEIGHT * bool(chart_row)
        for face_row, chart_row in zip(face_rows, chart_rows, strict=True)
    ]
    face_width = max(map(len, face_rows)) * FACE_PITCH
    chart_width = max(map(len, chart_rows)) * CHART_PITCH - 0.4
    width = LEFT_MARGIN + max(face_width, chart_width, 7.5)
    figure = Figure((width, HEADER_HEIGHT + sum(section_heights) + FOOTER_HEIGHT))

    add_heading = partial(_add_text, figure, LEFT_MARGIN, va="top", fontsize=HEADING_FONT_SIZE)
    add_heading(0.1, f"{format_label(caption, 100)}\n{str(view).capitalize()}")
    for window_index, attended in enumerate(windows):
        top = HEADER_HEIGHT + sum(section_heights[:window_index])
        window = attended.window
        name = format_label(Path(attended.path).name)
        heading = f"{name}, {window.start:.1f}–{window.end:.1f} s, score {attended.score:.2f}"
        add_heading(top + 0.1, heading, weight="bold")
        face_row = face_rows[window_index]
        _draw_row(figure, face_row, top + 0.75, FACE_PITCH)
        _draw_row(figure, chart_rows[window_index], top + 0.7 + FACE_ROW_HEIGHT * bool(face_row), CHART_PITCH)
    has_forgery_map = any(FACE_FORGERY_MAP in attended.arrays for attended in windows)
    _add_colorbars(figure, has_forgery_map, LEFT_MARGIN, COLORBAR_PITCH)
    return figure


def _add_panel(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Add axes at `left` and `top`, in inches from the figure's top left corner."""
    figure_width, figure_height = figure.get_size_inches()
    bottom_fraction = 1 - (top + height) / figure_height
    return figure.add_axes((left / figure_width, bottom_fraction, width / figure_width, height / figure_height))


def _add_text(figure: Figure, left: float, top: float, text: str, **style: Any) -> None:
    """Add `text` at `left` and `top`, in inches from the figure's top left corner."""
    figure.text(left, figure.get_figheight() - top, text, transform=figure.dpi_scale_trans, **style)


def _add_colorbars(figure: Figure, show_forgery: bool, left: float, pitch: float) -> None:
    """Add the attention colorbar to the footer, followed by the forgery colorbar if `show_forgery` is True."""
    colorbars = [(ATTENTION_COLORMAP, ATTENTION_LABEL)]
    if show_forgery:
        colorbars.append((FORGERY_COLORMAP, FORGERY_LABEL))
    for index, (colormap, label) in enumerate(colorbars):
        panel = _add_panel(figure, left + index * pitch, figure.get_figheight() - 0.52, pitch - 0.4, 0.1)
        figure.colorbar(ScalarMappable(cmap=colormap), panel, orientation="horizontal", ticks=[0, 0.5, 1])
        panel.set_xlabel(label, fontsize=LABEL_FONT_SIZE, labelpad=1)
        panel.tick_params(labelsize=TICK_FONT_SIZE)


def _draw_row(figure: Figure, row: Sequence[DrawPanel], top: float, pitch: float) -> None:
    for column_index, draw_panel in enumerate(row):
        draw_panel(_add_panel(figure, LEFT_MARGIN + column_index * pitch, top, PANEL_SIZE, PANEL_SIZE))


def _draw_image(panel: Axes, image: np.ndarray, title: str = "") -> None:
    panel.imshow(image)
    panel.set_axis_off()
    if title:
        panel.set_title(title, fontsize=TITLE_FONT_SIZE)


def _overlay_attention(attended: AttendedWindow, weights: np.ndarray, step: int) -> np.ndarray:
    crops = attended.arrays["crops"]
    return overlay_heatmap(crops[step * len(crops) // len(weights)], weights[step])


def _overlay_forgery_map(attended: AttendedWindow) -> np.ndarray:
    crops = attended.arrays["crops"]
    return overlay_heatmap(crops[len(crops) // 2], attended.arrays[FACE_FORGERY_MAP], FORGERY_COLORMAP, max_value=1)


def _list_face_panels(attended: AttendedWindow, view: AttentionView) -> list[DrawPanel]:
    crops = attended.arrays.get("crops")
    if crops is None:
        return []
    images = {"face": crops[len(crops) // 2]}
    weights = view.get_weights(attended, "video")
    if weights is not None:
        step_count = len(weights)
        steps = np.linspace(0, step_count - 1, min(step_count, MAX_FACE_STEPS)).round().astype(int)
        for step in steps.tolist():
            fraction = weights[step].sum() / weights.sum()
            title = f"attention, time step {step + 1} of {step_count}\n{fraction:.0%} of the total"
            images[title] = _overlay_attention(attended, weights, step)
    if FACE_FORGERY_MAP in attended.arrays:
        images["forgery map"] = _overlay_forgery_map(attended)
    return [partial(_draw_image, image=image, title=title) for title, image in images.items()]


def _list_chart_panels(attended: AttendedWindow, view: AttentionView) -> list[DrawPanel]:
    panels: list[DrawPanel] = []
    if "spectrogram" in attended.arrays:
        audio_weights = view.get_weights(attended, "audio")
        panels.append(partial(_draw_spectrogram, attended=attended, weights=audio_weights))
        if audio_weights is not None and len(audio_weights) > 1:
            panels.append(partial(_draw_audio_patches, attended=attended, weights=audio_weights))
        if AUDIO_FORGERY_MAP in attended.arrays:
            panels.append(partial(_draw_audio_forgery_map, attended=attended))
    landmark_weights = view.get_weights(attended, "landmarks")
    if landmark_weights is not None:
        panels.append(partial(_draw_landmarks, attended=attended, weights=landmark_weights))
    if "agreement" in attended.arrays:
        panels.append(partial(_draw_agreement, attended=attended))
    return panels


def _set_labels(panel: Axes, title: str, y_label: str, x_label: str = "time (s)") -> None:
    panel.set_title(title, fontsize=TITLE_FONT_SIZE)
    panel.set_xlabel(x_label, fontsize=LABEL_FONT_SIZE, labelpad=1)
    panel.set_ylabel(y_label, fontsize=LABEL_FONT_SIZE, labelpad=2)
    panel.tick_params(labelsize=TICK_FONT_SIZE)
    panel.locator_params(nbins=4)


def _compute_step_edges(attended: AttendedWindow, step_count: int) -> np.ndarray:
    """Return the times in seconds that divide the window into `step_count` equal steps."""
    return np.linspace(attended.window.start, attended.window.end, step_count + 1)


def _draw_attention_over_time(panel: Axes, attended: AttendedWindow, weights: np.ndarray) -> None:
    """Draw `weights`, divided by their mean, on a secondary y axis."""
    relative_weights = weights / weights.mean()
    twin = panel.twinx()
    twin.stairs(relative_weights, _compute_step_edges(attended, len(weights)), baseline=None, color=FAKE_COLOR, lw=1.6)
    twin.set_ylim(0, 1.15 * relative_weights.max())
    twin.set_ylabel("attention (1 = uniform)", color=FAKE_COLOR, fontsize=LABEL_FONT_SIZE, labelpad=2)
    twin.tick_params(labelsize=TICK_FONT_SIZE)
    twin.locator_params(axis="y", nbins=4)


def _draw_spectrogram(panel: Axes, attended: AttendedWindow, weights: np.ndarray | None) -> None:
    decibels = attended.arrays["spectrogram"]
    max_khz = attended.arrays["frequencies"][-1] / 1000
    extent = (attended.window.start, attended.window.end, 0, max_khz)
    min_decibels = decibels.max() - SPECTROGRAM_RANGE_DB
    panel.imshow(decibels, "Greys", aspect="auto", origin="lower", extent=extent, vmin=min_decibels)
    _set_labels(panel, "spectrogram" if weights is not None else "spectrogram: not attended to", "kHz")
    if weights is not None:
        _draw_attention_over_time(panel, attended, weights.sum(axis=0))


def _draw_audio_patches(panel: Axes, attended: AttendedWindow, weights: np.ndarray) -> None:
    """Draw `weights` by band and time. They cannot overlay the spectrogram, since bands may be nonlinear in hertz."""
    extent = (attended.window.start, attended.window.end, 0, len(weights))
    panel.imshow(weights, ATTENTION_COLORMAP, aspect="auto", origin="lower", extent=extent, vmin=0)
    _set_labels(panel, "attention on audio patches", "frequency band, low to high")


def _draw_audio_forgery_map(panel: Axes, attended: AttendedWindow) -> None:
    probabilities = attended.arrays[AUDIO_FORGERY_MAP]
    panel.stairs(probabilities, _compute_step_edges(attended, len(probabilities)), fill=True, color=COLORS[2])
    panel.set(xlim=(attended.window.start, attended.window.end), ylim=(0, 1))
    _set_labels(panel, "forgery in the voice", FORGERY_LABEL)


def _draw_landmarks(panel: Axes, attended: AttendedWindow, weights: np.ndarray) -> None:
    mouth_opening = attended.arrays["mouth_opening"]
    edges = _compute_step_edges(attended, len(mouth_opening))
    centers = (edges[:-1] + edges[1:]) / 2
    panel.plot(centers, mouth_opening, ":", color=REAL_COLOR)
    panel.set_xlim(edges[0], edges[-1])
    _set_labels(panel, "landmarks", "mouth opening (dotted)")
    _draw_attention_over_time(panel, attended, weights)


def _draw_agreement(panel: Axes, attended: AttendedWindow) -> None:
    """Draw the lip-to-speech agreement matrix. Matching lips give a line on the diagonal, offset by any audio lag."""
    span = (attended.window.start, attended.window.end)
    extent = (*span, *span)
    image = panel.imshow(attended.arrays["agreement"], "RdBu_r", origin="lower", extent=extent, vmin=-1, vmax=1)
    panel.plot(span, span, ":", color="black", lw=0.7)
    _set_labels(panel, "lip-to-speech agreement", "lip time (s)", "speech time (s)")
    colorbar = panel.figure.colorbar(image, panel.inset_axes((1.04, 0, 0.05, 1)), ticks=[-1, 0, 1])
    colorbar.ax.tick_params(labelsize=TICK_FONT_SIZE)

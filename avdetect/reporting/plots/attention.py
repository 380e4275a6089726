"""Attention and forgery maps, written as a figure, a grid of faces, a video or arrays."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from avdetect.evaluation.attention_maps import (
    AttendedWindow,
    compute_face_attention,
    compute_top_window_attention,
    score_windows,
)
from avdetect.evaluation.cached_model import AnyModel, CachedModel
from avdetect.reporting.plots.attention_panels import AttentionView, draw_all_streams, draw_face_grid, overlay_heatmap
from avdetect.reporting.plots.style import FORMATS, check_output_path, save_figure
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_file

MAX_FIGURE_CLIPS = 12
MAX_GRID_CLIPS = 100
VIDEO_FPS = 25
VIDEO_WIDTH = 448
CAPTION_HEIGHT = 32


def plot_attention(
    model: AnyModel,
    clips: Sequence[str | Path],
    out: str | Path,
    *,
    at: float | None = None,
    layer: int | None = None,
    head: int | None = None,
    faces: bool = False,
    row_titles: Sequence[str] = (),
    forgery: bool = False,
    arrays: str | Path | None = None,
    **options: Any,
) -> Path:
    """Draw each clip's highest-scoring window, or its window at `at` seconds. If `out` is an MP4, draw every window.

    `layer` and `head` are indices from 0; None averages the maps. `faces` draws only a grid of faces, with a row for
    each of `row_titles`, and `forgery` adds each face's forgery map to that grid. `arrays` is the path of a new NPZ
    file for the maps of every layer and head. `options` are passed to `CachedModel`.
    """
    output_path = Path(out)
    paths = [str(clip) for clip in clips]
    view = AttentionView(layer, head)
    check_output_path(output_path, (*FORMATS, ".mp4"))
    is_video = output_path.suffix.lower() == ".mp4"
    _check_clip_count(len(paths), is_video, faces)
    if is_video and (at is not None or faces or arrays):
        raise AvdetectError("--at, --faces and --arrays cannot be used with an MP4 output, which shows every window")
    if (row_titles or forgery) and not faces:
        raise AvdetectError("--row and --forgery require --faces")
    if row_titles and len(paths) % len(row_titles):
        raise AvdetectError(f"the clip count, {len(paths)}, must be a multiple of the row count, {len(row_titles)}")

    with ExitStack() as stack:
        arrays_path = stack.enter_context(create_output_file(Path(arrays))) if arrays else None
        cached_model = stack.enter_context(closing(CachedModel(model, **options)))
        windows_by_clip = score_windows(cached_model, paths)
        if is_video:
            return _write_video(compute_face_attention(cached_model, paths[0], windows_by_clip[0]), view, output_path)
        top_windows = [
            compute_top_window_attention(cached_model, path, windows, at, needs_face=faces)
            for path, windows in zip(paths, windows_by_clip, strict=True)
        ]
        if arrays_path:
            _write_arrays(top_windows, arrays_path)
        if faces:
            return save_figure(draw_face_grid(top_windows, view, row_titles, forgery), output_path)
        return save_figure(draw_all_streams(top_windows, view, cached_model.info.attention_caption), output_path)


def _check_clip_count(clip_count: int, is_video: bool, is_grid: bool) -> None:
    if is_video and clip_count != 1:
        raise AvdetectError(f"an MP4 output requires exactly 1 clip, got {clip_count}")
    if not 1 <= clip_count <= (MAX_GRID_CLIPS if is_grid else MAX_FIGURE_CLIPS):
        raise AvdetectError(
            f"a figure requires 1 to {MAX_FIGURE_CLIPS} clips, or up to {MAX_GRID_CLIPS} with --faces, got {clip_count}"
        )


def _write_arrays(windows: Sequence[AttendedWindow], path: Path) -> None:
    """Write an NPZ file in which each array's name starts with its window's index, as in `0/attention/video`."""
    arrays: dict[str, Any] = {
        "paths": np.array([attended.path for attended in windows]),
        "starts": np.array([attended.window.start for attended in windows]),
        "ends": np.array([attended.window.end for attended in windows]),
        "scores": np.array([attended.score for attended in windows]),
    }
    for index, attended in enumerate(windows):
        arrays |= {f"{index}/{name}": array for name, array in attended.arrays.items()}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _write_video(windows: Iterable[AttendedWindow], view: AttentionView, path: Path) -> Path:
    from avdetect.media.writer import write_clip

    with create_output_file(path) as staged:
        write_clip(staged, _render_video_frames(windows, view), fps=VIDEO_FPS)
    return path


def _render_video_frames(windows: Iterable[AttendedWindow], view: AttentionView) -> Iterator[np.ndarray]:
    """Yield frames that span each window's duration. Segments without a face are skipped; the caption has the time."""
    import cv2

    for attended in windows:
        window = attended.window
        crops = attended.arrays["crops"]
        weights = view.get_face_weights(attended)
        frame_count = round((window.end - window.start) * VIDEO_FPS)
        height = 2 * round(VIDEO_WIDTH * crops.shape[1] / crops.shape[2] / 2)
        caption = np.zeros((CAPTION_HEIGHT, VIDEO_WIDTH, 3), np.uint8)
        text = f"attention, {window.start:.1f}-{window.end:.1f} s, score {attended.score:.2f}"
        cv2.putText(caption, text, (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 1, cv2.LINE_AA)
        for frame_index in range(frame_count):
            crop = cv2.resize(crops[frame_index * len(crops) // frame_count], (VIDEO_WIDTH, height))
            frame_weights = weights[frame_index * len(weights) // frame_count]
            yield np.concatenate([overlay_heatmap(crop, frame_weights), caption])

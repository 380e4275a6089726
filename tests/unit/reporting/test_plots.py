"""The t-SNE, attention and mask figures."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import avdetect
from avdetect.cli import app
from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.evaluation.attention_maps import AttendedWindow
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.recipes.base import Window
from avdetect.reporting.plots.attention import plot_attention
from avdetect.reporting.plots.attention_panels import AttentionView, draw_all_streams, overlay_heatmap
from avdetect.reporting.plots.style import get_distinct_colors
from avdetect.reporting.plots.tsne import compute_tsne, plot_tsne
from helpers.clips import add_blinking


@pytest.fixture
def clip(toy_manifest):
    return toy_manifest.with_name("test-9-both.mp4")


def test_tsne_draws_panel_per_model_and_escapes_names(detector, toy_shield, toy_manifest, tmp_path):
    models = {r"$\oops$": detector, "shield": toy_shield}
    svg = plot_tsne(models, toy_manifest, tmp_path / "a.svg", colour="method", limit=6).read_text()
    assert svg.count("t-SNE of features, 6 clips") == 2
    assert "fake: flat-voice" in svg


def test_tsne_rejects_invalid_options(detector, toy_shield, toy_manifest, tmp_path):
    for model, options, message in (
        (toy_shield, {"stream": "codes"}, "stream must be one of features.*got 'codes'"),
        (detector, {"limit": 2}, "needs 5 clips"),
        (detector, {"perplexity": 6}, "less than the clip count, 6, got 6"),
        (detector, {"colour": "age"}, "no header row with the column 'age'"),
    ):
        with pytest.raises(avdetect.AvdetectError, match=message):
            plot_tsne(model, toy_manifest, tmp_path / "a.png", **{"limit": 6} | options)


def test_tsne_colors_by_any_column_and_exports_points(detector, toy_manifest, tmp_path):
    camera_makes = ["north", "south", ""] * 4
    rows = pd.read_csv(toy_manifest).query("split == 'test'")
    rows["path"] = [toy_manifest.with_name(name) for name in rows["path"]]
    manifest = tmp_path / "clips.csv"
    rows.assign(**{"Camera Make": camera_makes, "age": range(20, 32)}).to_csv(manifest)

    def plot_column(column, seed):
        csv_path = tmp_path / f"{seed}.csv"
        options = {"stream": "audio", "colour": column, "seed": seed, "perplexity": 3, "csv": csv_path}
        svg = plot_tsne(detector, manifest, tmp_path / f"{seed}.svg", **options).read_text()
        return svg, pd.read_csv(csv_path, keep_default_na=False)

    camera_svg, camera_points = plot_column("Camera Make", seed=1)
    age_svg, age_points = plot_column("age", seed=2)
    expected = compute_tsne(avdetect.embed(detector, manifest)["audio"], perplexity=3, seed=1)
    np.testing.assert_allclose(camera_points[["x", "y"]], expected, rtol=1e-4)
    assert camera_points["camera_make"].tolist() == camera_makes
    assert not np.allclose(camera_points["x"], age_points["x"])
    assert "<!-- south" in camera_svg
    assert "<!-- age" in age_svg


def test_tsne_preserves_clusters():
    clusters = np.arange(20) % 2
    positions = compute_tsne(np.random.default_rng(0).standard_normal((20, 8)) + 30 * clusters[:, None])
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    nearest_indices = distances.argsort()[:, 1]
    assert (clusters[nearest_indices] == clusters).all()


def test_tsne_accepts_identical_embeddings():
    assert compute_tsne(np.ones((6, 4))).shape == (6, 2)


@pytest.mark.parametrize("include_blue", [True, False])
def test_colors_are_distinct(include_blue):
    assert all(len(set(get_distinct_colors(count, include_blue))) == count for count in range(61))


def test_heatmap_peaks_at_highest_weight():
    weights = np.zeros((4, 4), np.float32)
    weights[0, 3] = 0.01
    brightness = overlay_heatmap(np.zeros((40, 80, 3), np.uint8), weights).sum(axis=-1)
    assert brightness[0, -1] == brightness.max() > 10 * brightness[-1, 0]


def test_attention_figure_includes_audio_only_clip(detector, clip, tmp_path):
    audio_clip = write_clip(tmp_path / "voice.mp4", samples=synthesize_toy_voice(1))
    svg = plot_attention(detector, [clip, audio_clip], tmp_path / "a.svg", at=0.5, layer=-1, head=1).read_text()
    assert svg.count("0.0–1.0 s") == svg.count("<!-- spectrogram") == 2
    assert "Layer -1, head 1" in svg
    assert svg.count("<!-- forgery map") == svg.count("<!-- lip-to-speech agreement") == 1


def test_attention_rejects_invalid_options_without_writing(detector, clip, tmp_path):
    audio_clip = write_clip(tmp_path / "voice.mp4", samples=synthesize_toy_voice(1))
    for clips, file_name, options, message in (
        ([clip], "a.png", {"at": 9}, "no scored window at 9 s"),
        ([clip], "a.png", {"layer": 2, "arrays": tmp_path / "a.npz"}, "layer must be from -2 to 1 .*got 2"),
        ([audio_clip], "a.png", {"faces": True}, "no scored face"),
        ([clip] * 3, "a.png", {"faces": True, "row_titles": "ab"}, "3, must be a multiple of the row count, 2"),
        ([audio_clip], "a.mp4", {}, "no scored face"),
        ([clip] * 2, "a.mp4", {}, "exactly 1 clip, got 2"),
        ([clip] * 13, "a.png", {}, "1 to 12 clips.*got 13"),
    ):
        with pytest.raises(avdetect.AvdetectError, match=message):
            plot_attention(detector, clips, tmp_path / file_name, **options)
    assert list(tmp_path.iterdir()) == [audio_clip]


def test_attention_arrays_match_scoring(detector, clip, tmp_path):
    options = {"faces": True, "forgery": True, "row_titles": ["swap", "lips"], "arrays": tmp_path / "a.npz"}
    assert "<!-- swap" in plot_attention(detector, [clip] * 2, tmp_path / "a.svg", at=1.5, **options).read_text()
    arrays = dict(np.load(tmp_path / "a.npz"))
    predicted = detector.predict(clip).windows[1]
    window = [event for event in detector.read_windows(clip) if isinstance(event, Window)][1]
    for stream, maps in detector.engine.compute_attention([window]).items():
        np.testing.assert_allclose(arrays[f"0/attention/{stream}"].mean(axis=(0, 1)), maps[0], atol=1e-6)
    np.testing.assert_allclose(arrays["0/forgery/video"], predicted.maps["video"], atol=1e-3)
    zero_lag_agreement = np.mean([by_lag[len(by_lag) // 2] for by_lag in predicted.agreement.values()])
    assert arrays["0/agreement"].diagonal().mean() == pytest.approx(zero_lag_agreement, abs=0.01)


def test_voice_over_has_no_audio_attention(detector, tmp_path):
    frames = add_blinking(toy_frames(1, talking=False))
    clip = write_clip(tmp_path / "a.mp4", frames, synthesize_toy_voice(1))
    assert detector.predict(clip).windows[0].window.voice_over
    svg = plot_attention(detector, [clip], tmp_path / "a.svg", arrays=tmp_path / "a.npz").read_text()
    arrays = dict(np.load(tmp_path / "a.npz"))
    assert "not attended to" in svg
    assert "0/attention/video" in arrays
    assert not {"0/attention/audio", "0/agreement"} & set(arrays)


def test_audio_patch_panel_shows_selected_layer_and_head():
    weights = np.random.default_rng(0).random((2, 3, 4, 5))
    arrays = {"attention/audio": weights, "spectrogram": np.zeros((9, 9)), "frequencies": np.arange(9)}
    attended = AttendedWindow("a.wav", Window(0, 1, {}), 0.5, arrays)
    figure = draw_all_streams([attended], AttentionView(layer=1, head=2), "")
    [panel] = (panel for panel in figure.axes if "patches" in panel.get_title())
    assert np.array_equal(panel.images[0].get_array(), weights[1, 2])
    assert panel.images[0].origin == "lower"


def test_attention_video_spans_all_windows(toy_shield, clip, tmp_path):
    assert Media(plot_attention(toy_shield, [clip], tmp_path / "a.mp4")).duration == pytest.approx(2)


def test_plot_rejects_existing_file_and_unknown_suffix(tmp_path):
    def run_plot_mask(file_name):
        return CliRunner().invoke(app, ["plot", "mask", "--out", str(tmp_path / file_name)])

    assert run_plot_mask("mask.png").exit_code == 0
    with Image.open(tmp_path / "mask.png") as image:
        assert image.format == "PNG"
    assert "exists" in str(run_plot_mask("mask.png").exception)
    assert "must end in" in str(run_plot_mask("mask.txt").exception)

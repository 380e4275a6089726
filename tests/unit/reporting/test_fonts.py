"""Labels in any common script are drawn without missing glyphs."""

import warnings

import pytest
from matplotlib.figure import Figure

from avdetect.reporting.plots.style import format_label, render_figure

LABELS = [
    "中文视频 繁體",
    "日本語のかな",
    "한국어",
    "видео βίντεο וידאו",
    "می\N{ZERO WIDTH NON-JOINER}خواهم ہے",
    "हिन्दी বাংলা தமிழ் తెలుగు",
    "ไทยน้ำ ខ្មែរ မြန်မာ አማርኛ",
    "🎬 9.41\N{NARROW NO-BREAK SPACE}AM",
]


def render_without_missing_glyphs(figure, file_format):
    """Render `figure`, and raise matplotlib's warning about a missing glyph as an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        return render_figure(figure, file_format)


@pytest.mark.parametrize("file_format", ["png", "pdf", "svg"])
def test_common_scripts_have_glyphs(file_format, caplog):
    figure = Figure()
    axes = figure.add_subplot()
    for label in LABELS:
        axes.plot([], [], label=format_label(label))
    legend = axes.legend()
    axes.set_title(format_label(LABELS[0]), fontweight="bold")
    render_without_missing_glyphs(figure, file_format)
    assert [text.get_text() for text in legend.get_texts()] == LABELS
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_character_without_font_is_escaped_with_warning(caplog):
    figure = Figure()
    text = figure.text(0, 0, format_label("中\U000d0000"))  # an unassigned code point
    render_without_missing_glyphs(figure, "png")
    assert text.get_text() == r"中\U000d0000"
    assert r"No installed font has \U000d0000" in caplog.text

"""The figure of an attention mask, which shows the keys that each query may attend to."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from avdetect.reporting.plots.style import FAKE_COLOR, check_output_path, create_panels, save_figure

TOKENS_PER_STREAM = 4  # in the figure; a window has many more
ALLOWED_COLOR = FAKE_COLOR
BLOCKED_COLOR = "0.93"


def plot_mask(
    build_mask: Callable[[torch.Tensor], torch.Tensor], streams: Sequence[str], title: str, out: str | Path
) -> Path:
    """Draw the mask that `build_mask` returns for each token's index in `streams`, with -1 for a fusion token."""
    check_output_path(Path(out))
    labels = ["fusion", *streams]
    stream_indices = torch.arange(-1, len(streams)).repeat_interleave(TOKENS_PER_STREAM)
    mask = build_mask(stream_indices).numpy()
    figure, [panel] = create_panels(1, 1, 4.8, 4.6)
    panel.pcolormesh(mask, cmap=ListedColormap([BLOCKED_COLOR, ALLOWED_COLOR]), edgecolors="white", linewidth=1)
    ticks = [TOKENS_PER_STREAM * (index + 0.5) for index in range(len(labels))]
    panel.set_xticks(ticks, labels)
    panel.set_yticks(ticks, labels)
    panel.set(title=title, xlabel="keys", ylabel="queries", aspect="equal", ylim=(len(mask), 0), frame_on=False)
    handles = [Patch(color=ALLOWED_COLOR, label="may attend"), Patch(color=BLOCKED_COLOR, label="blocked")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    return save_figure(figure, Path(out))

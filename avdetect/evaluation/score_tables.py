"""One model's results on a manifest's clips. Every metric and curve is computed from these tables."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

OVERALL = "overall"  # the task that uses every stream and the clip's label
TASK_TITLES = {"video": "faces", "audio": "voices"}
UNNAMED = "(unnamed)"
RESULT_COLUMNS = ["logit", "score", "threshold", "real_threshold", "verdict", "label"]
WINDOW_COLUMNS = ["clip", "start", "end", "score", "fake"]
# The column `forged`, by (video_fake, audio_fake). It is empty unless a clip has both tracks and both labels.
FORGED_STREAMS = {(0, 0): "none", (0, 1): "audio", (1, 0): "video", (1, 1): "both"}


def to_json_value(value: Any) -> Any:
    """Return `value` with None for each NaN or infinity, which JSON cannot represent."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def get_forged_streams(video_fake: pd.Series, audio_fake: pd.Series) -> list[str]:
    return [FORGED_STREAMS.get(labels, "") for labels in zip(video_fake, audio_fake, strict=True)]


@dataclass(frozen=True, eq=False)
class ScoreTables:
    """Every table but `windows` is indexed like `clips`, which has a row for each clip, scored or not."""

    model: str
    metadata: dict[str, Any]  # the model's hash, streams and training data, and how the clips were selected
    clips: pd.DataFrame  # the manifest's columns, `status` and `reason`
    results: dict[str, pd.DataFrame]  # by subset: RESULT_COLUMNS. `label` is that of the subset's streams, or NaN
    windows: pd.DataFrame  # WINDOW_COLUMNS. `clip` is an index of `clips`; `fake` is NaN if the spans are unknown
    properties: pd.DataFrame  # of the files, for the shortcut audit
    details: pd.DataFrame
    lip_sync: pd.DataFrame
    degraded: dict[str, "ScoreTables"] = field(default_factory=dict)  # by condition

    @property
    def streams(self) -> list[str]:
        return self.metadata["streams"]

    @property
    def subsets(self) -> list[str]:
        """The names of the stream subsets. The last has every stream."""
        return self.metadata["subsets"]

    def get_results(self, subset: str = OVERALL) -> pd.DataFrame:
        """Return every clip with its results from `subset`, and whether the model has a threshold for each verdict."""
        clips = self.clips.join(self.results[self.subsets[-1] if subset == OVERALL else subset])
        real_threshold = "real_threshold" if self.metadata.get("records_real_threshold", True) else "threshold"
        return clips.assign(
            can_be_fake=clips["threshold"].notna() | (clips["verdict"] == "fake"),
            can_be_real=clips[real_threshold].notna() | (clips["verdict"] == "real"),
        )

    def get_task(self, name: str = OVERALL, use_clip_label: bool = False) -> pd.DataFrame:
        """Return the rows of `get_results` that have a logit and a label, with that label in the column `fake`.

        `name` is "overall", or a subset such as "video+landmarks". A subset has the label of its streams, unless
        `use_clip_label`. The task is empty if the model lacks one of its streams.
        """
        if name not in (OVERALL, *self.subsets):
            return self.get_results().iloc[:0]
        clips = self.get_results(name)
        label = clips["fake"] if use_clip_label or name == OVERALL else clips["label"]
        return clips.assign(fake=label == 1)[label.notna() & clips["logit"].notna()]

    def differs_from_overall(self, name: str) -> bool:
        """Return whether a task has clips, and differs from the overall task in its clips, labels or logits."""
        task = self.get_task(name)[["fake", "logit"]]
        return len(task) > 0 and not task.equals(self.get_task()[["fake", "logit"]])

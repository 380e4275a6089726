"""External scores and the tables that compare models. The scores are synthetic, so no model is loaded."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import avdetect
from avdetect.cli import app
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.table_formats import Table
from avdetect.evaluation.tables import build_evaluation_tables, build_robustness_tables
from helpers.paths import RELEASED_DIRECTORY

STREAM_LABELS = [(0, 0), (0, 1), (1, 0), (1, 1)] * 10  # video_fake and audio_fake
PATHS = [f"clips/p{index // 4}/{index % 4}.mp4" for index in range(40)]
FAKE = np.array([any(labels) for labels in STREAM_LABELS])
VALUES = (0.3 * FAKE + 0.7 * np.random.default_rng(0).random(40)).round(4)
MARKUP_NAME = 'a_b & 50% \\oops{ $x$ #1 ~^ <|> [--] "`'


@pytest.fixture
def manifest(tmp_path):
    rows = pd.DataFrame(STREAM_LABELS, columns=["video_fake", "audio_fake"]).assign(
        path=PATHS, label=np.where(FAKE, "fake", "real"), group=np.arange(40) // 4, split="test"
    )
    rows.assign(dataset=np.where(rows["group"] < 5, "north", "south")).to_csv(tmp_path / "clips.csv", index=False)
    return tmp_path / "clips.csv"


def write_score_file(manifest, name="tool", values=VALUES, paths=PATHS, **columns):
    path = manifest.with_name(f"{name}.csv")
    pd.DataFrame({"path": paths, "score": values, **columns}).to_csv(path)
    return path


def replace_subsets(scores, model_name, logits_by_subset):
    """Return the external `scores` as those of a model with the subsets in `logits_by_subset`."""
    streams = [subset for subset in logits_by_subset if "+" not in subset]
    metadata = scores.metadata | {"subsets": list(logits_by_subset), "streams": streams}
    results = {subset: scores.results["all"].assign(logit=logits) for subset, logits in logits_by_subset.items()}
    return replace(scores, model=model_name, metadata=metadata, results=results)


@pytest.mark.parametrize(
    "template",
    ["{}", "./{}", "/another/machine/{}", r"D:\data\{}", "{directory}/{0}", "../{directory.name}/{0}", "{suffix}"],
)
def test_external_paths_match_with_any_prefix(manifest, template):
    paths = [template.format(path, directory=manifest.parent, suffix=path.removeprefix("clips/")) for path in PATHS]
    scores = avdetect.read_scores(write_score_file(manifest, values=VALUES[::-1], paths=paths[::-1]), manifest)
    assert scores.get_task()["score"].tolist() == VALUES.tolist()


def test_external_scores_accept_spreadsheet_export(manifest):
    lines = [f"{name};{value}".replace(";0.", ";0,") for name, value in zip(PATHS, VALUES, strict=True)]
    file = manifest.with_name("saved.csv")
    file.write_text("\n".join(["My scores", "", "Path;SCORE", *lines, ";"]))
    summary = avdetect.read_scores(file, manifest).summary()
    assert summary["auroc"] == pytest.approx(roc_auc_score(FAKE, VALUES))
    assert summary["recall"] is None


def test_external_scores_accept_logits_threshold_and_missing_rows(manifest):
    logits = 10 * VALUES - 5
    file = write_score_file(manifest, values=[*logits[:38], "", 1], paths=[*PATHS[:39], "train/other.mp4"], threshold=0)
    summary = avdetect.read_scores(file, manifest).summary()
    assert (summary["failed"], summary["brier"]) == (2, None)
    assert summary["recall"] == summary["at_threshold"]["recall"] == (logits[:38][FAKE[:38]] >= 0).mean()


def test_inverted_external_scores_cause_warning(manifest):
    inverted = avdetect.read_scores(write_score_file(manifest, values=1 - VALUES), manifest)
    assert "A higher score must mean fake" in inverted.summary()["warnings"][-1]


@pytest.mark.parametrize(
    ("paths", "values", "message"),
    [
        (["0.mp4"], [1], "row 2: '0.mp4' could be 'clips/p0/0.mp4' or 'clips/p1/0.mp4'"),
        (PATHS[:1] * 2, [0, 1], "row 3: 'clips/p0/0.mp4' already has another score in row 2"),
        (PATHS[:1], ["high"], "row 2: score: 'high' is not a number"),
        (PATHS[:1], ["inf"], "is not a number"),
        (["elsewhere.mp4"], [1], "a score for none of these clips"),
    ],
)
def test_invalid_external_scores_are_rejected(manifest, paths, values, message):
    with pytest.raises(avdetect.AvdetectError, match=message):
        avdetect.read_scores(write_score_file(manifest, values=values, paths=paths), manifest)


def test_external_scores_get_paired_intervals(manifest, tmp_path):
    better = write_score_file(manifest, "better", (VALUES + 0.2 * FAKE) / 1.2)
    command = [
        "evaluate",
        f"--manifest={manifest}",
        f"--scores=theirs={write_score_file(manifest)}",
        f"--scores={better}",
    ]
    result = CliRunner().invoke(app, [*command, "--json", f"--out={tmp_path / 'out'}"])
    assert result.exit_code == 0, result.output
    output = json.loads(result.stdout)
    first, second = output["comparison"]
    assert (first["model"], first["difference"], second["shared"]) == ("theirs", None, 40)
    assert 0 < second["difference low"] < second["difference"] < second["difference high"]
    has_real_video = np.arange(40) % 4 < 2
    expected = roc_auc_score(FAKE[has_real_video], VALUES[has_real_video])
    assert output["models-by-forged-streams"][0]["RVFA"] == pytest.approx(expected)
    report_result = CliRunner().invoke(app, ["report", str(tmp_path / "out" / "1-theirs"), str(better), "--json"])
    assert json.loads(report_result.stdout)["comparison"] == output["comparison"]


@pytest.fixture
def runs(manifest):
    """Two runs of an audio-visual model, followed by one run of a video-only model."""
    scores = avdetect.read_scores(write_score_file(manifest), manifest)
    noise = np.random.default_rng(1).random((3, 40))
    seed_runs = []
    for run_noise in noise[:2]:
        run = replace_subsets(scores, "ours", {"video": run_noise, "audio": VALUES, "video+audio": FAKE + run_noise})
        run.metadata["trained_on"] = [f"source-{index}" for index in range(36)] + ["north"]
        seed_runs.append(run)
    return [*seed_runs, replace_subsets(scores, MARKUP_NAME, {"video": noise[2]})]


def test_stream_table_averages_seeds(runs):
    tables = {table.name: table for table in avdetect.paper_tables(runs)}
    frame = tables["models-by-streams"].frame.set_index("model")
    aurocs = [roc_auc_score(FAKE, run.results["video"]["logit"]) for run in runs[:2]]
    expected = [np.mean(aurocs), np.std(aurocs, ddof=1), 1]
    assert frame.loc["ours", ["V", "V deviation", "V+A"]].tolist() == pytest.approx(expected)
    assert frame.loc[MARKUP_NAME, ["A", "V+A"]].isna().all()
    assert "models-by-streams-own-label" not in tables
    training_data = tables["train-by-test"].frame["trained on"].tolist()
    assert training_data == ["it and 36 others", "unknown", "37 others", "unknown"]


def test_metrics_frame_has_one_row_for_each_metric_and_slice(runs):
    frame = runs[0].metrics
    keys = ["model", "run", "condition", "subset", "slice", "slice_value", "metric"]
    assert list(frame) == [*keys, "value", "low", "high"]
    indexed = frame.set_index(keys)
    assert indexed.index.is_unique
    row = indexed.loc["ours", "0", "original", "audio", "dataset", "north", "auroc"]
    assert row["value"] == pytest.approx(roc_auc_score(FAKE[:20], VALUES[:20]))
    assert row["low"] < row["value"] <= row["high"]


def test_missing_real_threshold_affects_only_its_rates(manifest):
    scores = avdetect.read_scores(write_score_file(manifest, threshold=0.5), manifest)
    results = scores.results["all"].assign(real_threshold=np.nan).replace({"verdict": {"real": "uncertain"}})
    summary = replace(scores, results={"all": results}).summary()
    assert summary["recall"] == (VALUES[FAKE] >= 0.5).mean()
    assert summary["uncertain"] == (VALUES < 0.5).mean()
    assert [summary["fakes_called_real"], summary["genuine_called_real"]] == [None, None]
    assert summary["by_forged_streams"]["both"]["called_real"] is None


def test_missing_stream_rates_include_unthresholded_draws(manifest):
    scores = avdetect.read_scores(write_score_file(manifest, threshold=0.5), manifest)
    scores = replace_subsets(scores, "model", dict.fromkeys(("video", "audio", "video+audio"), VALUES))
    single_fake = replace(scores, clips=scores.clips.assign(fake=np.arange(40) == VALUES.argmax()))
    unthresholded = scores.results["audio"].assign(threshold=np.nan, real_threshold=np.nan, verdict="uncertain")
    frame = replace(single_fake, results=scores.results | {"audio": unthresholded}).metrics
    recalls = frame.query("slice == 'missing_rate' and metric == 'recall'").set_index("slice_value")["value"]
    assert recalls["0.0"] == 1
    assert 0 < recalls["0.5"] < 1


def test_latex_has_no_unicode_spaces_or_format_characters():
    assert "10 AM" in Table("t", "", pd.DataFrame({"clip": ["10\u202fA\u200cM"]})).latex()


def test_tables_have_no_duplicate_rows(runs):
    video_only = runs[2]
    assert avdetect.compare({"a": video_only, "b": video_only}).frame["task"].tolist() == ["overall"] * 2
    tables = build_evaluation_tables(video_only) + build_robustness_tables(video_only)
    assert [len(table.frame) for table in tables if table.name in ("verdicts", "subsets")] == [1, 1]


def test_latex_aligns_values_and_bolds_best_per_group():
    columns = {"task": list("aabb"), "AUROC": [0.9, 0.8, 0.5, 0.7], "EER": [0.1001, 0.1002, None, -0.3]}
    table = Table("t", "", pd.DataFrame(columns), best={"AUROC": "max", "EER": "min"}, group_column="task")
    lines = table.latex().replace(r"\fontseries{b}\selectfont ", "").splitlines()
    assert lines[0] == r"\begin{tabular}{lrr}"
    assert lines[4:9] == [
        r"a & {0.900} & {0.100} \\",
        r"a & 0.800 & {0.100} \\",
        r"\midrule",
        r"b & 0.500 & -- \\",
        r"b & {0.700} & $-$0.300 \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_compiles(runs, tmp_path):
    released = Scores.load(RELEASED_DIRECTORY / "0.3.0")
    tables = avdetect.paper_tables(runs) + build_evaluation_tables(released)
    tables += build_robustness_tables(released)
    body = "\n\n".join(table.latex() for table in tables)
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout

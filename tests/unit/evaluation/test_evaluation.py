"""Evaluating the toy model, and saving, comparing and reporting its scores."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from typer.testing import CliRunner

import avdetect
from avdetect.cli import app
from avdetect.cli.display import format_result
from avdetect.data.manifest import read_manifest
from avdetect.data.splits import hash_group
from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.evaluation.comparison import build_train_test_table
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.selection import find_recorded_splits
from avdetect.evaluation.tables import build_evaluation_tables
from avdetect.media.writer import write_clip
from avdetect.models.serialization import load_model
from helpers.manifests import write_test_manifest
from helpers.paths import RELEASED_DIRECTORY

FIGURE_NAMES = ("roc", "scores", "lip-sync", "robustness")
MARKUP_NAME = r"=<script>$\oops{_&%$"


@pytest.fixture(scope="module")
def rows(toy_manifest):
    return read_manifest(toy_manifest)


@pytest.fixture(scope="module")
def scores(detector, toy_manifest):
    return avdetect.evaluate(detector, toy_manifest)


def replace_logits(scores, model_name, logits):
    subset = scores.subsets[-1]
    results = scores.results | {subset: scores.results[subset].assign(logit=logits)}
    return replace(scores, model=model_name, results=results)


def test_evaluate_matches_score(scores, detector, rows):
    test_rows = rows[rows["split"] == "test"]
    summary = scores.summary()
    results = list(detector.score_many(test_rows["path"]))
    logits = [result.logit for result in results]
    verdicts = pd.Series([result.verdict for result in results], test_rows.index)
    assert scores.get_task()["logit"].tolist() == pytest.approx(logits, abs=1e-4)
    assert scores.get_task()["verdict"].tolist() == verdicts.tolist()
    assert (summary["clips"], summary["failed"], summary["leak"]) == (12, 0, {"train": 0, "val": 0})
    assert summary["auroc"] == pytest.approx(roc_auc_score(test_rows["fake"], logits))
    assert summary["ap"] == pytest.approx(average_precision_score(test_rows["fake"], logits))
    for stream in ("video", "audio"):
        stream_scores = [result.streams[stream] for result in results]
        assert scores.get_task(stream)["score"].tolist() == pytest.approx(stream_scores, abs=1e-4)
        assert scores.get_task(stream)["fake"].tolist() == (test_rows[f"{stream}_fake"] == 1).tolist()
    assert list(summary["streams"]["audio"]["by_method"]) == ["both", "flat-voice"]
    assert summary["fakes_called_real"] == (verdicts[test_rows["fake"]] == "real").mean()
    assert summary["genuine_called_real"] == (verdicts[~test_rows["fake"]] == "real").mean()
    fake_audio_verdicts = verdicts[test_rows["method"] == "flat-voice"]
    assert summary["by_forged_streams"]["audio"]["called_fake"] == (fake_audio_verdicts == "fake").mean()
    assert scores.lip_sync["verdict"].tolist() == [result.lip_sync.verdict for result in results]
    assert len(scores.windows) == sum(len(result.windows) for result in results)


def test_json_reports_leak_and_failed_clips(toy_model, rows, tmp_path):
    (tmp_path / "broken.mp4").write_text("not a clip")
    selected_rows = rows[rows["group"].isin(["toy-0", "toy-9"])].copy()
    selected_rows.loc[selected_rows.index[-2:], "path"] = [str(tmp_path / "broken.mp4"), str(tmp_path / "missing.mp4")]
    manifest = write_test_manifest(selected_rows, tmp_path)
    output_directory = tmp_path / "out"
    arguments = ["--model", str(toy_model), "--manifest", str(manifest), "--split", "all"]
    result = CliRunner().invoke(app, ["evaluate", *arguments, "--json", "--out", str(output_directory)])
    summary = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == 1
    assert (summary["clips"], summary["failed"], summary["leak"]["train"]) == (8, 2, 4)
    assert [failure["name"] for failure in summary["failures"]] == ["broken.mp4", "missing.mp4"]
    assert summary["warnings"][0].startswith("Leak: 4 of 8")
    assert len(pd.read_csv(output_directory / "clips.csv")) == 8
    report_result = CliRunner().invoke(app, ["report", str(output_directory), "--json"])
    assert json.loads(report_result.stdout) == summary


def test_leak_is_unknown_without_groups(detector, rows, tmp_path):
    training_rows = rows[rows["group"] == "toy-0"]
    lines = [f"{row.path},{'fake' if row.fake else 'real'}" for row in training_rows.itertuples()]
    manifest = tmp_path / "ungrouped.csv"
    manifest.write_text("\n".join(["path,label", *lines]))
    ungrouped = avdetect.evaluate(detector, manifest, "all")
    summary = ungrouped.summary()
    assert summary["leak"] == {"train": None, "val": None}
    assert summary["warnings"][0].startswith("Leak unknown: 4 of 4 clips have no group")
    ungrouped.save(tmp_path / "scores.json")
    assert Scores.load(tmp_path).summary() == summary


def test_leak_is_unknown_if_training_clips_had_no_groups(toy_model, toy_manifest, tmp_path):
    model = load_model(toy_model)
    model.config = model.config.model_copy(update={"ungrouped_clip_count": 7})
    model.save(tmp_path / "model")
    summary = avdetect.evaluate(tmp_path / "model", toy_manifest, limit=2).summary()
    assert summary["leak"] == {"train": None, "val": None}
    assert summary["warnings"][0].startswith("Leak unknown: 7 of the model's training")


def test_group_repeated_in_official_splits_is_leak():
    recorded = {"train": [hash_group("a")], "val": [hash_group("a@val"), hash_group("b")]}
    splits = find_recorded_splits(recorded, pd.Series(["a@val", "a@test", "b@test", "c"]))
    assert splits.tolist() == ["train", "train", "val", ""]


def test_stream_metrics_exclude_fakes_without_stream_labels(detector, rows, tmp_path):
    test_rows = rows[rows["group"] == "toy-9"]
    is_labeled = test_rows["method"].isin(["real", "flat-voice"])
    test_rows = test_rows.assign(**{name: test_rows[name].where(is_labeled) for name in ("video_fake", "audio_fake")})
    summary = avdetect.evaluate(detector, write_test_manifest(test_rows, tmp_path)).summary()
    assert (summary["genuine"], summary["fake"]) == (1, 3)
    counts = {stream: (values["genuine"], values["fake"]) for stream, values in summary["streams"].items()}
    assert counts == {"video": (2, 0), "audio": (1, 1), "landmarks": (2, 0)}
    assert list(summary["by_forged_streams"]) == ["none", "audio"]


def test_threshold_metrics_are_undefined_without_thresholds(scores, toy_model, toy_manifest, tmp_path):
    model = load_model(toy_model)
    for decisions in (model.config.decisions, model.config.lip_sync):
        for name, decision in decisions.items():
            decisions[name] = decision.model_copy(update={"threshold": None, "real_threshold": None})
    model.save(tmp_path / "model")
    unthresholded = replace(avdetect.evaluate(tmp_path / "model", toy_manifest), model="unthresholded")

    defined_metrics = set(unthresholded.metrics.dropna(subset="value")["metric"])
    assert defined_metrics == {
        *("clips", "failed", "coverage", "scored", "genuine", "fake", "no_threshold", "leak_train", "leak_val"),
        *("auroc", "ap", "eer", "brier", "ece", "offset", "suspect", "against_same_datasets"),
    }
    assert unthresholded.summary()["recall"] is None
    overall_row = str(build_evaluation_tables(unthresholded)[0]).splitlines()[2]
    assert overall_row.split()[-5:] == ["n/a"] * 5
    tables = {table.name: table for table in avdetect.paper_tables([scores, unthresholded])}
    assert r"unthresholded & -- & -- & -- & -- \\" in tables["models-called-fake"].latex().splitlines()
    for name in ("comparison", "train-by-test"):
        recall_counts = tables[name].frame.groupby("model")["recall"].count()
        assert recall_counts["unthresholded"] == 0 < recall_counts[scores.model]


def test_evaluate_includes_withheld_stream_scores(toy_model, rows, tmp_path):
    model = load_model(toy_model)
    decisions = model.config.decisions
    decisions["landmarks"] = decisions["landmarks"].model_copy(update={"validation_auroc": 0.5})
    model.save(tmp_path / "model")
    clips = rows.query("split == 'test'").head(2)
    with avdetect.load(tmp_path / "model", "cpu") as detector:
        result = detector.score(clips["path"].iloc[0])
        scores = avdetect.evaluate(detector, write_test_manifest(clips, tmp_path))
    assert result.streams["landmarks"] is None
    assert "landmarks" not in format_result(result)
    assert scores.results["landmarks"]["logit"].notna().all()


def test_report_is_written_without_readable_clips(detector, tmp_path):
    (tmp_path / "manifest.csv").write_text("path,label\na.mp4,real\nb.mp4,fake\n")
    scores = avdetect.evaluate(detector, tmp_path / "manifest.csv", "all")
    summary = scores.summary()
    assert (summary["auroc"], summary["failed"]) == (None, 2)
    assert "no such file" in avdetect.write_results([scores, scores], tmp_path / "out").read_text()


def test_codec_shortcut_is_detected_and_removed_by_reencoding(detector, tmp_path):
    lines = ["path,label"]
    for seed, label in enumerate(["real", "fake"] * 2):
        codec = {"real": "aac", "fake": "libmp3lame"}[label]
        write_clip(tmp_path / f"{seed}.mp4", toy_frames(1, seed), synthesize_toy_voice(1, seed), audio_codec=codec)
        lines.append(f"{seed}.mp4,{label}")
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("\n".join(lines))
    for reencode, expected in ((False, (1, True)), (True, (0.5, False))):
        summary = avdetect.evaluate(detector, manifest, "all", reencode=reencode).summary()
        [codec_audit] = (row for row in summary["shortcuts"] if row["fact"] == "codec")
        assert (codec_audit["auroc"], codec_audit["suspect"]) == expected
        assert any("codec 1.00" in warning for warning in summary["warnings"]) != reencode
    [robustness_summary] = avdetect.robustness(detector, manifest, "all")
    assert any("codec 1.00" in warning for warning in robustness_summary["warnings"])


def test_window_labels_follow_fake_spans(detector, tmp_path):
    waveform = np.concatenate([synthesize_toy_voice(2), synthesize_toy_voice(1, fake=True)])
    write_clip(tmp_path / "a.mp4", toy_frames(3), waveform)
    (tmp_path / "manifest.csv").write_text("path,label,video_fake,audio_spans\na.mp4,fake,0,2-3\n")
    scores = avdetect.evaluate(detector, tmp_path / "manifest.csv", "all")
    assert scores.windows["fake"].tolist() == [0, 0, 1]
    localization = scores.summary()["localisation"]
    assert [localization[key] for key in ("ap", "chance", "windows", "segments")] == [1, 1 / 3, 3, 1]
    assert localization["ar_at"]["10"] == 1
    assert localization["ap_at_iou"]["0.95"] >= 0.5
    segments = pd.read_csv(avdetect.write_results([scores], tmp_path / "out").with_name("segments.csv"))
    assert ["a.mp4", 2, 3] in segments[["clip", "start", "end"]].to_numpy().tolist()


def test_image_model_supports_evaluation_and_conditions(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["path,label,split"]
    for index in range(24):
        is_fake = index % 2 == 1
        pixels = rng.integers(100, 250 if is_fake else 110, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        split = ("train", "val", "test")[index // 8]
        lines.append(f"{index}.png,{'fake' if is_fake else 'real'},{split}")
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("\n".join(lines))
    overrides = ["training.epochs=1", "training.samples=16", "training.batch_size=8", "training.precision=32-true"]
    model_directory = avdetect.train("truthlens", manifest, tmp_path / "run", overrides, device="cpu")
    with avdetect.load(model_directory, "cpu") as detector:
        scores = avdetect.evaluate(detector, manifest, conditions="jpeg-50,blur-1,lag")
        gates = pd.DataFrame(result.details for result in detector.score_many(scores.clips["path"]))
    summary = scores.summary()
    assert len(summary["details"]) == 3
    assert summary["details"] == pytest.approx(gates.mean().to_dict(), abs=1e-4)
    assert summary["shortcuts"][0]["auroc"] == 1
    clip_counts = {condition: len(degraded.get_task()) for condition, degraded in scores.degraded.items()}
    assert clip_counts == {"jpeg-50": 8, "blur-1": 8}
    assert avdetect.write_results([scores], tmp_path / "out").exists()


def test_scores_round_trip(scores, tmp_path):
    scores.save(tmp_path / "scores.json")
    assert Scores.load(tmp_path).summary() == scores.summary()


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 9}', "has format 9"), ("[]", "does not hold"), ("{", "does not hold")]
)
def test_invalid_scores_file_is_rejected(tmp_path, text, message):
    path = tmp_path / "scores.json"
    path.write_text(text)
    with pytest.raises(avdetect.AvdetectError, match=message):
        Scores.load(path)


def test_format_1_scores_keep_their_metrics(tmp_path):
    release_directory = RELEASED_DIRECTORY / "0.3.0"
    scores = Scores.load(release_directory / "scores.json")
    summary = scores.summary()
    expected = json.loads((release_directory / "summary.json").read_text())
    assert {key: summary[key] for key in expected} == expected
    assert list(summary["by_forged_streams"]) == ["none", "audio", "video", "both"]
    assert list(scores.degraded) == ["opus-24"]
    reloaded = Scores.load(avdetect.write_results([scores], tmp_path).parent)
    assert reloaded.summary() == summary


def test_compare_pairs_differences_and_averages_seeds(scores):
    fake = pd.Series(np.arange(12) % 2 == 1)
    noise = np.random.default_rng(0).standard_normal(12)
    # The toy split has too few groups for an interval, so each clip becomes a group.
    scores = replace(scores, clips=scores.clips.assign(family=scores.clips.index, fake=fake))
    baseline = replace_logits(scores, "baseline", noise)
    perfect = replace_logits(scores, "perfect", fake * 1.0)
    scaled = replace_logits(scores, "scaled", 2 * noise)
    scaled = replace(scaled, clips=scaled.clips[::-1])
    frame = avdetect.compare({"baseline": baseline, "scaled": scaled, "seeds": [baseline, perfect]}).frame
    assert frame["task"].unique().tolist() == ["overall", "faces", "voices"]
    baseline_row, scaled_row, seeds_row = frame[frame["task"] == "overall"].to_dict("records")
    assert baseline_row["AUROC low"] < baseline_row["AUROC high"]
    assert pd.isna([baseline_row["difference"], baseline_row["shared"]]).all()
    assert scaled_row["difference"] == 0
    assert seeds_row["difference low"] > 0
    auroc = roc_auc_score(fake, noise)
    expected = [(1 + auroc) / 2, (1 - auroc) / 2, np.std([auroc, 1], ddof=1)]
    assert [seeds_row["AUROC"], seeds_row["difference"], seeds_row["deviation"]] == pytest.approx(expected)
    train_test_frame = build_train_test_table([perfect]).frame
    assert train_test_frame.loc[0, ["trained on", "tested on", "AUROC"]].tolist() == ["toy", "toy", 1]
    relabeled = replace(scaled, clips=scaled.clips.assign(fake=~fake))
    with pytest.raises(avdetect.AvdetectError, match="different labels"):
        avdetect.compare([baseline, relabeled])


def test_results_escape_names_and_never_overwrite(scores, tmp_path):
    inverted = replace_logits(scores, MARKUP_NAME, scores.clips["fake"] * -1.0)
    page = avdetect.write_results([scores, inverted], tmp_path).read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("data:image/png") == len(FIGURE_NAMES)
    table = pd.read_csv(tmp_path / "tables" / "comparison.csv")
    assert table["model"][1] == f"'{MARKUP_NAME}"
    assert table["difference"][1] < 0
    assert r"\$\textbackslash{}oops\{\_\&\%\$" in (tmp_path / "tables" / "comparison.tex").read_text()
    curve = pd.read_csv(tmp_path / "figures" / "roc.csv").query("task == 'overall' and model == @scores.model")
    assert np.trapezoid(curve["recall"], curve["false alarms"]) == pytest.approx(scores.summary()["auroc"], abs=1e-5)
    expected_files = {name + suffix for name in FIGURE_NAMES for suffix in (".csv", ".pdf", ".svg")}
    assert {file.name for file in (tmp_path / "figures").iterdir()} == expected_files
    assert b"/Type3" not in (tmp_path / "figures" / "roc.pdf").read_bytes()
    with pytest.raises(avdetect.AvdetectError, match="exists"):
        avdetect.write_results([scores], tmp_path)

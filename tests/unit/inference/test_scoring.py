"""Loading a model and scoring files with it."""

import json
import shutil
import subprocess
import sys
from functools import partial

import pytest
from safetensors.numpy import load_file, save_file

import avdetect
from avdetect.data.toy import synthesize_toy_voice, toy_frames
from avdetect.media.writer import write_clip
from avdetect.models.config import format_subset, subsets_of
from avdetect.models.serialization import load_model
from avdetect.utils import backbones
from avdetect.utils.errors import AvdetectError
from helpers.results import STREAMS

SCORING_SCRIPT = """
import sys
import avdetect

result = avdetect.load(sys.argv[1]).score(sys.argv[2])
print(result.verdict, "lightning" in sys.modules)
"""


def test_held_out_toy_clips_are_ranked_per_stream(detector, toy_manifest):
    paths = [toy_manifest.with_name(f"test-9-{name}.mp4") for name in ("real", "coarse-face", "flat-voice", "both")]
    real, fake_face, fake_voice, both_fake = detector.score_many(paths)
    assert real.score < min(fake_face.score, fake_voice.score, both_fake.score)
    assert both_fake.verdict == "fake"
    assert fake_face.streams["video"] > fake_voice.streams["video"]
    assert fake_face.streams["audio"] < fake_voice.streams["audio"]
    assert [(window.start, window.end) for window in real.windows] == [(0, 1), (1, 2)]


@pytest.mark.parametrize("subset", subsets_of(STREAMS), ids=format_subset)
def test_subset_logit_matches_full_forward_pass(detector, toy_manifest, subset):
    clip_path = toy_manifest.with_name("test-9-both.mp4")
    without = [stream for stream in STREAMS if stream not in subset]
    build_result = partial(detector.postprocessor.build_result, without=without, include_unvalidated=True)
    result = build_result(detector.predict(clip_path, without))
    expected = build_result(detector.predict(clip_path))
    assert [stream for stream, score in result.streams.items() if score is not None] == list(subset)
    assert result.logit == pytest.approx(expected.logit, abs=1e-3)


def test_batching_does_not_change_logits(detector, toy_manifest, tmp_path):
    paths = sorted(toy_manifest.parent.glob("test-10*"))
    paths.append(write_clip(tmp_path / "a.m4a", samples=synthesize_toy_voice(5)))
    batched_logits = [result.logit for result in detector.score_many(paths)]
    assert batched_logits == pytest.approx([detector.score(path).logit for path in paths], abs=1e-3)


def test_missing_audio_is_reported(detector, tmp_path):
    path = write_clip(tmp_path / "silent.mp4", toy_frames(2))
    result = detector.score(path)
    assert (result.streams["audio"], result.notes[0]) == (None, "the file has no audio")
    assert detector.score(path, "video,landmarks").status == "unavailable"


def test_short_clip_is_uncertain(detector, tmp_path):
    path = write_clip(tmp_path / "short.m4a", samples=synthesize_toy_voice(1, fake=True))
    assert detector.score(path).verdict == "uncertain"


@pytest.mark.parametrize(("without", "message"), [(["sound"], "unknown stream 'sound'"), (STREAMS, "at least one")])
def test_invalid_without_is_rejected(detector, without, message):
    with pytest.raises(AvdetectError, match=message):
        detector.score("any.mp4", without)


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_first_tensor(directory):
    path = directory / "model.safetensors"
    tensors = load_file(path)
    del tensors[next(iter(tensors))]
    save_file(tensors, path)


def overwrite_weights(directory):
    (directory / "model.safetensors").write_bytes(b"truncated")


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (partial(edit_config, format=99), "upgrade"),
        (partial(edit_config, architecture="os:system"), "unknown architecture"),
        (partial(edit_config, decisions={}), "no decision"),
        (overwrite_weights, "damaged"),
        (drop_first_tensor, "does not fit"),
        (shutil.rmtree, "no model at"),
    ],
)
def test_corrupt_model_is_rejected(toy_model, tmp_path, corrupt_model, message):
    directory = shutil.copytree(toy_model, tmp_path / "model")
    corrupt_model(directory)
    with pytest.raises(AvdetectError, match=message):
        load_model(directory)


def test_frozen_backbone_is_loaded_from_verified_directory(toy_shield, tmp_path, monkeypatch):
    assert "cnn.0.0.weight" not in load_file(toy_shield / "model.safetensors")
    backbone = backbones.MOBILENET_V3
    weights_path = tmp_path / backbone.repository / "model.safetensors"
    weights_path.parent.mkdir(parents=True)
    shutil.copy(backbone.fetch_weights(), weights_path)
    monkeypatch.setenv("AVDETECT_BACKBONES", str(tmp_path))
    assert load_model(toy_shield).config.backbones == {backbone.repository: backbone.sha256}
    weights_path.write_bytes(b"other weights")
    with pytest.raises(AvdetectError, match="not the expected backbone"):
        load_model(toy_shield)


def test_failed_download_names_backbone_variable(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(AvdetectError, match="AVDETECT_BACKBONES=DIR"):
        backbones.Backbone("nobody/nothing", "0" * 40, "").fetch_weights()


def test_script_scores_without_lightning_or_stderr_output(toy_model, toy_manifest, tmp_path):
    script_path = tmp_path / "score_clip.py"
    script_path.write_text(SCORING_SCRIPT)
    command = [sys.executable, script_path, toy_model, toy_manifest.with_name("test-9-both.mp4")]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("fake False\n", "")


def test_shield_v_scores_video_stream(toy_shield, toy_manifest):
    result = avdetect.load(toy_shield).score(toy_manifest.with_name("test-9-real.mp4"))
    assert (result.status, list(result.streams)) == ("ok", ["video"])

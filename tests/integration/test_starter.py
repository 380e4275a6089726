"""The bundled models, and the demo from a built wheel."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

import avdetect
from avdetect.data.batch import Batch
from avdetect.media.audio import assemble_waveform
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.models.serialization import BUILT_IN_MODEL_DIRECTORY, load_model
from avdetect.recipes.base import Window
from avdetect.utils.errors import AvdetectError
from helpers.networks import make_window
from helpers.paths import REPOSITORY_ROOT, SHARED_DIRECTORY

GOLDEN_LOGITS = {
    "starter": [-0.2012, -1.8116, -1.5499, -0.3435, 0.0764, -2.6536, 3.8824],
    "shield-v-starter": [-0.5935],
}


@pytest.mark.parametrize("name", GOLDEN_LOGITS)
def test_bundled_model_is_self_contained_and_matches_golden_logits(name):
    assert (BUILT_IN_MODEL_DIRECTORY / name / "model.safetensors").stat().st_size <= 40e6
    model = load_model(name)
    assert not model.config.backbones
    noise = np.random.default_rng(0).integers(256, size=(4, 180, 320, 3), dtype=np.uint8)
    window = make_window(model.network.recipe, 0) if name == "starter" else Window(0, 2, {"video": noise})
    with torch.no_grad():
        [logits] = model.network(Batch.stack_windows([window], model.network.streams)).logits.tolist()
    assert logits == pytest.approx(GOLDEN_LOGITS[name], abs=2e-3)


def test_unknown_model_error_lists_known_names():
    with pytest.raises(AvdetectError, match=r"shield-v-starter, starter.*koreashin/shield-sisa"):
        load_model("shield")


@pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="needs the real clips in ../shared")
def test_starter_separates_its_training_clips():
    """This checks only that the weights are compatible with the current preprocessing. It does not measure accuracy."""
    rows = pd.read_csv(SHARED_DIRECTORY / "data/clips/manifest.csv").query("dataset == 'hidf'").groupby("label").head(6)
    paths = [SHARED_DIRECTORY / "data/clips" / path for path in rows.path]
    with avdetect.load() as detector:
        scores = pd.Series([result.score for result in detector.score_many(paths)])
    means = scores.groupby(rows.label.to_numpy()).mean()
    assert means["fake"] > means["real"] + 0.1


@pytest.mark.slow
@pytest.mark.network
def test_demo_runs_from_built_wheel(tmp_path):
    source = tmp_path / "source"
    for name in ("avdetect", "tokenizers", "losses", "configs"):
        shutil.copytree(REPOSITORY_ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"avdetect"}
        wheel.extractall(tmp_path / "site")
    program = "import avdetect.cli; print(avdetect.__file__); avdetect.cli.main()"
    command = [sys.executable, "-c", program, "demo"]
    process = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(str(tmp_path / "site"))
    for expected in ("AUROC 1.00", "both.mp4", "Signs of manipulation found", "The data is a toy"):
        assert expected in process.stdout


@pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="needs the real clips in ../shared")
def test_starter_detects_dubs_and_audio_offset(tmp_path):
    directory = SHARED_DIRECTORY / "data/clips/hidf/real"
    speaker = Media(directory / "c00172.mp4")
    other_speakers = [Media(directory / f"c{index:05}.mp4") for index in (7, 8, 14, 23)]
    frames = [frame.rgb() for frame in speaker.frames() if frame.time < 3]

    def score_with_audio(name, media, lag=0):
        waveform = assemble_waveform(media.read_audio(), -lag, 48_000)
        return detector.score(write_clip(tmp_path / f"{name}.mp4", frames, waveform, len(frames) / 3))

    with avdetect.load() as detector:
        original = score_with_audio("original", speaker)
        early = score_with_audio("early", speaker, -0.16)
        dubs = [score_with_audio(f"dub-{index}", other) for index, other in enumerate(other_speakers)]
    assert original.lip_sync.verdict == early.lip_sync.verdict == "matched"
    assert early.lip_sync.offset - original.lip_sync.offset == pytest.approx(-0.16, abs=0.041)
    verdicts = {dub.lip_sync.verdict for dub in dubs}
    assert "mismatched" in verdicts
    assert "matched" not in verdicts
    assert all(dub.verdict == "uncertain" for dub in dubs)

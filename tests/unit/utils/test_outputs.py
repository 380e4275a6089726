"""No command or function overwrites an existing path, and a failed run does not block the next."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from avdetect.cli import app
from avdetect.data.importers import import_dataset
from avdetect.data.manifest import read_manifest, write_manifest
from avdetect.evaluation.scores import Scores
from avdetect.evaluation.table_formats import Table
from avdetect.training.run_directory import claim_run_directory
from avdetect.utils.errors import AvdetectError
from avdetect.utils.outputs import create_output_directory, create_output_file, lock_marked_directory
from helpers.paths import RELEASED_DIRECTORY

MODEL = str(RELEASED_DIRECTORY / "0.1.0")
OUTPUT_TYPES = pytest.mark.parametrize("create_output", [create_output_file, create_output_directory])


def read_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def write_file(name, text="existing"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_staged_output(staged):
    write_file(staged / "result" if staged.is_dir() else staged, "new")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "existing"),
    [
        ("import folders absent --out a.csv", "a.csv"),
        ("import folders absent --out a.csv", "a.skipped.csv"),
        ("import df-timit . --out a.csv", "a.assembled/real/clip.avi"),
        ("split absent.csv --out a.csv", "a.csv"),
        ("split absent.csv --out a.csv", "a.skipped.csv"),
        ("demo --out .", "clips/manifest.csv"),
        ("evaluate --manifest absent.csv --out a", "a/notes.txt"),
        ("robustness --manifest absent.csv --out a", "a"),
        ("score absent.mp4 --model absent --csv a.csv", "a.csv"),
        ("export --model absent --out a.onnx", "a.onnx"),
        ("plot mask --out a.png", "a.png"),
        ("plot tsne --manifest absent.csv --out a.png", "a.png"),
        ("plot attention absent.mp4 --out a.mp4", "a.mp4"),
    ],
)
def test_command_rejects_existing_output_before_running(command, existing, tmp_path):
    write_file(existing)
    before = read_tree(tmp_path)
    error = CliRunner().invoke(app, command.split()).exception
    assert isinstance(error, AvdetectError) and "exists" in str(error)
    assert read_tree(tmp_path) == before


def test_save_accepts_only_identical_existing_file(tmp_path):
    frame = pd.DataFrame({"path": ["/a.mp4"], "fake": [True]})
    write_file("m.csv", "path,label\na.mp4,fake\n")
    rows = read_manifest(Path("m.csv"))
    scores = Scores.load(RELEASED_DIRECTORY / "0.3.0")
    savers = [scores.save, Table("t", "", frame).write_csv, lambda p: write_manifest(rows, p)]
    for index, save in enumerate(savers):
        path = tmp_path / str(index)
        save(path)
        save(path)
        write_file(path)
        with pytest.raises(AvdetectError, match="exists"):
            save(path)
        assert path.read_text() == "existing"


@OUTPUT_TYPES
def test_concurrent_run_is_rejected(create_output, tmp_path):
    out = Path("out")
    with create_output(out) as staged:
        write_staged_output(staged)
        with pytest.raises(AvdetectError, match="another run is using"), create_output(out):
            pass
    assert read_tree(tmp_path) in ({"out": b"new"}, {"out": False, "out/result": b"new"})


@OUTPUT_TYPES
def test_file_created_during_run_is_not_overwritten(create_output):
    existing = Path("out" if create_output is create_output_file else "out/result")
    with pytest.raises(AvdetectError, match="exists"), create_output(Path("out")) as staged:
        write_staged_output(staged)
        write_file(existing)
    assert existing.read_text() == "existing"


@OUTPUT_TYPES
def test_dangling_symlink_and_unwritable_path_are_rejected(create_output):
    Path("link").symlink_to("nowhere")
    write_file("file")
    for name, expected_message in (("link", "exists"), ("file/out", "cannot write")):
        with pytest.raises(AvdetectError, match=expected_message), create_output(Path(name)):
            pass


@OUTPUT_TYPES
def test_failed_or_killed_run_does_not_block_next_run(create_output, tmp_path):
    with pytest.raises(KeyboardInterrupt), create_output(Path("out")) as staged:
        write_staged_output(staged)
        raise KeyboardInterrupt
    assert not read_tree(tmp_path)
    program = (
        f"import os, pathlib; from avdetect.utils.outputs import {create_output.__name__} as create_output\n"
        "with create_output(pathlib.Path('out')) as path:\n"
        "    (path / 'partial' if path.is_dir() else path).write_text('partial'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    with create_output(Path("out")) as staged:
        write_staged_output(staged)
    assert read_tree(tmp_path) in ({"out": b"new"}, {"out": False, "out/result": b"new"})


def test_evaluation_without_scores_writes_no_output(tmp_path):
    write_file("m.csv", "path,label\na.mp4,real\nb.mp4,fake\n")
    result = CliRunner().invoke(app, ["evaluate", "--model", MODEL, "--manifest=m.csv", "--split=all", "--out=out"])
    assert result.exit_code == 1 and "no such file" in result.output
    assert list(read_tree(tmp_path)) == ["m.csv"]


def test_marked_directory_resumes_only_for_same_owner():
    for _ in range(2):
        with lock_marked_directory(Path("out"), "demo"):
            write_file("out/clips/manifest.csv")
    with pytest.raises(AvdetectError, match="not empty"):
        import_dataset("df-timit", Path(), Path("out"))


@pytest.mark.parametrize("record", ["{}", "[1]", "not JSON", json.dumps({"format": 1, "versions": {"other": "1"}})])
def test_training_rejects_run_directory_of_other_program(record, tmp_path):
    write_file("out/run.json", record)
    before = read_tree(tmp_path)
    with pytest.raises(AvdetectError, match="not empty"), claim_run_directory(Path("out"), {"manifest": "a"}):
        pass
    assert read_tree(tmp_path) == before


def test_resume_removes_only_avdetect_partial_files():
    with claim_run_directory(Path("out"), {"manifest": "a"}):
        for name in ("checkpoint.ckpt", ".thesis.partial", f".{'0' * 32}.partial"):
            write_file(f"out/{name}")
    with claim_run_directory(Path("out"), {"manifest": "a"}):
        assert [path.name for path in Path("out").glob("*.partial")] == [".thesis.partial"]
    with pytest.raises(AvdetectError, match="another manifest"), claim_run_directory(Path("out"), {"manifest": "b"}):
        pass

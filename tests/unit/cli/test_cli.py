import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from avdetect.cli import main
from avdetect.utils.files import compute_file_sha256
from avdetect.utils.text import escape_control_characters
from helpers.paths import REPOSITORY_ROOT


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the CLI in this process, and returns its exit code, stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["avdetect", *map(str, arguments)])
        monkeypatch.setattr("avdetect.cli.enable_console_logging", lambda: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        code = exit_info.value.code
        stdout, stderr = capsys.readouterr()
        return (1, stdout, stderr + code) if isinstance(code, str) else (code or 0, stdout, stderr)

    return run_command


def test_directory_with_unreadable_files_is_scored_and_ranked(run_cli, toy_model, toy_manifest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("=in/deep").mkdir(parents=True)
    shutil.copy(toy_manifest.with_name("test-9-real.mp4"), "=in/a.mp4")
    shutil.copy(toy_manifest.with_name("test-9-both.mp4"), "=in/deep/b.MOV")
    Path("=in/notes.txt").write_text("notes")
    Path("=in/page.mp4").write_text("<html>")
    code, stdout, stderr = run_cli("score", "=in", "gone.mp4", "--model", toy_model, "--json", "--csv", "ranked.csv")
    results = {Path(line["path"]).name: line for line in map(json.loads, stdout.splitlines())}
    assert code == 1
    assert {name: line["status"] for name, line in results.items()} == {
        "a.mp4": "ok",
        "page.mp4": "error",
        "b.MOV": "ok",
        "gone.mp4": "error",
    }
    assert (results["gone.mp4"]["reason"], results["gone.mp4"]["verdict"]) == ("no such file", None)
    assert "skipped =in/notes.txt" in stderr
    assert "evidence, not proof" in stderr
    first, *_ = csv.DictReader(Path("ranked.csv").read_text().splitlines())
    assert (first["path"], first["flagged_times"]) == ("'=in/deep/b.MOV", "0.0 to 2.0 s")
    assert first["sha256"] == compute_file_sha256(Path("=in/deep/b.MOV"))
    assert first["model_sha256"] == compute_file_sha256(toy_model / "model.safetensors")
    assert "exists" in run_cli("score", "=in", "--model", toy_model, "--csv", "ranked.csv")[2]


def test_directory_report_has_index_and_pages(run_cli, toy_model, toy_manifest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    shutil.copy(toy_manifest.with_name("test-9-real.mp4"), "in/a.mp4")
    shutil.copy(toy_manifest.with_name("test-9-both.mp4"), "in/<b>.mp4")
    Path("in/page.mp4").write_text("<html>")
    Path("in/notes.txt").write_text("notes")
    command = ["score", "in", "--model", toy_model, "--json", "--report"]
    code, stdout, _ = run_cli(*command, "my #1.html", "--csv", "ranked.csv")
    assert (code, [json.loads(line)["status"] for line in stdout.splitlines()]) == (1, ["ok", "ok", "error"])
    index = Path("my #1.html").read_text()
    links = re.findall(r'<a class="file-name" href="([^"#]+)">(.*?)</a>', index)
    assert [name for _, name in links] == ["in/&lt;b&gt;.mp4", "in/a.mp4", "in/page.mp4"] and "in/notes.txt" in index
    reports = [Path(unquote(link)).read_text() for link, _ in links]
    assert compute_file_sha256(Path("in/a.mp4")) in reports[1] and "Not scored" in reports[2]
    assert compute_file_sha256(Path("in/a.mp4")) in Path("ranked.csv").read_text()

    Path("other-reports").mkdir()
    Path("other-reports/existing").touch()
    for name in ("my #1.html", "other.html"):
        code, stdout, stderr = run_cli(*command, name)
        assert (code, stdout, "exists" in stderr) == (1, "", True)
    assert Path("my #1.html").read_text() == index and not Path("other.html").exists()


def test_text_output(run_cli, toy_model, toy_manifest):
    code, stdout, _ = run_cli(
        "score", toy_manifest.with_name("test-9-both.mp4"), "--model", toy_model, "--without", "video"
    )
    assert code == 0
    for expected_text in (
        ": Signs of manipulation found",
        "no signs below",
        "signs from",
        "video absent",
        "Lip sync",
        "not proof",
    ):
        assert expected_text in stdout


def test_user_error_prints_one_line(run_cli, toy_model, tmp_path):
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("path,label\na.mp4,real\nb.mp4,maybe\n")
    train = ["train", "hashformer", "--out", tmp_path / "run", "--manifest"]
    for arguments, expected_message in [
        ([*train, manifest], "row 3"),
        ([*train, manifest, "training.speed=9"], "training.speed: unknown key"),
        ([*train, tmp_path / "gone.csv"], "gone.csv"),
        (["score", "a.mp4", "--model", toy_model, "--device", "abacus"], "unknown device"),
        (["export", "--model", toy_model, "--out", tmp_path / "a.pt"], "must end in .onnx"),
    ]:
        code, _, stderr = run_cli(*arguments)
        assert (code, stderr.count("\n"), expected_message in stderr) == (1, 0, True)


def test_terminal_escape_in_file_name_is_escaped():
    assert escape_control_characters("видео\x1b[2J\n.mp4") == "видео\\x1b[2J\\n.mp4"


def test_cli_import_loads_no_large_library():
    program = "import sys, avdetect.cli; print({'torch', 'numpy', 'pandas', 'av', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_checkout_does_not_shadow_tokenizers_package():
    pytest.importorskip("transformers", reason="it brings Hugging Face's tokenizers")
    program = "import tokenizers; print(tokenizers.Tokenizer.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY_ROOT) == b"Tokenizer\n"

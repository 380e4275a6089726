import hashlib
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from typer.testing import CliRunner

from avdetect.cli import app
from avdetect.faces.model_files import CHECKSUMS, MESH
from avdetect.version import VERSION
from helpers.paths import REPOSITORY_ROOT

LINKED_DIRECTORIES = ("tokenizers", "losses", "configs")


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the checkout as in a zip: without the face networks, and with plain files for the symbolic links."""
    ignore = shutil.ignore_patterns("__pycache__", "*.safetensors", "*.tflite", "LICENSE", *LINKED_DIRECTORIES)
    for name in ("avdetect", *LINKED_DIRECTORIES):
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name, ignore=ignore)
    for name in LINKED_DIRECTORIES:
        (tmp_path / "avdetect" / name).write_text(f"../{name}")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    return tmp_path


def build_wheel(directory):
    command = [sys.executable, "-m", "build", "--wheel", directory]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
@pytest.mark.network
def test_wheel_has_linked_directories_and_face_networks(source_directory):
    linked_files = [
        path.relative_to(source_directory)
        for name in LINKED_DIRECTORIES
        for path in (source_directory / name).rglob("*.*")
    ]
    process = build_wheel(source_directory)
    assert process.returncode == 0, process.stdout
    with zipfile.ZipFile(next(source_directory.glob(f"dist/avdetect-{VERSION}-*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if "dist-info" not in name}
        checksums = {n: hashlib.sha256(wheel.read(f"avdetect/faces/weights/{n}")).hexdigest() for n in CHECKSUMS}
        metadata = message_from_bytes(wheel.read(f"avdetect-{VERSION}.dist-info/METADATA"))
    assert {f"avdetect/{path.as_posix()}" for path in linked_files} <= names
    assert {name.split("/")[0] for name in names} == {"avdetect"}
    assert checksums == CHECKSUMS
    assert {"avdetect/faces/weights/LICENSE", "avdetect/faces/weights/NOTICE"} <= names
    assert metadata["Requires-Python"] == f"=={(REPOSITORY_ROOT / '.python-version').read_text().strip()}.*"


@pytest.mark.slow
@pytest.mark.network
def test_build_rejects_face_network_with_wrong_checksum(source_directory):
    checksums_path = source_directory / "avdetect/faces/weights/checksums.json"
    checksums_path.write_text(checksums_path.read_text().replace(CHECKSUMS[MESH], "0" * 64))
    process = build_wheel(source_directory)
    assert process.returncode != 0
    assert f"{MESH} in the mediapipe wheel does not have the SHA-256" in process.stdout
    assert not (checksums_path.parent / MESH).exists()


def test_version_flag_prints_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"avdetect {VERSION}\n"


def test_doctor_scores_toy_clip(toy_model):
    result = CliRunner().invoke(app, ["doctor", "--model", str(toy_model)])
    assert result.exit_code == 0, result.output
    assert "hashformer scored a toy clip" in result.output


def test_doctor_reports_every_failed_check(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AVDETECT_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("AVDETECT_FACE_MODELS", str(tmp_path))
    result = CliRunner().invoke(app, ["doctor", "--model", str(tmp_path), "--device", "abacus"])
    failed = [line.split()[1] for line in result.output.splitlines() if line.startswith("FAILED")]
    assert (result.exit_code, failed) == (1, ["device", "face", "cache", "scoring"])

"""A write to a full disk fails with an error that names the user's path."""

import errno
import io
import os
from contextlib import closing
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import avdetect
from avdetect.cli import run_job
from avdetect.inference.frame_sequences import encode_frames
from avdetect.media.writer import write_clip
from avdetect.utils.backbones import download_file
from avdetect.utils.files import replace_atomically, write_atomic
from avdetect.utils.outputs import create_output_directory, create_output_file, write_output_file
from avdetect.workers import WorkerPool
from helpers.paths import RELEASED_DIRECTORY
from helpers.service import run_server

FULL_DEVICE = Path("/dev/full")


def raise_no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class FullDiskFile(io.BytesIO):
    write = raise_no_space


def write_with_atomic_replace(path):
    with replace_atomically(path):
        FullDiskFile().write(b"content")


def write_to_output_file(path):
    with create_output_file(path):
        np.save(FullDiskFile(), np.zeros(1))


def write_to_output_directory(path):
    with create_output_directory(path.parent) as staged:
        write_atomic(staged / path.name, "content")


@pytest.mark.parametrize(
    "write",
    [
        write_with_atomic_replace,
        write_to_output_file,
        write_to_output_directory,
        lambda path: write_output_file(path, b"content"),
        lambda path: write_clip(path, samples=np.zeros(1600)),
    ],
)
def test_full_disk_error_names_output_path(write, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_no_space)
    monkeypatch.setattr("avdetect.cli.enable_console_logging", lambda: None)
    path = tmp_path / "output" / "result"
    with pytest.raises(SystemExit) as exit_info:
        run_job(lambda: write(path))
    assert exit_info.value.code == f"error: No space left on device: {path}"
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_full_disk_error_keeps_path_of_unrelated_write(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(OSError, match="No space") as failure, create_output_directory(tmp_path / "output"):
        write_atomic(tmp_path / "cache" / "entry", "content")
    assert Path(failure.value.filename) == tmp_path / "cache" / "entry"


@pytest.mark.skipif(not FULL_DEVICE.exists(), reason="needs /dev/full, whose writes fail as on a full disk")
def test_full_disk_in_worker_process_is_not_a_media_error(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)).save(tmp_path / "0.png")
    target = tmp_path / "frames.mp4"
    target.symlink_to(FULL_DEVICE)
    with closing(WorkerPool(1)) as workers, pytest.raises(OSError, match="No space") as failure:
        list(workers.stream_results(encode_frames, [tmp_path / "0.png"], 25, target))
    assert Path(failure.value.filename) == target


@pytest.mark.parametrize("failing_write", ["tempfile.SpooledTemporaryFile.write", "shutil.copyfileobj"])
@pytest.mark.parametrize("route", ["/predictions", "/explanations"])
def test_full_disk_during_upload_names_temporary_directory(route, failing_write, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = RELEASED_DIRECTORY / "0.1.0"
    with avdetect.load(model, "cpu", workers=1) as detector, run_server(detector, max_requests=1) as client:
        with monkeypatch.context() as patch:
            patch.setattr(failing_write, raise_no_space)
            response = client.post(route, files={"file": b"content"})
        reason = f"the server could not handle the upload: No space left on device: {tmp_path}"
        if (route, failing_write) == ("/explanations", "shutil.copyfileobj"):  # the response has already started
            assert (response.status_code, response.json()) == (200, {"error": reason})
        else:
            assert (response.status_code, response.json()["reason"]) == (503, reason)
        assert not list(tmp_path.glob("avdetect-upload-*"))
        assert client.post("/predictions", files={"file": b""}).status_code == 422


def test_full_disk_error_names_download_cache(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_no_space)
    with pytest.raises(OSError, match="No space") as failure:
        download_file("made/up", "model.safetensors", "")
    assert failure.value.filename == huggingface_hub.constants.HF_HUB_CACHE


def test_full_disk_error_names_log_directory(toy_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.CSVLogger.save", raise_no_space)
    overrides = ["training={epochs: 1, samples: 2, batch_size: 2, probe_samples: 2}"]
    with pytest.raises(OSError, match="No space") as failure:
        avdetect.train("toy", toy_manifest, tmp_path, overrides)
    assert Path(failure.value.filename) == tmp_path / "logs"

"""Work is cancelled when its consumer goes away. The reader here blocks for 10 minutes unless it is cancelled."""

import inspect
import os
import signal
import subprocess
import sys
import threading
import time

import httpx
import psutil
import pytest

import avdetect
from avdetect.inference.detector import Detector
from avdetect.service.server import Server
from helpers.paths import RELEASED_DIRECTORY
from helpers.service import FORM_HEADER, MULTIPART_HEADERS, begin_upload, read_status, run_server, wait_until

MODEL = str(RELEASED_DIRECTORY / "0.1.0")
BATCH_FORM_HEADER = FORM_HEADER.replace(b'name="file"', b'name="files"')


def write_pid_and_block(pid_path):
    pid_path.with_suffix(".new").write_text(str(os.getpid()))
    pid_path.with_suffix(".new").rename(pid_path)
    time.sleep(600)
    yield


def make_blocking_reader(pid_path):
    return lambda detector, path: detector._workers.stream_results(write_pid_and_block, pid_path)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["score a.mp4 --csv out", "evaluate --manifest m.csv --split all --out out"])
def test_sigint_cancels_running_command(command, tmp_path):
    (tmp_path / "m.csv").write_text("path,label\na.mp4,real\n")
    (tmp_path / "blocking.py").write_text(f"import os, time\n{inspect.getsource(write_pid_and_block)}")
    program = (
        f"import pathlib, signal, sys; sys.path.append({str(tmp_path)!r})\n"
        "import avdetect.cli, avdetect.inference.detector as detector, blocking\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "detector.Detector.read_windows = lambda self, path: "
        "self._workers.stream_results(blocking.write_pid_and_block, pathlib.Path('pid'))\n"
        "avdetect.cli.main()"
    )
    process = subprocess.Popen([sys.executable, "-c", program, *command.split(), "--model", MODEL], cwd=tmp_path)
    try:
        wait_until((tmp_path / "pid").exists)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
    finally:
        process.kill()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text())) and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def client():
    with avdetect.load(MODEL, "cpu", workers=1) as detector, run_server(detector, max_requests=1) as http_client:
        yield http_client


@pytest.mark.parametrize(
    ("route", "form"), [("/predict", BATCH_FORM_HEADER), ("/predictions", FORM_HEADER), ("/explanations", FORM_HEADER)]
)
def test_client_disconnect_cancels_job(client, route, form, tmp_path, monkeypatch):
    pid_path = tmp_path / "pid"
    body = form + b"clip\r\n--x--\r\n"
    with monkeypatch.context() as patch:
        patch.setattr(Detector, "read_windows", make_blocking_reader(pid_path))
        with begin_upload(client, body, len(body), route):
            wait_until(pid_path.exists)
        wait_until(lambda: not psutil.pid_exists(int(pid_path.read_text())))
    wait_until(lambda: client.post("/predict", files={"files": b""}).status_code == 422)


@pytest.mark.parametrize(("route", "force_exit"), [("/predictions", False), ("/view", False), ("/predictions", True)])
def test_shutdown_cancels_job_and_removes_uploads(route, force_exit, tmp_path, monkeypatch, capfd):
    pid_path = tmp_path / "pid"
    body = FORM_HEADER + b"clip\r\n--x--\r\n"
    uploads = tmp_path / "uploads"
    uploads.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(uploads))
    monkeypatch.setattr("avdetect.service.server.SHUTDOWN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(Detector, "read_windows", make_blocking_reader(pid_path))
    with avdetect.load(MODEL, "cpu", workers=1) as detector:
        server = Server(detector, port=0)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            connection = begin_upload(httpx.Client(base_url=server.url), body, len(body), route)
            wait_until(pid_path.exists)
        finally:
            server.force_exit = force_exit
            server.should_exit = True
            thread.join()
    assert read_status(connection) == (200 if route == "/view" else 503)
    assert "Traceback" not in capfd.readouterr().err
    assert not psutil.pid_exists(int(pid_path.read_text())) and not list(uploads.glob("avdetect-upload-*"))


@pytest.mark.parametrize("truncated_tail", [b"cut sho", b"whole\r\n--x", b"whole\r\n--x\r\nContent-Dis"])
def test_form_truncated_after_complete_file_is_rejected(client, truncated_tail):
    response = client.post(
        "/predict",
        content=BATCH_FORM_HEADER + b"first\r\n" + BATCH_FORM_HEADER + truncated_tail,
        headers=MULTIPART_HEADERS,
    )
    assert response.status_code == 422 and "truncated" in response.json()["reason"]

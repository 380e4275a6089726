import asyncio
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import avdetect
from avdetect.benchmark import load
from avdetect.inference.live import LiveSession
from avdetect.media.frame import Frame
from avdetect.service import wire
from avdetect.service.client import generate_messages
from avdetect.service.guard import check_binding
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import compute_file_sha256
from helpers.paths import REPOSITORY_ROOT
from helpers.service import (
    FORM_HEADER,
    MULTIPART_HEADERS,
    TOKEN,
    begin_upload,
    read_status,
    run_server,
    wait_until,
)

BLANK_FRAME = np.zeros((32, 32, 3), np.uint8)


def open_call(client, path="/live", **options):
    return connect(str(client.base_url.join(path).copy_with(scheme="ws")), proxy=None, **options)


def receive_updates(call):
    """Return the messages on `call` until it closes, without the idle notices."""
    updates = []
    with pytest.raises(ConnectionClosed):
        while True:
            updates.append(json.loads(call.recv(120)))
    return [update for update in updates if "nothing arrived" not in (update["reason"] or "")]


def send_mixed_request(client, clip, index, limit):
    """Send one of ten kinds of request, selected by `index`, and return the actual and the expected status."""
    data = clip.read_bytes()
    complete_form = FORM_HEADER + data + b"\r\n--x--\r\n"
    match index % 10:
        case 0:
            return client.post("/predictions", files={"file": data}).status_code, 200
        case 1:
            random_bytes = np.random.default_rng(index).bytes(5000)
            return client.post("/predictions", files={"file": random_bytes}).status_code, 422
        case 2:
            return client.post("/predictions", files={"file": data[: len(data) // 2]}).status_code, 422
        case 3:
            return read_status(begin_upload(client, FORM_HEADER + bytes(limit + 2**17))), 413
        case 4:
            return read_status(begin_upload(client, FORM_HEADER, 2**40)), 413
        case 5:
            begin_upload(client, FORM_HEADER + bytes(limit // 2), limit).close()
        case 6:
            begin_upload(client, complete_form, len(complete_form)).close()
        case 7:
            return client.post("/predict", files=[("files", b""), ("files", data)]).status_code, 200
        case 8:
            with client.stream("POST", "/explanations", files={"file": data}) as response:
                return response.status_code, 200
        case 9:
            return client.post("/predictions", content=data, headers=MULTIPART_HEADERS).status_code, 400
    return client.get("/health").status_code, 200


@pytest.fixture(scope="module")
def client(detector):
    with run_server(detector, allowed_hosts=["detector.test"]) as http_client:
        yield http_client


@pytest.fixture(scope="module")
def clip(toy_manifest):
    return toy_manifest.parent / "test-9-both.mp4"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_serve_command_with_curl_and_replay_script(toy_model, detector, clip):
    with load.run_server([f"--model={toy_model}", "--device=cpu"]) as url:
        curl_output = subprocess.check_output(
            ["curl", "-sf", "--noproxy", "*", "-F", f"file=@{clip}", f"{url}/predictions"]
        )
        script = REPOSITORY_ROOT / "scripts" / "replay_call.py"
        replayed = subprocess.check_output([sys.executable, script, clip, "--url", url, "--lossless"])
    served = json.loads(curl_output)
    offline = detector.score(clip).to_dict()
    assert list(served) == list(offline) and (served["path"], served["verdict"]) == (clip.name, offline["verdict"])
    assert served["logit"] == pytest.approx(offline["logit"], abs=1e-4)
    assert json.loads(replayed.splitlines()[-1])["logit"] == pytest.approx(offline["logit"], abs=1e-4)


def test_model_and_openapi_routes(client, detector):
    model = client.get("/model").json()
    api = client.get("/openapi.json").json()
    assert model["sha256"] == detector.model.sha256 and model["max_upload_bytes"] == 200 * 2**20
    assert model["live"]["available"] and "not proof" in model["caveat"]
    for path, field in (("/predictions", "file"), ("/predict", "files")):
        content = api["paths"][path]["post"]["requestBody"]["content"]
        assert content["multipart/form-data"]["schema"]["required"] == [field]
    assert "verdict" in api["components"]["schemas"]["Result"]["properties"]


def test_report_route(client, clip):
    response = client.post("/report?without=audio", files={"file": ('<b>"a"\u202f.mp4', clip.read_bytes())})
    assert response.status_code == 200 and "<h1>&lt;b&gt;&#34;a&#34;\u202f.mp4</h1>" in response.text
    assert compute_file_sha256(clip) in response.text and "the sound was left out on request" in response.text
    rejected = client.post("/report", files={"file": b"words"})
    assert rejected.status_code == 422 and "Not a video" in rejected.text


def test_explanation_event_order(client, clip):
    lines = client.post("/explanations", files={"file": clip.read_bytes()}).text.splitlines()
    assert list(dict.fromkeys(kind for line in lines for kind in json.loads(line))) == [
        "progress",
        "result",
        "attention",
    ]


def test_excluded_stream_and_untrusted_file_name(client, clip):
    name = "../../<b>clip\u00e9.mp4"
    result = client.post("/predictions?without=audio", files={"file": (name, clip.read_bytes())}).json()
    assert result["path"] == name and result["streams"]["audio"] is None and result["streams"]["video"] is not None


@pytest.mark.parametrize(
    ("request_options", "code", "expected_reason"),
    [
        ({"files": {"file": b""}}, 422, "empty"),
        ({"files": {"file": b"words"}}, 422, "not a video"),
        ({"files": {"video": b"words"}}, 422, "field 'file'"),
        ({"files": [("file", b"a"), ("file", b"b")]}, 400, "Too many files"),
        ({"files": {"file": b"a"}, "params": {"without": "smell"}}, 422, "unknown stream"),
        ({"json": {}}, 415, "multipart"),
        ({"content": FORM_HEADER + b"cut short", "headers": MULTIPART_HEADERS}, 422, "complete file"),
        ({"content": b"", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
    ],
)
def test_invalid_request_returns_reason(client, request_options, code, expected_reason):
    response = client.post("/predictions", **request_options)
    assert response.status_code == code and expected_reason in response.json()["reason"]


@pytest.mark.slow
def test_image_model_uses_same_routes(tmp_path, clip):
    rows = ["path,label,split"]
    rng = np.random.default_rng(0)
    for index in range(12):
        is_fake = index % 2
        pixels = rng.integers(0, 60 + 190 * is_fake, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{'fake' if is_fake else 'real'},{'train' if index < 8 else 'val'}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    overrides = ["training.epochs=1", "training.batch_size=4", "training.precision=32-true"]
    model = avdetect.train("truthlens", tmp_path / "manifest.csv", tmp_path / "run", overrides, device="cpu")
    with avdetect.load(model, "cpu") as detector, run_server(detector) as client:
        files = [("files", (path.name, path.read_bytes())) for path in (tmp_path / "1.png", clip)]
        image, video = client.post("/predict", files=files).json()["results"]
        assert image["path"] == "1.png"
        assert image["details"] == pytest.approx(detector.score(tmp_path / "1.png").details)
        assert video["status"] == "error" and "hashformer" in video["reason"]
        report = client.post("/report", files={"file": files[0][1]}).text
        assert 'alt="The scored image"' in report and "PNG, 32×32" in report and "Timeline" not in report
        assert "this server judges only still images" in client.post("/view", files={"file": files[1][1]}).text
        assert client.post("/predict", files=files[1:]).status_code == 422
        with open_call(client) as call:
            assert "does not judge live calls" in receive_updates(call)[0]["reason"]


def test_upload_limits_apply_before_body_ends(detector):
    with run_server(detector, max_upload_bytes=1000, upload_timeout_seconds=1) as client:
        assert read_status(begin_upload(client, FORM_HEADER + bytes(2**17))) == 413
        assert read_status(begin_upload(client, FORM_HEADER, 2**20)) == 413
        assert read_status(begin_upload(client, FORM_HEADER, 500)) == 408
        codes = [client.post("/predictions", files={"file": bytes(size)}).status_code for size in (1000, 1001)]
        assert codes == [422, 413]


def test_full_queue_returns_503_and_stays_healthy(detector, clip, monkeypatch):
    entered = threading.Event()
    release = threading.Event()
    score = detector.score

    def score_when_released(*arguments):
        entered.set()
        release.wait(60)
        return score(*arguments)

    monkeypatch.setattr(detector, "score", score_when_released)
    upload = {"file": clip.read_bytes()}
    with run_server(detector, max_requests=1) as client, ThreadPoolExecutor() as pool:
        first = pool.submit(client.post, "/predictions", files=upload)
        assert entered.wait(60)
        rejected = client.post("/predictions", files=upload)
        health = client.get("/health")
        release.set()
        assert (rejected.status_code, health.status_code, first.result().status_code) == (503, 200, 200)
        assert "Retry-After" in rejected.headers and client.post("/predictions", files=upload).status_code == 200


def test_mixed_requests_leak_no_files(detector, clip, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with run_server(detector, max_upload_bytes=2**22) as client, ThreadPoolExecutor(2) as pool:
        actual, expected = zip(
            *pool.map(lambda index: send_mixed_request(client, clip, index, 2**22), range(20)), strict=True
        )
        assert actual == expected
        wait_until(lambda: not list(tmp_path.iterdir()))
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"Host": "detector.test:8000", "Origin": "https://detector.test:8000"}, True),
        ({"Host": "[::1]:8000"}, True),
        ({"Host": "other.test"}, False),
        ({"Host": "localhost.other.test", "Origin": "http://localhost.other.test"}, False),
        ({"Origin": "http://other.test"}, False),
        ({"Origin": "http://127.0.0.1:1"}, False),
        ({"Origin": "null"}, False),
    ],
)
def test_host_and_origin_checks(client, headers, allowed):
    assert client.get("/model", headers=headers).status_code == (200 if allowed else 403)
    server_url = client.base_url
    address = f"ws://{headers.get('Host', server_url.netloc.decode())}/live"
    connection = socket.socket()
    connection.connect((server_url.host, server_url.port))  # the name goes only into the header
    try:
        with connect(address, sock=connection, origin=headers.get("Origin"), proxy=None):
            assert allowed
    except InvalidStatus as rejected:
        assert not allowed and rejected.response.status_code == 403


def test_non_loopback_binding_requires_token():
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "detector.test"):
        with pytest.raises(AvdetectError, match="AVDETECT_TOKEN"):
            check_binding(host, None)
        check_binding(host, TOKEN)
    for host in ("127.0.0.1", "::1", "localhost"):
        check_binding(host, None)
    with pytest.raises(AvdetectError, match="16 characters"):
        check_binding("127.0.0.1", "short")


def test_token_is_required_except_for_page_and_health(detector):
    with run_server(detector, TOKEN) as client:
        assert [client.get(path).status_code for path in ("/", "/health", "/model")] == [200, 200, 401]
        assert client.post("/predictions", files={"file": b"a"}).status_code == 401
        for token, code in ((TOKEN, 200), (TOKEN[:-1], 401)):
            assert client.get("/model", headers={"Authorization": f"Bearer {token}"}).status_code == code
        with pytest.raises(InvalidStatus), open_call(client, subprotocols=["avdetect", "token.wrong"]):
            pass
        with open_call(client, subprotocols=["avdetect", f"token.{TOKEN}"]) as call:
            assert call.subprotocol == "avdetect"


@pytest.mark.parametrize(
    ("message", "expected_reason"),
    [
        ("hello", "only text message"),
        (b"V", "float64 time"),
        (wire.HEAD.pack(b"V", 0) + b"words", "JPEG or PNG"),
        (wire.HEAD.pack(b"V", 0) + wire.encode_image(np.zeros((2000, 2000, 3), np.uint8)), "1920×1080"),
        (wire.HEAD.pack(b"A", 0) + bytes(5), "float32"),
        (wire.HEAD.pack(b"A", float("nan")) + bytes(4), "finite"),
    ],
    ids=range(6),
)
def test_invalid_message_closes_call_with_reason(client, message, expected_reason):
    with open_call(client) as call:
        call.send(message)
        (update,) = receive_updates(call)
        assert update["status"] == "error" and expected_reason in update["reason"] and call.close_code == 1008


def test_idle_call_and_participant_limit_are_reported(detector):
    with run_server(detector, max_participants=1) as client, open_call(client, "/live?participant=p1") as first:
        pause = json.loads(first.recv(60))
        assert (pause["participant"], pause["status"], pause["score"]) == ("p1", "unavailable", None)
        with open_call(client) as second:
            assert "full" in receive_updates(second)[0]["reason"] and second.close_code == 1013


def test_overload_drops_input_and_is_reported(detector, monkeypatch):
    release = threading.Event()
    processed_events = []
    add_event = LiveSession.add_event

    def add_event_when_released(session, event):
        release.wait(60)
        processed_events.append(event)
        return add_event(session, event)

    monkeypatch.setattr(LiveSession, "add_event", add_event_when_released)
    with run_server(detector, max_backlog_bytes=10_000) as client, open_call(client) as call:
        call.send(wire.encode_event(Frame.from_rgb(0, BLANK_FRAME)))
        assert call.ping().wait(60)
        for index in range(1, 110):
            call.send(wire.encode_event(Frame.from_rgb(index / 25, BLANK_FRAME)))
        assert call.ping().wait(60)
        release.set()
        call.send(wire.END)
        assert {(update["status"], update["reasons"][0]["code"]) for update in receive_updates(call)} == {
            ("unavailable", "overloaded")
        }
    assert len(processed_events) < 50


def test_load_test_runs_calls_with_distinct_frames(client, clip):
    messages = list(generate_messages(clip))
    video_message = next(message for message in messages if message[:1] == wire.VIDEO)
    first, second = (
        wire.decode_event(load.perturb_message(video_message, index)).rgb().astype(int) for index in (0, 1)
    )
    assert 0 < np.abs(first - second).mean() < 2
    calls = asyncio.run(load.run_calls(str(client.base_url), messages, 2))
    assert [updates[-1][1]["status"] for updates in calls] == ["valid", "valid"]


def test_load_test_counts_late_absent_and_overloaded_updates():
    updates = [
        (end + 0.5, {"end": end, "status": "valid", "verdict": "fake", "reasons": []}) for end in range(2, 17, 2)
    ]
    assert (
        load.summarize_calls([updates])["missed"] == 0
        and load.summarize_calls([updates])["first_alert"]["p50_s"] == 2.5
    )
    degraded = [(9, updates[0][1]), (4.5, updates[1][1] | {"reasons": [{"code": "overloaded"}]}), *updates[2:-1]]
    assert load.summarize_calls([updates, degraded])["missed"] == 3

import json
import re
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import permutations

import av
import pytest

from avdetect.data.toy import load_portrait, synthesize_toy_voice, toy_frames
from avdetect.inference.live import Update
from avdetect.inference.results import CAVEAT
from avdetect.media.writer import write_clip
from avdetect.recipes.base import Window
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.images import encode_image
from avdetect.reporting.evidence.report import make_report
from avdetect.reporting.evidence.subjects import sort_by_suspicion
from avdetect.service.views import build_live_view
from avdetect.utils.files import compute_file_sha256
from avdetect.utils.text import escape_control_characters
from helpers.clips import make_two_person_frames
from helpers.results import build_result, make_face_windows, make_speaker_windows, make_voice_windows
from helpers.service import TOKEN, run_server

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
CHROMIUM_FLAGS += ["--disable-background-networking", "--disable-component-update"]
CHROMIUM_FLAGS += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # loopback only
TIMEOUT_MS = 90_000
expect = playwright.expect
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Chromium, whose fake camera and microphone play the toy clip."""
    directory = tmp_path_factory.mktemp("devices")
    (directory / "camera.mjpeg").write_bytes(b"".join(map(encode_image, toy_frames(4))))
    write_clip(directory / "voice.wav", samples=synthesize_toy_voice(4), audio_codec="pcm_s16le", container="wav")
    device_flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    device_flags += [f"--use-file-for-fake-video-capture={directory}/camera.mjpeg"]
    device_flags += [f"--use-file-for-fake-audio-capture={directory}/voice.wav"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS + device_flags)


@pytest.fixture(scope="module")
def clip(toy_manifest):
    return toy_manifest.parent / "test-9-both.mp4"


# Records every track that the page opens, and denies the kinds in `deniedKinds`.
RECORD_TRACKS_SCRIPT = """
    window.tracks = [];
    window.deniedKinds = [];
    const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (constraints) => {
        if (deniedKinds.some((kind) => constraints[kind])) throw new DOMException("Denied", "NotAllowedError");
        const stream = await getUserMedia(constraints);
        tracks.push(...stream.getTracks());
        return stream;
    };
"""
LIST_OPEN_DEVICES_SCRIPT = "tracks.filter((track) => track.readyState === 'live').map((track) => track.kind)"
# The page's clock, which then moves only when a test sets `seconds`.
FREEZE_CLOCK_SCRIPT = "window.seconds = 0; performance.now = () => 1000 * seconds"

# Returns the bytes of each IndexedDB record as text.
READ_RECORDS_SCRIPT = """async () => {
    const waitForResult = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const database = await waitForResult(indexedDB.open("avdetect"));
    const records = await waitForResult(database.transaction("records").objectStore("records").getAll());
    return records.map(({ bytes }) => new TextDecoder().decode(bytes));
}"""


@contextmanager
def open_page(browser, detector, prepare_page=lambda page: None, **options):
    """Yield the page, and assert that it raised no error and requested nothing from another host."""
    with run_server(detector, **options) as client, browser.new_page() as page:
        url = str(client.base_url)
        errors = []
        requests = []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.add_init_script(RECORD_TRACKS_SCRIPT)
        prepare_page(page)
        page.goto(url)
        yield page
        assert not errors and all(address.startswith((url, "blob:", "data:")) for address in requests)


def wait_until(page, expression):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not page.evaluate(expression):
        assert time.monotonic() < deadline
        page.wait_for_timeout(50)


def choose_files(page, **files):
    page.locator("#drop-zone").wait_for()
    page.set_input_files(
        "#file-input", [{"name": name, "mimeType": "video/mp4", "buffer": data} for name, data in files.items()]
    )


def click_timeline(page, fraction):
    plot = page.locator(".score-plot").first
    plot.click(position={"x": fraction * plot.bounding_box()["width"], "y": 5})


def test_box_selects_its_person_and_report_is_saved(browser, detector, tmp_path):
    clip = write_clip(tmp_path / "two.mp4", make_two_person_frames(), synthesize_toy_voice(2, 9))
    name = '<i>"two"<i> %22 9.41\u202fAM a\u200cb.mp4'
    findings = make_report(detector, clip).findings
    with open_page(browser, detector) as page:
        page.locator("#drop-zone").wait_for()
        transfer = page.evaluate_handle(
            """([bytes, name]) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([new Uint8Array(bytes)], name));
                return transfer;
            }""",
            [list(clip.read_bytes()), name],
        )
        page.dispatch_event("#drop-zone", "drop", {"dataTransfer": transfer})
        expect(page.locator(".explanation")).to_have_text(findings.summary.explanation)
        assert page.locator("#selected-name").text_content() == name
        expect(page.locator("#caveats")).to_contain_text(CAVEAT)
        expect(page.locator(".subject.selected")).to_contain_text(sort_by_suspicion(findings.subjects)[0].name)
        expect(page.locator(".viewport video")).to_be_visible()
        for person in findings.subjects[:2]:
            box = page.get_by_title(f"{person.name} · {wording.LABELS[person.verdict]}")
            box.click()
            is_on_right = "on the right" in wording.describe_appearance(person, findings.subjects)
            viewport = page.locator(".viewport").bounding_box()
            assert (box.bounding_box()["x"] > viewport["x"] + viewport["width"] / 2) == is_on_right
            for selector in (".subject.selected", ".timeline-row.selected", ".gallery:visible"):
                expect(page.locator(selector).first).to_contain_text(person.name)
            expect(page.locator(".crop:visible")).to_have_count(2)
        page.uncheck(".show-maps")
        expect(page.locator(".forgery-map:visible")).to_have_count(0)

        with page.expect_download() as download:
            page.click("#save-report")
        download.value.save_as(tmp_path / "saved.html")
    with browser.new_page(viewport={"width": 390, "height": 800}) as page:  # the server has stopped
        page.goto((tmp_path / "saved.html").as_uri())
        assert page.locator("h1").text_content() == name
        expect(page.locator(".explanation")).to_have_text(findings.summary.explanation)
        expect(page.locator(".metadata")).to_contain_text(compute_file_sha256(clip))
        expect(page.locator(".crop:visible")).to_have_count(4)
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_several_files_keep_their_results_and_failures(browser, detector, clip):
    files = {"clip": clip.read_bytes(), "photo": encode_image(load_portrait()), "large": bytes(2**20 + 1)}
    with open_page(browser, detector, max_upload_bytes=2**20) as page:
        choose_files(page, **files)
        statuses = [
            "Signs of manipulation found",
            "Not scored",
            "The file is larger than this server's limit of 1 MiB.",
        ]
        expect(page.locator(".entry .status")).to_have_text(statuses)
        page.click("#show-live")
        page.click("#show-files")
        for name, expected_text in [("large", "1 MiB"), ("photo", "judges only video and sound"), ("clip", "Person 1")]:
            page.locator(".entry", has=page.get_by_text(name, exact=True)).click()
            expect(page.locator(".explanation")).to_contain_text(expected_text)


def drop_paths(page, *paths):
    """Drop files or directories from the file system, as the operating system does."""
    page.locator("#drop-zone").wait_for()
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 200, "y": 150, "data": data})


@pytest.fixture
def score_calls(detector, monkeypatch):
    """Make the detector return a fixed fake result at once, and record the path of each call."""
    paths = []

    def return_fake_result(path, *arguments, **options):
        paths.append(path)
        return replace(build_result(make_face_windows([4, 4])), duration=2)

    monkeypatch.setattr(detector, "score", return_fake_result)
    return paths


def test_reload_keeps_results_errors_and_playback_until_tab_closes(browser, detector, clip, score_calls):
    with open_page(browser, detector, max_upload_bytes=2**20) as page:
        choose_files(page, large=bytes(2**20 + 1), removed=clip.read_bytes(), kept=clip.read_bytes())
        expected_statuses = [re.compile("larger than"), "Signs of manipulation found"]
        expect(page.locator(".entry .status")).to_have_text([*expected_statuses, expected_statuses[1]])
        page.get_by_label("Remove removed").click()
        page.locator(".entry", has_text="kept").click()
        page.reload()
        expect(page.locator(".entry .file-name")).to_have_text(["large", "kept"])
        expect(page.locator(".entry .status")).to_have_text(expected_statuses)
        expect(page.locator(".viewport video")).to_be_visible()
        with page.expect_download() as download:
            page.click("#save-report")
        assert compute_file_sha256(clip) in download.value.path().read_text()
        assert len(score_calls) == 2

        records = page.evaluate(READ_RECORDS_SCRIPT)
        assert len(records) == 3  # two results and one file
        assert not any("headline" in record or "ftyp" in record for record in records)
        page.evaluate("sessionStorage.clear()")  # as closing the tab does
        page.evaluate("Object.keys(localStorage).forEach((key) => localStorage.setItem(key, 0))")  # long ago
        page.reload()
        page.locator("#drop-zone").wait_for()
        expect(page.locator(".entry")).to_have_count(0)
        wait_until(page, "localStorage.length === 1")
        assert page.evaluate(READ_RECORDS_SCRIPT) == []


def test_reload_resumes_unscored_file(browser, detector, clip, score_calls):
    with open_page(browser, detector) as page:
        page.route("**/view?*", lambda route: route.fulfill(status=503, headers={"Retry-After": "600"}), times=1)
        choose_files(page, clip=clip.read_bytes())
        expect(page.locator(".entry .status")).to_have_text("Waiting for the server")
        wait_until(page, f"({READ_RECORDS_SCRIPT})().then((records) => records.length > 0)")
        page.reload()
        expect(page.locator(".headline")).to_have_text("Signs of manipulation found")


@pytest.mark.parametrize("method", ["drop", "picker"])
def test_directory_is_searched_for_media(browser, detector, clip, tmp_path, score_calls, method):
    directory = tmp_path / "case"
    (directory / "day 2").mkdir(parents=True)
    # Chromium lists a directory in batches of 100.
    for name in ("._a.mp4", *(f"note {index}.txt" for index in range(120))):
        (directory / name).write_text("not media")
    media_names = ["a.MP4", "day 2/b\u202e\u200c.mp4", "z.mp4"]
    for name in media_names:
        shutil.copy(clip, directory / name)
    with open_page(browser, detector) as page:
        if method == "drop":
            drop_paths(page, directory)
        else:
            page.locator("#drop-zone").wait_for()
            page.set_input_files("#directory-input", directory)
        expect(page.locator(".entry .status")).to_have_text(["Signs of manipulation found"] * 3)
        expected_names = [escape_control_characters(f"case/{name}") for name in media_names]
        assert page.locator(".entry .file-name").all_text_contents() == expected_names
        expect(page.locator("#skipped-notice")).to_contain_text("and 118 more")


def test_empty_directory_and_deleted_file_are_reported(browser, detector, clip, tmp_path):
    (tmp_path / "empty").mkdir()
    copy = shutil.copy(clip, tmp_path / "a.mp4")
    with open_page(browser, detector) as page:
        drop_paths(page, tmp_path / "empty")
        expect(page.locator("#skipped-notice")).to_have_text("Found no video or audio to score.")
        page.route("**/view?*", lambda route: route.abort(), times=1)
        drop_paths(page, copy)
        expect(page.locator(".explanation")).to_have_text("The connection to the server was lost.")
        copy.unlink()
        page.get_by_role("button", name="Try again").click()
        expect(page.locator(".explanation")).to_contain_text("cannot read the file")


def has_overlap(first, second):
    return all(
        first[start] < second[start] + second[size] - 1 and second[start] < first[start] + first[size] - 1
        for start, size in (("x", "width"), ("y", "height"))
    )


@pytest.mark.parametrize(
    "boxes",
    [
        [(70, 80, 120, 140), (125, 60, 175, 120)],
        [(100, 60, 150, 120), (100, 123, 150, 183)],
        [(0, 0, 40, 50), (42, 0, 82, 50), (0, 52, 40, 102), (42, 52, 82, 102)],
    ],
    ids=["side-by-side", "stacked", "grid-in-corner"],
)
def test_label_covers_no_other_face_or_label(browser, detector, clip, monkeypatch, boxes):
    def score_faces(*arguments, on_window, **options):
        for face_id, box in enumerate(boxes):
            on_window(Window(0, 2, {}, face_id, box))
        faces = [make_face_windows([4, 4] if face_id == 1 else [-4, -4], face_id) for face_id in range(len(boxes))]
        return replace(build_result(*faces), duration=2)

    monkeypatch.setattr(detector, "score", score_faces)
    with open_page(browser, detector) as page:
        choose_files(page, clip=clip.read_bytes())
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            expect(page.locator(".box-label:visible")).to_have_count(len(boxes))
            page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
            labels = [label.bounding_box() for label in page.locator(".box-label").all()]
            face_boxes = [box.bounding_box() for box in page.locator(".box").all()]
            for index, other_index in permutations(range(len(boxes)), 2):
                assert not has_overlap(labels[index], face_boxes[other_index])
                assert not has_overlap(labels[index], labels[other_index])


def test_upload_retries_while_queue_is_full(browser, detector, clip, monkeypatch):
    entered = threading.Event()
    release = threading.Event()
    score = detector.score

    def score_when_released(*arguments, **options):
        entered.set()
        release.wait(120)
        return score(*arguments, **options)

    monkeypatch.setattr(detector, "score", score_when_released)
    with open_page(browser, detector, max_requests=1) as page:
        choose_files(page, first=clip.read_bytes())
        assert entered.wait(120)
        choose_files(page, second=clip.read_bytes())
        page.get_by_label("Remove first").click()
        expect(page.locator(".entry .status")).to_have_text(["Waiting for the server"])
        release.set()
        expect(page.locator(".headline")).to_have_text("Signs of manipulation found")


def test_still_frames_replace_undecodable_video(browser, detector, tmp_path):
    clip = write_clip(
        tmp_path / "a.mp4", toy_frames(2), synthesize_toy_voice(2), video_codec="mpeg2video", video_options={}
    )
    with open_page(browser, detector) as page:
        choose_files(page, clip=clip.read_bytes())
        expect(page.locator(".playback-notice")).to_contain_text("frames of it")
        click_timeline(page, 0.1)
        first_frame_url = page.locator(".still-frame").get_attribute("src")
        click_timeline(page, 0.7)
        expect(page.locator(".still-frame")).not_to_have_attribute("src", first_frame_url)
        expect(page.locator(".box")).to_be_visible()


def test_seek_with_nonzero_first_timestamp(browser, detector, clip, tmp_path):
    with av.open(clip) as source, av.open(tmp_path / "late.mkv", "w") as late:
        copy = late.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                shift = int(100 / packet.time_base)
                packet.pts += shift
                packet.dts += shift
                packet.stream = copy
                late.mux(packet)
    with open_page(browser, detector) as page:
        choose_files(page, late=(tmp_path / "late.mkv").read_bytes())
        page.locator(".player[data-ready]").wait_for()
        click_timeline(page, 0.75)
        assert page.locator(".viewport video").evaluate("(video) => video.currentTime") == pytest.approx(101.5, abs=0.1)
        expect(page.locator(".time-display")).to_have_text("0:01.5 / 0:02.0")


def test_long_timeline_zooms_in_narrow_viewport(browser, detector, clip, monkeypatch):
    long_result = replace(
        build_result(make_face_windows([-5] * 600), make_voice_windows([-5] * 400 + [3] * 2 + [-5] * 198)), duration=600
    )
    monkeypatch.setattr(detector, "score", lambda *_, **__: long_result)
    with open_page(browser, detector) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        choose_files(page, clip=clip.read_bytes())
        expect(page.locator(".time-display")).to_have_text("6:40.0 / 10:00.0")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.get_by_role("button", name="16×").click()
        bar = page.locator(".bars.fake").bounding_box()
        assert bar["width"] > 12 and 0 < bar["x"] < 390


def test_token_is_trimmed_and_requested_again_after_401(browser, detector, clip):
    with open_page(browser, detector, token=TOKEN) as page:
        for token, expected_error in [("tökén", "only letters"), ("wrong", "does not accept"), (f" “{TOKEN}” ", "")]:
            page.fill("#token", token)
            page.click("#sign-in button")
            expect(page.locator("#session-error")).to_contain_text(expected_error)
        expect(page.locator("#sign-in")).to_be_hidden()
        page.route("**/view?*", lambda route: route.fulfill(status=401), times=1)
        choose_files(page, clip=clip.read_bytes())
        expect(page.locator("#session-error")).to_contain_text("may have changed")
        page.click("#sign-in button")
        expect(page.locator(".headline")).to_have_text("Signs of manipulation found")


def test_live_call_with_token(browser, detector):
    with open_page(browser, detector, token=TOKEN) as page:
        page.fill("#token", TOKEN)
        page.click("#sign-in button")
        page.click("#show-live")
        page.click("#call-button")
        expect(page.locator(".call-log li:not(.unjudged)").first).to_be_visible()
        assert page.evaluate(LIST_OPEN_DEVICES_SCRIPT) == ["video", "audio"]
        page.uncheck("#use-video")
        assert page.evaluate(LIST_OPEN_DEVICES_SCRIPT) == ["audio"]
        page.click("#call-button")
        assert page.evaluate(LIST_OPEN_DEVICES_SCRIPT) == []
        expect(page.locator("#live-status")).to_contain_text("The call has ended")
        expect(page.locator("#live-result .headline")).to_be_visible()
        expect(page.locator(".call-log li").first).to_be_visible()
        expect(page.locator("#live-error")).to_be_hidden()
        call_log = page.locator("#call-logs").text_content()
        page.reload()
        expect(page.locator("#call-logs")).to_have_text(call_log)


def test_denied_camera_permission_opens_no_call(browser, detector):
    sockets = []
    with open_page(browser, detector, lambda page: page.on("websocket", lambda socket: sockets.append(socket))) as page:
        page.evaluate("deniedKinds.push('video')")
        page.click("#show-live")
        page.click("#call-button")
        expect(page.locator("#live-error")).to_contain_text("The camera could not be opened: permission was refused")
        expect(page.locator("#call-button")).to_have_text("Start")
        expect(page.locator("#live-result")).to_be_empty()
        assert page.evaluate(LIST_OPEN_DEVICES_SCRIPT) == [] and not sockets


def test_stale_verdict_is_hidden_and_slow_connection_is_reported(browser, detector):
    real_result = build_result(make_speaker_windows([0.6, 0.6]))
    sockets = []

    def send_update(end):
        update = Update("valid", None, 0, end, **real_result.get_shared_fields())
        sockets[0].send(json.dumps(update.to_dict() | {"view": build_live_view(detector, update)}))

    def mock_websocket(page):
        page.route_web_socket(re.compile("/live"), lambda socket: sockets.append(socket))

    with open_page(browser, detector, mock_websocket) as page:
        page.evaluate(FREEZE_CLOCK_SCRIPT)
        page.evaluate("WebSocket.prototype.send = function () { window.socket = this; }; null")
        page.click("#show-live")
        page.click("#call-button")
        wait_until(page, "Boolean(window.socket)")
        send_update(2)
        headline = page.locator("#live-result .headline")
        expect(headline).to_have_text("No signs of manipulation found")
        expect(page.locator("#live-result .lip-sync")).to_contain_text("The lips match")
        page.evaluate("seconds = 20")
        expect(page.locator("#live-status")).to_contain_text("There is no verdict now")
        send_update(4)  # it comes too late to describe the present
        expect(page.locator(".call-log li")).to_contain_text("0:04.0")
        expect(headline).to_have_count(0)
        send_update(20)
        expect(headline).to_be_visible()

        page.evaluate("socket.bufferedAmount = 2 ** 30")
        expect(page.locator("#live-slow-notice")).to_be_visible()
        page.evaluate("socket.bufferedAmount = 0; seconds += 4")
        expect(page.locator("#live-slow-notice")).to_be_hidden()

"""A bounded load test of `avdetect serve` on loopback. It starts its own server, and prints one JSON object."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

import avdetect
from avdetect.data.toy import FPS, synthesize_toy_voice, toy_frames
from avdetect.inference.detector import Detector
from avdetect.media.audio import SAMPLE_RATE, assemble_waveform
from avdetect.media.frame import resize_image
from avdetect.media.reader import Media
from avdetect.media.writer import write_clip
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import LIVE_UPDATE
from avdetect.service import wire
from avdetect.service.client import generate_messages, replay_call
from avdetect.utils.errors import AvdetectError
from avdetect.utils.threads import CORE_COUNT

CALL_SECONDS = 16
ROUND_SECONDS = CALL_SECONDS + 2 * LIVE_UPDATE  # includes the staggered starts and the last update's latency
HTTP_SECONDS = 15
MIN_PAIRS = 3
MAX_PAIRS = 100
MAX_PARTICIPANTS = 256
BOUNDARY = "avdetect-load-test-boundary"

TimedUpdates = list[tuple[float, dict[str, Any]]]  # seconds into the call, and the update


def write_call(source: Path | None, target: Path) -> Path:
    """Write a clip of `CALL_SECONDS` to `target`: `source` in a loop, or a toy fake at 512×512."""
    if source is None:
        frames = (resize_image(frame, (512, 512)) for frame in toy_frames(CALL_SECONDS, fake=True))
        return write_clip(target, frames, synthesize_toy_voice(CALL_SECONDS, fake=True))
    media = Media(source)
    if "video" not in media.tracks:
        raise AvdetectError(f"{source} has no video")
    fps = round(1 / media.frame_seconds) or FPS
    frame_count = sum(1 for _ in islice(media.frames(), CALL_SECONDS * fps))
    looped = (frame.rgb() for _ in range(CALL_SECONDS * fps) for frame in media.frames())
    waveform = assemble_waveform(media.read_audio(), 0, frame_count * SAMPLE_RATE // fps)
    samples = np.resize(waveform, CALL_SECONDS * SAMPLE_RATE)
    return write_clip(target, islice(looped, CALL_SECONDS * fps), samples, fps)


@contextmanager
def run_server(arguments: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "avdetect", "serve", "--port=0", f"--participants={2 * MAX_PARTICIPANTS}"]
    environment = {name: value for name, value in os.environ.items() if name != "AVDETECT_TOKEN"}
    with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not (line := server.stdout and server.stdout.readline()):
                raise AvdetectError("the server did not start")
            yield line.split()[-1]
        finally:
            server.terminate()


def _compute_percentiles(seconds: list[float]) -> dict[str, float | None]:
    return {f"p{rank}_s": round(float(np.percentile(seconds, rank)), 3) if seconds else None for rank in (50, 95)}


def _post_clip(url: str, clip: Path) -> dict[str, Any]:
    preamble = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="{clip.name}"\r\n\r\n'
    body = preamble.encode() + clip.read_bytes() + f"\r\n--{BOUNDARY}--\r\n".encode()
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/predictions", body, headers)
        return json.load(connection.getresponse())


def compare_http(detector: Detector, url: str, clip: Path) -> dict[str, Any]:
    """Score `clip` alternately through `detector` and the server at `url`. The first pair is a warm-up."""
    api_seconds: list[float] = []
    http_seconds: list[float] = []
    deadline = time.monotonic() + HTTP_SECONDS
    while len(api_seconds) <= MIN_PAIRS or (len(api_seconds) <= MAX_PAIRS and time.monotonic() < deadline):
        api_start_time = time.monotonic()
        result = detector.score(clip)
        http_start_time = time.monotonic()
        response = _post_clip(url, clip)
        api_seconds.append(http_start_time - api_start_time)
        http_seconds.append(time.monotonic() - http_start_time)
        if reason := result.reason or response["reason"]:
            raise AvdetectError(f"the clip was not scored: {reason}")
    return {
        "pairs": len(api_seconds) - 1,
        "python": _compute_percentiles(api_seconds[1:]),
        "http": _compute_percentiles(http_seconds[1:]),
        "ratio": round(float(np.median(np.divide(http_seconds[1:], api_seconds[1:]))), 3),
    }


def perturb_message(message: bytes, participant: int) -> bytes:
    """Encode `participant` in a JPEG's quantization table. Calls with equal pixels would share their CNN features."""
    if message[:1] != wire.VIDEO:
        return message
    perturbed = bytearray(message)
    # Skip the segment's 5-byte header and the ten lowest frequencies.
    table_offset = message.index(b"\xff\xdb", wire.HEAD.size) + 15
    for bit in range(participant.bit_length()):
        perturbed[table_offset + bit] += participant >> bit & 1
    return bytes(perturbed)


async def run_calls(url: str, messages: list[bytes], participants: int) -> list[TimedUpdates]:
    """Replay `messages` as `participants` concurrent calls, and return the updates that each one received."""

    async def run_call(participant: int) -> TimedUpdates:
        updates: TimedUpdates = []
        await asyncio.sleep(LIVE_UPDATE * participant / participants)
        with suppress(TimeoutError, AvdetectError):  # the remaining updates count as missed
            async with asyncio.timeout(CALL_SECONDS + LIVE_UPDATE):
                async for update in replay_call(url, (perturb_message(message, participant) for message in messages)):
                    updates.append(update)
        return updates

    return await asyncio.gather(*map(run_call, range(participants)))


def _is_overloaded(update: dict[str, Any]) -> bool:
    return any(reason["code"] == ReasonCode.OVERLOADED for reason in update["reasons"])


def _find_first_arrivals(calls: list[TimedUpdates], key: str, value: str) -> list[float]:
    """Return the arrival time of each call's first update whose `key` equals `value`, if it has one."""
    times_by_call = [[arrival_time for arrival_time, update in call if update[key] == value] for call in calls]
    return [min(times) for times in times_by_call if times]


def summarize_calls(calls: list[TimedUpdates]) -> dict[str, Any]:
    """Return latency statistics, and count the updates that are absent, unavailable, overloaded or late."""
    delays = [(arrival_time - update["end"], update) for call in calls for arrival_time, update in call]
    on_time_count = sum(
        delay <= LIVE_UPDATE and update["status"] != "unavailable" and not _is_overloaded(update)
        for delay, update in delays
    )
    expected_count = len(calls) * int(CALL_SECONDS / LIVE_UPDATE)
    alert_times = _find_first_arrivals(calls, "verdict", "fake")
    return {
        "participants": len(calls),
        "updates": expected_count,
        "missed": expected_count - on_time_count,
        "latency": _compute_percentiles([delay for delay, update in delays if update["status"] == "valid"]),
        "first_valid": _compute_percentiles(_find_first_arrivals(calls, "status", "valid")),
        "first_alert": _compute_percentiles(alert_times),
        "alerted": len(alert_times),
    }


def search_capacity(url: str, messages: list[bytes], participants: int, deadline: float) -> dict[str, Any]:
    """Double `participants` until an update is missed, then bisect until `deadline`."""
    rounds: list[dict[str, Any]] = []
    max_passed = 0
    min_failed = None
    while participants > max_passed and (not rounds or time.monotonic() + ROUND_SECONDS < deadline):
        rounds.append(summarize_calls(asyncio.run(run_calls(url, messages, participants))))
        if rounds[-1]["missed"]:
            min_failed = participants
        else:
            max_passed = participants
        participants = min(2 * max_passed, MAX_PARTICIPANTS) if min_failed is None else (max_passed + min_failed) // 2
    return {"most_participants": max_passed, "fewest_that_missed": min_failed, "rounds": rounds}


def main(
    model: Annotated[str | None, typer.Option(help="The model to serve. [default: starter]")] = None,
    clip: Annotated[Path | None, typer.Option(help="A fake clip with a face. [default: a toy clip]")] = None,
    start: Annotated[int, typer.Option(min=1, max=MAX_PARTICIPANTS, help="Participants in the first round.")] = 4,
    seconds: Annotated[int, typer.Option(min=1, max=600, help="No further round runs past this time.")] = 110,
    device: Annotated[str | None, typer.Option(help="The device to serve it on.")] = None,
    fast: Annotated[bool, typer.Option("--fast", help="Serve it in 16-bit arithmetic.")] = False,
) -> None:
    """Measure HTTP against the Python API, and find how many live participants miss no update."""
    deadline = time.monotonic() + seconds
    arguments = [f"--{name}={value}" for name, value in (("model", model), ("device", device)) if value]
    with avdetect.load(model, device, fast=fast) as detector, TemporaryDirectory() as directory:
        detector.live()  # raises if the model does not support live scoring
        call = write_call(clip, Path(directory, "call.mp4"))
        with run_server(arguments + ["--fast"] * fast) as url:
            report = {
                "model": detector.model.config.architecture,
                "device": str(detector.device),
                "cores": CORE_COUNT,
                "clip_s": CALL_SECONDS,
                "files": compare_http(detector, url, call),
                "live": search_capacity(url, list(generate_messages(call)), start, deadline),
            }
    typer.echo(json.dumps(report, indent=1))


if __name__ == "__main__":
    try:
        typer.run(main)
    except AvdetectError as error:
        sys.exit(f"error: {error}")

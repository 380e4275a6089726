"""Benchmarks of the default model from file to verdict, and of its preprocessing."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import avdetect
from avdetect.benchmark import load
from avdetect.benchmark.baseline_faces import BaselineFaces, prepare_baseline_faces
from avdetect.benchmark.inputs import MEDIUM, SMALL, BenchmarkInputs
from avdetect.benchmark.timing import (
    Measurement,
    compute_max_difference,
    format_throughput,
    run_cli,
    run_python,
    score_with_api,
    score_with_cli,
    time_interleaved,
)
from avdetect.export import LOGIT_TOLERANCE, export_onnx
from avdetect.models.serialization import load_model
from avdetect.recipes.base import LIVE_UPDATE, Recipe, Window
from avdetect.service.client import generate_messages
from avdetect.training.config import load_config
from avdetect.utils.threads import CORE_COUNT
from avdetect.workers import FACE_DEVICE_VARIABLE, WorkerPool

PREPARATION_BASELINE = "per-frame FaceMesh"
STARTUP_BASELINE = "importing torch, OpenCV and LiteRT"
LANDMARK_TOLERANCE = 0.02  # as a fraction of the face's width
TRACKING_TOLERANCE = 0.5  # for logits, between two runs of the mesh that round differently
PARTICIPANT_COUNT = 4


def _compute_landmark_error(windows: list[Window], baseline: BaselineFaces) -> float:
    """Return the mean landmark distance in the middle frames of `windows`, as a fraction of the face's width."""
    errors = []
    for window in windows:
        if not window.box or "landmarks" not in window.inputs:
            continue
        middle_time = (window.start + window.end) / 2
        expected = baseline.landmarks[np.abs(baseline.times - middle_time).argmin()]
        landmarks = window.inputs["landmarks"][len(window.inputs["landmarks"]) // 2, :, :2]
        normalized = (landmarks - landmarks.min(axis=0)) / np.ptp(landmarks, axis=0)
        actual = normalized * np.subtract(window.box[2:], window.box[:2]) + window.box[:2]
        errors.append(np.linalg.norm(actual - expected, axis=1).mean() / np.ptp(expected[:, 0]))
    return float(np.mean(errors))


def measure_files(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    published_recipe = load_config("hashformer-published").build_recipe()
    with avdetect.load(inputs.model, str(inputs.device)) as detector, closing(WorkerPool(1)) as workers:

        def read_windows(recipe: Recipe, clip: Path) -> list[Window]:
            return [event for event in workers.stream_results(recipe.read, clip) if isinstance(event, Window)]

        for size in inputs.sizes:
            clip = inputs.get_clip(size)
            size_name = inputs.describe_size(size)
            durations, outputs = time_interleaved(
                partial(prepare_baseline_faces, clip),
                partial(read_windows, detector.recipe, clip),
                partial(read_windows, published_recipe, clip),
                partial(score_with_api, detector, [clip]),
                rounds=inputs.get_round_count(3 if size == MEDIUM else 1),
            )
            baseline_seconds, *recipe_seconds, scoring_seconds = durations
            baseline_faces, *recipe_windows, _ = outputs
            workload = f"Default model, file to verdict, {size_name}"
            yield Measurement(workload, f"{PREPARATION_BASELINE} alone", baseline_seconds, scoring_seconds)
            for name, seconds, windows in zip(("default", "published"), recipe_seconds, recipe_windows, strict=True):
                yield Measurement(
                    f"Preparation, {name} recipe, {size_name}",
                    PREPARATION_BASELINE,
                    baseline_seconds,
                    seconds,
                    difference=_compute_landmark_error(windows, baseline_faces),
                    tolerance=LANDMARK_TOLERANCE,
                )


def measure_directory(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    """Time many clips at once. On a GPU, repeat that with the face networks on the GPU."""
    clips = inputs.write_copies(inputs.get_clip(MEDIUM), 2 if inputs.quick else 4 * CORE_COUNT)
    workload = f"Default model, {len(clips)} clips of {inputs.describe_size(MEDIUM)}"
    with avdetect.load(inputs.model, str(inputs.device)) as detector:

        def time_scoring(face_device: str) -> tuple[float, np.ndarray]:
            previous_device = os.environ.get(FACE_DEVICE_VARIABLE, "")
            os.environ[FACE_DEVICE_VARIABLE] = face_device
            try:
                score_with_api(detector, clips[:CORE_COUNT])  # starts every worker
                (seconds,), (logits,) = time_interleaved(partial(score_with_api, detector, clips), rounds=1)
                return seconds, logits
            finally:
                os.environ[FACE_DEVICE_VARIABLE] = previous_device

        cpu_seconds, expected = time_scoring("")
        total_duration = len(clips) * inputs.get_size(MEDIUM).seconds
        note = format_throughput(len(clips), cpu_seconds, "clips")
        yield Measurement(workload, "their duration", total_duration, cpu_seconds, note)
        if inputs.device.type == "cuda":
            gpu_seconds, actual = time_scoring(str(inputs.device))
            yield Measurement(
                f"{workload}, faces on the GPU",
                "faces on the CPU",
                cpu_seconds,
                gpu_seconds,
                note=format_throughput(len(clips), gpu_seconds, "clips"),
                difference=compute_max_difference(expected, actual),
                tolerance=TRACKING_TOLERANCE,
            )


def _get_child_cpu_seconds() -> float:
    """Return the CPU time of finished child processes. It is always 0 on Windows."""
    times = os.times()
    return times.children_user + times.children_system


def measure_audio(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    minutes = 1 if inputs.quick else 60
    recording = inputs.write_recording(60 * minutes)
    start_cpu_seconds = _get_child_cpu_seconds()
    (seconds,), _ = time_interleaved(partial(score_with_cli, inputs.model, recording, inputs.device), rounds=1)
    cpu_minutes = (_get_child_cpu_seconds() - start_cpu_seconds) / 60
    note = f"{cpu_minutes:.1f} CPU-minutes" if cpu_minutes else ""
    yield Measurement(f"Default model, {minutes} min of speech, CLI", "its duration", 60 * minutes, seconds, note)


def measure_live_calls(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    messages = list(generate_messages(load.write_call(inputs.source, inputs.directory / "call.mp4")))
    with load.run_server([f"--model={inputs.model}", f"--device={inputs.device}"]) as url:
        summary = load.summarize_calls(asyncio.run(load.run_calls(url, messages, PARTICIPANT_COUNT)))
    note = f"{summary['updates'] - summary['missed']} of {summary['updates']} updates on time"
    workload = f"Default model, {PARTICIPANT_COUNT} live participants, p95 delay"
    yield Measurement(workload, "time between updates", LIVE_UPDATE, summary["latency"]["p95_s"] or np.inf, note)


def measure_startup(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    clip = inputs.get_clip(SMALL)
    onnx_path = inputs.directory / "default.onnx"
    export_onnx(load_model(inputs.model), onnx_path)
    durations, outputs = time_interleaved(
        partial(run_python, "-c", "import torch, cv2, ai_edge_litert.interpreter"),
        partial(run_cli, "--help"),
        partial(score_with_cli, inputs.model, clip, inputs.device),
        partial(score_with_cli, onnx_path, clip, inputs.device),
        rounds=inputs.get_round_count(3),
    )
    import_seconds, help_seconds, torch_seconds, onnx_seconds = durations
    *_, torch_logits, onnx_logits = outputs
    workload = f"`score`, {inputs.describe_size(SMALL)}, start to exit"
    yield Measurement("`--help`", STARTUP_BASELINE, import_seconds, help_seconds)
    yield Measurement(workload, STARTUP_BASELINE, import_seconds, torch_seconds)
    yield Measurement(
        f"{workload}, exported to ONNX",
        STARTUP_BASELINE,
        import_seconds,
        onnx_seconds,
        difference=compute_max_difference(torch_logits, onnx_logits),
        tolerance=LOGIT_TOLERANCE,
    )

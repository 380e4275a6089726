"""Benchmarks of SHIELD-V: its network alone, and from file to verdict."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import avdetect
from avdetect.benchmark.baseline_shield import compute_baseline_crop, compute_baseline_logits
from avdetect.benchmark.inputs import MEDIUM, BenchmarkInputs
from avdetect.benchmark.models import build_untrained_model
from avdetect.benchmark.timing import (
    FP32_TOLERANCE,
    Measurement,
    compute_max_difference,
    format_throughput,
    score_with_api,
    time_interleaved,
)
from avdetect.models.shield_v.network import ShieldV
from avdetect.recipes.base import Window
from avdetect.utils.devices import use_exact_inference

CONFIG = "shield-v-card"
HALF_PRECISION_TOLERANCE = 1.0  # for logits. On a GPU the baseline also runs in 16 bits.


@contextmanager
def _limit_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def measure_network(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    baseline = build_untrained_model(CONFIG).network.to(inputs.device)
    assert isinstance(baseline, ShieldV)
    on_gpu = inputs.device.type == "cuda"
    batch_size = 32 if on_gpu else 1
    batch = inputs.load_batch(baseline, batch_size)
    max_thread_count = torch.get_num_threads()
    variants = [("fp32", False, max_thread_count), ("16-bit", True, max_thread_count)]
    if not on_gpu:
        variants.insert(1, ("fp32, one thread", False, 1))
    for variant, fast, thread_count in variants:
        optimized = copy.deepcopy(baseline)
        optimized.optimise(fast)
        with use_exact_inference(inputs.device), _limit_threads(thread_count):
            (baseline_seconds, seconds), (expected, actual) = time_interleaved(
                partial(compute_baseline_logits, baseline, batch.inputs["video"]),
                partial(optimized, batch),
                rounds=inputs.get_round_count(7),
            )
        yield Measurement(
            f"SHIELD-V network, {variant}, batch {batch_size}",
            "eager network",
            baseline_seconds,
            seconds,
            note=format_throughput(batch_size, seconds, "clips"),
            difference=compute_max_difference(expected, actual.logits[:, 0]),
            tolerance=HALF_PRECISION_TOLERANCE if fast or on_gpu else FP32_TOLERANCE,
        )


def measure_files(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    model = build_untrained_model(CONFIG)
    model_directory = inputs.directory / CONFIG
    model.save(model_directory)
    baseline = model.network.to(inputs.device)
    assert isinstance(baseline, ShieldV)

    def score_with_baseline(clip: Path) -> Tensor:
        frames = torch.from_numpy(compute_baseline_crop(clip))[None].to(inputs.device)
        with use_exact_inference(inputs.device):
            return compute_baseline_logits(baseline, frames)

    with avdetect.load(model_directory, str(inputs.device)) as detector:

        def read_crop(clip: Path) -> np.ndarray:
            windows = [event for event in detector.read_windows(clip) if isinstance(event, Window)]
            return next(window.inputs["video"] for window in windows if window.inputs)

        for size in inputs.sizes:
            clip = inputs.get_clip(size)
            size_name = inputs.describe_size(size)
            durations, outputs = time_interleaved(
                partial(compute_baseline_crop, clip),
                partial(read_crop, clip),
                partial(score_with_baseline, clip),
                partial(score_with_api, detector, [clip]),
                rounds=inputs.get_round_count(5 if size == MEDIUM else 1),
            )
            baseline_crop_seconds, crop_seconds, baseline_scoring_seconds, scoring_seconds = durations
            expected_crop, actual_crop, expected_logits, actual_logits = outputs
            yield Measurement(
                f"SHIELD-V, file to verdict, {size_name}",
                "model card pipeline",
                baseline_scoring_seconds,
                scoring_seconds,
                difference=compute_max_difference(expected_logits, actual_logits),
                tolerance=HALF_PRECISION_TOLERANCE if inputs.device.type == "cuda" else FP32_TOLERANCE,
            )
            yield Measurement(
                f"SHIELD-V crop, {size_name}",
                "two decodes",
                baseline_crop_seconds,
                crop_seconds,
                difference=compute_max_difference(expected_crop, actual_crop),
                tolerance=0,
            )

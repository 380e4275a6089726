"""Timing utilities, and the rows of the benchmark's table."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from avdetect.inference.detector import Detector
from avdetect.utils.errors import AvdetectError

TABLE_HEADER = (
    "| Work | Baseline | Baseline seconds | Seconds | Speedup | Output difference | Notes |\n" + "|---" * 7 + "|"
)
FP32_TOLERANCE = 1e-3  # for logits


@dataclass
class Measurement:
    workload: str
    baseline: str
    baseline_seconds: float
    seconds: float
    note: str = ""
    difference: float | None = None  # between the two outputs
    tolerance: float = FP32_TOLERANCE

    @property
    def agrees(self) -> bool:
        return self.difference is None or self.difference <= self.tolerance

    def format_markdown(self) -> str:
        comparison = ""
        if self.difference is not None:
            comparison = f"{self.difference:.1e} {'≤' if self.agrees else '>'} {self.tolerance:g}"
        timings = f"{self.baseline_seconds:.3f} | {self.seconds:.3f} | {self.baseline_seconds / self.seconds:.2f}×"
        return f"| {self.workload} | {self.baseline} | {timings} | {comparison} | {self.note} |"


def format_throughput(count: int, seconds: float, unit: str) -> str:
    return f"{count / seconds:,.1f} {unit}/s"


def compute_max_difference(expected: Any, actual: Any) -> float:
    return float((torch.as_tensor(expected).double().cpu() - torch.as_tensor(actual).double().cpu()).abs().max())


def time_interleaved(*jobs: Callable[[], Any], rounds: int) -> tuple[list[float], list[Any]]:
    """Return each job's median wall time and its last output. `jobs` alternate, so that they see the same noise.

    If `rounds` is more than 1, an untimed warm-up round runs first.
    """
    durations: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + (rounds > 1)):
        outputs = []
        for job_durations, job in zip(durations, jobs, strict=True):
            start_time = time.perf_counter()
            outputs.append(job())
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            job_durations.append(time.perf_counter() - start_time)
    return [median(job_durations[-rounds:]) for job_durations in durations], outputs


def run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise AvdetectError(f"{' '.join(command)} failed: {process.stderr}{process.stdout}")
    return process.stdout


def run_cli(*arguments: object) -> str:
    return run_python("-m", "avdetect", *arguments)


def score_with_api(detector: Detector, paths: list[Path]) -> np.ndarray:
    results = list(detector.score_many(paths))
    if reason := next((result.reason for result in results if result.status != "ok"), None):
        raise AvdetectError(f"a clip of the benchmark was not scored: {reason}")
    return np.array([result.logit for result in results], float)


def score_with_cli(model: str | Path, path: Path, device: torch.device) -> np.ndarray:
    lines = run_cli("score", path, "--model", model, "--device", device, "--json").splitlines()
    return np.array([json.loads(line)["logit"] for line in lines], float)

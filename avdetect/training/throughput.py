"""The training speed of an epoch."""

from time import perf_counter
from typing import NamedTuple

from lightning.pytorch.profilers import Profiler

FETCH_ACTION_SUFFIX = ".train_dataloader_next"  # Lightning profiles the fetch of each training batch under this name


class Throughput(NamedTuple):
    samples_per_second: float
    data_wait_fraction: float

    def format_summary(self) -> str:
        return f"{self.samples_per_second:,.1f} samples/s, {self.data_wait_fraction:.0%} of the time waiting for data"


class ThroughputProfiler(Profiler):
    """Measures the time since `reset_timers`, and the part of it in which the training loop waited for a batch."""

    def __init__(self) -> None:
        super().__init__()
        self.reset_timers()

    def reset_timers(self) -> None:
        self._start_time = perf_counter()
        self._fetch_start_time = self._start_time
        self._wait_seconds = 0.0

    def start(self, action_name: str) -> None:
        if action_name.endswith(FETCH_ACTION_SUFFIX):
            self._fetch_start_time = perf_counter()

    def stop(self, action_name: str) -> None:
        if action_name.endswith(FETCH_ACTION_SUFFIX):
            self._wait_seconds += perf_counter() - self._fetch_start_time

    def compute_throughput(self, sample_count: int) -> Throughput:
        elapsed_seconds = perf_counter() - self._start_time
        return Throughput(sample_count / elapsed_seconds, self._wait_seconds / elapsed_seconds)

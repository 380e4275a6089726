"""The samples a second and the data wait that training logs."""

import logging

import pandas as pd
import pytest

import avdetect
from avdetect.data.samples import SampleDataset
from avdetect.training import throughput
from avdetect.training.module import TrainingModule


def test_each_epoch_logs_throughput_without_validation_time(toy_manifest, tmp_path, monkeypatch, caplog):
    durations = []
    monkeypatch.setattr(throughput, "perf_counter", lambda: sum(durations))

    def set_duration(owner, method_name, seconds):
        method = getattr(owner, method_name)

        def call_method(*arguments):
            durations.append(seconds)
            return method(*arguments)

        monkeypatch.setattr(owner, method_name, call_method)

    set_duration(SampleDataset, "collate", 0.5)
    set_duration(TrainingModule, "training_step", 1.5)
    set_duration(TrainingModule, "validation_step", 100)
    overrides = ["training={epochs: 2, samples: 16, batch_size: 4, accumulate: 2, probe_samples: 4}", "calibrate=false"]
    with caplog.at_level(logging.INFO, "avdetect"):
        avdetect.train("toy", toy_manifest, tmp_path / "run", overrides, device="cpu")

    curves = pd.read_csv(tmp_path / "run/logs/csv/version_0/metrics.csv")
    assert curves["train/samples_per_second"].dropna().tolist() == pytest.approx([2, 2])
    assert curves["train/data_wait_fraction"].dropna().tolist() == pytest.approx([0.25, 0.25])
    assert caplog.text.count("2.0 samples/s, 25% of the time waiting for data") == 2

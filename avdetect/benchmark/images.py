"""Benchmarks of the still-image detectors on a directory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import avdetect
from avdetect.benchmark.inputs import BenchmarkInputs
from avdetect.benchmark.models import build_untrained_model
from avdetect.benchmark.timing import Measurement, compute_max_difference, score_with_api, time_interleaved
from avdetect.models.base import Batch, Network
from avdetect.recipes.base import Window
from avdetect.utils.devices import use_exact_inference


def _score_sequentially(network: Network, paths: list[Path], device: torch.device) -> np.ndarray:
    """Open, resize and score one image at a time, as the model cards do."""
    side = network.recipe.size
    logits = []
    for path in paths:
        pixels = np.array(Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR))
        batch = Batch.stack_windows([Window(0, 0, {"image": pixels})], ["image"]).to(device)
        with use_exact_inference(device):
            logits.append(network(batch).logits.item())
    return np.array(logits)


def measure_images(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    for name, side, count in (("truthlens", 32, 1000), ("vit-spoof", 512, 32)):
        model = build_untrained_model(name)
        model.save(inputs.directory / name)
        paths = inputs.write_copies(inputs.write_image(side), 2 if inputs.quick else count)
        with avdetect.load(inputs.directory / name, str(inputs.device)) as detector:
            network = model.network.to(inputs.device)
            for round_paths in (paths[:2], paths):  # the first round is a warm-up
                (baseline_seconds, seconds), outputs = time_interleaved(
                    partial(_score_sequentially, network, round_paths, inputs.device),
                    partial(score_with_api, detector, round_paths),
                    rounds=1,
                )
        workload = f"{name}, {len(paths)} images of {side} px"
        difference = compute_max_difference(*outputs)
        yield Measurement(workload, "sequential loop", baseline_seconds, seconds, difference=difference)

"""Benchmarks of HashFormer at its published size, against one masked attention over all tokens."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from avdetect.benchmark.inputs import SMALL, BenchmarkInputs
from avdetect.benchmark.models import build_untrained_model
from avdetect.benchmark.timing import (
    FP32_TOLERANCE,
    Measurement,
    compute_max_difference,
    format_throughput,
    time_interleaved,
)
from avdetect.data.samples import Example
from avdetect.models.base import Batch, Network
from avdetect.models.hashformer.network import Encoding, HashFormer, get_contents
from avdetect.models.hashformer.sfa import KeyValueCache
from avdetect.training.experiment import Experiment
from avdetect.utils.devices import can_compile_kernels, use_exact_inference
from avdetect.utils.precision import autocast_bf16, has_fast_bf16

CONFIG = "hashformer-published"
BASELINE = "masked attention"
BF16_TOLERANCE = 0.2  # for the fusion tokens
LOSS_TOLERANCE = 0.05  # relative


class _MaskedHashFormer(HashFormer):
    """The baseline: one masked attention over all tokens computes the stream tokens and the fusion tokens."""

    _fusion_visible: Tensor

    def compute_fusion_visibility(self, batch: Batch, visible: Tensor) -> Tensor:
        self._fusion_visible = super().compute_fusion_visibility(batch, visible)
        return self._fusion_visible

    def encode_streams(
        self, batch: Batch, contents: dict[str, Tensor], masked: dict[str, Tensor] | None = None
    ) -> Encoding:
        inputs = self.build_stream_tokens(masked or contents)
        sync_embedding = self.compute_sync_embedding({}, self._fusion_visible)
        tokens, self._fusion = self.transformer.run_masked(
            inputs, batch.present, self._fusion_visible, sync_embedding, selective=True
        )
        return self.build_encoding(batch, contents, inputs, tokens, KeyValueCache({}, []))

    def fuse_streams(self, encoding: Encoding, joined: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        return encoding.tokens, self._fusion


def _copy_as_masked(network: Network, device: torch.device) -> _MaskedHashFormer:
    """Build the baseline with the weights, the frozen parameters and the mode of `network`."""
    masked = _MaskedHashFormer(network.settings, network.recipe)
    masked.load_state_dict(network.state_dict())
    for name, parameter in masked.named_parameters():
        parameter.requires_grad_(network.get_parameter(name).requires_grad)
    return masked.to(device).train(network.training)


def measure_scoring(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    on_gpu = inputs.device.type == "cuda"
    batch_size = 64 if on_gpu else 2
    optimized = build_untrained_model(CONFIG).network.to(inputs.device)
    masked = _copy_as_masked(optimized, inputs.device)
    batch = inputs.load_batch(optimized, batch_size)
    optimized.optimise(fast=on_gpu)
    assert isinstance(optimized, HashFormer)

    def compute_fusion_tokens(network: HashFormer) -> Tensor:
        visible = network.compute_visibility(batch, network.subset_table[-1:])
        fusion_visible = network.compute_fusion_visibility(batch, visible)
        with autocast_bf16(inputs.device, on_gpu):
            encoding = network.encode_streams(batch, get_contents(network.run_stems(batch)))
            _, fusion_tokens = network.fuse_streams(encoding, fusion_visible)
        return fusion_tokens

    with use_exact_inference(inputs.device):
        jobs = (partial(compute_fusion_tokens, network) for network in (masked, optimized))
        (baseline_seconds, seconds), outputs = time_interleaved(*jobs, rounds=inputs.get_round_count(5))
    yield Measurement(
        f"HashFormer scoring, published size, batch {batch_size}",
        BASELINE,
        baseline_seconds,
        seconds,
        note=format_throughput(batch_size, seconds, "windows"),
        difference=compute_max_difference(*outputs),
        tolerance=BF16_TOLERANCE if on_gpu else FP32_TOLERANCE,
    )


def _build_experiment(inputs: BenchmarkInputs) -> Experiment:
    """Build an experiment on copies of one clip, with arbitrary labels."""
    clips = inputs.write_copies(inputs.get_clip(SMALL), 4)
    labels = ("real,0,0,train", "fake,1,0,train", "real,0,0,val", "fake,1,0,val")
    lines = [f"{clip.name},{label}" for clip, label in zip(clips, labels, strict=True)]
    manifest = clips[0].with_name("manifest.csv")
    manifest.write_text("\n".join(["path,label,video_fake,audio_fake,split", *lines]))
    overrides = ["training.probe_samples=2"]
    return Experiment(CONFIG, manifest, overrides, cache=inputs.directory / "cache", device=str(inputs.device))


class _Learner:
    def __init__(self, experiment: Experiment, masked: bool) -> None:
        self._device = experiment.device
        self._objective = copy.deepcopy(experiment.objective)
        network = experiment.network
        self._network = _copy_as_masked(network, self._device) if masked else copy.deepcopy(network)
        if not masked and can_compile_kernels(self._device):
            self._network.compile_hot_parts()
        parameters = [*self._network.parameters(), *self._objective.parameters()]
        self._optimizer = torch.optim.AdamW([p for p in parameters if p.requires_grad], 1e-7, fused=not masked)

    def run_step(self, example: Example) -> Tensor:
        torch.manual_seed(0)
        with autocast_bf16(self._device, has_fast_bf16(self._device)):
            loss = self._objective(self._network, example, 0, 0)["loss"]
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


def measure_training(inputs: BenchmarkInputs) -> Iterator[Measurement]:
    experiment = _build_experiment(inputs)
    on_gpu = inputs.device.type == "cuda"
    dataset = experiment.dataset("train")
    batch_size = 16 if on_gpu else 2
    example = dataset.collate([dataset[index % len(dataset)] for index in range(batch_size)]).to(inputs.device)
    jobs = (partial(_Learner(experiment, masked).run_step, example) for masked in (True, False))
    round_count = inputs.get_round_count(9 if on_gpu else 3)
    (baseline_seconds, seconds), (expected_loss, actual_loss) = time_interleaved(*jobs, rounds=round_count)
    yield Measurement(
        f"HashFormer training, published size, batch {batch_size}",
        BASELINE,
        baseline_seconds,
        seconds,
        note=format_throughput(batch_size, seconds, "windows"),
        difference=compute_max_difference(actual_loss / expected_loss, 1),
        tolerance=LOSS_TOLERANCE,
    )

"""The Lightning module that trains every stage of every detector."""

import logging
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from avdetect.data.samples import Example
from avdetect.training.config import TrainingSettings
from avdetect.training.distributed import gather_objects, get_world_size
from avdetect.training.stages import Stage
from avdetect.training.throughput import ThroughputProfiler
from avdetect.training.validation import ClipBatch, ValidationScores
from avdetect.utils.errors import AvdetectError
from avdetect.utils.threads import CORE_COUNT

log = logging.getLogger(__name__)
MAX_WORKERS = 16
# Python 3.14's default, forkserver, imports the user's script again in each worker, which reruns an unguarded one.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def build_loader(dataset: Any, settings: TrainingSettings, device: torch.device, **options: Any) -> DataLoader[Any]:
    num_workers = settings.loaders
    if num_workers is None:
        num_workers = 0 if device.type == "cpu" else min(max(CORE_COUNT // settings.devices - 1, 0), MAX_WORKERS)
    return DataLoader(
        dataset,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        multiprocessing_context=WORKER_START_METHOD if num_workers else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # otherwise the loader advances the global generator
        **options,
    )


class _EpochSampler:
    """The dataset keys of each batch in the module's current epoch, for its rank."""

    def __init__(self, module: "TrainingModule") -> None:
        self._module = module

    def __len__(self) -> int:
        return self._module.batches_per_epoch

    def __iter__(self) -> Iterator[list[Any]]:
        module = self._module
        stage = module.stage
        # Lightning starts the loader before it restores a resumed run's epoch.
        epoch = max(module.current_epoch, module.first_epoch)
        for step in range(epoch * len(self), (epoch + 1) * len(self)):
            yield stage.data.sampler.sample_batch(
                step, module.settings.batch_size, module.global_rank, stage.world_size
            )


class TrainingModule(LightningModule):
    """The checkpoint also holds the best weights so far, so that resuming needs only one file."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.settings = stage.config.training
        self.network = stage.network
        self.objective = stage.config.objective.build_objective(stage.network)
        self.batches_per_epoch = stage.updates_per_epoch * self.settings.accumulate
        # Stored checkpoints have these keys. "merit" is the validation metric.
        self.best: dict[str, Any] = {"merit": -math.inf, "epoch": -1, "state": {}}
        self.first_epoch = 0
        self._scores: list[ValidationScores] = []
        self._losses: list[Tensor] = []
        self.throughput_profiler = ThroughputProfiler()
        self._throughput_summary = ""

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.stage.data.dataset
        sampler = _EpochSampler(self)
        return build_loader(dataset, self.settings, self.device, batch_sampler=sampler, collate_fn=dataset.collate)

    def val_dataloader(self) -> DataLoader[Any]:
        dataset = self.stage.data.validation
        assert dataset is not None
        # Every rank takes equally many batches; `validation_step` drops the repeats.
        world_size = self.stage.world_size
        positions = range(self.global_rank, math.ceil(len(dataset) / world_size) * world_size, world_size)
        indices = [position % len(dataset) for position in positions]
        return build_loader(dataset, self.settings, self.device, batch_size=None, sampler=indices)

    def transfer_batch_to_device(self, batch: Example | ClipBatch, device: torch.device, dataloader_idx: int) -> Any:
        return batch.to(device)

    def _group_parameters(self) -> dict[tuple[float, float], list[Tensor]]:
        """Return the trainable parameters by learning rate and weight decay."""
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                name = name.removeprefix("network.")
                learning_rate = self.settings.backbone_rate if self.network.is_pretrained(name) else self.settings.rate
                decay = self.settings.weight_decay if parameter.dim() > 1 else 0.0
                groups.setdefault((learning_rate * self.network.lr_scale(name), decay), []).append(parameter)
        return groups

    def matches_optimizer_state(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether `checkpoint` was written with the parameters that are trainable now."""
        (saved,) = checkpoint["optimizer_states"]
        groups = self._group_parameters().values()
        if [len(group) for group in groups] != [len(group["params"]) for group in saved["param_groups"]]:
            return False
        parameters = [parameter for group in groups for parameter in group]
        return all(parameters[index].shape == state["exp_avg"].shape for index, state in saved["state"].items())

    def configure_optimizers(self) -> Any:
        settings = self.settings
        groups = [
            {"params": parameters, "lr": learning_rate, "weight_decay": decay}
            for (learning_rate, decay), parameters in self._group_parameters().items()
        ]
        optimizer = torch.optim.AdamW(groups, betas=settings.betas, fused=True)
        total_steps = self.stage.updates_per_epoch * settings.epochs
        warmup_steps = settings.warmup * total_steps if settings.warmup < 1 else settings.warmup
        final_factor = settings.final_rate / settings.rate

        def compute_lr_factor(step: int) -> float:
            if step + 1 < warmup_steps:
                return (step + 1) / warmup_steps
            angle = math.pi * max(step - warmup_steps, 0) / max(total_steps - warmup_steps, 1)
            return final_factor + (1 - final_factor) * (1 + math.cos(angle)) / 2

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_lr_factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if max_norm := self.settings.clip:  # Lightning's own clipping refuses fused optimizers
            torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm)

    def training_step(self, example: Example, index: int) -> Tensor:
        # Dropout depends on the step alone, so a resumed run equals an uninterrupted one.
        entropy = [self.settings.seed, self.current_epoch, index, self.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        progress = (self.current_epoch + index / self.batches_per_epoch) / self.settings.epochs
        losses = self.objective(self.network, example, self.current_epoch, progress)
        self._losses.append(losses["loss"].detach())
        self.log_dict({f"train/{name}": value for name, value in losses.items()}, batch_size=1)
        learning_rate = max(group["lr"] for group in self.trainer.optimizers[0].param_groups)
        # Lightning would copy a float to the device, which synchronizes.
        self.log("train/rate", torch.full((), learning_rate, device=self.device), batch_size=1)
        return losses["loss"] * get_world_size()  # DDP averages the ranks' gradients, and these must add up

    def on_train_epoch_start(self) -> None:
        self.throughput_profiler.reset_timers()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """After an epoch's last batch, and so before validation, log the epoch's throughput."""
        if batch_idx + 1 < self.batches_per_epoch:
            return
        torch.get_device_module(self.device).synchronize()  # include the queued kernels in the elapsed time
        sample_count = self.stage.updates_per_epoch * self.stage.samples_per_update
        throughput = self.throughput_profiler.compute_throughput(sample_count)
        metrics = {f"train/{name}": value for name, value in throughput._asdict().items()}
        self.log_dict(metrics, on_step=False, on_epoch=True, batch_size=1)
        self._throughput_summary = f"; {throughput.format_summary()}"

    def validation_step(self, clips: ClipBatch, index: int) -> None:
        if index * self.stage.world_size + self.global_rank < len(self.stage.data.validation or ()):
            self._scores.append(clips.compute_scores(self.network, self.stage.config.decision.temperature))

    def on_validation_epoch_end(self) -> None:
        scores = ValidationScores.concatenate_scores(
            [batch for batches in gather_objects(self._scores) for batch in batches]
        )
        self._scores = []
        if np.isnan(scores.logits).all():
            raise AvdetectError(f"stage {self.stage.name} diverged; lower its rate, which is {self.settings.rate:g}")
        aurocs = scores.compute_aurocs(self.stage.data.validation_clips)
        self.log_dict({f"val/auroc/{name}": auroc for name, auroc in aurocs.items()}, rank_zero_only=True)
        self.log("val/loss", scores.compute_loss(), rank_zero_only=True)
        # The cross-entropy breaks ties, which are common on few clips.
        metric = float(np.mean(list(aurocs.values()) or 0)) - 1e-4 * scores.compute_loss()
        summary = ", ".join(f"{name} {auroc:.3f}" for name, auroc in aurocs.items()) or "needs both classes"
        self._finish_epoch(metric, f"; validation loss {scores.compute_loss():.3f}, AUROC {summary}")

    def on_train_epoch_end(self) -> None:
        if self.stage.data.validation is None:
            self._finish_epoch(self.current_epoch)  # the latest epoch counts as the best

    def _finish_epoch(self, metric: float, validation_summary: str = "") -> None:
        if metric > self.best["merit"]:
            state = {name: tensor.cpu().clone() for name, tensor in self.network.state_dict().items()}
            self.best = {"merit": metric, "epoch": self.current_epoch, "state": state}
        if self.global_rank == 0:
            loss = torch.stack(self._losses).mean() if self._losses else math.nan
            summary = f"training loss {loss:.3f}{validation_summary}{self._throughput_summary}"
            log.info(f"Epoch {self.current_epoch + 1}: {summary}")
        self._losses = []
        self.trainer.should_stop = self._should_stop_early(self.current_epoch)

    def _should_stop_early(self, epoch: int) -> bool:
        return epoch - self.best["epoch"] >= self.settings.patience

    def on_train_start(self) -> None:
        self.trainer.should_stop = self._should_stop_early(self.first_epoch - 1)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        return -1 if self.trainer.should_stop else None  # the run had stopped before it was killed

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"best": self.best, "next_epoch": self.current_epoch + 1}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.best = checkpoint["best"]
        self.first_epoch = checkpoint["next_epoch"]

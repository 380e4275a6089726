"""Running one stage with Lightning, from its checkpoint if it has one."""

import logging
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from avdetect.training.depthwise import force_fp32_depthwise
from avdetect.training.distributed import check_world_size
from avdetect.training.module import TrainingModule
from avdetect.training.run_directory import CHECKPOINT_FILE, AtomicCheckpointIO, recover_checkpoint
from avdetect.training.stages import Stage
from avdetect.utils.devices import can_compile_kernels
from avdetect.utils.errors import AvdetectError
from avdetect.utils.files import name_write_errors

log = logging.getLogger(__name__)


@dataclass
class StageResult:
    best_epoch: int
    is_global_zero: bool  # only this process writes results


def check_loggers(names: Collection[str]) -> None:
    if "wandb" in names and not find_spec("wandb"):
        raise AvdetectError("the wandb logger needs its package: pip install wandb")


def build_loggers(names: Collection[str], directory: Path) -> list[Logger]:
    """Return a CSV logger and those in `names`. A resumed run starts another CSV file, so that the first is kept."""
    loggers: list[Logger] = [CSVLogger(directory, "csv")]
    if "tensorboard" in names:
        loggers.append(TensorBoardLogger(directory.parent, directory.name, "", default_hp_metric=False))
    if "wandb" in names:
        directory.mkdir(parents=True, exist_ok=True)
        loggers.append(WandbLogger(project="avdetect", save_dir=directory))
    return loggers


def _build_trainer(module: TrainingModule, directory: Path, log_directory: Path, device: torch.device) -> Trainer:
    stage = module.stage
    settings = stage.config.training
    saver = ModelCheckpoint(
        directory, Path(CHECKPOINT_FILE).stem, save_on_train_epoch_end=True, enable_version_counter=False
    )
    return Trainer(
        accelerator=device.type,
        devices=[device.index] if device.index is not None and settings.devices == 1 else settings.devices,
        num_nodes=settings.nodes,
        strategy="ddp_find_unused_parameters_true" if stage.world_size > 1 else "auto",
        precision="bf16-mixed" if settings.uses_bf16(device) else "32-true",
        max_epochs=settings.epochs,
        accumulate_grad_batches=settings.accumulate,
        limit_val_batches=0 if stage.data.validation is None else None,
        logger=build_loggers(stage.config.loggers, log_directory),
        log_every_n_steps=min(10, stage.updates_per_epoch),
        callbacks=[saver, TQDMProgressBar()] if sys.stdout.isatty() else [saver],
        profiler=module.throughput_profiler,
        plugins=[AtomicCheckpointIO()],
        enable_progress_bar=sys.stdout.isatty(),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
    )


def fit_stage(stage: Stage, directory: Path, log_directory: Path, device: torch.device) -> StageResult:
    """Train with a checkpoint in `directory`, and leave the best weights in `stage.network` on every rank."""
    settings = stage.config.training
    torch.manual_seed(settings.seed)
    module = TrainingModule(stage)
    if can_compile_kernels(device) if settings.compile is None else settings.compile:
        stage.network.compile_hot_parts()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # The loggers are the only writers here whose errors name no file.
    with warnings.catch_warnings(), name_write_errors(log_directory):
        warnings.filterwarnings("ignore", module="lightning|torch")  # tips that do not apply here
        trainer = _build_trainer(module, directory, log_directory, device)
        check_world_size(trainer.strategy, stage.world_size)
        checkpoint_path = directory / CHECKPOINT_FILE if recover_checkpoint(directory) else None
        if trainer.is_global_zero:
            log.info(stage.describe_schedule())
            if checkpoint_path:
                log.info(f"Resuming from {checkpoint_path}")
        for logger in trainer.loggers:
            logger.log_hyperparams(stage.config.get_identity())
        stage.network.train()
        with force_fp32_depthwise(stage.network, device.type == "cpu" and settings.uses_bf16(device)):
            trainer.fit(module, ckpt_path=checkpoint_path)
    # Batch norm statistics differ between ranks, and later cache keys depend on them.
    stage.network.load_state_dict(trainer.strategy.broadcast(module.best["state"]))
    return StageResult(module.best["epoch"], trainer.is_global_zero)

"""The entry points `prepare` and `train`."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

from avdetect.data.manifest import read_manifest
from avdetect.data.prepare import PreparedClips, prepare_clips
from avdetect.data.table import write_frame
from avdetect.models.serialization import CONFIG_FILENAME
from avdetect.training.experiment import Experiment, get_cache, resolve_config
from avdetect.training.finalization import finalize_model, score_validation
from avdetect.training.run_directory import (
    AUROC_FILE,
    CHECKPOINT_FILE,
    MODEL_DIRECTORY,
    VALIDATION_FILE,
    claim_run_directory,
    is_first_rank,
    recover_checkpoint,
)
from avdetect.training.stages import Stage
from avdetect.training.trainer import check_loggers, fit_stage
from avdetect.utils.devices import explain_out_of_memory
from avdetect.utils.files import compute_file_sha256, write_atomic

log = logging.getLogger(__name__)
LOG_DIRECTORY = "logs"


def prepare(
    config: str | Path,
    manifest: str | Path,
    overrides: Iterable[str] = (),
    cache: str | Path | None = None,
    cluster: str | None = None,
) -> PreparedClips:
    """Fill the cache for the manifest's training and validation clips."""
    settings = resolve_config(config, overrides)
    rows = read_manifest(Path(manifest), settings.data.split_seed, settings.data.unlabelled)
    return prepare_clips(rows[rows["split"] != "test"], get_cache(settings, cache), cluster)


def train(
    config: str | Path,
    manifest: str | Path,
    out: str | Path,
    overrides: Iterable[str] = (),
    init: str | Path | None = None,
    cache: str | Path | None = None,
    device: str | None = None,
) -> Path:
    """Train, or resume the same run in `out`, and return the model's directory. Test clips are never decoded."""
    out = Path(out)
    experiment = Experiment(config, manifest, overrides, init, cache, device)
    experiment.check_stages()
    check_loggers(experiment.config.loggers)
    identity = {
        "config": experiment.config.get_identity(),
        "manifest": compute_file_sha256(Path(manifest)),
        "init": experiment.initial_model and experiment.initial_model.sha256,
    }
    with (
        claim_run_directory(out, identity),
        explain_out_of_memory("lower training.batch_size and raise training.accumulate"),
    ):
        if (out / MODEL_DIRECTORY / CONFIG_FILENAME).exists():
            log.info(f"This run has already finished: {out / MODEL_DIRECTORY}")
            return out / MODEL_DIRECTORY
        failed = experiment.prepared.failed
        if len(failed) and is_first_rank():
            write_atomic(out / "failed.json", failed[["row", "name", "reason"]].to_json(orient="records"))
        stage = _advance_to_main_stage(experiment, out)
        result = fit_stage(stage, out, out / LOG_DIRECTORY, experiment.device)
        if result.is_global_zero:
            _write_results(experiment, stage, out)
            log.info(f"Kept epoch {result.best_epoch + 1}. The model is in {out / MODEL_DIRECTORY}")
    return out / MODEL_DIRECTORY


def _advance_to_main_stage(experiment: Experiment, run_directory: Path) -> Stage:
    pipeline = experiment.pipeline
    if checkpoint := recover_checkpoint(run_directory):
        pipeline.restore_early_stages(checkpoint)
    else:
        pipeline.run_early_stages(run_directory / LOG_DIRECTORY)
    return pipeline.main_stage


def _write_results(experiment: Experiment, stage: Stage, run_directory: Path) -> None:
    data = stage.data
    scores = score_validation(stage.config, stage.network, data, experiment.device)
    (run_directory / VALIDATION_FILE).unlink(missing_ok=True)  # from an attempt that was killed
    write_frame(run_directory / VALIDATION_FILE, scores.build_table(data.validation_clips))
    write_atomic(run_directory / AUROC_FILE, json.dumps(scores.compute_aurocs(data.validation_clips), indent=1))
    model = finalize_model(
        stage.config, stage.network, data, scores, experiment.clips, experiment.initial_model, experiment.device
    )
    model.write_files(run_directory / MODEL_DIRECTORY)
    (run_directory / CHECKPOINT_FILE).unlink(missing_ok=True)

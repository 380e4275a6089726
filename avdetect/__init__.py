"""Audio-visual deepfake detection. Start with `avdetect.load().score(path)`."""

import logging
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdetect.utils.errors import AvdetectError
from avdetect.utils.hub_settings import configure_hub_client
from avdetect.utils.text import EscapingHandler
from avdetect.version import VERSION as __version__

if TYPE_CHECKING:
    from avdetect.inference.detector import Detector

__all__ = ["AvdetectError", "__version__", "load"]
# These import torch, Lightning or pandas, so they load on first use.
_LAZY_EXPORTS = {
    "prepare": "avdetect.training.run",
    "train": "avdetect.training.run",
    "Experiment": "avdetect.training.experiment",
    "evaluate": "avdetect.evaluation.runner",
    "robustness": "avdetect.evaluation.runner",
    "read_scores": "avdetect.evaluation.runner",
    "embed": "avdetect.evaluation.embeddings",
    "calibrate": "avdetect.calibration.runner",
    "compare": "avdetect.evaluation.comparison",
    "paper_tables": "avdetect.evaluation.paper_tables",
    "write_results": "avdetect.reporting.results_page",
    "plot_tsne": "avdetect.reporting.plots.tsne",
    "plot_attention": "avdetect.reporting.plots.attention",
    "make_report": "avdetect.reporting.evidence.report",
    "write_report": "avdetect.reporting.evidence.batch",
}

configure_hub_client()
logging.getLogger(__name__).addHandler(EscapingHandler())


def load(
    model: str | Path | None = None,
    device: str | None = None,
    *,
    fast: bool = False,
    whole: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
) -> "Detector":
    """Load a built-in model, a run or model directory, a Hugging Face repository or a published checkpoint.

    `fast` allows 16-bit arithmetic. `whole` makes a model that scores only a video's center read all of it.
    `cluster` is the address of a Ray cluster for `score_many`; there, device "cuda" means the cluster's GPUs.
    """
    from avdetect.utils.threads import CORE_COUNT
    from avdetect.workers import WorkerPool

    worker_pool = WorkerPool(workers or CORE_COUNT)  # the first worker starts while torch loads

    from avdetect.inference.detector import Detector
    from avdetect.models.serialization import load_model

    options: dict[str, Any] = {"fast": fast, "whole": whole, "batch_size": batch_size}
    if cluster is None:
        return Detector(load_model(model), device, workers=worker_pool, **options)

    from avdetect.inference.cluster_detector import ClusterDetector

    detector = ClusterDetector(load_model(model), "cpu", workers=worker_pool, **options)
    detector.use_cluster(cluster, model, options | {"device": device})
    return detector


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'avdetect' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)

"""The benchmarks, by the names that `--only` accepts."""

from collections.abc import Callable, Iterator

from avdetect.benchmark import default_model, hashformer, images, shield_v
from avdetect.benchmark.inputs import BenchmarkInputs
from avdetect.benchmark.timing import Measurement
from avdetect.utils.errors import AvdetectError

Benchmark = Callable[[BenchmarkInputs], Iterator[Measurement]]

BENCHMARKS: dict[str, Benchmark] = {
    "default": default_model.measure_files,
    "folder": default_model.measure_directory,
    "audio": default_model.measure_audio,
    "live": default_model.measure_live_calls,
    "start-up": default_model.measure_startup,
    "shield-network": shield_v.measure_network,
    "shield-files": shield_v.measure_files,
    "hashformer": hashformer.measure_scoring,
    "training": hashformer.measure_training,
    "images": images.measure_images,
}


def select_benchmarks(names: list[str]) -> list[Benchmark]:
    """Return the benchmarks in `names`, or all of them if it is empty."""
    if unknown_names := [name for name in names if name not in BENCHMARKS]:
        raise AvdetectError(f"unknown benchmark {unknown_names[0]!r}; choose from {', '.join(BENCHMARKS)}")
    return [BENCHMARKS[name] for name in dict.fromkeys(names or BENCHMARKS)]

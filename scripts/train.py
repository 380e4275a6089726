"""Train a detector, and write a report on the manifest's test split. Run it again to resume."""

import argparse
from pathlib import Path

import avdetect
from avdetect.cli import run_job
from avdetect.utils.outputs import check_directory_unused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", help="such as training.epochs=5")
    parser.add_argument("--config", default="hashformer", help="default: %(default)s")
    arguments = parser.parse_intermixed_args()
    check_directory_unused(arguments.out / "report")
    model = avdetect.train(arguments.config, arguments.manifest, arguments.out / "run", arguments.overrides)
    scores = avdetect.evaluate(model, arguments.manifest)
    print(f"Wrote {avdetect.write_results([scores], arguments.out / 'report')}")


if __name__ == "__main__":
    run_job(main)

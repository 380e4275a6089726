"""Test models with each subset of streams, and with streams missing at random."""

import argparse
from pathlib import Path

from avdetect.cli import run_job
from avdetect.cli.evaluation import print_run
from avdetect.evaluation.runner import score_manifest
from avdetect.evaluation.tables import build_robustness_tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--split", default="test", help="default: %(default)s")
    arguments = parser.parse_args()
    for scores in score_manifest(arguments.models, arguments.manifest, arguments.split):
        print_run(scores, build_robustness_tables(scores))


if __name__ == "__main__":
    run_job(main)

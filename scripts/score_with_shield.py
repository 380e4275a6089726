"""Score the full length of each video with SHIELD-V, and print a line of JSON for each."""

import argparse
import json

import avdetect
from avdetect.cli import run_job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the published checkpoint, or a run of the shield-v config")
    parser.add_argument("videos", nargs="+")
    arguments = parser.parse_args()
    statuses = set()
    with avdetect.load(arguments.model, whole=True) as detector:
        for result in detector.score_many(arguments.videos):
            print(json.dumps(result.to_dict()))
            statuses.add(result.status)
    raise SystemExit(statuses != {"ok"})


if __name__ == "__main__":
    run_job(main)

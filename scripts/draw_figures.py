"""Train HashFormer with each of the four objectives, and draw the SFA mask, their t-SNE maps and attention maps.

Run it again to resume: finished runs and figures are reused.
"""

import argparse
from pathlib import Path

import avdetect
from avdetect.cli import run_job
from avdetect.cli.plots import mask
from avdetect.reporting.plots.attention import plot_attention
from avdetect.reporting.plots.tsne import OBJECTIVE_TITLES, plot_tsne


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", help="such as training.epochs=5")
    parser.add_argument("--split", default="test", help="of the t-SNE maps; default: %(default)s")
    parser.add_argument("--colour", default="dataset", help="a column of the manifest; default: %(default)s")
    parser.add_argument("--clip", action="append", type=Path, help="a clip for the WFA model's attention maps")
    arguments = parser.parse_intermixed_args()
    manifest = arguments.manifest
    output_directory = arguments.out
    configs = {title: f"objective-{name}" for name, title in OBJECTIVE_TITLES.items()}
    runs = {
        title: avdetect.train(name, manifest, output_directory / name, arguments.overrides)
        for title, name in configs.items()
    }
    mask_path = output_directory / "sfa-mask.png"
    if not mask_path.exists():
        mask(mask_path)
    tsne_path = output_directory / "tsne.png"
    if not tsne_path.exists():
        print(f"Wrote {plot_tsne(runs, manifest, tsne_path, arguments.split, colour=arguments.colour)}")
    attention_path = output_directory / "attention.png"
    if arguments.clip and not attention_path.exists():
        print(f"Wrote {plot_attention(output_directory / 'objective-wfa', arguments.clip, attention_path)}")


if __name__ == "__main__":
    run_job(main)

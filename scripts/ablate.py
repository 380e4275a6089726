"""Ablate one component of the starter at a time, and compare the variants on the validation sources.

Every run has the starter's full schedule. The runs share the trained stems, their heads and their features through the
cache, so seeds vary only the main stage; pass training.stage_seed=null to vary all stages. Finished runs are reused,
so the command resumes. It writes the table to OUT/ablation.csv, a t-SNE map for each of the four objectives to
OUT/objectives.png, and the attention on swaps and lip-synced faces to OUT/attention.png.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import avdetect
from avdetect.cli import run_job
from avdetect.data.table import write_frame
from avdetect.models.serialization import load_model
from avdetect.reporting.plots.attention import plot_attention
from avdetect.reporting.plots.style import save_figure
from avdetect.reporting.plots.tsne import OBJECTIVE_TITLES, compute_tsne, draw_tsne_maps
from avdetect.training.config import load_config
from avdetect.training.run_directory import AUROC_FILE
from avdetect.training.stages import StageData

# A stream's only stem cannot be removed, so the table also gives the faces' AUROC without landmarks.
STEMS = [stem for stem in load_config("starter").network["stems"] if stem != "lips"]
VARIANTS = {
    "starter": [],
    "cross-entropy": ["objective.alignment=none", "objective.distillation_weight=0"],
    "contrastive": ["objective.alignment=contrastive"],
    "weighted": ["objective.alignment=weighted"],
    "full-attention": ["network.attention=full"],
    "no-stream-dropout": ["data.stream_dropout=0"],
    "no-distillation": ["objective.distillation_weight=0"],
    **{f"without-{stem}": [f"network.stems.{stem}=null"] for stem in STEMS},
    # The only variant that retrains a stem and recomputes features. Without blends, `seams` has no training signal.
    "no-blends": ["data.pseudo_share=0", "network.stems.seams=null"],
}
SHARED_STAGES = "training.stage_seed=0"
PANELS = {name if name in VARIANTS else "starter": title for name, title in OBJECTIVE_TITLES.items()}
ROW_TITLES = {"swap": "(a) face swaps", "lipsync": "(b) lip-sync"}
FACES_PER_ROW = 5
COLUMNS = {
    "video+landmarks": "faces",
    "video": "faces_without_landmarks",
    "audio": "voices",
    "video+audio+landmarks": "all",
    "lip-sync": "lip_sync",
}


def build_table(output_directory: Path) -> pd.DataFrame:
    """Return each variant's validation AUROC, as the mean and standard deviation over the finished seeds."""
    rows = []
    for variant in VARIANTS:
        runs = pd.DataFrame(
            [json.loads(file.read_bytes()) for file in sorted(output_directory.glob(f"{variant}/*/{AUROC_FILE}"))]
        )
        if len(runs):
            runs = runs.reindex(columns=list(COLUMNS), fill_value=np.nan).rename(columns=COLUMNS)
            rows.append({"variant": variant, "seeds": len(runs), **runs.mean(), **runs.std().add_suffix("_deviation")})
    return pd.DataFrame(rows).round(3)


def draw_objectives(output_directory: Path, data: StageData, rows: pd.DataFrame) -> None:
    """Draw a t-SNE map of the validation faces' video features for each objective's first seed."""
    rows = rows.assign(fake=rows["video_fake"] == 1, color_value=rows["dataset"])
    embeddings = {}
    for variant, title in PANELS.items():
        network = load_model(output_directory / variant / "0").network.eval()
        vectors = {}
        for clips in data.validation:
            with torch.no_grad():
                by_clip = network(clips.batch).features["video"].split(clips.window_counts)
            for clip_index, features in zip(clips.clip_indices, by_clip, strict=True):
                vectors[clip_index] = features.nanmean(dim=0).numpy()
        points = pd.DataFrame(vectors).T.dropna()
        embeddings[title] = pd.DataFrame(compute_tsne(points.to_numpy()), points.index, ["x", "y"])
    save_figure(
        draw_tsne_maps(embeddings, rows.loc[points.index], "dataset", "video"), output_directory / "objectives.png"
    )


def draw_attention(output_directory: Path, rows: pd.DataFrame) -> None:
    """Draw a row of validation fakes for each kind. They show different people, and are sampled without scores."""
    faces = rows[(rows["video_fake"] == 1) & rows["kind"].isin(ROW_TITLES)].drop_duplicates(["kind", "group"])
    if len(faces):
        selected = faces.groupby("kind").sample(min(FACES_PER_ROW, *faces["kind"].value_counts()), random_state=0)
        selected = selected.sort_values("kind", ascending=False)
        titles = [ROW_TITLES[kind] for kind in selected["kind"].unique()]
        plot_attention(
            output_directory / "starter" / "0",
            selected["path"],
            output_directory / "attention.png",
            faces=True,
            row_titles=titles,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("overrides", nargs="*", help="for every run, such as training.epochs=1")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="default: all")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_intermixed_args()
    for seed in range(arguments.seeds):
        for variant in arguments.variant or VARIANTS:
            overrides = ["calibrate=false", SHARED_STAGES, f"training.seed={seed}", *arguments.overrides]
            overrides += VARIANTS[variant]
            avdetect.train("starter", arguments.manifest, arguments.out / variant / str(seed), overrides)
    is_drawn = (arguments.out / "objectives.png").exists()
    if not is_drawn and all((arguments.out / variant / "0" / AUROC_FILE).exists() for variant in PANELS):
        pipeline = avdetect.Experiment("starter", arguments.manifest, [SHARED_STAGES, *arguments.overrides]).pipeline
        pipeline.run_early_stages()
        data = pipeline.main_stage.data
        rows = pd.DataFrame(map(vars, data.validation_clips.rows))
        draw_attention(arguments.out, rows)
        draw_objectives(arguments.out, data, rows)
    table = build_table(arguments.out)
    table_path = arguments.out / "ablation.csv"
    table_path.unlink(missing_ok=True)
    write_frame(table_path, table)
    print(table.to_string(index=False))


if __name__ == "__main__":
    run_job(main)

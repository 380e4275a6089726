"""Format 2 to format 3. Only the `network` settings and a run's `stem_training` change."""

from typing import Any

Values = dict[str, Any]


def convert_config(config: Values) -> Values:
    """Convert the config of a model or of a run."""
    network = config["network"]
    if config["architecture"] == "hashformer":
        network = network | {"stems": {name: _convert_stem(stem) for name, stem in network["stems"].items()}}
    elif config["architecture"] == "stem":
        network = network | {"stem": _convert_stem(network["stem"])}
    elif config["architecture"] == "vit-spoof":
        network = network | {"normalization": "imagenet"}
    return config | {"network": network}


def convert_run_config(config: Values) -> Values:
    """Convert a run's `config`, and drop the defaults of the `stem_training` keys that `training` now supplies."""
    stem_training = {}
    for name, settings in config.get("stem_training", {}).items():
        inherited_keys = {"devices", "nodes", "seed"} if settings.get("seed") == 0 else {"devices", "nodes"}
        stem_training[name] = {key: value for key, value in settings.items() if key not in inherited_keys}
    return convert_config(config) | {"stem_training": stem_training}


def _convert_stem(stem: Values) -> Values:
    """Replace each option that reproduced format 1 with the kind in `format_1_stems` that implements it."""
    kind = stem["kind"]
    if stem.get("dinov2"):
        kind = "tubelets-dinov2"
    elif not stem.get("merge_early", True):
        kind = "speech-late-merge"
    elif kind == "landmark-frames" and stem.get("share"):
        kind = "landmark-frames-with-head"
    return {key: value for key, value in stem.items() if key not in ("dinov2", "merge_early")} | {"kind": kind}

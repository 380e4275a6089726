"""The still-image datasets: CelebA-Spoof and CIFAKE."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from avdetect.data.importers.download import Clip, Download, lookup_choice
from avdetect.utils.errors import AvdetectError

ATTACKS = ("", "photo", "poster", "a4", "face_mask", "upper_body_mask", "region_mask", "pc", "pad", "phone", "3d_mask")
# Indices in an image's annotation vector
ATTACK_INDEX = 40
LABEL_INDEX = 43

Annotations = dict[str, Annotated[list[int], Field(min_length=LABEL_INDEX + 1)]]


def list_celeba_spoof_clips(download: Download) -> Iterator[Clip]:
    download.notes.append("Here `fake` means a print, screen or mask attack. Do not mix these with deepfakes.")
    matches = download.match_files(r"intra_test/(train|test)_label\.(json|txt)")
    if not matches:
        raise AvdetectError(f"no metas/intra_test/train_label.json or test_label.json under {download.root}")
    # The JSON file also names the attack, so it takes precedence over the text file.
    matches_by_split = {match[1].lower(): match for match in sorted(matches, key=lambda match: match[2] == "json")}
    for split, match in matches_by_split.items():
        directory = match.string.removesuffix(match[0]).removesuffix("metas/")
        for location, path, label, attack in _read_spoof_labels(download, match.string):
            is_fake = lookup_choice({"0": False, "1": True}, label, location)
            components = path.split("/")  # .../SUBJECT/live_or_spoof/FILE
            if len(components) < 3:
                raise AvdetectError(f"{location}: '{path}' has no subject directory")
            if name := download.find_listed_file(path, directory):
                method = f"spoof-{attack}" if attack else "spoof"
                yield Clip(name, is_fake, f"celeba:{components[-3]}", split, method=method)


def _read_spoof_labels(download: Download, name: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield (location, image path, label, attack) for each image in the JSON or text file `name`."""
    if name.endswith(".json"):
        attacks_by_code = {str(code): attack for code, attack in enumerate(ATTACKS)}
        for path, values in download.read_json(name, Annotations).items():
            location = f"{name}, {path}"
            attack = lookup_choice(attacks_by_code, str(values[ATTACK_INDEX]), location)
            yield location, path, str(values[LABEL_INDEX]), attack
    else:
        for location, line in download.read_lines(name):
            path, _, label = line.rpartition(" ")
            yield location, path, label, ""


def list_cifake_clips(download: Download) -> Iterator[Clip]:
    for match in download.match_files(r"(train|test)/(real|fake)/[^/]+\.(?:jpe?g|png)"):
        yield Clip(match.string, match[2].lower() == "fake", split=match[1].lower(), method="stable_diffusion_1.4")

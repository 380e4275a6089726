"""FaceForensics++, at every compression level that is present."""

from collections.abc import Iterator

from avdetect.data.importers.download import Clip, Download, map_connected_ids
from avdetect.data.splits import SPLITS


def list_faceforensics_clips(download: Download) -> Iterator[Clip]:
    real_matches = download.match_files(r"youtube/(raw|c\d+)/videos/(\d{3})\.mp4")
    fake_matches = download.match_files(r"([^/]+)/(raw|c\d+)/videos/(\d{3})_(\d{3})\.mp4")
    splits_by_pair = {
        pair: split
        for split in SPLITS
        for name in download.find_by_name(f"{split}.json", required=False)
        for pair in download.read_json(name, list[tuple[str, str]])
    }
    if not splits_by_pair:
        download.notes.append("For the official split, add train.json, val.json and test.json from its repository.")
    splits_by_sequence = {sequence: split for pair, split in splits_by_pair.items() for sequence in pair}
    group_ids = map_connected_ids([*splits_by_pair, *((match[3], match[4]) for match in fake_matches)])
    originals = {match.groups(): match.string for match in real_matches}

    for (_, sequence), name in originals.items():
        group = f"faceforensics:{group_ids.get(sequence, sequence)}"
        yield Clip(name, False, group, splits_by_sequence.get(sequence, ""))
    for match in fake_matches:
        method, quality, target, _ = match.groups()
        group = f"faceforensics:{group_ids[target]}"
        split = splits_by_sequence.get(target, "")
        original = originals.get((quality, target), "")
        yield Clip(match.string, True, group, split, method=method.lower(), original=original)

    # Record the files that the official split implies and the download lacks.
    for quality in {quality for quality, _ in originals}:
        for sequence in splits_by_sequence:
            download.find_listed_file(f"youtube/{quality}/videos/{sequence}.mp4")
    for method, quality in {(match[1], match[2]) for match in fake_matches}:
        for first, second in splits_by_pair:
            download.find_listed_file(f"{method}/{quality}/videos/{first}_{second}.mp4")
            download.find_listed_file(f"{method}/{quality}/videos/{second}_{first}.mp4")

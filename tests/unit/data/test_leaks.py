"""Leaks that a manifest's text does not show: missing groups, Unicode spellings and byte-identical files."""

import hashlib
import shlex
import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from avdetect.cli.datasets import app
from avdetect.data import identity, splits
from avdetect.data.combine import combine_manifests
from avdetect.data.manifest import read_manifest
from avdetect.utils.errors import AvdetectError

NFC = unicodedata.normalize("NFC", "José")
NFD = unicodedata.normalize("NFD", "José")


def write_csv(directory, *lines, name="manifest.csv"):
    path = directory / name
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_group_derived_from_path_is_unknown(tmp_path):
    manifest = write_csv(tmp_path, "path,label,group,original", "a,real,,", "b,fake,,a", "c,real,p,", "d,fake,,c")
    rows = read_manifest(manifest)
    assert splits.has_known_group(rows).tolist() == [False, False, True, True]
    assert splits.describe_unknown_groups(rows[2:]) is None
    assert "2 of 4 clips have no group" in run_command("split", manifest, "--out", tmp_path / "new.csv")
    assert splits.has_known_group(read_manifest(tmp_path / "new.csv")).tolist() == [False, False, True, True]


@pytest.mark.parametrize(("options", "is_known"), [((), False), (("--group", r"p\d"), True)])
def test_import_folders_knows_groups_only_with_pattern(tmp_path, options, is_known):
    write_files(tmp_path / "clips", {"real/p1-a.mp4": "a", "fake/p1-b.mp4": "b"})
    output = run_command("import", "folders", tmp_path / "clips", "--out", tmp_path / "m.csv", *options)
    assert ("it is unknown whether a person leaks" not in output) == is_known
    assert splits.has_known_group(read_manifest(tmp_path / "m.csv")).tolist() == [is_known] * 2


def test_unicode_spellings_are_one_group(tmp_path):
    with pytest.raises(AvdetectError, match="row 2 is in the same group"):
        read_manifest(write_csv(tmp_path, "path,label,group,split", f"a,real,{NFC},train", f"b,real,{NFD},test"))
    first = write_csv(tmp_path, "path,label,group,split", f"a,real,{NFC},train", name="first.csv")
    second = write_csv(tmp_path, "path,label,group,split", f"b,real,{NFD},test", name="second.csv")
    assert combine_manifests([first, second]).retained["name"].tolist() == ["b"]


def test_group_with_single_spelling_is_unchanged(tmp_path):
    assert read_manifest(write_csv(tmp_path, "path,label,group", f"a,real,{NFD}"))["group"].tolist() == [NFD]


@pytest.mark.parametrize("recorded", [NFC, NFD, f"{NFD}@val"])
@pytest.mark.parametrize("queried", [NFC, NFD])
def test_group_digests_match_in_either_spelling(recorded, queried):
    digest_of_0_5_0 = hashlib.sha256(recorded.encode()).hexdigest()[:12]
    assert {digest_of_0_5_0, splits.hash_group(recorded)} <= splits.compute_group_digests(queried)
    assert digest_of_0_5_0 not in splits.compute_group_digests("Jose")


@pytest.mark.parametrize(("on_disk", "listed"), [(NFC, NFD), (NFD, NFC)])
def test_unicode_spellings_are_one_path(tmp_path, on_disk, listed):
    write_files(tmp_path, {f"{on_disk}/{on_disk}.mp4": "a"})
    lines = ["path,label,original", f"{listed}/{listed}.mp4,real,", f"b.mp4,fake,{on_disk}/{listed}.mp4"]
    rows = read_manifest(write_csv(tmp_path, *lines))
    assert rows["path"][0] == rows["original"][1] == str(tmp_path / on_disk / f"{on_disk}.mp4")
    with pytest.raises(AvdetectError, match="already listed in row 2"):
        read_manifest(write_csv(tmp_path, *lines, f"{on_disk}/{on_disk}.mp4,real,"))


def test_group_pattern_matches_decomposed_file_names(tmp_path):
    write_files(tmp_path / "clips", {f"real/{NFC}_1.mp4": "a", f"fake/{NFD}_2.mp4": "b"})
    run_command("import", "folders", tmp_path / "clips", "--out", tmp_path / "m.csv", "--group", r"/(\w+)_\d")
    assert read_manifest(tmp_path / "m.csv")["group"].tolist() == [f"clips:{NFC.lower()}"] * 2


@pytest.mark.parametrize(
    ("row", "message", "expected_names"),
    [
        ("b,real,test", "row 4: 'b' has the split test, but the byte-identical 'a' in row 2", ["c", "b"]),
        ("b,fake,train", "row 4: 'b' has the label fake, but the byte-identical 'a' in row 2", ["c"]),
    ],
)
def test_conflicting_identical_files_are_rejected_and_split_drops_them(tmp_path, row, message, expected_names):
    write_files(tmp_path, {"a": "same", "b": "same", "c": "else"})
    manifest = write_csv(tmp_path, "path,label,split", "a,real,train", "c,fake,train", row)
    with pytest.raises(AvdetectError, match=message):
        read_manifest(manifest)
    assert "identical file" in run_command("split", manifest, "--out", tmp_path / "new.csv")
    assert read_manifest(tmp_path / "new.csv")["name"].tolist() == expected_names


def run_repair_command(manifest, **options):
    """Run the command in the error that reading `manifest` raises, and return the path of its output."""
    with pytest.raises(AvdetectError) as error:
        read_manifest(manifest, **options)
    program, *arguments = shlex.split(str(error.value).partition("run: ")[2])
    assert program == "avdetect"
    run_command(*arguments)
    return Path(arguments[-1])


@pytest.mark.parametrize(
    ("lines", "expected_lines"),
    [
        pytest.param(
            ["path,label,split", "a,real,train", "c,fake,train", "b,real,test"],
            ["path,label,split", "c,fake,train", "b,real,test"],
            id="split-conflict",
        ),
        pytest.param(["path,label", "a,real", "c,fake", "b,fake"], ["path,label", "c,fake"], id="label-conflict"),
        pytest.param(
            ["path,label,group,split", "a,real,p,train", "c,fake,p,train", "b,real,p@test,test"],
            ["path,label,group,split", "c,fake,p,train", "b,real,p@test,test"],
            id="official-split",
        ),
        pytest.param(
            ["path,label,split,group,original", "a,real,train,p,", "c,fake,train,,a", "b,real,val,q,"],
            ["path,label,split,group,original", "c,fake,train,p,a", "b,real,val,q,"],
            id="inherited-group",
        ),
        pytest.param(
            ["Path;Label;Note;;Note", "a;real;x;;", "c;fake;=1;y;z", "b;fake;;;"],
            ["path,label,note,column_4,note_5", "c,fake,'=1,y,z"],
            id="extra-columns",
        ),
        pytest.param(
            ["path,split", "a,train", "c,train", "b,val"], ["path,split", "c,train", "b,val"], id="unlabelled"
        ),
    ],
)
def test_repair_command_drops_only_conflicting_copies(tmp_path, lines, expected_lines):
    directory = tmp_path / "Zoë's clips"
    write_files(directory, {"a": "same", "b": "same", "c": "else"})
    manifest = write_csv(directory, *lines)
    unlabelled = "label" not in lines[0].lower()
    repaired = run_repair_command(manifest, unlabelled=unlabelled)
    assert repaired.read_text().splitlines() == expected_lines
    assert len(read_manifest(repaired, unlabelled=unlabelled)) == len(expected_lines) - 1
    assert len(pd.read_csv(directory / "manifest-repaired.skipped.csv")) == len(lines) - len(expected_lines)
    assert manifest.read_text().splitlines() == lines


def test_repair_command_drops_group_leak(tmp_path):
    manifest = write_csv(tmp_path, "path,label,group,split", "a,real,p,train", "b,real,p,test")
    assert read_manifest(run_repair_command(manifest))["name"].tolist() == ["b"]


def test_drop_copies_rewrites_paths_and_rejects_other_options(tmp_path):
    manifest = write_csv(tmp_path, "path,label,original", "a,real,", "c,fake,a")
    output_path = tmp_path / "out" / "new.csv"
    for extra_arguments in ([manifest], ["--seed", 0], ["--hold-out-method", "wav2lip"]):
        with pytest.raises(AvdetectError, match="--drop-copies takes one manifest"):
            run_command("split", manifest, *extra_arguments, "--drop-copies", "--out", output_path)
    run_command("split", manifest, "--drop-copies", "--out", output_path)
    assert output_path.read_text().splitlines()[1:] == ["../a,real,", "../c,fake,../a"]


def test_drawn_split_keeps_identical_files_together(tmp_path):
    contents = {f"{index}.mp4": f"content {index % 10}" for index in range(30)}
    write_files(tmp_path, contents)
    rows = read_manifest(write_csv(tmp_path, "path,label", *(f"{name},real" for name in contents)))
    assert rows["split"].nunique() == 3
    assert rows.groupby(rows["name"].map(contents))["split"].nunique().tolist() == [1] * 10


@pytest.mark.parametrize("options", [(), ("--official",)])
def test_import_drops_conflicting_identical_files(tmp_path, options):
    unique = {f"{split}/real/{index}.png": f"{split} {index}" for split in splits.SPLITS for index in range(3)}
    copies = {"train/fake/a.png": "leak", "test/fake/b.png": "leak", "val/real/c.png": "both", "val/fake/d.png": "both"}
    write_files(tmp_path / "clips", unique | copies)
    run_command("import", "folders", tmp_path / "clips", "--out", tmp_path / "m.csv", *options)
    assert set(read_manifest(tmp_path / "m.csv")["name"].str.removeprefix("clips/")) == {*unique, "test/fake/b.png"}
    assert pd.read_csv(tmp_path / "m.skipped.csv")["reason"].str.contains("identical file").tolist() == [True] * 3


def test_only_files_with_equal_size_and_sample_are_hashed(tmp_path, monkeypatch):
    body = "x" * 3 * identity.SAMPLE_BYTES
    contents = {
        "a": body + "1",
        "copy": body + "1",
        "tail": body + "2",
        "longer": body + "11",
        "other": "y" * len(body),
    }
    contents |= {"other": contents["other"] + "1", "empty-1": "", "empty-2": ""}
    write_files(tmp_path, contents)
    hashed_names = []
    hash_file = identity.compute_file_sha256
    monkeypatch.setattr(identity, "compute_file_sha256", lambda path: hashed_names.append(path.name) or hash_file(path))
    digests = identity.hash_identical_files(pd.Series([str(tmp_path / name) for name in [*contents, "missing"]]))
    assert digests.tolist() == [hash_file(tmp_path / "a")] * 2 + [""] * 6
    assert hashed_names == ["a", "copy", "tail"]

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from avdetect.cli.datasets import app
from avdetect.data import splits
from avdetect.data.combine import combine_manifests
from avdetect.data.manifest import read_manifest, write_manifest
from avdetect.utils.errors import AvdetectError

hypothesis_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
seeds = st.integers(-5, 2**64)
group_counts = st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 2, 15])] * 2).filter(any), min_size=1, max_size=10)


def make_clips(counts, **columns):
    """Build a frame from `counts`, which has the (real, fake) clip counts of each group."""
    rows = [
        {"name": f"{group}/{fake}_{clip}.mp4", "fake": bool(fake), "group": f"g{group}"}
        for group, pair in enumerate(counts)
        for fake, count in enumerate(pair)
        for clip in range(count)
    ]
    return pd.DataFrame(rows).assign(path=lambda frame: "/clips/" + frame["name"], original="", **columns)


def get_splits_by_name(frame):
    return dict(zip(frame["name"], frame["split"], strict=True))


@hypothesis_settings
@given(group_counts, seeds)
def test_groups_never_cross_splits_and_splits_get_both_classes(counts, seed):
    frame = splits.draw_splits(make_clips(counts), seed)
    assert (frame.groupby("group")["split"].nunique() == 1).all()
    mixed_count = sum(all(pair) for pair in counts)
    pair_count = min(sum(not fakes for _, fakes in counts), sum(not reals for reals, _ in counts))
    class_counts = frame.groupby("split")["fake"].nunique()
    assert all(class_counts[split] == 2 for split in splits.SPLITS[: mixed_count + pair_count])


@hypothesis_settings
@given(group_counts, seeds, st.integers(0, 99))
def test_split_is_independent_of_row_order(counts, seed, shuffle_seed):
    frame = make_clips(counts)
    assert get_splits_by_name(
        splits.draw_splits(frame.sample(frac=1, random_state=shuffle_seed), seed)
    ) == get_splits_by_name(splits.draw_splits(frame, seed))


@hypothesis_settings
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=12), seeds)
def test_fake_has_split_of_original_in_another_group(links, seed):
    reals = make_clips([(1, 0)] * 8)
    fakes = pd.DataFrame(
        {
            "name": f"f{index}",
            "path": f"/f{index}",
            "fake": True,
            "group": f"g{group}",
            "original": reals["path"][original],
        }
        for index, (group, original) in enumerate(links)
    )
    split = splits.draw_splits(pd.concat([reals, fakes], ignore_index=True), seed)["split"]
    assert all(split[8 + index] == split[group] == split[original] for index, (group, original) in enumerate(links))


@pytest.mark.parametrize(
    "counts", [[(1, 9)] * 100, [(1, 0)] * 100 + [(0, 3)] * 200, [(90, 0)] + [(1, 0), (0, 1)] * 100]
)
def test_class_fractions_are_70_15_15(counts):
    frame = splits.draw_splits(make_clips(counts), 3)
    fractions = pd.crosstab(frame["fake"], frame["split"], normalize="index")
    for split, fraction in splits.SPLIT_FRACTIONS.items():
        assert fractions[split].tolist() == pytest.approx([fraction, fraction], abs=0.02)


def test_split_depends_on_seed_but_not_directory(tmp_path):
    assignments = []
    for directory, seed in (("here", 0), ("another/nested/directory", 0), ("here", 1)):
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        path = tmp_path / directory / "m.csv"
        path.write_text("path,label\n" + "".join(f"{index}.mp4,real\n../{index}.mp4,fake\n" for index in range(30)))
        assignments.append(get_splits_by_name(read_manifest(path, seed)))
    assert assignments[0] == assignments[1] != assignments[2]


@hypothesis_settings
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from("abc")), max_size=20))
def test_by_source_keeps_each_group_in_its_most_held_out_split(rows):
    rows = [(6, "a"), (7, "b"), (8, "c"), *rows]
    frame = make_clips([(len(rows), 0)], group=[f"g{group}" for group, _ in rows], dataset=[name for _, name in rows])
    retained, dropped = splits.by_source(frame, ["b"], ["c"])
    is_retained = frame["dataset"] == frame.groupby("group")["dataset"].transform("max")
    assert retained["name"].tolist() == frame["name"][is_retained].tolist()
    assert dropped["name"].tolist() == frame["name"][~is_retained].tolist()
    assert retained["split"].tolist() == retained["dataset"].map({"a": "train", "b": "val", "c": "test"}).tolist()


def test_by_source_rejects_unknown_and_repeated_names():
    frame = make_clips([(1, 1)], dataset=["a", "b"])
    with pytest.raises(AvdetectError, match="'x'; there are a, b"):
        splits.by_source(frame, [], ["x"])
    with pytest.raises(AvdetectError, match="both val and test"):
        splits.by_source(frame, ["a"], ["a"])


def test_held_out_method_includes_composites():
    methods = ["", "wav2lip", "fsgan-wav2lip", "Wav2Lip+playht", "fsgan", "wav2lip2"]
    frame = splits.draw_splits(make_clips([(1, 5)] * 10, method=methods * 10))
    retained, dropped = splits.hold_out_methods(frame, ["wav2lip"])
    by_split = retained.groupby("split")["method"].apply(set)
    assert by_split["test"] == set(methods[:4])
    assert by_split["train"] == by_split["val"] == {"", "fsgan", "wav2lip2"}
    assert len(retained) + len(dropped) == len(frame)
    with pytest.raises(AvdetectError, match="no fake has the method 'wav'"):
        splits.hold_out_methods(frame, ["wav"])


def test_groups_with_only_the_held_out_method_move_to_test():
    frame = make_clips([(1, 1)] * 2, method=["", "a", "", "b"], split="train")
    retained, dropped = splits.hold_out_methods(frame, ["b"])
    assert retained["split"].tolist() == ["train", "train", "test", "test"]
    assert dropped.empty


@pytest.fixture
def two_manifests(tmp_path):
    """Two manifests that both contain the group g0."""
    first = make_clips([(1, 1)] * 10, split=["train"] * 16 + ["val"] * 2 + ["test"] * 2)
    second = make_clips([(1, 1)] * 2, group=["g0", "g0", "other", "other"], split="test")
    write_manifest(first, tmp_path / "first.csv")
    write_manifest(second.assign(path="/second/" + second["name"]), tmp_path / "second.csv")
    return [tmp_path / "first.csv", tmp_path / "second.csv"]


def test_combine_preserves_splits_unless_seeded(two_manifests):
    retained, dropped = combine_manifests(two_manifests)
    assert retained["split"].value_counts().to_dict() == {"train": 14, "val": 2, "test": 6}
    assert dropped[["group", "dataset"]].to_numpy().tolist() == [["g0", "first"]] * 2
    retained, dropped = combine_manifests(two_manifests, seed=1)
    assert dropped.empty
    assert retained.loc[retained["group"] == "g0", "split"].nunique() == 1


def test_missing_splits_are_inherited_from_other_manifest(two_manifests):
    two_manifests[1].write_text("path,label,group\na.mp4,real,g8\nb.mp4,real,new\n")
    retained, dropped = combine_manifests(two_manifests)
    assert retained["split"][-2:].tolist() == ["val", "train"]
    assert dropped.empty


def test_duplicates_are_dropped_and_label_conflicts_rejected(two_manifests):
    retained, dropped = combine_manifests([two_manifests[0]] * 2)
    assert len(retained) == len(dropped) == 20
    two_manifests[1].write_text("path,label\n/clips/0/0_0.mp4,fake\n")
    with pytest.raises(AvdetectError, match="real in one manifest and fake in another"):
        combine_manifests(two_manifests)


def test_split_command_holds_out_a_dataset(two_manifests, tmp_path):
    command = ["split", *map(str, two_manifests), "--hold-out-dataset", "second", "--out"]
    result = CliRunner().invoke(app, [*command, str(tmp_path / "out.csv")])
    assert "Left out 2" in result.output
    by_split = read_manifest(tmp_path / "out.csv").groupby("split")["dataset"].apply(set).to_dict()
    assert by_split == {"train": {"first"}, "val": {"first"}, "test": {"second"}}
    assert (tmp_path / "out.skipped.csv").read_text().count("also in test") == 2
    assert "also an input" in str(CliRunner().invoke(app, [*command, str(two_manifests[0])]).exception)

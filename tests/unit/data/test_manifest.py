import numpy as np
import pandas as pd
import pytest

from avdetect.data.manifest import COLUMNS, format_spans, parse_spans, read_manifest, select, write_manifest
from avdetect.utils.errors import AvdetectError

VALID_CSV = """path,label,video_fake,audio_fake,group,split,original,video_spans
clips/a.mp4,real,0,0,007,train,,
clips/b.mp4,fake,1,0,007,train,clips/a.mp4,1.2-1.9 3-3.4
clips/c.mp4,fake,,1,NA,val,,
clips/d.mp4,real,,,Zoë,test,,
"""


def parse_content(directory, content):
    path = directory / "manifest.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_manifest(path)


def test_columns_and_values(tmp_path):
    frame = parse_content(tmp_path, VALID_CSV)
    assert tuple(frame.columns) == COLUMNS
    assert isinstance(frame.index, pd.RangeIndex)
    assert frame["path"][1] == str(tmp_path / "clips/b.mp4")
    assert frame["original"].tolist() == ["", frame["path"][0], "", ""]
    assert frame["row"].tolist() == [2, 3, 4, 5]
    assert frame["fake"].tolist() == [False, True, True, False]
    assert frame["group"].tolist() == ["007", "007", "NA", "Zoë"]
    assert frame["method"].tolist() == [""] * 4
    np.testing.assert_array_equal(frame["video_fake"], [0, 1, np.nan, 0])


def test_stream_labels_are_inferred_from_other_stream_and_spans(tmp_path):
    frame = parse_content(
        tmp_path, "path,label,video_fake,audio_fake,audio_spans\na,fake,0,,\nb,fake,,0,\nc,fake,,,1-2\nd,fake,,,"
    )
    np.testing.assert_array_equal(frame[["video_fake", "audio_fake"]], [[0, 1], [1, 0], [np.nan, 1], [np.nan] * 2])


def test_missing_group_is_inherited_from_original(tmp_path):
    frame = parse_content(tmp_path, "path,label,group,original\na,real,,\nb,fake,,a\nc,real,p,\nd,fake,,c")
    assert frame["group"].tolist() == [str(tmp_path / "a")] * 2 + ["p", "p"]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV.replace(",", ";"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", ", "),
        VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace("\n", ",,\n"),
        VALID_CSV.replace("\n", "\n,,,\n\n"),
        VALID_CSV.replace("val,,", "val,NA,"),
        VALID_CSV.replace("/", "\\"),
        VALID_CSV.replace(",1,", ",1.0,"),
        VALID_CSV.replace(",1,", ",TRUE,"),
        VALID_CSV.replace(",real,", ",Real,").replace(",val,", ",Validation,"),
        VALID_CSV.replace("path,label,video_fake", "Path,LABEL,Video fake"),
        "\ufeff" + VALID_CSV,
        "Clips; second batch,,,\n\n" + VALID_CSV,
    ],
)
def test_spreadsheet_variants_parse_equally(tmp_path, content):
    pd.testing.assert_frame_equal(
        parse_content(tmp_path, content).drop(columns="row"), parse_content(tmp_path, VALID_CSV).drop(columns="row")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row"),
        ("path,class\na,real", "column 'label'"),
        ("path,label\n", "lists no clips"),
        ("path,label,Label\na,real,fake", "'label' appears twice"),
        ("Title\n\npath,label\na,real\n\nb,1", "row 6: label: '1' is not real or fake"),
        ("path,label\n,real", "row 2: the path is empty"),
        ("path,label\na,real,b", "row 2: more cells"),
        ('path,label\na,real\n"b,real\nc,real', "row 3: broken quotes"),
        ("path,label\nC:\\clips\\a.mp4,real", "row 2.*Windows drive"),
        ("path,label\nx/a,real\nb,real\n./x\\a,fake", "row 4.*already listed in row 2"),
        ("path,label,video_fake\na,fake,0.5", "row 2: video_fake: '0.5'"),
        ("path,label,audio_fake\na,real,1", "row 2: the label is real but audio_fake is 1"),
        ("path,label,video_fake,audio_fake\na,fake,0,0", "row 2.*both 0"),
        ("path,label,video_spans\na,real,1-2", "row 2: the label is real"),
        ("path,label,video_fake,video_spans\na,fake,0,1-2", "row 2: video_fake is 0"),
        ("path,label,audio_spans\na,fake,\nb,fake,2-1", "row 3: audio_spans: '2-1'"),
        ("path,label,original\na,fake,a", "row 2.*its own original"),
        ("path,label,split\na,real,holdout", "row 2: split: 'holdout'"),
        ("path,label,split\na,real,train\nb,real,", "row 3: the split is empty"),
        ("path,label,group,split\na,real,p,train\nb,real,p,test", "row 3.*row 2 is in the same group"),
        ("path,label,group,split,original\na,real,p,train,\nb,fake,q,val,a", "row 3.*row 2 shares its original"),
        (VALID_CSV.encode("utf-16"), "CSV UTF-8"),
        (VALID_CSV.encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_invalid_manifest_error_names_cause(tmp_path, content, message):
    with pytest.raises(AvdetectError, match=message):
        parse_content(tmp_path, content)


def test_missing_manifest(tmp_path):
    with pytest.raises(AvdetectError, match="No such file"):
        read_manifest(tmp_path / "absent.csv")


def test_round_trip_into_another_directory(tmp_path):
    frame = parse_content(tmp_path, VALID_CSV + '"e, ""1"".mp4",fake,1,1,,val,,\n')
    copy_path = tmp_path / "out" / "copy.csv"
    write_manifest(frame, copy_path)
    assert str(tmp_path) not in copy_path.read_text()
    pd.testing.assert_frame_equal(read_manifest(copy_path).drop(columns="name"), frame.drop(columns="name"))


def test_formulas_are_escaped_and_unescaped(tmp_path):
    groups = ["=1+1", "'=1+1", "'plain"]
    frame = pd.DataFrame({"path": [str(tmp_path / name) for name in ("-a", "@b", "c")], "fake": True, "group": groups})
    write_manifest(frame, tmp_path / "m.csv")
    assert (tmp_path / "m.csv").read_text().splitlines()[1] == "'-a,fake,'=1+1"
    restored = read_manifest(tmp_path / "m.csv")
    assert restored["group"].tolist() == groups
    assert restored["name"].tolist() == ["-a", "@b", "c"]


def test_select_split(tmp_path):
    frame = parse_content(tmp_path, VALID_CSV)
    assert select(frame, "test")["name"].to_dict() == {0: "clips/d.mp4"}
    assert len(select(frame, "all")) == 4
    with pytest.raises(AvdetectError, match="unknown split 'dev'"):
        select(frame, "dev")
    with pytest.raises(AvdetectError, match=r"no clips in the split 'test'.*2 in train"):
        select(frame[:2], "test")


def test_parse_and_format_spans():
    assert parse_spans("1.2-1.9  3-3.4") == [(1.2, 1.9), (3, 3.4)]
    assert parse_spans("") == []
    assert parse_spans(format_spans([(0, 10), (1e-7, 0.1 + 0.2), (2, 2)])) == [(0, 10), (0, 0.3)]
    for text in ("1", "1-1", "-1-2", "1,2-1,9", "nan-inf"):
        with pytest.raises(AvdetectError, match="not a span"):
            parse_spans(text)

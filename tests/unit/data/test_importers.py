import json
import shutil
import unicodedata
import wave
import zipfile
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from avdetect.cli.datasets import app
from avdetect.data.combine import combine_manifests
from avdetect.data.importers import IMPORTERS, import_dataset
from avdetect.data.importers.download import MISSING_FILE_REASON
from avdetect.data.manifest import read_manifest, write_manifest
from avdetect.utils.errors import AvdetectError
from helpers.paths import SHARED_DIRECTORY

SHARED_DATA = SHARED_DIRECTORY / "data"
requires_published_metadata = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="needs the dataset metadata in ../shared"
)


class SyntheticDownload:
    """A dataset download whose files are nested in a wrapper directory."""

    def __init__(self, directory):
        self.root = directory / "download"
        self.content_directory = self.root / "wrapper"
        self.manifest = directory / "out" / "manifest.csv"

    def write_file(self, name, content=""):
        path = self.content_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def touch_files(self, *names):
        for name in names:
            self.write_file(name)

    def run_import(self, dataset, **options):
        """Import, write and read back, so that every result passes the manifest's validation."""
        clips, skipped, self.notes = import_dataset(dataset, self.root, self.manifest.parent / "assembled", **options)
        self.skipped = dict(zip(self._strip_directories(skipped["path"]), skipped["reason"], strict=True))
        self.manifest.unlink(missing_ok=True)
        write_manifest(clips, self.manifest)
        frame = read_manifest(self.manifest)
        frame = frame.astype({"video_fake": object, "audio_fake": object}).where(frame.notna(), "?")
        return frame.assign(original=self._strip_directories(frame["original"])).set_axis(
            self._strip_directories(frame["path"])
        )

    def _strip_directories(self, paths):
        return [
            path.removeprefix(f"{self.content_directory}/").removeprefix(f"{self.manifest.parent}/") for path in paths
        ]


@pytest.fixture
def download(tmp_path):
    return SyntheticDownload(tmp_path)


def get_values(frame, *columns):
    return frame[list(columns)].to_numpy().tolist()


@pytest.mark.parametrize("header_end", ["path,", "filename,path"])
def test_fakeavceleb(download, header_end):
    rows = [
        ("real", "RealVideo-RealAudio", "00109.mp4"),
        ("rtvc", "RealVideo-FakeAudio", "00109.mp4"),
        ("fsgan", "FakeVideo-RealAudio", "1.mp4"),
        ("wav2lip", "FakeVideo-FakeAudio", "both.mp4"),
        ("faceswap-wav2lip", "FakeVideo-FakeAudio", "both.mp4"),
        ("wav2lip", "FakeVideo-FakeAudio", "absent.mp4"),
    ]
    lines = [f"id00076,-,-,{method},X,{kind},Asian (East),men,{name},FakeAVCeleb/{kind}" for method, kind, name in rows]
    download.write_file(
        "meta_data.csv",
        f"\ufeffsource,target1,target2,method,category,type,race,gender,{header_end}\r\n" + "\r\n".join(lines),
    )
    download.touch_files(*(f"{kind}/Asian_East/men/id00076/{name}" for _, kind, name in rows[:-1]))
    frame = download.run_import("FakeAVCeleb")
    assert get_values(frame, "video_fake", "audio_fake", "method") == [
        [0, 0, ""],
        [0, 1, "rtvc"],
        [1, 0, "fsgan"],
        [1, 1, "faceswap-wav2lip"],
    ]
    assert set(frame["group"]) == {"voxceleb2:id00076"}
    assert frame["original"].tolist() == ["", *[frame.index[0]] * 3]
    assert download.skipped == {"FakeVideo-FakeAudio/Asian (East)/men/id00076/absent.mp4": MISSING_FILE_REASON}


def write_dfdc_part(download, directory, real, fake):
    labels = {real: {"label": "REAL", "split": "train"}, fake: {"label": "FAKE", "split": "train", "original": real}}
    download.write_file(f"{directory}/metadata.json", labels)
    download.touch_files(f"{directory}/{real}", f"{directory}/{fake}")


def test_dfdc_reads_three_label_formats(download):
    for part in range(3):
        write_dfdc_part(download, f"dfdc_train_part_{part}", f"r{part}.mp4", f"f{part}.mp4")
    write_dfdc_part(download, "train_sample_videos", "r0.mp4", "f0.mp4")
    download.write_file("validation/labels.csv", "filename,label\nv0.mp4,0\nv1.mp4,1\n")
    download.write_file("test/metadata.json", {"t0.mp4": {"is_fake": 0}, "t1.mp4": {"is_fake": 1}})
    download.write_file("test/labels.csv", "filename,label\nt0.mp4,0\nt1.mp4,1\n")
    download.touch_files("validation/v0.mp4", "validation/v1.mp4", "test/videos/t0.mp4", "test/videos/t1.mp4")
    frame = download.run_import("dfdc").sort_index()
    assert frame["split"].tolist() == ["train"] * 6 + ["test"] * 2 + ["val"] * 2
    assert frame["fake"].tolist() == [True, False] * 3 + [False, True] * 2
    assert get_values(frame, "group", "audio_fake", "original")[0] == ["dfdc:part_0", "?", "dfdc_train_part_0/r0.mp4"]
    assert set(download.skipped) == {"train_sample_videos/r0.mp4", "train_sample_videos/f0.mp4"}
    download.write_file("test/labels.csv", "filename,label\nt0.mp4,1\n")
    with pytest.raises(AvdetectError, match="opposite label"):
        download.run_import("dfdc")


def test_dfdc_sample_groups_by_missing_original(download):
    download.write_file(
        "metadata.json", {name: {"label": "FAKE", "original": "gone.mp4"} for name in ("a.mp4", "b.mp4")}
    )
    download.touch_files("a.mp4", "b.mp4")
    assert get_values(download.run_import("dfdc"), "group", "original") == [["dfdc:gone.mp4", ""]] * 2


AUDIO_BYTES = np.arange(6400, dtype="<i2").tobytes()


def write_audio(path):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 32000, 0, "NONE", ""))
        file.writeframes(AUDIO_BYTES)


def write_silent_video(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=64, height=48, options={"bf": "2"})
        for index in range(5):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("L", (64, 48), 40 * index))))
        container.mux(stream.encode())


def read_packet_payloads(path, kind):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(**{kind: 0}) if packet.size]


def test_df_timit_assembles_clips_without_re_encoding(download):
    for directory in ("fadg0/video/sa1", "fram1/video/sa1", "fram1/video/sa2", "fram1/video/head"):
        for index in range(1, 6):
            Image.new("RGB", (64, 48), 40 * index).save(download.write_file(f"VidTIMIT/{directory}/{index:03}"), "JPEG")
    for audio_name in ("fadg0/audio/sa1", "fram1/audio/sa1", "fram1/audio/sa2"):
        write_audio(download.write_file(f"VidTIMIT/{audio_name}.wav"))
    (download.content_directory / "VidTIMIT/fram1/video/sa2/003").unlink()
    for quality in ("higher", "lower"):
        write_silent_video(download.write_file(f"{quality}_quality/fadg0/sa1-video-fram1.avi"))
        write_audio(download.write_file(f"{quality}_quality/fadg0/sa1.wav"))
    download.touch_files("fram1-original.mov", "lower_quality/fram1/sa1-video-fadg0.avi", "lower_quality/fram1/sa1.wav")

    frame = download.run_import("df-timit")
    assert get_values(frame, "video_fake", "audio_fake", "method") == [[0, 0, ""]] * 2 + [
        [1, 0, "timit-hq"],
        [1, 0, "timit-lq"],
    ]
    assert set(frame["group"]) == {"vidtimit:fadg0"}
    assert frame["original"].iloc[2] == frame.index[0] == "assembled/real/fadg0/sa1.avi"
    assert "frames are missing" in download.skipped["VidTIMIT/fram1/video/sa2/"]
    assert "cannot be assembled" in download.skipped["lower_quality/fram1/sa1-video-fadg0.avi"]
    assert "no label" in download.skipped["fram1-original.mov"]
    real, _, fake, _ = frame["path"]
    assert read_packet_payloads(real, "video") == [
        jpeg.read_bytes() for jpeg in sorted(download.content_directory.glob("*/fadg0/video/sa1/*"))
    ]
    assert read_packet_payloads(fake, "video") == read_packet_payloads(
        download.content_directory / "higher_quality/fadg0/sa1-video-fram1.avi", "video"
    )
    for path in (real, fake):
        assert b"".join(read_packet_payloads(path, "audio")) == AUDIO_BYTES
        with av.open(path) as container:
            times = sorted(video_frame.time for video_frame in container.decode(video=0))
        assert np.diff(times) == pytest.approx([0.04] * 4)


def test_kodf(download):
    subject = "0123456789abcdef0123"
    download.touch_files(
        "train_원본/176064/176064_001.mp4",
        unicodedata.normalize("NFD", f"validation_변조/dffs/20201011/{subject}/{subject}_177877_2_0470.mp4"),
        "train_변조/176064_176064_5_0001.mp4",
    )
    assert sorted(get_values(download.run_import("kodf"), "group", "split", "fake", "audio_fake", "method")) == [
        [f"kodf:{subject}", "val", True, 0, "dffs"],
        ["kodf:176064", "train", False, 0, ""],
        ["kodf:176064", "train", True, 0, "audio-driven"],
    ]


def test_deepspeak_v2(download):
    fakes = {
        "facefusion-1-2.mp4": "facefusion,301,302,real",
        "diff2lip-3-4-playht.mp4": "diff2lip,302,302,playht",
        "hellomeme-5-6-speechify.mp4": "hellomeme,302,302,real",
    }
    header = "video-file,engine,identity-source,identity-target,audio-config\n"
    download.write_file("annotations-fake.csv", header + "".join(f"{name},{row}\n" for name, row in fakes.items()))
    download.write_file("annotations-real.csv", "video-file,identity\n302-1.mp4,302\n")
    download.write_file("annotations-split-def.csv", "identity,split\n301,test\n302,test\n")
    download.touch_files("real/302-1.mp4", *(f"videos/{name}" for name in fakes))
    frame = download.run_import("deepspeak")
    assert get_values(frame, "audio_fake", "method") == [
        [0, ""],
        [0, "facefusion"],
        [1, "diff2lip+playht"],
        ["?", "hellomeme+speechify"],
    ]
    assert get_values(frame, "group", "split") == [["deepspeak:301", "test"]] * 4


def test_deepspeak_v1_draws_val_from_training_identities(download):
    people = range(10)
    header = ",video-file,engine,identity-source,identity-target,recording-target-ai-generated\n"
    download.write_file(
        "annotations-fake.csv",
        header + "".join(f"{index},f{index}.mp4,wav2lip,{index},{index},{index == 0}\n" for index in people),
    )
    download.write_file(
        "annotations-real.csv", "video-file,identity\n" + "".join(f"{index}-1.mp4,{index}\n" for index in people)
    )
    download.write_file(
        "annotations-split-def.csv", "identity,split\n0,test\n" + "".join(f"{index},train\n" for index in people[1:])
    )
    download.touch_files(*(f"f{index}.mp4" for index in people), *(f"{index}-1.mp4" for index in people))
    frame = download.run_import("deepspeak")
    assert frame.index[frame["audio_fake"] == 1].tolist() == ["f0.mp4"]
    assert frame.index[frame["split"] == "test"].tolist() == ["0-1.mp4", "f0.mp4"]
    assert set(frame["split"]) == {"train", "val", "test"}


RTFS_REALS = ["original_videos/-a_b_c-d_ef_0_10.mp4", "original_videos/-a_b_c-d_ef_20_30.mp4"]
RTFS_FAKES = [f"{name}/{name}_-a_b_c-d_ef_0_10_1-2_male.mp4" for name in ("inswapper", "uniface")]


def test_rtfs(download):
    real, other, inswapper, uniface = (Path(name).name for name in RTFS_REALS + RTFS_FAKES)
    header = "success,video,generator,filename\n"
    download.write_file("videos.csv", f"filename,id\n{real},x\n{other},x\n")
    rows = f"True,{real},inswapper,{inswapper}\n" * 2 + f"True,{real},uniface,{uniface}\n"
    download.write_file("inswapper.csv", header + rows + f"True,{real},inswapper,absent.mp4\n")
    download.write_file("uniface.csv", header + f"False,{real},uniface,{uniface}\n")
    download.touch_files(*RTFS_REALS, *RTFS_FAKES)
    frame = download.run_import("rtfs-10k")
    assert frame.index.tolist() == [*RTFS_REALS, RTFS_FAKES[0]]
    assert set(frame["group"]) == {"youtube:-a_b_c-d_ef"}
    assert get_values(frame, "method", "original", "audio_fake")[2] == ["inswapper", RTFS_REALS[0], "?"]
    assert download.skipped == {
        "inswapper/absent.mp4": MISSING_FILE_REASON,
        RTFS_FAKES[1]: "the face swap is not marked as a success",
    }


def test_shield_v_selection(download):
    download.touch_files(RTFS_REALS[0], RTFS_FAKES[1])
    lines = [{"path": RTFS_REALS[0], "label": 0}, {"source_path": f"/raw/{RTFS_FAKES[1]}", "label": "Fake"}]
    download.write_file("data/selected.jsonl", "\n".join(json.dumps(line | {"split": "Validation"}) for line in lines))
    assert get_values(download.run_import("shield-v"), "fake", "split", "original") == [
        [False, "val", ""],
        [True, "val", RTFS_REALS[0]],
    ]
    download.write_file("data/selected.jsonl", {"path": RTFS_REALS[0], "label": 1, "split": "test"})
    with pytest.raises(AvdetectError, match="line 1: the label 1 contradicts"):
        download.run_import("shield-v")


def test_lav_df(download):
    real = {"file": "dev/1.mp4", "split": "dev", "modify_video": False, "modify_audio": False, "fake_periods": []}
    fake = real | {"original": "dev/1.mp4", "modify_audio": True, "fake_periods": [[1.2, 1.9], [3, 3.4]]}
    download.write_file(
        "metadata.min.json", [real, fake | {"file": "dev/2.mp4"}, fake | {"file": "dev/3.mp4", "modify_video": True}]
    )
    download.touch_files(*(f"LAV-DF/dev/{index}.mp4" for index in (1, 2, 3)))
    frame = download.run_import("lav-df")
    spans = "1.2-1.9 3.0-3.4"
    assert get_values(frame, "video_fake", "video_spans", "audio_spans") == [
        [0, "", ""],
        [0, "", spans],
        [1, spans, spans],
    ]
    assert get_values(frame, "group", "split") == [["lav-df:dev/1.mp4", "val"]] * 3
    assert frame["original"].iloc[1] == "LAV-DF/dev/1.mp4"


def write_av_deepfake1m_split(download, split, speakers):
    records = []
    for speaker in speakers:
        directory = f"id{speaker:05}/{split}-video/00001"
        real = {"modify_type": "real", "original": "vox/1.mp4", "visual_fake_segments": [], "audio_fake_segments": []}
        both = {"original": f"{directory}/0.mp4", "visual_fake_segments": [[1, 2]], "audio_fake_segments": [[1, 3]]}
        kinds = [
            real,
            both | {"modify_type": "both_modified"},
            both | {"modify_type": "both-modified", "audio_model": "vits"},
        ]
        records += [kind | {"file": f"{directory}/{index}.mp4"} for index, kind in enumerate(kinds)]
    download.write_file(f"{split}_metadata.json", records)
    download.touch_files(*(f"{split}/{record['file']}" for record in records))


def test_av_deepfake1m(download):
    write_av_deepfake1m_split(download, "train", range(10))
    write_av_deepfake1m_split(download, "val", [76, 9])
    frame = download.run_import("av-deepfake1m")
    val = frame[frame["split"] == "val"]
    assert get_values(val, "video_fake", "audio_fake", "video_spans", "audio_spans", "method")[:3] == [
        [0, 0, "", "", ""],
        [1, 1, "1.0-2.0", "1.0-3.0", "talklip"],
        [1, 1, "1.0-2.0", "1.0-3.0", "talklip+vits"],
    ]
    assert get_values(val, "group", "original")[:2] == [["voxceleb2:id00076", ""], ["voxceleb2:id00076", val.index[0]]]
    assert len(val) == 6
    assert list(download.skipped.values()) == ["its group or original is also in val"] * 3


def test_official_split_with_mostly_overlapping_groups_is_redrawn(download):
    write_av_deepfake1m_split(download, "train", range(10))
    write_av_deepfake1m_split(download, "val", range(10))
    assert len(download.run_import("av-deepfake1m")) == 60
    assert "a new split was drawn" in download.notes[0]


def test_official_option_preserves_split_and_reports_overlap(download):
    write_av_deepfake1m_split(download, "train", range(10))
    write_av_deepfake1m_split(download, "val", range(4, 12))
    frame = download.run_import("av-deepfake1m", official=True)
    assert len(frame) == 54 and frame["split"].tolist() == [name.split("/")[0] for name in frame.index]
    assert download.notes[0] == (
        "6 of the 8 groups in the official val split are also in train; they hold 18 of its 24 clips."
    )
    assert {"voxceleb2:id00004", "voxceleb2:id00004@val", "voxceleb2:id00011"} <= set(frame["group"])
    retained, dropped = combine_manifests([download.manifest])
    assert len(dropped) == 18 and retained.groupby("group")["split"].nunique().max() == 1


def test_official_celeb_df_split_draws_val_only_on_request(download):
    download.touch_files(*(f"Celeb-real/id{index}_0000.mp4" for index in range(8)))
    download.touch_files(*(f"Celeb-synthesis/id{index}_id9_0000.mp4" for index in range(8)))
    download.write_file("List_of_testing_videos.txt", "1 Celeb-real/id0_0000.mp4\n0 Celeb-synthesis/id1_id9_0000.mp4")
    frame = download.run_import("celeb-df", official=True)
    assert frame["split"].value_counts().to_dict() == {"train": 14, "test": 2} and "--draw-val" in download.notes[-1]
    assert frame.loc["Celeb-synthesis/id0_id9_0000.mp4", "original"] == ""  # its original is in test
    drawn = download.run_import("celeb-df", official=True, draw_val=True)
    assert set(drawn["split"]) == {"train", "val", "test"}
    assert (drawn["split"] == "test").equals(frame["split"] == "test")


def test_av_deepfake1m_plus_plus_groups_and_methods(download):
    directories = [
        "lrs3/talk/00001",
        "lrs3/talk/00002",
        "silent_videos/subject_7_a_vid_1",
        "silent_videos/subject_7_b_vid_2",
    ]
    directories += ["silent_videos/subject_71_a_vid_1", "vox_celeb_2/id00076/video/00001"]
    fake = {"modify_type": "visual_modified", "visual_fake_segments": [[1, 2]], "audio_fake_segments": []}
    download.write_file(
        "val_metadata.json",
        [fake | {"file": f"{directory}/fake.mp4", "video_model": "Diff2Lip"} for directory in directories],
    )
    download.touch_files(*(f"val/{directory}/fake.mp4" for directory in directories))
    frame = download.run_import("av-deepfake1m++")
    people = ["lrs3:talk"] * 2 + ["silent_videos:subject_7"] * 2 + ["silent_videos:subject_71", "voxceleb2:id00076"]
    assert frame["group"].tolist() == people and set(frame["method"]) == {"diff2lip"}


def write_faceforensics_videos(download, pairs, methods):
    for pair in pairs:
        for target, source in (pair, pair[::-1]):
            download.touch_files(f"original_sequences/youtube/c23/videos/{target}.mp4")
            download.touch_files(
                *(f"manipulated_sequences/{method}/c23/videos/{target}_{source}.mp4" for method in methods)
            )


def test_faceforensics(download):
    write_faceforensics_videos(download, [["001", "870"]], ["Deepfakes"])
    download.write_file("splits/test.json", [["870", "001"]])
    others = [
        "manipulated_sequences/Deepfakes/masks/videos/001_870.mp4",
        "original_sequences/actors/c23/videos/01__a.mp4",
    ]
    download.touch_files(*others)
    frame = download.run_import("faceforensics")
    assert get_values(frame, "group", "split") == [["faceforensics:001", "test"]] * 4
    assert frame["original"].tolist() == ["", "", *frame.index[:2]]
    assert list(download.skipped) == others
    (download.content_directory / frame.index[3]).unlink()
    download.run_import("faceforensics")
    assert list(download.skipped.values()).count(MISSING_FILE_REASON) == 1


def test_celeb_df(download):
    download.touch_files("Celeb-real/id1_0007.mp4", "Celeb-synthesis/id1_id2_0007.mp4", "Youtube-real/videos/00170.mp4")
    download.write_file("List_of_testing_videos.txt", "1 YouTube-real/00170.mp4\r\n0 Celeb-synthesis/id1_id2_0007.mp4")
    assert get_values(download.run_import("celeb-df"), "fake", "split") == [[False, "test"], [True, "test"]]
    assert list(download.skipped) == ["Celeb-real/id1_0007.mp4"]
    assert get_values(download.run_import("celeb-df-all"), "group", "original")[2] == [
        "celeb-df:id1",
        "Celeb-real/id1_0007.mp4",
    ]
    download.write_file("List_of_testing_videos.txt", "0 YouTube-real/00170.mp4")
    with pytest.raises(AvdetectError, match="1 is real"):
        download.run_import("celeb-df")


def test_celeba_spoof(download):
    live = "Data/test/7/live/1.png"
    spoof = "Data/test/7/spoof/2.png"
    download.write_file("metas/intra_test/test_label.json", {live: [1] * 40 + [0] * 4, spoof: [0] * 40 + [9, 1, 1, 1]})
    download.write_file("metas/intra_test/test_label.txt", f"{live} 0\n{spoof} 1\n")
    download.write_file("metas/intra_test/train_label.txt", "Data/train/8/spoof/3.jpg 1\n")
    download.touch_files(live, spoof, "Data/train/8/spoof/3.jpg", "Data/train/8/spoof/3_BB.txt")
    assert get_values(download.run_import("celeba-spoof").sort_index(), "fake", "group", "split", "method") == [
        [False, "celeba:7", "test", ""],
        [True, "celeba:7", "test", "spoof-phone"],
        [True, "celeba:8", "train", "spoof"],
    ]


def test_cifake(download):
    download.touch_files(
        *(
            f"{split}/{label}/{index} (10).jpg"
            for split in ("train", "test")
            for label in ("FAKE", "REAL")
            for index in range(20)
        )
    )
    frame = download.run_import("cifake")
    assert frame["fake"].tolist() == frame.index.str.contains("FAKE").tolist()
    assert (frame["split"] == "test").tolist() == frame.index.str.startswith("test").tolist()
    assert frame["split"].value_counts().to_dict() == {"test": 40, "train": 34, "val": 6}


def test_folders(download):
    download.touch_files(
        "Real/a.MP4", "fake/a.mp4", "fake/deep/b.opus", "fake/real/c.mp4", "fake/notes.txt", "fake/._a.mp4", "d.mp4"
    )
    (download.content_directory / "fake/deep/loop").symlink_to(download.content_directory)
    frame = download.run_import("folders")
    assert get_values(frame, "fake", "group", "video_fake", "audio_fake") == [
        [False, "download:a", 0, 0],
        [True, "download:a", "?", "?"],
        [True, "download:b", "?", 1],
    ]
    assert set(download.skipped) == {"fake/real/c.mp4", "fake/notes.txt", "d.mp4"}
    assert "real, 0_real, bonafide" in download.notes[0]


def test_folders_group_pattern_and_fake_stream_rules(download):
    for directory in ("real", "fake/swapped", "fake/Cloned"):
        download.touch_files(*(f"{directory}/P{person}_take{take}.mp4" for person in range(9) for take in range(2)))
    download.touch_files("fake/Cloned/unknown.mp4", "fake/swapped/p1_voice.wav")
    frame = download.run_import("folders", group=r"/(p\d+)_", fake_streams=["cloned=audio", "Video"])
    assert frame.groupby("group")["split"].nunique().tolist() == [1] * 9
    fakes = ["fake/swapped/P1_take0.mp4", "fake/Cloned/P1_take0.mp4", "fake/swapped/p1_voice.wav"]
    assert get_values(frame.loc[fakes], "video_fake", "audio_fake") == [[1, 0], [0, 1], ["?", 1]]
    assert download.skipped == {"fake/Cloned/unknown.mp4": "--group finds nothing in its path"}


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("folders", {"group": "(p"}, "not a regular expression"),
        ("folders", {"group": "nobody"}, "finds nothing"),
        ("folders", {"fake_streams": ["face"]}, "not one of video, audio, both"),
        ("folders", {"fake_streams": ["clones=audio"]}, "no fake is in a directory named 'clones'"),
        ("folders", {"official": True}, "no official split"),
        ("dfdc", {"group": "a"}, "are for `import folders`"),
    ],
)
def test_invalid_option_is_rejected(download, dataset, options, message):
    download.touch_files("real/a.mp4", "fake/a.mp4")
    with pytest.raises(AvdetectError, match=message):
        download.run_import(dataset, **options)


@pytest.mark.parametrize(("real", "fake"), [("0_real", "1_fake"), ("Bonafide", "Spoof"), ("real", "fake/genuine")])
def test_folders_accept_common_label_names(download, real, fake):
    download.touch_files(f"{real}/a.mp4", f"{fake}/cloned/b.mp4")
    frame = download.run_import("folders", fake_streams=["cloned=audio"])
    assert get_values(frame.loc[[f"{real}/a.mp4", f"{fake}/cloned/b.mp4"]], "fake", "audio_fake") == [
        [False, 0],
        [True, 1],
    ]


@pytest.mark.parametrize("name", ["authentic/a.mp4", "readme.txt"])
def test_folders_name_the_expected_directories(download, name):
    download.touch_files(name)
    with pytest.raises(AvdetectError, match=r"real, 0_real, bonafide.*fake, 1_fake, spoof"):
        download.run_import("folders")


def test_folders_preserve_split_directories(download):
    download.touch_files(
        *(f"{split}/{label}/1.png" for split in ("train", "validation", "test") for label in ("real", "fake"))
    )
    assert download.run_import("folders")["split"].tolist() == ["test"] * 2 + ["train"] * 2 + ["val"] * 2


@pytest.mark.parametrize("dataset", IMPORTERS)
def test_error_names_root_without_dataset(download, dataset):
    download.touch_files("readme.txt")
    with pytest.raises(AvdetectError, match=f"no .* under {download.root}"):
        download.run_import(dataset)


@pytest.mark.parametrize(("content", "message"), [("[{", "Invalid JSON"), ([{"file": "a"}], "0/split: Field required")])
def test_error_names_invalid_metadata(download, content, message):
    download.write_file("metadata.json", content)
    with pytest.raises(AvdetectError, match=f"metadata.json: .*{message}"):
        download.run_import("lav-df")


def test_import_command(download):
    download.touch_files("real/a.mp4", "fake/b.mp4", "stray.mp4")
    command = ["import", "folders", str(download.root), "--out", str(download.manifest)]
    report = "manifest.skipped.csv"
    assert "Left out 1" in CliRunner().invoke(app, command).output
    assert read_manifest(download.manifest)["name"].tolist() == [
        f"../download/wrapper/{name}.mp4" for name in ("fake/b", "real/a")
    ]
    assert "stray.mp4" in download.manifest.with_name(report).read_text()
    (download.content_directory / "stray.mp4").unlink()
    CliRunner().invoke(app, [*command[:-1], str(download.manifest.with_name("complete.csv"))])
    assert sorted(path.name for path in download.manifest.parent.iterdir()) == ["complete.csv", "manifest.csv", report]


def test_help_lists_every_importer():
    words = CliRunner().invoke(app, ["import", "--help"], env={"COLUMNS": "400"}).output.replace(",", " ").split()
    assert set(IMPORTERS) <= set(words)


def count_classes_by_split(frame):
    return {split: row.tolist() for split, row in pd.crosstab(frame["split"], frame["fake"]).iterrows()}


@requires_published_metadata
def test_published_faceforensics_splits(download):
    shutil.copytree(SHARED_DATA / "metadata/faceforensics", download.content_directory, copy_function=shutil.copyfile)
    download.content_directory.chmod(0o755)
    pairs = [pair for file in download.content_directory.glob("*.json") for pair in json.loads(file.read_text())]
    write_faceforensics_videos(download, pairs, ["Deepfakes", "Face2Face"])
    assert count_classes_by_split(download.run_import("faceforensics")) == {
        "train": [720, 1440],
        "val": [140, 280],
        "test": [140, 280],
    }
    assert not download.skipped


@requires_published_metadata
def test_published_dfdc_test_set(download):
    metadata = (SHARED_DATA / "metadata/dfdc/test_metadata.json").read_text()
    download.write_file("metadata.json", metadata)
    download.touch_files(*json.loads(metadata))
    assert count_classes_by_split(download.run_import("dfdc")) == {"test": [2500, 2500]}


@requires_published_metadata
def test_published_celeb_df_list(download):
    listing = (SHARED_DATA / "metadata/celebdf_v2/List_of_testing_videos.txt").read_text()
    download.write_file("List_of_testing_videos.txt", listing)
    download.touch_files(*listing.split()[1::2])
    assert count_classes_by_split(download.run_import("celeb-df")) == {"test": [178, 340]}


@requires_published_metadata
def test_published_cifake_sample(download):
    with zipfile.ZipFile(SHARED_DATA / "cifake-sample.zip") as archive:
        download.touch_files(*(name for name in archive.namelist() if name.endswith(".jpg")))
    split_counts = download.run_import("cifake")["split"].value_counts()
    assert (split_counts["train"] + split_counts["val"], split_counts["test"]) == (3999, 2000)

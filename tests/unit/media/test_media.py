import os
import socket
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from avdetect.inference.file_discovery import find_files
from avdetect.media import container
from avdetect.media.audio import assemble_waveform
from avdetect.media.frame import Frame
from avdetect.media.images import read_image
from avdetect.media.reader import Media
from avdetect.media.suffixes import AUDIO_SUFFIXES
from avdetect.reasons import ReasonCode
from avdetect.utils.errors import MediaError
from helpers.clips import NOISE, SKIN_COLOR, find_audio_start, make_indexed_frame, read_frame_index, write_test_clip

X265 = {"video": "libx265", "options": {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"}}
B_FRAMES = {"bf": "2", "b_strategy": "0", "sc_threshold": "1000000000"}
X264_B = {"options": {"x264-params": "bframes=2:b-adapt=0:scenecut=0"}}
FRAME_TIMES = np.arange(75) / 25


def make_start_settings(start, **settings):
    return {"times": FRAME_TIMES + start, "audio_start": start, **settings}


def make_timestamps_monotonic(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 2
    return packets


ENCODINGS = {
    "h264.mp4": X264_B,
    "open-gop.mp4": {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "times-in-decoding-order.mp4": {**X264_B, "edit_packets": make_timestamps_monotonic},
    "intra-refresh.ts": {"options": {"x264-params": "intra-refresh=1:scenecut=0"}},
    "b-frames.avi": {**X264_B, "audio": "pcm_s16le"},
    "mpeg4.avi": {"video": "mpeg4", "options": B_FRAMES, "audio": "pcm_s16le"},
    "mjpeg.avi": {"video": "mjpeg", "pixel_format": "yuvj420p", "audio": "pcm_s16le", "sample_rate": 8000},
    "h264.flv": X264_B,
    "hevc.mov": X265,
    "av1.mkv": {"video": "libsvtav1", "options": {"preset": "11"}, "audio": "libopus"},
    "vp9.webm": {
        "video": "libvpx-vp9",
        "options": {"deadline": "realtime"},
        "audio": "libopus",
        "muxer": {"live": "1"},
    },
    "mpeg2.mpg": {"video": "mpeg2video", "options": B_FRAMES, "audio": "mp2"},
    "interlaced.ts": {"video": "mpeg2video", "options": {"flags": "+ildct+ilme", **B_FRAMES}},
    "interlaced.vob": {"video": "mpeg2video", "options": {"flags": "+ildct+ilme"}, "audio": "mp2"},
    "ten-bit.mkv": {"pixel_format": "yuv420p10le"},
    "offset.mkv": make_start_settings(50_000),
    "offset.flv": make_start_settings(50_000),
    "offset.mp4": make_start_settings(20_000),
    "clock-wraps.ts": make_start_settings(95_442),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_frame_times_and_audio_sync(tmp_path, name):
    media = Media(write_test_clip(tmp_path / name, **ENCODINGS[name]))
    frames = list(media.frames())
    assert [read_frame_index(frame) for frame in frames] == list(range(75))
    assert [frame.time for frame in frames] == pytest.approx(FRAME_TIMES + media.video_start, abs=0.002)
    assert find_audio_start(media) == pytest.approx(media.video_start, abs=0.025)
    assert media.duration == pytest.approx(3, abs=0.1)
    assert media.notes == []

    targets = np.array([0.5, 2.1, 2.5]) + media.video_start
    for before in (True, False):
        sampled = {round(frame.time, 3): frame for frame in media.frames(targets, before=before)}
        for index in (13, 53, 63, *(12, 52, 62) * before):
            assert np.array_equal(sampled[round(frames[index].time, 3)].rgb(), frames[index].rgb())


def test_sampling_skips_most_frames(tmp_path):
    media = Media(write_test_clip(tmp_path / "a.mp4", **X264_B))
    targets = np.array([2.1, 2.5])
    assert len(list(media.frames(targets, before=False))) < len(list(media.frames(targets))) < 15


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(("video", "audio"), [(1, 0), (0, 1)])
def test_stream_start_offsets(tmp_path, suffix, video, audio):
    media = Media(write_test_clip(tmp_path / f"a.{suffix}", times=FRAME_TIMES + video, audio_start=audio))
    assert find_audio_start(media) - next(media.frames()).time == pytest.approx(audio - video, abs=0.005)
    assert media.duration == pytest.approx(4, abs=0.1) and media.notes == []


def test_edit_list_hides_leading_frames(tmp_path):
    media = Media(write_test_clip(tmp_path / "a.mp4", **make_start_settings(-0.6)))
    first = next(media.frames())
    assert (read_frame_index(first), first.time) == (15, 0)
    assert find_audio_start(media) == pytest.approx(-0.6, abs=0.002)
    assert media.duration == pytest.approx(2.4, abs=0.05) and media.notes == []


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_negative_timestamps_keep_sync(tmp_path, suffix):
    media = Media(
        write_test_clip(tmp_path / f"a.{suffix}", **make_start_settings(-1, muxer={"avoid_negative_ts": "disabled"}))
    )
    frames = list(media.frames())
    start = find_audio_start(media)
    assert len(frames) >= 50 and frames[-1].time < media.duration
    assert [frame.time - read_frame_index(frame) / 25 for frame in frames] == pytest.approx(
        [start] * len(frames), abs=0.025
    )


@pytest.mark.parametrize("second_start", [0, 5000])
def test_concatenated_transport_streams_are_sequential(tmp_path, second_start):
    segments = [
        write_test_clip(tmp_path / "segment.ts", **make_start_settings(start)).read_bytes()
        for start in (100, second_start)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(segments))
    media = Media(tmp_path / "a.ts")
    frames = list(media.frames())
    assert len(frames) == 150 and media.duration == pytest.approx(6, abs=0.25)
    assert find_audio_start(media, 2.9) == pytest.approx(frames[75].time, abs=0.005)


def test_transport_stream_video_gap_is_preserved(tmp_path):
    times = FRAME_TIMES + 12 * (FRAME_TIMES >= 2)
    media = Media(
        write_test_clip(
            tmp_path / "a.ts", waveforms=[np.tile(NOISE, 5)], sample_rate=16_000, times=times, options={"bf": "0"}
        )
    )
    assert [frame.time - media.video_start for frame in media.frames()] == pytest.approx(times, abs=0.002)


def test_outlier_timestamp_does_not_retime_other_frames(tmp_path):
    def shift_one_timestamp(packets):
        packets[30].pts += 500
        return packets

    media = Media(
        write_test_clip(tmp_path / "a.mkv", waveforms=(), options={"bf": "0"}, edit_packets=shift_one_timestamp)
    )
    frames = list(media.frames())
    assert [frame.time for frame in frames] == pytest.approx(np.delete(FRAME_TIMES, 30), abs=0.002)
    assert "out of order" in media.notes[0]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, mirror):
    path = write_test_clip(
        tmp_path / "a.mp4",
        [make_indexed_frame(37)] * 2,
        (),
        configure_stream=lambda stream: stream.set_display_rotation(degrees, mirror),
    )
    expected = np.rot90(make_indexed_frame(37), degrees // 90)[:, :: -1 if mirror else 1]
    for frame in Media(path).frames():
        assert np.abs(frame.rgb().astype(int) - expected).mean() < 6
        assert np.abs(frame.crop_region(5, 9, 40, 70).astype(int) - expected[9:70, 5:40]).mean() < 8


def test_odd_sizes_and_non_square_pixels(tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_test_clip(
        tmp_path / "a.mp4",
        [make_indexed_frame(5)[:95, :127]] * 2,
        (),
        pixel_format="yuv444p",
        configure_stream=set_pixel_aspect,
    )
    frame = next(Media(path).frames())
    assert frame.rgb().shape == (95, 254, 3) and read_frame_index(frame) == 5
    path = write_test_clip(tmp_path / "a.webm", [make_indexed_frame(5)[:95, :127]] * 2, (), video="libvpx-vp9")
    assert next(Media(path).frames()).crop_region(1, 90, 10, 95)[-1, -1].tolist() == pytest.approx(SKIN_COLOR, abs=4)


@pytest.mark.parametrize(("matrix", "code"), [("ITU601", 6), ("ITU709", 1)])
@pytest.mark.parametrize(("color_range", "range_code"), [("MPEG", 1), ("JPEG", 2)])
def test_color_matrices_and_ranges(tmp_path, matrix, code, color_range, range_code):
    def set_tags(stream, code=code):
        stream.codec_context.colorspace = code
        stream.codec_context.color_range = range_code

    convert = {"dst_colorspace": matrix, "dst_color_range": color_range}
    frame = next(
        Media(
            write_test_clip(
                tmp_path / "a.mkv", [make_indexed_frame(0)] * 2, (), reformat_options=convert, configure_stream=set_tags
            )
        ).frames()
    )
    assert frame.rgb()[64, 30].tolist() == pytest.approx(SKIN_COLOR, abs=3)
    assert frame.crop_region(20, 50, 40, 70)[5, 5].tolist() == pytest.approx(SKIN_COLOR, abs=3)
    same_values = write_test_clip(
        tmp_path / "b.mkv",
        [make_indexed_frame(0)] * 2,
        (),
        reformat_options=convert,
        configure_stream=lambda stream: set_tags(stream, 6),
    )
    assert np.array_equal(frame.force_bt601().rgb(), next(Media(same_values).frames()).rgb())


@pytest.mark.parametrize(("transfer", "white"), [(16, 0.58), (18, 0.75)])
def test_hdr_reference_levels_map_to_sdr(tmp_path, transfer, white):
    """BT.2408 gives a gray card 38% of the signal, at 26 cd/m², and white 58% in PQ or 75% in HLG, at 203."""

    def set_tags(stream):
        stream.codec_context.color_trc = transfer
        stream.codec_context.color_primaries = 9

    image = np.full((64, 64, 3), round(0.38 * 255), np.uint8)
    image[32:] = round(white * 255)
    rgb = next(
        Media(
            write_test_clip(tmp_path / "a.mp4", [image] * 2, (), pixel_format="yuv420p10le", configure_stream=set_tags)
        ).frames()
    ).rgb()
    assert rgb[8, 8].tolist() == pytest.approx([255 * (26 / 203) ** (1 / 2.4)] * 3, abs=4)
    assert rgb[56, 8].min() > 245


def test_deinterlacing_removes_combing(tmp_path):
    images = np.zeros((6, 96, 128, 3), np.uint8)
    for field in range(12):
        images[field // 2, field % 2 :: 2, 10 * field : 10 * field + 10] = 255
    path = write_test_clip(tmp_path / "a.ts", images, (), video="mpeg2video", options={"flags": "+ildct+ilme"})
    rgb = list(Media(path).frames())[3].rgb().astype(int)
    assert rgb.max() > 200 and np.abs(np.diff(rgb[8:-8], axis=0)).max() < 60


def test_from_rgb_preserves_pixels():
    assert np.array_equal(
        Frame.from_rgb(0, make_indexed_frame(9)).crop_region(3, 5, 50, 60), make_indexed_frame(9)[5:60, 3:50]
    )


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.opus", "libopus", 48_000), ("a.m4a", "aac", 44_100), ("a.mp3", "mp3", 44_100), ("a.wav", "pcm_mulaw", 8000)],
)
def test_audio_only_formats(tmp_path, name, codec, rate):
    media = Media(write_test_clip(tmp_path / name, (), audio=codec, sample_rate=rate))
    assert media.tracks == ("audio",) and media.notes == []
    samples = assemble_waveform(media.read_audio(), find_audio_start(media), len(NOISE))
    assert np.corrcoef(samples, NOISE)[0, 1] > 0.9 and samples.std() == pytest.approx(NOISE.std(), rel=0.2)


@pytest.mark.parametrize(
    ("name", "muxer", "codec"),
    [
        ("a.ul", "mulaw", "pcm_mulaw"),
        ("a.ULAW", "mulaw", "pcm_mulaw"),
        ("a.alaw", "alaw", "pcm_alaw"),
        ("a.au", "au", "pcm_mulaw"),
        ("has-a-header.ul", "wav", "pcm_s16le"),
        ("a.sph", "s16le", "pcm_s16le"),
    ],
)
def test_telephone_audio(tmp_path, name, muxer, codec):
    path = write_test_clip(tmp_path / name, (), audio=codec, sample_rate=8000, container=muxer)
    if name == "a.sph":
        fields = "channel_count -i 1\nsample_rate -i 8000\nsample_n_bytes -i 2\nsample_byte_format -s2 01\nend_head\n"
        path.write_bytes(f"NIST_1A\n   1024\n{fields}".ljust(1024).encode() + path.read_bytes())
    assert np.corrcoef(assemble_waveform(Media(path).read_audio(), 0, len(NOISE)), NOISE)[0, 1] > 0.9
    assert path.suffix.lower() in AUDIO_SUFFIXES


MJPEG = {"video": "mjpeg", "pixel_format": "yuvj420p"}
RAW_STREAMS = {
    "a.h264": {"container": "h264", **X264_B},
    "a.264": {"container": "h264"},
    "a.dav": {"container": "h264"},
    "a.h265": {"container": "hevc", **X265},
    "a.hevc": {"container": "hevc", **X265},
    "a.m2v": {"container": "mpeg2video", "video": "mpeg2video"},
    "a.mjpeg": {"container": "mjpeg", **MJPEG},
    "multipart.mjpg": {"container": "mpjpeg", **MJPEG},
}


@pytest.mark.parametrize("name", RAW_STREAMS)
def test_raw_stream_is_found_and_read(tmp_path, name):
    path = write_test_clip(tmp_path / name, map(make_indexed_frame, range(25)), (), **RAW_STREAMS[name])
    assert find_files([str(tmp_path)], "clip") == ([str(path)], [])
    media = Media(path)
    frames = list(media.frames())
    assert [read_frame_index(frame) for frame in frames] == list(range(25))
    assert [frame.time for frame in frames] == pytest.approx(FRAME_TIMES[:25], abs=0.002)
    assert media.duration == pytest.approx(1, abs=0.05)


def test_dahua_container_is_read(tmp_path):
    with av.open(
        write_test_clip(tmp_path / "a.h264", map(make_indexed_frame, range(25)), (), options={"bf": "0"})
    ) as source:
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
    extension = bytes([0x80, 0, 128 // 8, 96 // 8, 0x81, 0, 8, 25])  # the frame size, H.264 and 25 fps
    date = 20 << 26 | 1 << 22 | 1 << 17
    with (tmp_path / "a.dav").open("wb") as file:
        for index, (payload, is_keyframe) in enumerate(packets):
            length = 24 + len(extension) + len(payload) + 8
            frame_type = 0xFD if is_keyframe else 0xFC
            header = struct.pack("<4sB3xIIIHBx", b"DHAV", frame_type, index, length, date, 40 * index, len(extension))
            file.write(header + extension + payload + struct.pack("<4sI", b"dhav", length))
    frames = list(Media(tmp_path / "a.dav").frames())
    assert [read_frame_index(frame) for frame in frames] == list(range(25))
    assert [frame.time for frame in frames] == pytest.approx(FRAME_TIMES[:25], abs=0.002)


def test_audiobook_is_found_and_read(tmp_path):
    path = write_test_clip(tmp_path / "a.m4b", (), container="ipod")
    assert find_files([str(tmp_path)], "clip") == ([str(path)], [])
    assert Media(path).tracks == ("audio",)


def test_photo_with_embedded_media_is_an_image_and_motion_jpeg_is_not(tmp_path):
    photo = write_test_clip(tmp_path / "a.jpg", map(make_indexed_frame, range(3)), (), container="mjpeg", **MJPEG)
    photo.write_bytes(photo.read_bytes() + write_test_clip(tmp_path / "a.mp4").read_bytes())
    assert read_image(photo)[0].size == (128, 96)
    with pytest.raises(MediaError) as error:
        Media(photo)
    assert error.value.code is ReasonCode.EXPECTED_CLIP
    with pytest.raises(MediaError) as error:
        read_image(write_test_clip(tmp_path / "b.jpg", waveforms=(), container="mjpeg", **MJPEG))
    assert error.value.code is ReasonCode.EXPECTED_IMAGE


def test_headerless_gsm(tmp_path):
    (tmp_path / "a.gsm").write_bytes(b"".join(b"\xd8" + np.random.default_rng(seed).bytes(32) for seed in range(100)))
    assert list(Media(tmp_path / "a.gsm").read_audio())[-1].end == pytest.approx(2, abs=0.01)


def test_non_utf8_metadata(tmp_path):
    path = write_test_clip(
        tmp_path / "a.mp4", configure_stream=lambda stream: stream.metadata.update(handler_name="cafe-cafe")
    )
    assert b"cafe-cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe-cafe", b"caf\xe9-caf\xff"))
    assert len(list(Media(path).frames())) == 75


def test_amr(tmp_path):
    packets = (b"\x3c" + np.random.default_rng(seed).bytes(31) for seed in range(100))  # 20 ms each
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + b"".join(packets))
    assert list(Media(tmp_path / "a.amr").read_audio())[-1].end == pytest.approx(2, abs=0.01)


def test_longer_muted_track_is_skipped_without_note(tmp_path):
    media = Media(write_test_clip(tmp_path / "a.mkv", waveforms=[np.zeros(96_000), NOISE]))
    assert find_audio_start(media) == pytest.approx(media.video_start, abs=0.025)
    assert media.notes == []


@pytest.mark.parametrize(("name", "images"), [("a.mp4", None), ("a.mkv", None), ("a.m4a", ())])
def test_truncated_file_is_noted(tmp_path, name, images):
    path = write_test_clip(
        tmp_path / name, images, muxer=None if name == "a.mkv" else {"movflags": "frag_keyframe+global_sidx"}
    )
    os.truncate(path, path.stat().st_size // 2)
    media = Media(path)
    assert "cut short" in media.notes[0] and 0.5 < media.duration < 2.5


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    ("codec", "intact_fraction"),
    [(X264_B, 0), (X264_B, 0.3), (X265, 0), ({"video": "mpeg4"}, 0), ({"video": "mpeg4"}, 0.3)],
)
def test_frames_predicted_from_damage_are_dropped(tmp_path, codec, intact_fraction, threads):
    path = write_test_clip(tmp_path / "a.mp4", waveforms=(), **codec)
    intact = {frame.time: frame.rgb() for frame in Media(path).frames()}
    with av.open(path) as source:
        packet = [packet for packet in source.demux() if packet.is_keyframe][1]
    with path.open("r+b") as file:
        file.seek(packet.pos + int(intact_fraction * packet.size))
        file.write(bytes(packet.size - int(intact_fraction * packet.size)))
    media = Media(path)
    frames = list(media.frames(threads=threads))
    assert all(np.array_equal(frame.rgb(), intact[frame.time]) for frame in frames)
    assert len(frames) >= 40 and frames[-1].time == max(intact) and "damaged" in media.notes[0]


@pytest.mark.parametrize("name", ["100%d.mp4", "concat:a.mp4", "-i.mp4", "pipe:0", "a b – видео.MP4", "video.png"])
def test_file_name_is_not_parsed_as_protocol_or_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = write_test_clip(tmp_path / "source.mp4", map(make_indexed_frame, range(3)), ()).rename(name)
    assert [read_frame_index(frame) for frame in Media(path).frames()] == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile {}\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{}</BaseURL></MPD>',
    ],
    ids=["hls", "concat", "dash"],
)
def test_playlist_is_rejected_without_opening_targets(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    write_test_clip(tmp_path / "other.ts", map(make_indexed_frame, range(3)), ())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in ("other.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"):
            (tmp_path / name).write_text(text.format(target))
            with pytest.raises(MediaError, match="playlist or script"):
                Media(tmp_path / name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_mov_external_reference_is_not_followed(tmp_path):
    data = bytearray(write_test_clip(tmp_path / "other.mov", map(make_indexed_frame, range(3)), ()).read_bytes())
    target = b"/x/other.mov"
    record = bytearray(150)
    record[50:60] = b"\x09other.mov"
    record[130:134] = struct.pack(">hh", 1, 1)  # in the same directory
    record += struct.pack(">hh", 2, len(target)) + target + struct.pack(">hh", -1, 0)
    entry = data.rindex(b"dref") + 12
    for atom in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        offset = data.rindex(atom) - 4
        struct.pack_into(">I", data, offset, struct.unpack_from(">I", data, offset)[0] + len(record))
    data[entry : entry + 12] = struct.pack(">I4sI", 12 + len(record), b"alis", 0) + record
    path = tmp_path / "a.mov"
    path.write_bytes(data)
    with av.open(path, container_options={"enable_drefs": "1"}) as permissive_reader:
        assert len(list(permissive_reader.decode())) == 3
    with pytest.raises(MediaError, match="no video or audio"):
        Media(path)


def test_non_media_file_is_rejected_with_cause(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "web page").write_text("<html>404</html>")
    (tmp_path / "never finalized").write_bytes(write_test_clip(tmp_path / "a.mp4").read_bytes()[:5000])
    (tmp_path / "supported format").write_text("Dear all,\n" * 50)
    av.VideoFrame.from_ndarray(make_indexed_frame(0)).to_image().save(tmp_path / "still image", "png")
    for cause in ("empty", "web page", "never finalized", "supported format", "still image", "no such file"):
        with pytest.raises(MediaError, match=cause):
            Media(tmp_path / cause)
    os.mkfifo(tmp_path / "pipe.mp4")
    for path in (tmp_path / "pipe.mp4", tmp_path):
        with pytest.raises(MediaError, match="not a regular file"):
            Media(path)


def test_limits_are_enforced_before_decoding(tmp_path, monkeypatch):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F25:1 C420\nFRAME\n")
    with pytest.raises(MediaError, match="8192×8192"):
        Media(tmp_path / "a.y4m")
    for muxer in ({}, {"live": "1"}):  # with and without a stated duration
        with pytest.raises(MediaError, match="12 hours"):
            Media(
                write_test_clip(tmp_path / "a.mkv", [make_indexed_frame(0)] * 2, (), times=[0, 13 * 3600], muxer=muxer)
            )
    monkeypatch.setattr(container, "MAX_BYTES", 1000)
    with pytest.raises(MediaError, match="larger than the limit"):
        Media(write_test_clip(tmp_path / "a.mp4"))

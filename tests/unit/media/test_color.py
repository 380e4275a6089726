"""Every matrix, primaries and transfer tag. Code values come from zimg, or from the standards' forward equations."""

import av
import numpy as np
import pytest

from avdetect.media.frame import Frame
from avdetect.media.reader import Media
from helpers.clips import SKIN_COLOR, make_indexed_frame, write_test_clip

SIGNAL = np.array(SKIN_COLOR) / 255
LIGHT = SIGNAL**2.4
BT2020_LIGHT = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]) @ LIGHT
V_GAMUT_TO_709 = [[1.806576, -0.695697, -0.110879], [-0.17009, 1.305955, -0.135865], [-0.025206, -0.154468, 1.179674]]


def quantize_ycbcr(luma, blue_difference, red_difference):
    return np.round([64 + 876 * luma, 512 + 896 * blue_difference, 512 + 896 * red_difference])


def encode_bt709(signal):
    luma = signal @ (0.2126, 0.7152, 0.0722)
    return quantize_ycbcr(luma, (signal[2] - luma) / 1.8556, (signal[0] - luma) / 1.5748)


def encode_constant_luminance(signal):
    luminance = ((signal + 0.099) / 1.099) ** (1 / 0.45) @ (0.2627, 0.678, 0.0593)
    luma = 1.099 * luminance**0.45 - 0.099
    return quantize_ycbcr(luma, (signal[2] - luma) / 1.9404, (signal[0] - luma) / 0.9936)


def encode_smpte2085(signal):
    red, green, blue = signal
    return quantize_ycbcr(green, (0.986566 * blue - green) / 2, (red - 0.991902 * green) / 2)


def encode_ipt_c2(light):
    lms = np.array([[1747, 2169, 180], [673, 3029, 394], [50, 207, 3839]]) @ light / 4096
    power = (lms * 203 / 10_000) ** 0.1593017578125
    signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    return quantize_ycbcr(*np.array([[1638, 1638, 820], [18248, -19870, 1622], [3300, 1463, -4763]]) @ signal / 4096)


def encode_reversible_ycgco(rgb_bits):
    red, green, blue = np.round((16 + 219 * SIGNAL) * 2 ** (rgb_bits - 8)).astype(int)
    orange_difference = red - blue
    base = blue + (orange_difference >> 1)
    return base + (green - base >> 1), green - base + 512, orange_difference + 512


def encode_v_log(light):
    return encode_bt709(0.241514 * np.log10(np.linalg.solve(V_GAMUT_TO_709, light) + 0.00873) + 0.598206)


# SKIN as 10-bit limited-range codes, by (matrix, primaries, transfer).
SKIN_CODES = {
    (1, 1, 1): (527, 427, 657),
    (4, 1, 1): (547, 412, 661),
    (7, 1, 1): (526, 427, 658),
    (9, 1, 1): (542, 420, 657),
    **{(matrix, 2, 2): (547, 412, 661) for matrix in (2, 3, 5, 6, 200)},
    (8, 1, 1): (519, 469, 701),
    (10, 2, 2): encode_constant_luminance(SIGNAL),
    (10, 9, 14): encode_constant_luminance(BT2020_LIGHT ** (1 / 2.4)),
    (11, 1, 1): encode_smpte2085(SIGNAL),
    (12, 12, 1): (533, 435, 632),
    (13, 9, 14): encode_constant_luminance(BT2020_LIGHT ** (1 / 2.4)),
    (14, 9, 16): (449, 453, 608),
    (15, 9, 16): encode_ipt_c2(BT2020_LIGHT),
    (16, 1, 1): encode_reversible_ycgco(8),
    (17, 1, 1): encode_reversible_ycgco(9),
    (1, 4, 1): (522, 440, 614),
    (1, 8, 1): (526, 438, 623),
    (1, 9, 1): (530, 438, 601),
    (1, 10, 1): (554, 427, 549),
    (1, 11, 1): (533, 435, 636),
    (1, 12, 1): (530, 437, 631),
    (1, 1, 8): (276, 435, 692),
    (1, 1, 9): (636, 418, 637),
    (1, 1, 10): (697, 436, 612),
    (1, 1, 17): encode_bt709((LIGHT * 48 / 52.37) ** (1 / 2.6)),
    (9, 9, 16): (442, 476, 547),
    (1, 12, 16): (437, 478, 558),
    (1, 256, 256): encode_v_log(LIGHT),
}


def build_frame(codes, tags, pixel_format="yuv420p10le", color_range=1):
    frame = av.VideoFrame(64, 48, pixel_format)
    dtype = "<u2" if pixel_format.endswith("le") else "u1"
    for plane, code in zip(frame.planes, codes, strict=False):
        np.frombuffer(plane, dtype)[:] = code
    frame.colorspace, frame.color_primaries, frame.color_trc = tags
    frame.color_range = color_range
    return Frame(0, frame)


@pytest.mark.parametrize("tags", SKIN_CODES, ids=str)
def test_tagged_codes_decode_to_the_same_color(tags):
    frame = build_frame(SKIN_CODES[tags], tags)
    assert frame.rgb()[20, 20].tolist() == pytest.approx(SKIN_COLOR, abs=3)
    assert frame.crop_region(10, 10, 30, 30, (8, 8))[4, 4].tolist() == pytest.approx(SKIN_COLOR, abs=3)


def test_full_range_ycgco():
    frame = build_frame((532, 462, 733), (8, 1, 1), color_range=2)
    assert frame.rgb()[20, 20].tolist() == pytest.approx(SKIN_COLOR, abs=2)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj422p", "gray", "gbrp"])
def test_gray_stays_neutral_under_every_tag(pixel_format):
    all_tags = [(matrix, 2, 2) for matrix in range(20) if matrix not in (16, 17)]
    all_tags += [(1, primaries, 2) for primaries in (*range(24), 256)]
    all_tags += [(1, 2, transfer) for transfer in (*range(20), 256)]
    for tags in all_tags:
        frame = build_frame((128, 128, 128), tags, pixel_format)
        for pixel in (frame.rgb()[20, 20], frame.force_bt601().rgb()[20, 20]):
            assert np.ptp(pixel) <= 4 and 60 < pixel[0] < 220, tags


@pytest.mark.parametrize("interlacing", ["-ildct", "+ildct"])
@pytest.mark.parametrize("tags", [(8, 1, 1), (10, 2, 2)], ids=str)
def test_h264_with_uncommon_matrix(tmp_path, tags, interlacing):
    def set_matrix(stream):
        stream.codec_context.colorspace = tags[0]

    image = av.VideoFrame.from_ndarray(make_indexed_frame(0)).reformat(format="yuv420p")
    for plane, code in zip(image.planes, SKIN_CODES[tags], strict=True):
        np.frombuffer(plane, "u1")[:] = round(code / 4)
    path = write_test_clip(
        tmp_path / "a.mp4", [image] * 2, (), options={"flags": interlacing}, configure_stream=set_matrix
    )
    pixels = [frame.rgb()[40, 40].tolist() for frame in Media(path).frames()]
    assert pixels == [pytest.approx(SKIN_COLOR, abs=3)] * 2

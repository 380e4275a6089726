"""Conversion of any color encoding of ITU-T H.273 to the 8-bit BT.709 RGB that an SDR display shows.

libswscale applies the common matrices. The other matrices, wide gamuts and transfers other than a display gamma are
decoded here. A reserved or unknown tag is treated as a missing one.
"""

import threading
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

# Values of FFmpeg's AVColorSpace, which PyAV does not name.
BT601 = 5
BT2020_CL = 10
SMPTE2085 = 11
DERIVED_NCL = 12
DERIVED_CL = 13
ICTCP = 14
IPT_C2 = 15
YCGCO_EXTRA_BITS = {8: 0, 16: 2, 17: 1}  # YCgCo, YCgCo-Re and YCgCo-Ro: bits by which the planes exceed their RGB
SWSCALE_MATRICES = frozenset({0, 1, 2, 4, 5, 6, 7, 9})
OTHER_MATRICES = frozenset({BT2020_CL, SMPTE2085, DERIVED_NCL, DERIVED_CL, ICTCP, IPT_C2, *YCGCO_EXTRA_BITS})

HDR_TRANSFERS = frozenset({ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67})
NON_GAMMA_TRANSFERS = HDR_TRANSFERS | {
    ColorTrc.LINEAR,
    ColorTrc.LOG,
    ColorTrc.LOG_SQRT,
    ColorTrc.SMPTE428,
    ColorTrc.V_LOG,
}
DISPLAY_GAMMA = 2.4  # BT.1886
REFERENCE_WHITE = 203.0  # cd/m², as in BT.2408
KNEE = 0.8  # the fraction of reference white above which highlights are compressed
MAX_CODE = 65535

D65 = (0.3127, 0.329)
ILLUMINANT_C = (0.310, 0.316)
BT709_CHROMATICITIES = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06), D65)
# The x and y of red, green, blue and white. The SD gamuts (BT.601, EBU 3213) are near BT.709 and are not converted.
WIDE_GAMUTS: dict[int, tuple[tuple[float, float], ...]] = {
    ColorPrimaries.BT470M: ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08), ILLUMINANT_C),
    ColorPrimaries.FILM: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), ILLUMINANT_C),
    ColorPrimaries.BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046), D65),
    ColorPrimaries.SMPTE428: ((1, 0), (0, 1), (0, 0), (1 / 3, 1 / 3)),
    ColorPrimaries.SMPTE431: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06), (0.314, 0.351)),
    ColorPrimaries.SMPTE432: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06), D65),
    ColorPrimaries.V_GAMUT: ((0.73, 0.28), (0.165, 0.84), (0.1, -0.03), D65),
}
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
BT2020_LUMA = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
BT2020_TO_709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], "f4")

RGB_TO_SMPTE2085 = np.array([[0, 1, 0], [0, -0.5, 0.986566 / 2], [0.5, -0.991902 / 2, 0]])
RGB_TO_LMS = {
    ICTCP: np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096,
    IPT_C2: np.array([[1747, 2169, 180], [673, 3029, 394], [50, 207, 3839]]) / 4096,
}
LMS_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
LMS_TO_HLG_ICTCP = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096
LMS_TO_IPT = np.array([[1638, 1638, 820], [18248, -19870, 1622], [3300, 1463, -4763]]) / 4096

_local = threading.local()


@dataclass(frozen=True)
class ColorEncoding:
    """A frame's matrix, primaries and transfer tags."""

    matrix: int
    primaries: int
    transfer: int

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self:
        has_chroma = len(frame.format.components) >= 3 and not frame.format.is_rgb
        if frame.format.name.startswith("xyz"):  # libswscale converts this pixel format to display RGB
            return cls(BT601, ColorPrimaries.BT709, ColorTrc.BT709)
        is_known = frame.colorspace in SWSCALE_MATRICES or (has_chroma and frame.colorspace in OTHER_MATRICES)
        primaries = frame.color_primaries
        if frame.color_trc in HDR_TRANSFERS and primaries not in (*WIDE_GAMUTS, ColorPrimaries.BT709):
            primaries = ColorPrimaries.BT2020
        return cls(frame.colorspace if is_known else BT601, primaries, frame.color_trc)

    def force_bt601(self) -> Self:
        """Return the encoding of a decoder that ignores the tags. HDR and the rare matrices keep theirs."""
        if self.transfer in HDR_TRANSFERS or self.matrix in OTHER_MATRICES:
            return self
        return replace(self, matrix=BT601, primaries=ColorPrimaries.BT709, transfer=ColorTrc.BT709)

    @property
    def is_display_ready(self) -> bool:
        """Whether the matrix alone gives the RGB to display."""
        return self.primaries not in WIDE_GAMUTS and self.transfer not in NON_GAMMA_TRANSFERS


def decode_matrix(frame: av.VideoFrame, encoding: ColorEncoding) -> np.ndarray:
    """Return non-linear RGB: uint8 if `encoding.is_display_ready`, else uint16 for `convert_to_display`."""
    if not hasattr(_local, "reformatter"):
        _local.reformatter = VideoReformatter()
    reformat = _local.reformatter.reformat
    if encoding.matrix in SWSCALE_MATRICES:
        pixel_format = "rgb24" if encoding.is_display_ready else "rgb48le"
        override = None if encoding.matrix == frame.colorspace else "ITU601"
        return reformat(frame, format=pixel_format, src_colorspace=override, threads=1).to_ndarray()
    # With the same matrix on both sides, libswscale only resamples the chroma and widens the samples.
    planar = reformat(frame, format="yuv444p16le", src_colorspace="ITU601", dst_colorspace="ITU601", threads=1)
    planes = [np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] for plane in planar.planes]
    signal = _decode_planes(np.dstack(planes).astype(np.float32), encoding, frame.color_range == ColorRange.JPEG)
    return _quantize_signal(signal, np.uint8 if encoding.is_display_ready else np.uint16)


def convert_to_display(rgb: np.ndarray, encoding: ColorEncoding) -> np.ndarray:
    """Convert the output of `decode_matrix`, resized or not, to uint8 RGB."""
    if encoding.is_display_ready:
        return rgb
    is_gamma = encoding.transfer not in NON_GAMMA_TRANSFERS
    light = _build_light_table(None if is_gamma else encoding.transfer)[rgb]
    if encoding.transfer == ColorTrc.ARIB_STD_B67:
        light *= 1000 * cv2.transform(light, BT2020_LUMA)[..., None] ** 0.2
    white = REFERENCE_WHITE if encoding.transfer in HDR_TRANSFERS else 1
    light = np.maximum(cv2.transform(light, _build_gamut_matrix(encoding.primaries) / white), 0)
    if encoding.transfer in (*HDR_TRANSFERS, ColorTrc.V_LOG):
        light = np.minimum(light, KNEE) + (1 - KNEE) * np.tanh(np.maximum(light - KNEE, 0) / (1 - KNEE))
    return _quantize_signal(light ** (1 / DISPLAY_GAMMA), np.uint8)


def _quantize_signal(signal: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    return (np.iinfo(dtype).max * signal.clip(0, 1) + 0.5).astype(dtype)


@cache
def _build_light_table(transfer: int | None) -> np.ndarray:
    """Return the linear light of each 16-bit code: in cd/m² for PQ, else relative. None selects the display gamma."""
    signal = np.linspace(0, 1, MAX_CODE + 1)
    match transfer:
        case None:
            light = signal**DISPLAY_GAMMA
        case ColorTrc.SMPTE2084:
            root = signal ** (1 / 78.84375)
            ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
            light = 10_000 * ratio ** (1 / 0.1593017578125)
        case ColorTrc.ARIB_STD_B67:
            upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
            light = np.where(signal <= 0.5, signal**2 / 3, upper)
        case ColorTrc.LINEAR:
            light = signal
        case ColorTrc.LOG:
            light = np.where(signal > 0, 10 ** (2 * (signal - 1)), 0)
        case ColorTrc.LOG_SQRT:
            light = np.where(signal > 0, 10 ** (2.5 * (signal - 1)), 0)
        case ColorTrc.SMPTE428:
            light = 52.37 / 48 * signal**2.6
        case ColorTrc.V_LOG:
            upper = 10 ** ((signal - 0.598206) / 0.241514) - 0.00873
            light = np.where(signal < 0.181, (signal - 0.125) / 5.6, upper)
        case _:  # the camera curve of BT.709 and BT.2020
            light = np.where(signal < 0.08124, signal / 4.5, ((signal + 0.0993) / 1.0993) ** (1 / 0.45))
    return light.astype(np.float32)


def _build_xyz_matrix(primaries: int) -> np.ndarray:
    """Return the matrix from linear RGB to CIE XYZ. Its middle row holds the luma coefficients."""
    x, y = np.array(WIDE_GAMUTS.get(primaries, BT709_CHROMATICITIES)).T
    xyz = np.stack([x, y, 1 - x - y])
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / y[3])


@cache
def _build_gamut_matrix(primaries: int) -> np.ndarray:
    """Return the matrix from linear RGB with `primaries` to linear BT.709, with white adapted to D65."""
    if primaries == ColorPrimaries.BT2020:
        return BT2020_TO_709
    source = BRADFORD @ _build_xyz_matrix(primaries)
    target = BRADFORD @ _build_xyz_matrix(ColorPrimaries.BT709)
    adaptation = np.diag(target.sum(axis=1) / source.sum(axis=1))
    return np.linalg.solve(target, adaptation @ source).astype(np.float32)


def _linearize_signal(signal: np.ndarray, transfer: int) -> np.ndarray:
    return _build_light_table(transfer)[_quantize_signal(signal, np.uint16)]


def _encode_light(light: np.ndarray, transfer: int) -> np.ndarray:
    return np.searchsorted(_build_light_table(transfer), light.astype(np.float32)) / np.float32(MAX_CODE)


def _decode_planes(codes: np.ndarray, encoding: ColorEncoding, is_full_range: bool) -> np.ndarray:
    """Convert 16-bit `codes` of shape [height, width, 3], in one of OTHER_MATRICES, to non-linear RGB within 0..1."""
    black = 0 if is_full_range else 16 * 256
    luma_range = MAX_CODE if is_full_range else 219 * 256
    chroma_range = MAX_CODE if is_full_range else 224 * 256
    codes[..., 1:] -= 128 * 256
    if (extra_bits := YCGCO_EXTRA_BITS.get(encoding.matrix)) is not None:
        gain = 0.5 if extra_bits else 1  # the reversible forms store twice the chroma
        to_rgb = np.array([[1, -gain, gain], [1, gain, 0], [1, -gain, -gain]])
        return (cv2.transform(codes, to_rgb * 2**extra_bits) - black) / luma_range

    signal = (codes - np.array([black, 0, 0], "f4")) / np.array([luma_range, chroma_range, chroma_range], "f4")
    if encoding.matrix == SMPTE2085:
        return cv2.transform(signal, np.linalg.inv(RGB_TO_SMPTE2085))
    if encoding.matrix in RGB_TO_LMS:
        ictcp = LMS_TO_HLG_ICTCP if encoding.transfer == ColorTrc.ARIB_STD_B67 else LMS_TO_ICTCP
        lms = cv2.transform(signal, np.linalg.inv(ictcp if encoding.matrix == ICTCP else LMS_TO_IPT))
        light = cv2.transform(_linearize_signal(lms, encoding.transfer), np.linalg.inv(RGB_TO_LMS[encoding.matrix]))
        return _encode_light(light, encoding.transfer)

    weights = BT2020_LUMA[0] if encoding.matrix == BT2020_CL else _build_xyz_matrix(encoding.primaries)[1]
    if encoding.matrix == DERIVED_NCL:
        blue_difference = (np.array([0, 0, 1]) - weights) / (2 - 2 * weights[2])
        red_difference = (np.array([1, 0, 0]) - weights) / (2 - 2 * weights[0])
        return cv2.transform(signal, np.linalg.inv([weights, blue_difference, red_difference]))
    return _decode_constant_luminance(signal, weights, encoding.transfer)


def _decode_constant_luminance(signal: np.ndarray, weights: np.ndarray, transfer: int) -> np.ndarray:
    """Invert BT.2020's Yc'Cbc'Crc', whose luma is a sum of linear RGB with `weights`."""
    peak = _build_light_table(transfer)[-1]
    luma = signal[..., 0]

    def restore_channel(difference: np.ndarray, weight: float) -> np.ndarray:
        negative_limit, channel_luma = _encode_light(peak * np.array([1 - weight, weight]), transfer)
        return luma + 2 * difference * np.where(difference <= 0, negative_limit, 1 - channel_luma)

    red = restore_channel(signal[..., 2], weights[0])
    blue = restore_channel(signal[..., 1], weights[2])
    green_light = _linearize_signal(np.dstack([luma, red, blue]), transfer) @ (1, -weights[0], -weights[2])
    return np.dstack([red, _encode_light(green_light / weights[1], transfer), blue])

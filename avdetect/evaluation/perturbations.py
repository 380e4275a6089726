"""The named conditions under which a clip or an image can be degraded."""

from collections.abc import Iterable
from dataclasses import dataclass

from avdetect.utils.errors import AvdetectError

VIDEO = ("video",)
AUDIO = ("audio",)
IMAGE = ("image",)


@dataclass(frozen=True)
class Condition:
    """The parameters of a degraded copy. The defaults only re-encode it at a high quality."""

    streams: tuple[str, ...]  # the affected streams; a model that reads none of them is not tested
    family: str = ""  # common to the conditions that differ only in `level`
    level: float = 0
    scale: float = 1
    short_side: int | None = None  # in pixels; larger frames are downscaled to it
    blur: float = 0  # standard deviation in pixels
    noise: float = 0  # standard deviation in 8-bit levels
    fps: float | None = None
    crf: int = 18
    jpeg: int | None = None  # quality; images are otherwise saved as PNG
    snr: float | None = None  # of added white noise, in dB
    audio_codec: str = "aac"
    audio_bit_rate: int = 64_000
    lag: float = 0  # seconds by which the audio is delayed
    seconds: float = 0  # a shorter clip is looped to this duration

    def affects_streams(self, streams: Iterable[str]) -> bool:
        return not set(self.streams).isdisjoint(streams)


FAMILY_AXIS_LABELS = {
    "h264": "H.264 CRF",
    "jpeg": "JPEG quality",
    "downscale": "size (%)",
    "blur": "blur (std in pixels)",
    "noise": "image noise (std in 8-bit levels)",
    "audio-noise": "audio signal to noise (dB)",
    "aac": "AAC (kbit/s)",
    "mp3": "MP3 (kbit/s)",
    "opus": "Opus (kbit/s)",
    "lag": "audio lag (ms)",
}
_GRADED_CONDITIONS = [
    *(Condition(VIDEO, "h264", crf, crf=crf) for crf in (23, 30, 37, 44)),
    *(Condition(IMAGE, "jpeg", quality, jpeg=quality) for quality in (90, 70, 50, 30)),
    *(Condition(VIDEO + IMAGE, "downscale", percent, scale=percent / 100) for percent in (75, 50, 25)),
    *(Condition(VIDEO + IMAGE, "blur", std, blur=std) for std in (1, 2, 4)),
    *(Condition(VIDEO + IMAGE, "noise", std, noise=std) for std in (5, 10, 20)),
    *(Condition(AUDIO, "audio-noise", snr, snr=snr) for snr in (30, 20, 10)),
    *(Condition(AUDIO, "aac", kbps, audio_bit_rate=1000 * kbps) for kbps in (32, 16)),
    *(Condition(AUDIO, "mp3", kbps, audio_codec="libmp3lame", audio_bit_rate=1000 * kbps) for kbps in (32, 16)),
    *(Condition(AUDIO, "opus", kbps, audio_codec="libopus", audio_bit_rate=1000 * kbps) for kbps in (24, 12)),
    *(Condition(AUDIO, "lag", lag, lag=lag / 1000) for lag in (100, 200, 400)),
]
CONDITIONS = {
    "copy": Condition(VIDEO + AUDIO),
    "alike": Condition(VIDEO + AUDIO + IMAGE, short_side=480, fps=25, crf=23, jpeg=90, audio_bit_rate=48_000),
    "messenger": Condition(VIDEO + AUDIO, short_side=480, crf=30, audio_bit_rate=24_000),
    "call": Condition(VIDEO + AUDIO, short_side=480, crf=30, audio_codec="libopus", audio_bit_rate=24_000),
    "looped": Condition(VIDEO + AUDIO, seconds=60),
    **{f"{condition.family}-{condition.level}": condition for condition in _GRADED_CONDITIONS},
}
CONDITION_SETS = {
    "all": list(CONDITIONS),
    "everyday": ["messenger", "opus-24", "lag-200", "looped"],
    **{
        family: [name for name, condition in CONDITIONS.items() if condition.family == family]
        for family in FAMILY_AXIS_LABELS
    },
}


def parse_conditions(names: str | Iterable[str]) -> dict[str, Condition]:
    """Return the conditions that `names` selects, by condition, family or set. A string is split at commas."""
    if isinstance(names, str):
        names = names.split(",")
    selected_names = []
    for raw_name in names:
        name = raw_name.strip().lower()
        if name in CONDITION_SETS:
            selected_names += CONDITION_SETS[name]
        elif name in CONDITIONS:
            selected_names.append(name)
        elif name:
            raise AvdetectError(f"unknown condition {name!r}; use {', '.join([*CONDITION_SETS, *CONDITIONS])}")
    return {name: CONDITIONS[name] for name in selected_names}

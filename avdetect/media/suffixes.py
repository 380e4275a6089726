"""File name suffixes, for finding media in directories. A file's content determines how it is decoded."""


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


VIDEO_SUFFIXES = _parse_suffixes(
    "mp4 m4v mov qt mkv webm avi divx flv f4v mpg mpeg mpe ts mts m2t m2ts tod vob vro wtv wmv asf ogv ogm "
    "3gp 3gpp 3g2 mxf dv dif gif rm rmvb nut ivf y4m lrv "
    # Raw streams, and the exports of surveillance recorders.
    "h263 263 h264 264 avc h265 265 hevc h266 266 vvc av1 obu vc1 m1v m2v mpv mjpeg mjpg dav ifv"
)
HEADERLESS_FORMATS = {  # FFmpeg's format name for each suffix of raw telephone audio
    ".gsm": "gsm",
    **dict.fromkeys(_parse_suffixes("ul ulaw mulaw mu pcmu"), "mulaw"),
    **dict.fromkeys(_parse_suffixes("al alaw pcma"), "alaw"),
}
AUDIO_SUFFIXES = _parse_suffixes(
    "wav w64 mp3 m4a aac flac wv ogg oga opus spx amr awb 3ga wma aif aiff caf au snd sph nist ac3 eac3 mka weba "
    "m4b m4r f4a mp2 mpa mpga adts aifc bwf rf64 ec3 dts ra"
).union(HEADERLESS_FORMATS)
IMAGE_SUFFIXES = _parse_suffixes("jpg jpeg jfif png webp")
MEDIA_SUFFIXES = VIDEO_SUFFIXES | AUDIO_SUFFIXES | IMAGE_SUFFIXES
SUFFIXES_BY_MEDIUM = {"clip": VIDEO_SUFFIXES | AUDIO_SUFFIXES, "image": IMAGE_SUFFIXES}

"""Unscored windows for content that does not decode. They have no face or voice ID."""

import numpy as np

from avdetect.media.reader import Media
from avdetect.reasons import ReasonCode
from avdetect.recipes.base import Window


def report_damaged_frames(media: Media, track: int, gap_times: list[float], interval: float) -> list[Window]:
    """Return a window over those `gap_times`, which have no decoded frame, with a packet within `interval` seconds."""
    if not gap_times:
        return []
    times = np.array(gap_times)
    damaged_times = times[media.has_frames(track, times, interval)].tolist()
    if not damaged_times:
        return []
    return [Window(damaged_times[0], damaged_times[-1] + interval, {}, weak=ReasonCode.VIDEO_DAMAGED)]


def report_unreadable_tracks(media: Media, include_audio: bool) -> list[Window]:
    """Return windows for the unreadable tracks and the damaged audio of `media`. Call it after decoding."""
    windows = [
        Window(0, media.duration, {}, weak=reason)
        for kind, reason in media.unreadable_tracks
        if include_audio or kind != "audio"
    ]
    for start, end in media.get_damaged_audio_spans():
        windows.append(Window(start, end, {}, weak=ReasonCode.AUDIO_DAMAGED))
    return windows

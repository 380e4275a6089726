"""SHIELD-V: a video-only detector of face swaps."""

"""The inference runtime that all detectors share: from a file or a live call to a result."""

"""Writing manifests for tests."""

from avdetect.data.manifest import write_manifest


def write_test_manifest(rows, directory):
    """Write `rows` to manifest.csv in `directory`, and return its path."""
    path = directory / "manifest.csv"
    write_manifest(rows, path)
    return path

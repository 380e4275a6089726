"""Locations of the repository and of the test data."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
REFERENCE_DIRECTORY = TESTS_DIRECTORY / "reference"
RELEASED_DIRECTORY = TESTS_DIRECTORY / "released"
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
# Real clips and dataset metadata, which are not redistributed. Tests that need them skip if the directory is absent.
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"

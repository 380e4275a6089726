"""Control characters in untrusted text are escaped, and ordinary file names are unchanged."""

import subprocess
import sys

import pandas as pd
import pytest

from avdetect.cli.display import format_result
from avdetect.evaluation.table_formats import Table
from avdetect.inference.results import Result
from avdetect.reporting.plots.style import format_label
from avdetect.utils.errors import AvdetectError

CONTROL_TEXT = "a\x1b[2J\x9b\x07\u202e\u2067\u2028b"
ORDINARY_NAMES = [
    "Screen Recording at 9.41.00\N{NARROW NO-BREAK SPACE}AM.mov",
    "\u0645\u06cc\N{ZERO WIDTH NON-JOINER}\u062e\u0648\u0627\u0647\u0645.mp4",
    "会议\N{IDEOGRAPHIC SPACE}录像\N{NO-BREAK SPACE}1.mp4",
    "👩\N{ZERO WIDTH JOINER}💻.mp4",
    'Bob\'s "final" cut.mp4',
]


def is_escaped(text):
    return text.replace("\n", "").isprintable() and "x1b" in text


def test_tables_labels_and_errors_are_escaped():
    table = Table("name", CONTROL_TEXT, pd.DataFrame({CONTROL_TEXT: [CONTROL_TEXT]}), CONTROL_TEXT)
    for text in (
        str(table),
        table.latex(),
        table.markdown(),
        format_label(CONTROL_TEXT),
        str(AvdetectError(CONTROL_TEXT)),
    ):
        assert is_escaped(text)


def test_undecodable_file_name_byte_is_escaped():
    assert str(AvdetectError("a\udc80.mp4")) == r"a\udc80.mp4"


@pytest.mark.parametrize("name", ORDINARY_NAMES)
def test_ordinary_file_name_is_unchanged(name):
    table = Table("name", name, pd.DataFrame({"path": [name]}))
    terminal_output = format_result(Result(name, "error", "the file is empty"))
    for text in (str(table), table.markdown(), format_label(name, 60), str(AvdetectError(name)), terminal_output):
        assert name in text


@pytest.mark.parametrize(
    "logging_setup", ["pass", "logging.basicConfig()", "import avdetect.cli; avdetect.cli.enable_console_logging()"]
)
def test_log_message_is_escaped_and_emitted_once(logging_setup):
    program = (
        f"import logging, avdetect; {logging_setup}; logging.getLogger('avdetect.data').warning('%s', {CONTROL_TEXT!r})"
    )
    [line] = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()
    assert is_escaped(line)

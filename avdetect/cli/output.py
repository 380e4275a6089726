"""Printing for the commands."""

import typer

from avdetect.utils.text import escape_multiline_text


def print_escaped(text: str, err: bool = False) -> None:
    """Print `text` with its control characters escaped, since it may contain untrusted names."""
    typer.echo(escape_multiline_text(text), err=err)

"""The Jinja environment of every HTML page. It escapes all values, so file names and credentials stay text."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from avdetect.reporting.evidence import images, subjects, timeline, wording
from avdetect.utils.text import escape_control_characters
from avdetect.version import VERSION

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
STYLESHEET_PATH = TEMPLATE_DIRECTORY / "report.css"


def _escape_control_characters(value: Any) -> Any:
    """Escape the control characters in a string `value`. HTML escaping does not, and they can reorder text."""
    return escape_control_characters(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
    autoescape=True,
    finalize=_escape_control_characters,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals.update(
    wording=wording,
    build_heatmap_url=images.build_heatmap_url,
    sort_by_suspicion=subjects.sort_by_suspicion,
    WIDTH=timeline.WIDTH,
    HEIGHT=timeline.HEIGHT,
    VERSION=VERSION,
)


def render_template(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(**values)

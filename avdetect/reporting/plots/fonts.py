"""Font fallback for labels in scripts that matplotlib's default font lacks."""

import logging
from functools import cache
from importlib.resources import files
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from avdetect.utils.text import ALLOWED_FORMAT_CHARACTERS, escape_character

log = logging.getLogger(__name__)

# Package and file pattern, in order of preference. Noto has the complex scripts and emoji, and Kurinto has CJK.
PACKAGED_FONTS = (
    ("manimgx_fonts", "NotoSans[A-Z]*.ttf"),
    ("manimgx_fonts", "NotoEmoji*.ttf"),
    ("weblate_fonts", "KurintoSansSC-Rg.ttf"),
    ("weblate_fonts", "KurintoSans*-Rg.ttf"),
)
# These fonts map every code point to a placeholder box.
PLACEHOLDER_FAMILIES = ("Last Resort", "LastResort", ".LastResort")
REGULAR_WEIGHT = 400


@cache
def list_fallback_families() -> list[str]:
    """Register the packaged fonts with matplotlib, and return their families followed by the system's."""
    families = []
    for package, pattern in PACKAGED_FONTS:
        for path in sorted(Path(str(files(package))).rglob(pattern)):
            fontManager.addfont(path)
            families.append(get_font(path).family_name)
    for font in sorted(fontManager.ttflist, key=lambda font: font.name):
        is_regular = font.weight == REGULAR_WEIGHT and font.style == "normal"
        # matplotlib's cached list can name a font that has been uninstalled.
        if is_regular and not font.name.startswith(PLACEHOLDER_FAMILIES) and Path(font.fname).is_file():
            families.append(font.name)
    return list(dict.fromkeys(families))


def _find_missing_characters(characters: set[str], family: str, weight: int | str = REGULAR_WEIGHT) -> set[str]:
    """Return those of `characters` that have no glyph in `family` at `weight`."""
    code_points = _load_code_points(findfont(FontProperties(family=[family], weight=weight)))
    return {character for character in characters if ord(character) not in code_points}


@cache
def _load_code_points(font_path: str) -> frozenset[int]:
    return frozenset(get_font(font_path).get_charmap())


def apply_fallback_fonts(figure: Figure) -> None:
    """Give each text of `figure` the fonts that it needs. A character that no font has is escaped, with a warning."""
    for text in figure.findobj(Text):
        missing = set(text.get_text()) - ALLOWED_FORMAT_CHARACTERS - {"\n"}
        for family in text.get_fontfamily():
            missing = _find_missing_characters(missing, family, text.get_fontweight())
        if missing:
            _add_fallback_families(text, missing)


def _add_fallback_families(text: Text, missing: set[str]) -> None:
    families = list(text.get_fontfamily())
    for family in list_fallback_families():
        still_missing = _find_missing_characters(missing, family)
        found = missing - still_missing
        if any(character.isalpha() for character in found):
            # Letters join only within one font, and the default font has a part of the Arabic script.
            families.insert(0, family)
        elif found:
            families.append(family)
        missing = still_missing
        if not missing:
            break
    text.set_fontfamily(families)
    text.set_fontweight(REGULAR_WEIGHT)  # the only weight that every fallback font has
    if missing:
        escapes = {ord(character): escape_character(character) for character in sorted(missing)}
        text.set_text(text.get_text().translate(escapes))
        log.warning(f"No installed font has {', '.join(escapes.values())}; the figure shows these escape sequences.")

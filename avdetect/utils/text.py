"""Escaping of untrusted text, such as file names and manifest values, for display."""

import logging
import unicodedata

# Control characters, format characters, surrogates, and line and paragraph separators.
ESCAPED_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
# Format characters that ordinary spelling uses. None of them overrides the direction of other letters.
# service/static/dom.js has the same set.
ALLOWED_FORMAT_CHARACTERS = frozenset(
    "\N{SOFT HYPHEN}"
    "\N{ARABIC LETTER MARK}"
    "\N{MONGOLIAN VOWEL SEPARATOR}"
    "\N{ZERO WIDTH SPACE}"
    "\N{ZERO WIDTH NON-JOINER}"
    "\N{ZERO WIDTH JOINER}"
    "\N{LEFT-TO-RIGHT MARK}"
    "\N{RIGHT-TO-LEFT MARK}"
    "\N{WORD JOINER}"
)


def escape_character(character: str) -> str:
    """Return the Python escape sequence of `character`, such as `\\x1b`."""
    return character.encode("unicode_escape").decode()


def is_control_character(character: str) -> bool:
    """Return whether `character` can control a terminal, or hide or reorder the text around it."""
    return unicodedata.category(character) in ESCAPED_CATEGORIES and character not in ALLOWED_FORMAT_CHARACTERS


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`. Letters, spaces and joiners of every script are unchanged."""
    if text.isprintable():
        return text
    return "".join(escape_character(character) if is_control_character(character) else character for character in text)


def escape_multiline_text(text: str) -> str:
    """Escape the control characters in `text`, except line feeds."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


class EscapingHandler(logging.Handler):
    """The package's first log handler, which escapes each message before any other handler emits it."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = escape_multiline_text(record.getMessage())
        record.args = None
        # logging uses lastResort only if it finds no handler, and it now finds this one.
        is_only_handler = logging.getLogger("avdetect").handlers == [self] and not logging.getLogger().handlers
        if is_only_handler and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)

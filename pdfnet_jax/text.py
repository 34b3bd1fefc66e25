"""Escaping and formatting of text for terminals, reports and spreadsheets."""

import re


def escape_unprintable(text: str) -> str:
    """Replace unprintable characters with backslash escapes.

    A file name may contain line breaks, terminal control codes, or bytes that are not UTF-8.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula (CSV injection)."""
    return re.sub(r"^(?=\s*[-=+@])", "'", text)


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or regular plural of `noun`, such as "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

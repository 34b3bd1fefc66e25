"""Table formatting for the terminal, Markdown, HTML and CSV. Cell text is always escaped."""

import csv
import html
import io
import itertools
import re
import textwrap
from collections.abc import Sequence

from pdfnet_jax.text import escape_formula, escape_unprintable

Table = Sequence[Sequence[object]]
"""The header row, then the data rows. The first cell of a row is its label."""

TERMINAL_WIDTH = 100


def format_table(table: Table) -> str:
    """Format as plain text, with left-aligned labels and right-aligned values."""
    rows = _format_cells(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        for label, *cells in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def format_wrapped_table(table: Table) -> str:
    """Format within `TERMINAL_WIDTH`. Long cells wrap, and extra columns form further blocks."""
    lines = [
        line
        for row in _format_cells(table)
        for line in itertools.zip_longest(
            *(textwrap.wrap(cell, TERMINAL_WIDTH // 2 - 1) for cell in row), fillvalue=""
        )
    ]
    labels, *columns = zip(*lines, strict=True)
    blocks = [[labels]]
    for column in columns:
        if sum(max(map(len, cells)) + 2 for cells in (*blocks[-1], column)) - 2 > TERMINAL_WIDTH:
            blocks.append([labels])
        blocks[-1].append(column)
    return "\n\n".join(
        format_table([line for line in zip(*block, strict=True) if any(line)]) for block in blocks
    )


def to_markdown(table: Table) -> str:
    """Format as a Markdown table."""
    header, *rows = (
        [re.sub(r"[\\`*_<>|&~$]|\](?=[(\[])", r"\\\g<0>", cell) for cell in row]
        for row in _format_cells(table)
    )
    separator = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def to_html(table: Table) -> str:
    """Format as an HTML table element."""
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(table)], _format_cells(table), strict=False)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def to_csv(table: Table) -> str:
    """Format as CSV, with numbers at full precision and spreadsheet formulas escaped."""
    csv.writer(buffer := io.StringIO()).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in table
    )
    return buffer.getvalue()


def _format_cells(table: Table) -> list[list[str]]:
    def format_cell(value: object) -> str:
        if value is None:
            return ""
        return f"{value:.4f}" if isinstance(value, float) else escape_unprintable(str(value))

    return [[format_cell(value) for value in row] for row in table]

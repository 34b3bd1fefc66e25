"""The tables in LaTeX. They require the booktabs package."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping

from pdfnet_jax.evaluation.datasets import Dataset
from pdfnet_jax.reporting.columns import COLUMNS, ColumnFormat
from pdfnet_jax.reporting.comparison import Cell, Comparison, RowLabel
from pdfnet_jax.reporting.result_files import format_provenance
from pdfnet_jax.reporting.tables import format_subset_name
from pdfnet_jax.text import escape_unprintable

_GREEK_NAMES = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
    sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega
""".split()
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would parse as arguments of the line break.
    "*": "{*}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{SUPERSCRIPT TWO}": "$^2$",
    "\N{EN DASH}": "--",
    **{
        letter: f"$\\{name}$"
        for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK_NAMES, strict=True)
    },
}
# Every LaTeX font has these non-ASCII letters.
_SUPPORTED_LETTERS = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßćčěłńřśšźżžğşőű"
# Scales a wider table down to \linewidth, if the document has loaded graphicx.
_RESIZEBOX_START = (
    r"{\providecommand{\resizebox}[3]{#3}\noindent"
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
)


def to_latex(comparison: Comparison) -> str:
    """Format the main table, and below it a table by attribute for each data set that has any.

    A row is a method. A column's best value is bold, and its second best is underlined.
    """
    comments = [
        f"% {format_provenance('latex')}",
        f"% {comparison.protocol}",
        r"% Needs \usepackage{booktabs}. The best is bold, and the second best is underlined.",
    ]
    tabulars = [_format_main_table(comparison)]
    tabulars += [_format_attribute_table(comparison, d) for d in comparison.datasets if d.subsets]
    return "\n".join([*comments, "\\par\\medskip\n".join(tabulars)])


def _format_main_table(comparison: Comparison) -> str:
    columns, labels = list(comparison.iterate_columns()), comparison.row_labels
    texts = [_format_column(column.cells, COLUMNS[column.metric_name]) for column in columns]
    lines = [
        *(_format_dataset_headers(comparison) if len(comparison.datasets) > 1 else []),
        _format_row("Method", (_format_header(COLUMNS[column.metric_name]) for column in columns)),
    ]
    for is_published, group in itertools.groupby(labels, lambda label: label.is_published):
        lines.append(r"\midrule")
        for label in group:
            name = _escape_text(label.method) + (r"$^\dagger$" if is_published else "")
            lines.append(_format_row(name, (column.get(label, "--") for column in texts)))
    lines.append(r"\bottomrule")
    if labels[-1].is_published:
        footnote = r"\footnotesize $^\dagger$As published."
        lines.append(rf"\multicolumn{{{len(columns) + 1}}}{{l}}{{{footnote}}} \\")
    return _format_tabular("l" + "c" * len(columns), lines)


def _format_attribute_table(comparison: Comparison, dataset: Dataset) -> str:
    """Format one column per attribute, and one block of rows per metric."""
    names = (_escape_text(format_subset_name(subset)) for subset in dataset.subsets)
    lines = [_format_row(_escape_text(comparison.get_prefix(dataset).strip()), ["Method", *names])]
    for key in comparison.metric_names:
        subsets = comparison.select_subsets(dataset, [key])
        texts = [_format_column(column.cells, COLUMNS[key]) for column in subsets.iterate_columns()]
        lines.append(r"\midrule")
        for index, label in enumerate(subsets.row_labels):
            cells = [_escape_text(label.method), *(column[label] for column in texts)]
            lines.append(_format_row("" if index else _format_header(COLUMNS[key]), cells))
    return _format_tabular("ll" + "c" * len(dataset.subsets), [*lines, r"\bottomrule"])


def _format_tabular(alignments: str, lines: Iterable[str]) -> str:
    start = [_RESIZEBOX_START, rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    return "\n".join([*start, *lines, "\\end{tabular}}}\n"])


def _escape_text(text: str) -> str:
    """Escape `text` so that every LaTeX engine prints it literally, without ligatures."""
    normalized = unicodedata.normalize("NFC", escape_unprintable(text))
    parts = re.split(r"(?<=[-`'!?,])(?=[-`',])", normalized)
    return "{}".join("".join(map(_escape_character, part)) for part in parts)


def _escape_character(character: str) -> str:
    if character in _ESCAPES or character.isascii() or character.lower() in _SUPPORTED_LETTERS:
        return _ESCAPES.get(character, character)
    # XeTeX and LuaTeX accept any character. pdfTeX would fail, so it prints the code point.
    return rf"\ifdefined\Umathchar {character}\else{{}}U+{ord(character):04X}\fi{{}}"


def _format_dataset_headers(comparison: Comparison) -> list[str]:
    span, first_column = len(comparison.metric_names), 2 + len(comparison.complexity)
    headers = (
        rf"\multicolumn{{{span}}}{{c}}{{{_escape_text(dataset.name)}}}"
        for dataset in comparison.datasets
    )
    starts = range(first_column, first_column + span * len(comparison.datasets), span)
    return [
        _format_row("", [*[""] * len(comparison.complexity), *headers]),
        " ".join(rf"\cmidrule(lr){{{start}-{start + span - 1}}}" for start in starts),
    ]


def _format_header(column: ColumnFormat) -> str:
    return column.latex + (r"\,$\downarrow$" if column.is_lower_better else r"\,$\uparrow$")


def _format_column(cells: Mapping[RowLabel, Cell], column: ColumnFormat) -> dict[RowLabel, str]:
    """Rank by the rounded values, so that equal printed values get equal emphasis."""
    rounded = {label: f"{cell.value:.{column.decimals}f}" for label, cell in cells.items()}
    ranking = sorted(set(rounded.values()), key=float, reverse=not column.is_lower_better)
    commands = (r"\textbf", r"\underline") if len(rounded) > 1 else ()
    emphasis = dict(zip(ranking, commands, strict=False))

    def format_cell(text: str, deviation: float | None) -> str:
        if text in emphasis:
            text = f"{emphasis[text]}{{{text}}}"
        if deviation is not None:
            text += rf"{{\scriptsize$\pm${deviation:.{column.decimals}f}}}"
        return text

    return {label: format_cell(rounded[label], cell.deviation) for label, cell in cells.items()}


def _format_row(label: str, cells: Iterable[str]) -> str:
    return " & ".join([label, *cells]) + r" \\"

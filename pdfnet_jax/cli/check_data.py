"""Summarize a dataset, and list its invalid, suspicious and duplicate files."""

import statistics
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pdfnet_jax.cli.predict import parse_bands
from pdfnet_jax.reporting.formatting import format_table
from pdfnet_jax.text import escape_unprintable

if TYPE_CHECKING:
    from pdfnet_jax.data.checks import DatasetReport


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `pdfnet check-data`."""
    parser.add_argument(
        "data", type=Path, metavar="DIR", help="directory or zip archive of images and masks"
    )
    parser.add_argument(
        "--bands",
        type=parse_bands,
        default=(),
        metavar="R,G,B",
        help="1-based indices of the red, green and blue bands of rasters",
    )
    add_mask_arguments(parser)


def add_mask_arguments(parser: ArgumentParser) -> None:
    """Add --mask-objects and --mask-void."""
    for option, meaning in (("--mask-objects", "objects"), ("--mask-void", "ignored pixels")):
        parser.add_argument(
            option,
            type=_parse_mask_values,
            default=(),
            metavar="V,...",
            help=f"mask values or colors (0xRRGGBB) of {meaning}, if the masks are ambiguous",
        )


def run(arguments: Namespace) -> int:
    """Print the dataset report. Return 1 if it has errors, and otherwise 0."""
    from pdfnet_jax.data.checks import check_data  # Imports SciPy, which slows start-up.

    report = check_data(
        arguments.data,
        arguments.bands,
        object_values=arguments.mask_objects,
        ignore_values=arguments.mask_void,
    )
    print(format_table(_build_split_table(report)))
    for title, lines in (report.warnings | {"Errors": report.errors}).items():
        print(f"\n{title}: {len(lines)}", *map(escape_unprintable, lines), sep="\n  ")
    return 1 if report.errors else 0


def _parse_mask_values(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(value, 0) for value in text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"expected integers such as 1,255, got {text!r}") from None


def _build_split_table(report: "DatasetReport") -> list[list[object]]:
    rows: list[list[object]] = [["split", "images", "masks", "pairs", "sizes", "median foreground"]]
    for split in dict.fromkeys(summary.split for summary in report.pairs):
        summaries = [summary for summary in report.pairs if summary.split == split]
        sizes = [size for summary in summaries for size in summary.shape]
        median = statistics.median(summary.foreground_fraction for summary in summaries)
        rows.append(
            [
                split,
                _format_parent_names(summary.pair.image for summary in summaries),
                _format_parent_names(summary.pair.mask for summary in summaries),
                len(summaries),
                f"{min(sizes)} to {max(sizes)}",
                f"{median:.2%}",
            ]
        )
    return rows


def _format_parent_names(files: Iterable[object]) -> str:
    return ", ".join(sorted({Path(str(file)).parent.name for file in files}))

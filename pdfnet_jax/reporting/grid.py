"""The qualitative comparison figure: a row per image, with its ground truth and each map."""

import textwrap
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.datasets import Dataset
from pdfnet_jax.io.files import IMAGE_SUFFIXES
from pdfnet_jax.reporting.comparison import Comparison
from pdfnet_jax.reporting.plots import PAGE_WIDTH, render_figure
from pdfnet_jax.text import escape_unprintable

_MAX_ROWS = 50
_GAP_FRACTION = 0.04  # Of the tile width.
_MAX_TILE_INCHES = 1.2
_DPI = 300


class GridRow(NamedTuple):
    """The image in one row of the grid."""

    dataset_index: int
    image_name: str


def validate_grid(
    datasets: Sequence[Dataset], image_names: Sequence[str], worst_count: int
) -> None:
    """Check before the scoring that the grid can be drawn.

    Args:
        datasets: The data sets, with their `images`.
        image_names: The images to draw, as for `find_named_rows`.
        worst_count: The number of rows per data set, if `image_names` is empty.
    """
    rows = find_named_rows(datasets, image_names)
    row_count = len(rows) or sum(min(worst_count, len(dataset.masks)) for dataset in datasets)
    if not 0 < row_count <= _MAX_ROWS:
        parameter = "image_names" if rows else "worst_count"
        raise InputError(f"invalid `{parameter}`: expected 1 to {_MAX_ROWS} rows, got {row_count}")
    for index, name in rows or _list_rows(datasets):
        if name not in datasets[index].images:
            raise InputError(
                f"{datasets[index].masks[name]}: no image for this mask, which `grid` requires; "
                "set `image_directories`"
            )


def find_named_rows(datasets: Sequence[Dataset], image_names: Sequence[str]) -> list[GridRow]:
    """Return the row of each name: `NAME` or `DATASET/NAME`, with an optional image extension."""
    rows, candidates = [], _list_rows(datasets)
    for text in image_names:
        stem, dot, suffix = text.rpartition(".")
        stems = (text, stem) if dot + suffix.lower() in IMAGE_SUFFIXES else (text,)
        matches = [
            GridRow(index, name)
            for index, name in candidates
            if name in stems or f"{datasets[index].name}/{name}" in stems
        ]
        if not matches:
            raise InputError(f"invalid `image_names`: no mask is named {text}")
        if len(matches) > 1:
            example = f"{datasets[matches[0].dataset_index].name}/{matches[0].image_name}"
            raise InputError(
                f"invalid `image_names`: several masks are named {text}, such as {example}"
            )
        rows += matches
    return rows


def select_worst_rows(datasets: Sequence[Dataset], worst_count: int) -> list[GridRow]:
    """Return each data set's `worst_count` images with the first method's lowest S-measure."""
    rows = []
    for index, dataset in enumerate(datasets):
        scores = next(iter(dataset.results.values())).per_image.s_measure
        names = list(dataset.masks)
        rows += [GridRow(index, names[i]) for i in np.argsort(scores, kind="stable")[:worst_count]]
    return rows


def render_grid(comparison: Comparison, rows: Sequence[GridRow], file_format: str) -> bytes:
    """Return the figure of `plot_grid` as the content of a PDF, PNG or SVG file."""
    return render_figure(partial(plot_grid, comparison, rows), file_format, output_type="grid")


def plot_grid(comparison: Comparison, rows: Sequence[GridRow], figure: Figure) -> None:
    """Plot all tiles on one `Axes`, in units of the tile width, preserving their aspect ratios."""
    headers = ["Image", "Truth", *comparison.methods]
    pitch = 1 + _GAP_FRACTION
    grid_width = len(headers) * pitch - _GAP_FRACTION
    tile_inches = min(PAGE_WIDTH / grid_width, _MAX_TILE_INCHES)
    axes, top = figure.add_axes((0, 0, 1, 1)), 0.0
    for dataset_index, image_name in rows:
        dataset = comparison.datasets[dataset_index]
        image, mask, maps = dataset.read_thumbnails(image_name, round(tile_inches * _DPI))
        height, width = np.divide(mask.shape, max(mask.shape))
        for column, pixels in enumerate([image, mask, *map(maps.get, comparison.methods)]):
            left = column * pitch + (1 - width) / 2
            if pixels is not None:
                extent = left, left + width, top + height, top
                axes.imshow(pixels, "gray", vmin=0, vmax=255, extent=extent, interpolation="none")
        top += height + _GAP_FRACTION
    font_size = min(8, 14 * tile_inches)
    line_length = int(tile_inches * 72 / (0.62 * font_size))
    for column, header in enumerate(headers):
        text = textwrap.fill(escape_unprintable(header), line_length)
        axes.text(column * pitch + 0.5, top, text, size=font_size, ha="center", va="top")
    axes.set(xlim=(0, grid_width), ylim=(top, 0))
    axes.set_axis_off()
    figure.set_size_inches(grid_width * tile_inches, top * tile_inches)
    figure.set_dpi(_DPI)


def _list_rows(datasets: Sequence[Dataset]) -> list[GridRow]:
    return [GridRow(i, name) for i, dataset in enumerate(datasets) for name in dataset.masks]

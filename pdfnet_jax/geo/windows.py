"""Rectangular pixel windows, and the blocks in which a saliency map is produced."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pdfnet_jax.geo.arrays import SaliencyMap

Window = tuple[slice, slice]
"""Row and column slices. Not rasterio's `Window`, since plain images must not import rasterio."""


class MapBlock(NamedTuple):
    """The final saliency values in one window of a map. They are NaN at nodata pixels."""

    window: Window
    saliency: SaliencyMap


def get_full_window(shape: tuple[int, ...]) -> Window:
    """Return the window that covers an image of `shape`."""
    return slice(0, shape[0]), slice(0, shape[1])


def get_window_shape(window: Window) -> tuple[int, int]:
    """Return the height and width of `window`."""
    rows, columns = window
    return rows.stop - rows.start, columns.stop - columns.start


def shift_window(window: Window, offset: tuple[int, int]) -> Window:
    """Translate `window` by `offset` = (rows, columns)."""
    (rows, columns), (row_offset, column_offset) = window, offset
    return (
        slice(rows.start + row_offset, rows.stop + row_offset),
        slice(columns.start + column_offset, columns.stop + column_offset),
    )


def iterate_tiles(shape: tuple[int, ...], tile_size: int) -> Iterator[Window]:
    """Yield non-overlapping tiles in row-major order. Border tiles are clipped to `shape`."""
    height, width = shape[:2]
    for top, left in itertools.product(range(0, height, tile_size), range(0, width, tile_size)):
        yield slice(top, min(top + tile_size, height)), slice(left, min(left + tile_size, width))


def assemble_blocks(
    blocks: Iterable[MapBlock], shape: tuple[int, ...], corner: tuple[int, int] = (0, 0)
) -> SaliencyMap:
    """Copy map blocks into one array.

    Args:
        blocks: Blocks that cover the result.
        shape: Height and width of the result.
        corner: The (row, column) of the result's first pixel, in the coordinates of the blocks.
    """
    saliency = np.empty(shape, np.float32)
    for window, block_saliency in blocks:
        saliency[shift_window(window, (-corner[0], -corner[1]))] = block_saliency
    return saliency


def center_window(box: Sequence[float], window_size: float, shape: tuple[int, int]) -> Window:
    """Return a square window centered on `box`, shifted and clipped to fit inside the image.

    Args:
        box: (left, top, right, bottom) in pixels.
        window_size: Height and width of the window, before clipping.
        shape: Height and width of the image.
    """

    def center_slice(center: float, axis_length: int) -> slice:
        size = min(round(window_size), axis_length)
        start = min(max(math.floor(center - size / 2), 0), axis_length - size)
        return slice(start, start + size)

    left, top, right, bottom = box
    return center_slice((top + bottom) / 2, shape[0]), center_slice((left + right) / 2, shape[1])

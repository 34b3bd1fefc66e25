"""Runs the refiner at the image's resolution, only on small patches along the map's edges."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Float32, UInt8
from numpy.lib.stride_tricks import sliding_window_view

from pdfnet_jax.geo.arrays import RGB, resize_image
from pdfnet_jax.models.refiner import EDGE_RADIUS

PatchRefiner = Callable[
    [UInt8[np.ndarray, "b s s 3"], Float32[np.ndarray, "b s s"]], Float[Array, "b s s"]
]

# A patch is a cell, whose output is used, plus a margin of context.
CELL_SIZE, MARGIN = 48, 8
PATCH_SIZE = CELL_SIZE + 2 * MARGIN
_BATCH_SIZE = 4
MAX_UPSAMPLING = 1.6


def get_refinement_shape(image_shape: tuple[int, ...], logits_size: int) -> tuple[int, int]:
    """Return the image's shape, clipped to the range that coarse logits of `logits_size` allow.

    Downsampling would lose small objects. With much more upsampling, the edge errors would exceed
    the refiner's radius.
    """
    max_size = round(MAX_UPSAMPLING * logits_size)
    height, width = (min(max(size, logits_size), max_size) for size in image_shape[:2])
    return height, width


def refine_edges(
    refine_patches: PatchRefiner, logits: Float32[np.ndarray, "t t"], pixels: RGB
) -> Float32[np.ndarray, "_h _w"]:
    """Resize `logits` to `get_refinement_shape`, and refine each cell that is near an edge."""
    shape = height, width = get_refinement_shape(pixels.shape, len(logits))
    padding = [(MARGIN, MARGIN + -size % CELL_SIZE) for size in shape]
    coarse_logits = np.pad(resize_image(logits, shape), padding, "symmetric")
    padded_pixels = np.pad(resize_image(pixels, shape), [*padding, (0, 0)], "symmetric")
    image_patches, logit_patches = _view_patches(padded_pixels), _view_patches(coarse_logits)
    refined = coarse_logits[MARGIN:, MARGIN:].copy()

    edge_cells = np.argwhere(find_edge_cells(coarse_logits))
    for batch in itertools.batched(edge_cells, _BATCH_SIZE, strict=False):
        rows, columns = np.resize(batch, (_BATCH_SIZE, 2)).T  # One shape compiles once.
        patches = refine_patches(image_patches[rows, columns], logit_patches[rows, columns])
        cells = np.asarray(patches)[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
        for (top, left), cell in zip(CELL_SIZE * np.array(batch), cells, strict=False):
            refined[top : top + CELL_SIZE, left : left + CELL_SIZE] = cell
    return refined[:height, :width]


def find_edge_cells(padded_logits: Float[Array | np.ndarray, "*b h w"]) -> Any:
    """Return a grid of the cells that have logits of both signs within the refiner's radius."""

    def reduce_cells(mask: Any) -> Any:
        for _ in range(2):  # Each pass reduces the rows, and then transposes.
            starts = np.arange(MARGIN, mask.shape[-2] - MARGIN, CELL_SIZE) - EDGE_RADIUS
            rows = starts[:, None] + np.arange(CELL_SIZE + 2 * EDGE_RADIUS)
            mask = mask[..., rows, :].any(axis=-2).mT
        return mask

    return reduce_cells(padded_logits > 0) & reduce_cells(padded_logits <= 0)


def _view_patches(padded: np.ndarray) -> np.ndarray:
    """Return a view of shape (cell row, cell column, patch height, patch width, *channels)."""
    patches = sliding_window_view(padded, (PATCH_SIZE,) * 2, axis=(0, 1))[::CELL_SIZE, ::CELL_SIZE]
    return np.moveaxis(patches, (-2, -1), (2, 3))

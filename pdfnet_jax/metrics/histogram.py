"""The joint histogram of a map and its mask: a sufficient statistic for S, F, E, MAE and IoU."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from pdfnet_jax.geo.arrays import Gray, Mask


@dataclass(frozen=True)
class Histogram:
    """The joint histogram of a uint8 saliency map and its ground-truth mask.

    Attributes:
        counts: Pixel counts by quadrant, class (background first) and uint8 value. The quadrants
            are those of the S-measure, which meet at the mask's centroid.
        values: The saliency in [0, 1] of each uint8 value.
    """

    counts: Int[np.ndarray, "4 2 256"]
    values: Float[np.ndarray, "256"]

    @property
    def class_counts(self) -> Int[np.ndarray, "2 256"]:
        """The pixel counts by class and uint8 value, over all quadrants."""
        return self.counts.sum(axis=0)

    @property
    def mean(self) -> float:
        """The mean saliency."""
        return float(self.class_counts.sum(axis=0) @ self.values / self.counts.sum())


def compute_joint_histogram(
    saliency: Gray, mask: Mask, valid: Mask | None = None, *, stretch: bool = True
) -> Histogram:
    """Count the pixels of a map by quadrant, class and value.

    Args:
        saliency: The predicted uint8 map.
        mask: The ground truth, of the same shape.
        valid: The pixels to count. The default is all of them.
        stretch: Min-max normalize a map that is not constant, as the standard protocol does.
    """
    mask = mask if valid is None else mask & valid
    row, column = _find_quadrant_split(mask)
    quadrants = list(product((slice(row), slice(row, None)), (slice(column), slice(column, None))))

    def count_values(selection: Mask | None) -> Int[np.ndarray, "4 256"]:
        parts = (
            saliency[quadrant] if selection is None else saliency[quadrant][selection[quadrant]]
            for quadrant in quadrants
        )
        # Pillow counts uint8 directly, whereas `np.bincount` would first cast to int64.
        images = (Image.frombuffer("L", (part.size, 1), part.ravel()) for part in parts)
        return np.stack([np.fromiter(image.histogram(), int) for image in images])

    total, foreground = count_values(valid), count_values(mask)
    counts = np.stack([total - foreground, foreground], axis=1)
    values = np.arange(256) / 255
    low, high = values[np.flatnonzero(total.any(axis=0))[[0, -1]]]
    if stretch and high > low:
        values = ((values - low) / (high - low)).clip(0, 1)
    return Histogram(counts, values)


def _find_quadrant_split(mask: Mask) -> tuple[int, ...]:
    """Return the (row, column) that follows the mask's centroid."""
    indices, width = np.flatnonzero(mask), mask.shape[1]
    row_sum = (indices // width).sum()
    column_sum = indices.sum() - width * row_sum
    return tuple(round(total / max(len(indices), 1)) + 1 for total in (row_sum, column_sum))

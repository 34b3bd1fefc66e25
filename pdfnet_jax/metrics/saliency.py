"""The metrics of one saliency map: MAE, S-measure, F-measure, E-measure and weighted F-measure.

A ratio with a zero denominator is defined as zero.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from pdfnet_jax.geo.arrays import Gray, Mask
from pdfnet_jax.metrics.histogram import Histogram

BETA_SQUARED = 0.3
# Beyond this distance in pixels from any object, a false positive's weight is 2 to within 1e-7.
_MAX_WEIGHT_DISTANCE = 120
_BLUR_RADIUS = 3

Scores = Float[np.ndarray, "_thresholds"]
Counts = Int[np.ndarray, "_thresholds"]


def safe_divide(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Divide elementwise, with 1 in place of each zero in `denominator`."""
    return np.asarray(numerator / np.where(denominator == 0, 1, denominator))


def mean_absolute_error(histogram: Histogram) -> float:
    """Return the mean absolute error (MAE) between the map and the mask."""
    background, foreground = histogram.class_counts
    error_sum = background @ histogram.values + foreground @ (1 - histogram.values)
    return float(error_sum / histogram.counts.sum())


def s_measure(histogram: Histogram) -> float:
    """Return the structure measure (Fan et al., ICCV 2017), with alpha = 0.5."""
    background, foreground = histogram.class_counts
    values, pixel_count = histogram.values, histogram.counts.sum()
    if not foreground.any():
        return 1 - histogram.mean
    if not background.any():
        return histogram.mean
    object_term = _compute_object_similarity(foreground, values) * foreground.sum()
    object_term += _compute_object_similarity(background, 1 - values) * background.sum()
    region_term = sum(
        _compute_ssim(quadrant, values) * quadrant.sum()
        for quadrant in histogram.counts
        if quadrant.any()
    )
    return max(0.0, float((object_term + region_term) / (2 * pixel_count)))


def _compute_object_similarity(
    counts: Int[np.ndarray, "256"], values: Float[np.ndarray, "256"]
) -> float:
    """Return 2 mean / (mean^2 + 1 + std)."""
    mean = counts @ values / counts.sum()
    std = np.sqrt(counts @ (values - mean) ** 2 / max(counts.sum() - 1, 1))
    return float(2 * mean / (mean**2 + 1 + std))


def _compute_ssim(counts: Int[np.ndarray, "2 256"], values: Float[np.ndarray, "256"]) -> float:
    """Return 4 x y cov / ((x^2 + y^2) (var_x + var_y)), for map mean x and mask mean y."""
    background, foreground = counts
    # With normalized counts, a constant region's mean is exact and its variance is exactly zero.
    frequencies = (background + foreground) / counts.sum()
    x, y = frequencies @ values, foreground.sum() / counts.sum()
    covariance = ((1 - y) * foreground - y * background) @ (values - x) / counts.sum()
    numerator = 4 * x * y * covariance
    denominator = (x**2 + y**2) * (frequencies @ (values - x) ** 2 + y * (1 - y))
    return float(numerator / denominator) if denominator else 1.0


def f_measure(precision: Scores, recall: Scores, *, beta_squared: float = BETA_SQUARED) -> Scores:
    """Return (1 + beta^2) P R / (beta^2 P + R)."""
    return safe_divide((1 + beta_squared) * precision * recall, beta_squared * precision + recall)


@dataclass(frozen=True)
class ConfusionCounts:
    """The pixel confusion matrix of a map at each of several thresholds."""

    true_positives: Counts
    false_positives: Counts
    foreground_count: int
    pixel_count: int

    @classmethod
    def from_histogram(cls, histogram: Histogram, thresholds: Counts) -> "ConfusionCounts":
        """Binarize at each threshold: the lowest uint8 value that is salient, or 256 for none."""
        cumulative = np.hstack([[[0], [0]], histogram.class_counts.cumsum(axis=1)])
        false_positives, true_positives = cumulative[:, -1:] - cumulative[:, thresholds]
        return cls(
            true_positives, false_positives, int(cumulative[1, -1]), int(cumulative[:, -1].sum())
        )

    @property
    def precision(self) -> Scores:
        """The precision at each threshold."""
        return safe_divide(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> Scores:
        """The recall at each threshold."""
        return safe_divide(self.true_positives, float(self.foreground_count))

    @property
    def iou(self) -> Scores:
        """The intersection over union at each threshold."""
        return safe_divide(self.true_positives, self.foreground_count + self.false_positives)

    @property
    def e_measure(self) -> Scores:
        """The enhanced-alignment measure (Fan et al., IJCAI 2018) at each threshold."""
        positives = self.true_positives + self.false_positives
        divisor = max(self.pixel_count - 1, 1)  # The authors' code divides by N - 1, not by N.
        if self.foreground_count in (0, self.pixel_count):
            return (positives if self.foreground_count else self.pixel_count - positives) / divisor
        false_negatives = self.foreground_count - self.true_positives
        confusion_matrix = {
            (1, 1): self.true_positives,
            (1, 0): self.false_positives,
            (0, 1): false_negatives,
            (0, 0): self.pixel_count - positives - false_negatives,
        }
        alignment_sum = np.zeros(len(positives))
        for (predicted, actual), count in confusion_matrix.items():
            a = predicted - positives / self.pixel_count
            b = actual - self.foreground_count / self.pixel_count
            alignment_sum += count * (1 + 2 * a * b / (a**2 + b**2)) ** 2 / 4
        return alignment_sum / divisor


def weighted_f_measure(saliency: Gray, mask: Mask, histogram: Histogram) -> float:
    """Return the weighted F-measure at beta = 1, which weights each error by its location."""
    if not mask.any():
        return 0.0
    values, window = histogram.values, _find_bounding_window(mask, _MAX_WEIGHT_DISTANCE)
    saliency, mask = saliency[window], mask[window]
    nearest = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)

    # A foreground pixel's error is capped at the Gaussian-weighted error of its neighborhood.
    blur_window = _find_bounding_window(mask, _BLUR_RADIUS)
    errors = 1 - values[saliency[nearest[0][blur_window], nearest[1][blur_window]]]
    smoothed = ndimage.gaussian_filter(errors, sigma=5, radius=_BLUR_RADIUS, mode="constant")
    false_negatives = np.minimum(errors, smoothed)[mask[blur_window]].sum()

    # A false positive's weight rises from 1 to 2 with its distance from the nearest object.
    indices = np.flatnonzero((saliency > 0) & ~mask)
    offsets = nearest.reshape(2, -1)[:, indices] - np.divmod(indices, mask.shape[1])
    proximity = np.exp2(np.sqrt(np.square(offsets).sum(axis=0)) / -5)
    false_positives = (
        2 * histogram.class_counts[0] @ values - values[saliency.take(indices)] @ proximity
    )
    true_positives = np.count_nonzero(mask) - false_negatives
    return float(2 * true_positives / (2 * true_positives + false_negatives + false_positives))


def _find_bounding_window(mask: Mask, margin: int) -> tuple[slice, ...]:
    return tuple(
        slice(max(indices[0] - margin, 0), indices[-1] + margin + 1)
        for indices in (np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0)))
    )

"""Per-image saliency scores, and their aggregation into data set metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdfnet_jax.geo.arrays import Gray, Mask
from pdfnet_jax.metrics.histogram import Histogram, compute_joint_histogram
from pdfnet_jax.metrics.saliency import (
    ConfusionCounts,
    f_measure,
    mean_absolute_error,
    s_measure,
    safe_divide,
    weighted_f_measure,
)


class MapScores(NamedTuple):
    """The scores of one map or, with a leading axis, those of several maps or their means.

    A curve has one value for each of 256 thresholds.
    """

    s_measure: Any
    mae: Any
    weighted_f: Any
    iou: Any
    adaptive_precision: Any
    adaptive_recall: Any
    adaptive_f: Any
    adaptive_e: Any
    adaptive_iou: Any
    precision_curve: Any
    recall_curve: Any
    f_curve: Any
    e_curve: Any
    has_object: Any
    foreground_fraction: Any


def score_map(
    saliency: Gray, mask: Mask, valid: Mask | None = None, *, stretch: bool = True
) -> MapScores:
    """Score one map, by the conventions in docs/reference/metrics.md.

    Args:
        saliency: The predicted uint8 map.
        mask: The ground truth, of the same shape.
        valid: The pixels to score. The default is all of them.
        stretch: Min-max normalize a map that is not constant, as the standard protocol does.
    """
    histogram = compute_joint_histogram(saliency, mask, valid, stretch=stretch)
    if valid is not None:
        saliency, mask = saliency * valid, mask & valid
    weighted_f = weighted_f_measure(saliency, mask, histogram)
    return score_histogram(histogram)._replace(weighted_f=weighted_f)


def score_histogram(histogram: Histogram) -> MapScores:
    """Compute every score except `weighted_f`, which needs the pixels, is slow, and is NaN here."""
    values, twice_mean = histogram.values, 2 * histogram.mean
    curve_indices, adaptive_index, adaptive_e_index, midpoint_index = slice(256), 256, 257, 258
    thresholds: list[Any] = [
        np.searchsorted((values * 255).astype(int), np.arange(256)),
        np.searchsorted(values, min(twice_mean, 1)),
        # The MATLAB toolbox compares with > for E, so that an all-zero map has no positives.
        np.searchsorted(values, twice_mean, side="right"),
        np.searchsorted(values, 0.5, side="right"),
    ]
    counts = ConfusionCounts.from_histogram(histogram, np.hstack(thresholds))
    precision, recall, iou, e = counts.precision, counts.recall, counts.iou, counts.e_measure
    f = f_measure(precision, recall)
    return MapScores(
        s_measure=s_measure(histogram),
        mae=mean_absolute_error(histogram),
        weighted_f=np.nan,
        iou=iou.item(midpoint_index),
        adaptive_precision=precision.item(adaptive_index),
        adaptive_recall=recall.item(adaptive_index),
        adaptive_f=f.item(adaptive_index),
        adaptive_e=e.item(adaptive_e_index),
        adaptive_iou=iou.item(adaptive_index),
        precision_curve=precision[curve_indices],
        recall_curve=recall[curve_indices],
        f_curve=f[curve_indices],
        e_curve=e[curve_indices],
        has_object=float(counts.foreground_count > 0),
        foreground_fraction=counts.foreground_count / counts.pixel_count,
    )


def stack_scores(scores: Sequence[MapScores]) -> MapScores:
    """Stack each field of per-image scores along a new leading axis."""
    return MapScores._make(map(np.array, zip(*scores, strict=True)))


def summarize_scores(scores: Sequence[MapScores]) -> dict[str, float]:
    """Return the metrics and image counts of a data set, as in docs/reference/metrics.md."""
    mean = MapScores._make(field.mean(axis=0, keepdims=True) for field in stack_scores(scores))
    counts = {"images": len(scores), "empty_masks": sum(not image.has_object for image in scores)}
    return {name: value.item() for name, value in compute_dataset_metrics(mean).items()} | counts


def compute_dataset_metrics(mean: MapScores) -> dict[str, np.ndarray]:
    """Compute the metrics of a batch of data sets, such as bootstrap resamples.

    Args:
        mean: The mean per-image scores of each data set, along the leading axis.

    Returns:
        For each metric name, one value per data set.
    """
    # An empty mask adds zero to precision, recall and F, so rescaling their means excludes it.
    nonempty_scale = safe_divide(1.0, mean.has_object)
    precision = nonempty_scale[:, None] * mean.precision_curve
    recall = nonempty_scale[:, None] * mean.recall_curve
    dataset_f = f_measure(precision.ravel(), recall.ravel()).reshape(precision.shape)
    best_indices = np.arange(len(dataset_f)), dataset_f.argmax(axis=1)
    f_measures = {
        "max_f": mean.f_curve.max(axis=1),
        "mean_f": mean.f_curve.mean(axis=1),
        "adaptive_f": mean.adaptive_f,
        "weighted_f": mean.weighted_f,
    }
    return {
        "s_measure": mean.s_measure,
        "mae": mean.mae,
        **f_measures,
        **{f"{name}_nonempty": nonempty_scale * value for name, value in f_measures.items()},
        "max_e": mean.e_curve.max(axis=1),
        "mean_e": mean.e_curve.mean(axis=1),
        "adaptive_e": mean.adaptive_e,
        "iou": mean.iou,
        "precision": precision[best_indices],
        "recall": recall[best_indices],
        "dataset_f": dataset_f[best_indices],
        "adaptive_precision": mean.adaptive_precision,
        "adaptive_recall": mean.adaptive_recall,
        "adaptive_f1": f_measure(mean.adaptive_precision, mean.adaptive_recall, beta_squared=1.0),
        "adaptive_iou": mean.adaptive_iou,
    }

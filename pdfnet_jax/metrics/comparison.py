"""Comparison of saliency methods, with confidence intervals over images and training seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pdfnet_jax.data.pairs import SIZE_CLASSES, get_size_class
from pdfnet_jax.metrics.aggregation import (
    MapScores,
    compute_dataset_metrics,
    stack_scores,
    summarize_scores,
)
from pdfnet_jax.metrics.bootstrap import Interval, compute_intervals, draw_resamples
from pdfnet_jax.metrics.seed_intervals import SeedSamples, add_seed_variance

RunScores = Sequence[MapScores]
"""The per-image scores of one training seed of one method."""

_MethodSamples = Mapping[str, SeedSamples]


@dataclass(frozen=True)
class Estimate:
    """Point estimates and their 95% confidence intervals, by metric name."""

    values: dict[str, float]
    intervals: dict[str, Interval]


class SizeClassMetrics(NamedTuple):
    """The metrics of the images in one class of object size."""

    image_count: int
    s_measure: float
    mae: float


@dataclass(frozen=True)
class MethodResult:
    """One method's metrics on one data set, averaged over its seeds.

    Attributes:
        estimate: The metrics, and the image counts, which have no intervals.
        difference: The difference from the first method, paired by image. None for that method.
        seed_deviation: Each metric's standard deviation over the seeds. Empty for one seed.
        by_size: The metrics of each nonempty class of object size.
        per_image: The scores of every image, along the leading axis.
    """

    estimate: Estimate
    difference: Estimate | None
    seed_deviation: dict[str, float]
    by_size: dict[str, SizeClassMetrics]
    per_image: MapScores


def compare_methods(methods: Mapping[str, Sequence[RunScores]]) -> dict[str, MethodResult]:
    """Estimate each method's metrics, and their differences from those of the first method.

    Args:
        methods: For each method, one run per seed. All runs cover the same images in one order.
    """
    results = {}
    baseline: _MethodSamples = {}
    for name, runs in methods.items():
        summaries = [summarize_scores(run) for run in runs]
        resampled = [_compute_bootstrap_samples(run) for run in runs]
        samples = {
            key: SeedSamples(
                np.array([summary[key] for summary in summaries]),
                np.stack([run[key] for run in resampled]),
            )
            for key in resampled[0]
        }
        estimate = _estimate_metrics(samples)
        difference = _estimate_metrics(samples, baseline) if baseline else None
        baseline = baseline or samples
        per_image = MapScores._make(
            np.mean(field, axis=0) for field in zip(*map(stack_scores, runs), strict=True)
        )
        results[name] = MethodResult(
            Estimate(summaries[0] | estimate.values, estimate.intervals),
            difference,
            {key: float(samples[key].values.std(ddof=1)) for key in samples if len(runs) > 1},
            _summarize_by_size(per_image),
            per_image,
        )
    return results


def _estimate_metrics(method: _MethodSamples, baseline: _MethodSamples | None = None) -> Estimate:
    """Estimate each metric's mean over the seeds, or its difference from that of `baseline`."""
    values = {key: float(samples.values.mean()) for key, samples in method.items()}
    resampled = {key: samples.resampled.mean(axis=0) for key, samples in method.items()}
    for key, samples in (baseline or {}).items():
        values[key] -= float(samples.values.mean())
        resampled[key] -= samples.resampled.mean(axis=0)
    intervals = {}
    for key, interval in compute_intervals(resampled).items():
        compared = [method[key], baseline[key]] if baseline else [method[key]]
        low, high = add_seed_variance(interval, values[key], compared)
        # The standard E-measure slightly exceeds 1 for a perfect map.
        intervals[key] = max(low, -1.0 if baseline else 0.0), min(high, max(interval[1], 1.0))
    return Estimate(values, intervals)


def _compute_bootstrap_samples(run: RunScores) -> dict[str, np.ndarray]:
    weights = _get_resample_weights(len(run))
    return compute_dataset_metrics(MapScores._make(weights @ field for field in stack_scores(run)))


@lru_cache(maxsize=1)
def _get_resample_weights(image_count: int) -> np.ndarray:
    return np.stack(list(draw_resamples(image_count))) / image_count


def _summarize_by_size(per_image: MapScores) -> dict[str, SizeClassMetrics]:
    classes = np.array([get_size_class(fraction) for fraction in per_image.foreground_fraction])
    return {
        label: SizeClassMetrics(
            int(is_member.sum()),
            float(per_image.s_measure[is_member].mean()),
            float(per_image.mae[is_member].mean()),
        )
        for index, label in enumerate(SIZE_CLASSES)
        if (is_member := classes == index).any()
    }

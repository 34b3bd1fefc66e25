"""Confidence intervals that include the variance between training seeds.

Seeds and images are crossed random effects. The bootstrap over images cannot see the first, and
resampling two to five seeds would underestimate it, so it enters through Student's t distribution.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from pdfnet_jax.metrics.bootstrap import Interval

_QUANTILE = 0.975
_NORMAL_QUANTILE = 1.959964


class SeedSamples(NamedTuple):
    """One metric of one method, for each of its seeds.

    Attributes:
        values: The metric on the data set.
        resampled: The metric on each bootstrap resample of the images.
    """

    values: Float[np.ndarray, " seeds"]
    resampled: Float[np.ndarray, "seeds resamples"]


def add_seed_variance(
    interval: Interval, estimate: float, methods: Sequence[SeedSamples]
) -> Interval:
    """Widen the 95% bootstrap interval of a mean over seeds, or of a difference of two such means.

    The variances of seeds and images are summed, with Welch-Satterthwaite degrees of freedom. That
    alone undercovers if two seeds agree by chance, so the result also contains Welch's interval of
    the seeds, which it equals if the images add no variance.

    Args:
        interval: The percentile interval from the resamples of the images.
        estimate: The mean, or the difference.
        methods: The one or two methods. One with a single seed counts as a fixed model.
    """
    seed_variance = weighted_squares = interaction_variance = 0.0
    for values, resampled in methods:
        if (seed_count := len(values)) > 1:
            variance = values.var(ddof=1) / seed_count
            seed_variance += variance
            weighted_squares += variance**2 / (seed_count - 1)
            residual_variance = (resampled - resampled.mean(axis=0)).var(axis=1).sum()
            interaction_variance += residual_variance / (seed_count * (seed_count - 1))
    if not weighted_squares:
        return interval

    def compute_t_margin(variance: float) -> float:
        return float(stdtrit(variance**2 / weighted_squares, _QUANTILE) * np.sqrt(variance))

    def widen_margin(image_margin: float) -> float:
        # Both the bootstrap and the seeds' variance contain the interaction of seeds and images.
        image_variance = max((image_margin / _NORMAL_QUANTILE) ** 2 - interaction_variance, 0)
        t_margins = map(compute_t_margin, (seed_variance, seed_variance + image_variance))
        return max(image_margin, *t_margins)

    low, high = interval
    return estimate - widen_margin(estimate - low), estimate + widen_margin(high - estimate)

"""The seeded percentile bootstrap behind every confidence interval."""

from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 1000
_PERCENTILES = (2.5, 97.5)

Interval = tuple[float, float]


def draw_resamples(unit_count: int) -> Iterator[Int[np.ndarray, " units"]]:
    """Yield `RESAMPLE_COUNT` resamples with replacement, each as the multiplicity of every unit.

    The seed is fixed, so equal `unit_count`s give equal resamples. That pairs the samples of two
    methods, and so the interval of their difference.

    Args:
        unit_count: Number of resampled units, such as images, scenes or objects.
    """
    rng, probabilities = np.random.default_rng(0), np.full(unit_count, 1 / unit_count)
    for _ in range(RESAMPLE_COUNT):
        yield rng.multinomial(unit_count, probabilities)


def compute_intervals(samples: Mapping[str, ArrayLike]) -> dict[str, Interval]:
    """Return each metric's 95% confidence interval, from its value on every resample."""
    return {
        name: tuple(np.percentile(np.asarray(values), _PERCENTILES).tolist())
        for name, values in samples.items()
    }

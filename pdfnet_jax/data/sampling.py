"""The examples of each training step, as a function of the seed and the step number."""

from functools import lru_cache

import numpy as np

from pdfnet_jax.geo.arrays import Gray

_DONOR_FOREGROUND_RANGE = 0.001, 0.25


def sample_example_indices(count: int, step: int, batch_size: int, seed: int) -> np.ndarray:
    """Return the indices of a step's global batch. Each epoch is a permutation of `count`."""
    positions = (divmod(step * batch_size + offset, count) for offset in range(batch_size))
    return np.array(
        [_get_epoch_permutation(count, seed, epoch)[index] for epoch, index in positions]
    )


def sample_donor_indices(donors: list[int], step: int, batch_size: int, seed: int) -> np.ndarray:
    """Return one of `donors` for each example of a step's global batch."""
    # The last entry separates this stream from those of the epochs.
    return np.random.default_rng([seed, step, 1]).choice(donors, batch_size)


def is_donor(mask: Gray, foreground_fraction: float) -> bool:
    """Return whether an example's objects suit copy-paste: not too large, and not cut off."""
    min_fraction, max_fraction = _DONOR_FOREGROUND_RANGE
    touches_border = mask[[0, -1]].any() or mask[:, [0, -1]].any()
    return bool(min_fraction < foreground_fraction < max_fraction and not touches_border)


@lru_cache(maxsize=2)
def _get_epoch_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)

"""Fusion by weighted multi-layer cellular automata (Qin, Lu, Xu and Wang, CVPR 2015)."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.special import logit
from jaxtyping import Array, ArrayLike, Float, Real

from pdfnet_jax.lowrank.regions import normalize_min_max

_OTSU_BIN_COUNT = 256


@partial(jax.jit, static_argnames="steps")
def fuse_automata(
    maps: Real[ArrayLike, "m *shape"],
    weights: Real[ArrayLike, " m"] | None = None,
    *,
    steps: int = 5,
    agreement: float | Array = 0.15,
) -> Float[Array, "*shape"]:
    """Fuse saliency maps with weighted multi-layer cellular automata.

    Each map is min-max normalized and converted to logits. In each step, a map votes +1 where it
    is above its Otsu threshold and -1 where it is below, and its logits change by `agreement`
    times the weighted sum of the other maps' votes. The result is the mean of the final maps.

    This implements equations 20 and 21 of Zhang and He (2020), after Qin et al., "Saliency
    Detection via Cellular Automata", CVPR 2015. It is jitted. Use `jax.vmap` for a batch.

    Args:
        maps: Maps of one shape and any value range, stacked on the first axis. A constant map is
            ignored.
        weights: The weight of each map's vote, by default 1. A map of weight 0 is ignored.
        steps: The number of synchronous updates. Each value compiles a new program.
        agreement: ln(eta / (1 - eta)), where eta is the probability that two maps agree.

    Returns:
        One map of the same shape, min-max normalized to [0, 1]. It is 0 if all maps are ignored.

    Examples:
        >>> maps = jnp.array([[0.0, 0.2, 0.9], [10.0, 30.0, 250.0]])
        >>> (fuse_automata(maps) > 0.5).tolist()
        [False, False, True]
    """
    stack = jnp.asarray(maps, float)
    layers = stack.reshape(len(stack), -1)
    ranges = jnp.ptp(layers, axis=1, keepdims=True)
    vote_weights = (
        jnp.ones_like(ranges) if weights is None else jnp.asarray(weights, float)[:, None]
    )
    vote_weights *= ranges >= 1e-6
    # The margin of 0.001 keeps the logits finite.
    probabilities = (jax.vmap(normalize_min_max)(layers) + 0.001) / 1.002
    thresholds = logit(jax.vmap(compute_otsu_threshold)(probabilities).clip(0.001, 0.999))[:, None]

    def update_logits(_: Array, logits: Array) -> Array:
        votes = vote_weights * jnp.sign(logits - thresholds)
        # Python's `sum` emits additions that XLA fuses. A reduction over so short an axis is slow.
        return logits + agreement * (sum(votes[:, None]) - votes)

    logits = jax.lax.fori_loop(0, steps, update_logits, logit(probabilities))
    final_layers = jax.vmap(normalize_min_max)(jax.nn.sigmoid(logits)) * (vote_weights > 0)
    return normalize_min_max(final_layers.sum(axis=0)).reshape(stack.shape[1:])


def compute_otsu_threshold(values: Float[Array, " n"]) -> Float[Array, ""]:
    """Return the threshold that maximizes the between-class variance of `values` in [0, 1]."""
    bin_indices = (_OTSU_BIN_COUNT * values).astype(int).clip(0, _OTSU_BIN_COUNT - 1)
    histogram = jnp.bincount(bin_indices, length=_OTSU_BIN_COUNT) / len(values)
    bin_centers = (jnp.arange(_OTSU_BIN_COUNT) + 0.5) / _OTSU_BIN_COUNT
    cdf, moments = jnp.cumsum(histogram), jnp.cumsum(histogram * bin_centers)
    variances = (moments[-1] * cdf - moments) ** 2 / jnp.maximum(cdf * (1 - cdf), 1e-6)
    # Use the upper edge of the best bin, because the whole bin belongs to the lower class.
    return (variances[:-1].argmax() + 1) / _OTSU_BIN_COUNT

"""Pixel-level refinement of the fused map, and its confidence. These are not in the paper."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, Float

from pdfnet_jax.lowrank.features import LabImage
from pdfnet_jax.lowrank.regions import ScalarMap
from pdfnet_jax.lowrank.segmentation import apply_gaussian_blur

_BINS_PER_CHANNEL = 12
_NEIGHBOR_RADII = (2, 5, 10, 18)
_DIRECTIONS = np.array([offset for offset in product((-1, 0, 1), repeat=2) if any(offset)])
NEIGHBOR_OFFSETS = np.concatenate([radius * _DIRECTIONS for radius in _NEIGHBOR_RADII])


def combine_log_odds(
    prior: ScalarMap, fused: ScalarMap, lab: LabImage, *, weights: tuple[float, float, float]
) -> ScalarMap:
    """Return `sigmoid(a * logit(prior) + b * (2 * fused - 1) + c * color_vote)`.

    The last two terms are bounded, so they decide only where the prior is uncertain. An arithmetic
    mean would instead blur or attenuate every object that is smaller than its superpixel.

    Args:
        prior: The FCN's foreground probabilities.
        fused: The fused map, in [0, 1].
        lab: The image in CIELAB.
        weights: The coefficients (a, b, c).
    """
    prior_weight, fused_weight, color_weight = weights
    logits = prior_weight * logit(prior.clip(1e-6, 1 - 1e-6)) + fused_weight * (2 * fused - 1)
    return jax.nn.sigmoid(logits + color_weight * compute_color_vote(jax.nn.sigmoid(logits), lab))


def compute_color_vote(saliency: ScalarMap, lab: LabImage) -> ScalarMap:
    """Compare each pixel's color density among its salient and among its background neighbors.

    Both are Gaussian kernel density estimates, whose bandwidth grows with the local contrast.

    Returns:
        Their normalized difference, from -1 for background to 1 for foreground.
    """
    margin, channels = max(_NEIGHBOR_RADII), jnp.moveaxis(jnp.dstack([lab, saliency]), -1, 0)
    padded = jnp.pad(channels, [(0, 0), (margin, margin), (margin, margin)], "reflect")
    slice_starts, zeros = jnp.asarray(margin + NEIGHBOR_OFFSETS), jnp.zeros_like(saliency)
    neighbor_count = len(NEIGHBOR_OFFSETS)

    def sample_neighbor(index: Array) -> tuple[ScalarMap, ScalarMap]:
        """Return the squared color distance to one neighbor of each pixel, and its saliency."""
        start = 0, *slice_starts[index]
        *color, neighbor_saliency = jax.lax.dynamic_slice(padded, start, channels.shape)
        squares = ((a - b) ** 2 for a, b in zip(color, channels[:3], strict=True))
        return sum(squares, zeros), neighbor_saliency

    squared_distance_sum = jax.lax.fori_loop(
        0, neighbor_count, lambda index, total: total + sample_neighbor(index)[0], zeros
    )
    bandwidth = 0.25 * squared_distance_sum / neighbor_count + 2

    def accumulate_neighbor(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        squared_distance, neighbor_saliency = sample_neighbor(index)
        kernel = jnp.exp(-squared_distance / bandwidth)
        return sums[0] + kernel * neighbor_saliency, sums[1] + kernel, sums[2] + neighbor_saliency

    salient_kernel_sum, kernel_sum, saliency_sum = jax.lax.fori_loop(
        0, neighbor_count, accumulate_neighbor, (zeros,) * 3
    )
    # The constants make the density of a class with almost no neighbors tend to 0.
    foreground = salient_kernel_sum / (saliency_sum + 0.1)
    background = (kernel_sum - salient_kernel_sum) / (neighbor_count - saliency_sum + 0.1)
    return (foreground - background) / (foreground + background + 1e-3)


def refine_by_color(saliency: ScalarMap, lab: LabImage, *, relative_sigma: float) -> ScalarMap:
    """Return each pixel's posterior foreground probability given its color.

    Args:
        saliency: The map to refine. Blurred, it is the prior. It also weights the foreground and
            background color histograms, which are the likelihoods.
        lab: The image in CIELAB.
        relative_sigma: The sigma of the blur, as a fraction of the image size.
    """
    minima = lab.min(axis=(0, 1), keepdims=True)
    ranges = jnp.ptp(lab, axis=(0, 1), keepdims=True).clip(3 * _BINS_PER_CHANNEL)
    quantized = ((lab - minima) / ranges * _BINS_PER_CHANNEL).astype(int)
    bin_indices = jnp.unstack(quantized.clip(0, _BINS_PER_CHANNEL - 1), axis=-1)
    class_weights = jnp.dstack([saliency, 1 - saliency])
    counts = jnp.zeros((_BINS_PER_CHANNEL,) * 3 + (2,)).at[bin_indices].add(class_weights)
    likelihoods = (counts / counts.sum(axis=(0, 1, 2), keepdims=True).clip(1e-6))[bin_indices]
    prior = apply_gaussian_blur(saliency, relative_sigma * len(saliency)).clip(0, 1)
    foreground, background = prior * likelihoods[..., 0], (1 - prior) * likelihoods[..., 1]
    return apply_gaussian_blur(foreground / (foreground + background + 1e-12), 0.7)


def compute_foreground_contrast(saliency: ScalarMap, lab: LabImage) -> Float[Array, ""]:
    """Return the color contrast of the salient pixels with the background.

    This is their mean CIELAB distance to the mean background color, minus the same mean distance
    of the background pixels.
    """

    def compute_weighted_mean(values: Array, weights: ScalarMap) -> Array:
        return jnp.tensordot(weights, values, 2) / weights.sum().clip(1e-6)

    background_color = compute_weighted_mean(lab, 1 - saliency)
    distances = jnp.linalg.norm(lab - background_color[None, None], axis=-1)
    foreground_distance = compute_weighted_mean(distances, saliency**2)
    return foreground_distance - compute_weighted_mean(distances, 1 - saliency)

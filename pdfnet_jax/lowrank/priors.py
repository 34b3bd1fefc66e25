"""Foreground priors: the center prior, the FCN's prediction, and boundary connectivity."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pdfnet_jax.lowrank.features import LabImage, resize_square
from pdfnet_jax.lowrank.regions import (
    Regions,
    ScalarMap,
    compute_pairwise_distances,
    normalize_min_max,
)
from pdfnet_jax.models.network import Network, Params


def compute_center_prior(centroids: Float[Array, "n 2"]) -> Float[Array, " n"]:
    """Evaluate a centered Gaussian whose sigma is a quarter of the image size (equation 15)."""
    return jnp.exp(-jnp.square(centroids - 0.5).sum(axis=1) / (2 * 0.25**2))


def compute_fcn_prior(
    network: Network,
    params: Params,
    pixels: UInt8[Array, "t t 3"],
    logits: Float[Array, "z z"],
    *,
    zoom_factors: Sequence[float],
    size: int,
) -> ScalarMap:
    """Return the FCN's foreground probabilities, with multiscale test-time augmentation (TTA).

    Args:
        network: The FCN.
        params: Its parameters.
        pixels: The image, at the FCN's input size.
        logits: The FCN's output for `pixels`.
        zoom_factors: The additional input sizes, as multiples of the size of `pixels`. Their
            logits are averaged with `logits`.
        size: The size of the result in pixels.
    """
    all_logits = [logits]
    # Rotating each input too has no cost, and decorrelates the errors of the predictions.
    for rotation_count, zoom_factor in enumerate(zoom_factors, start=1):
        # A multiple of 32 is divisible by every stride of the backbone.
        input_size = len(pixels) + 32 * round((zoom_factor - 1) * len(pixels) / 32)
        augmented = resize_square(jnp.rot90(pixels, rotation_count).astype(float), input_size)
        all_logits.append(jnp.rot90(network(params, augmented[None])[0], -rotation_count))
    resized = [resize_square(x[..., None], size)[..., 0] for x in all_logits]
    return jax.nn.sigmoid(sum(resized) / len(resized))


def compute_boundary_prior(lab: LabImage, regions: Regions, *, geodesic_sigma: float) -> ScalarMap:
    """Return a training-free prior that treats regions connected to the border as background.

    The method is from Zhu, Liang, Wei and Sun, "Saliency Optimization from Robust Background
    Detection", CVPR 2014: background-weighted contrast, smoothed over similar neighbors.

    Args:
        lab: The image in CIELAB.
        regions: Its superpixels.
        geodesic_sigma: The geodesic color distance within which superpixels count as connected.
    """
    valid, colors, adjacency = regions.valid, regions.compute_means(lab), regions.adjacency
    color_distances = compute_pairwise_distances(colors, colors)
    border_labels = jnp.concatenate(
        [regions.labels[jnp.array([0, -1])], regions.labels.T[jnp.array([0, -1])]]
    )
    is_on_border = jnp.zeros_like(valid).at[border_labels].set(True)
    has_edge = adjacency | jnp.outer(is_on_border, is_on_border)

    # Subtract the noise level of the texture, which would accumulate across a uniform background.
    min_distances = color_distances.min(axis=1, where=adjacency, initial=jnp.inf)
    noise_level = jnp.nan_to_num(min_distances.mean(where=adjacency.any(axis=1)))
    edge_costs = jnp.where(has_edge, (color_distances - noise_level).clip(0), jnp.inf)
    affinity = jnp.exp(-0.5 * (compute_shortest_paths(edge_costs) / geodesic_sigma) ** 2)
    connectivity = (affinity @ is_on_border.astype(float)) / jnp.sqrt(affinity.sum(axis=1))
    background = 1 - jnp.exp(-0.5 * connectivity**2)

    centroids = regions.compute_centroids()
    spatial_weights = jnp.exp(-0.5 * (compute_pairwise_distances(centroids, centroids) / 0.4) ** 2)
    foreground = normalize_min_max((color_distances * spatial_weights) @ background, valid)
    foreground *= valid & (foreground > foreground.mean(where=valid))

    is_within_two_hops = has_edge | (adjacency.astype(float) @ adjacency.astype(float) > 0)
    smoothness = is_within_two_hops * (jnp.exp(-0.5 * (color_distances / 10) ** 2) + 0.1)
    system = jnp.diag(smoothness.sum(axis=1) + 5 * background + foreground + 1e-4) - smoothness
    saliency = jax.scipy.linalg.solve(system, foreground, assume_a="pos")
    return regions.to_map(normalize_min_max(saliency, valid))


def compute_shortest_paths(edge_costs: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return all shortest path lengths (Floyd-Warshall) for symmetric `edge_costs`."""

    def relax_paths(node: Array, lengths: Array) -> Array:
        row = lengths[node]
        return jnp.minimum(lengths, row[:, None] + row[None])

    initial_lengths = jnp.fill_diagonal(edge_costs, 0, inplace=False)
    return jax.lax.fori_loop(0, len(edge_costs), relax_paths, initial_lengths)

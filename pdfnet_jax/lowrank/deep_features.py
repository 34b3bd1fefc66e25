"""Deep features of three contexts: a superpixel, its neighborhood, and the rest of the image."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pdfnet_jax.lowrank.features import RGBImage
from pdfnet_jax.lowrank.regions import Regions, compute_pixel_centers

Encoder = Callable[[Float[Array, "b t t 3"]], Float[Array, "b _d"]]
"""A network that maps RGB images in [0, 1] to one feature vector each."""


def pool_feature_maps(
    feature_maps: Sequence[Float[Array, "_g _g _c"]], regions: Regions
) -> Float[Array, "n d"]:
    """Average the feature maps of one forward pass over the three contexts of each region.

    This is much cheaper than `extract_crop_features`.
    """
    region_count, pooled = len(regions.areas), []
    neighborhoods = (regions.adjacency | jnp.eye(region_count, dtype=bool)).astype(float)
    for feature_map in feature_maps:
        map_size = len(feature_map)
        cells = (compute_pixel_centers(len(regions.labels)) * map_size).astype(int)
        rows, columns = jnp.unstack(cells, axis=-1)
        overlap = jnp.zeros((region_count, map_size**2))
        overlap = overlap.at[regions.labels, rows * map_size + columns].add(1)
        contexts = overlap, neighborhoods @ overlap, overlap.sum(axis=0, keepdims=True) - overlap
        for weights in contexts:
            sums = weights @ feature_map.reshape(map_size**2, -1)
            pooled.append(sums / weights.sum(axis=1, keepdims=True).clip(1))
    return jnp.concatenate(pooled, axis=1)


def extract_crop_features(
    encoder: Encoder,
    image: RGBImage,
    regions: Regions,
    selected: Bool[Array, " n"],
    *,
    crop_size: int,
    fill_color: Float[Array, "3"],
) -> Float[Array, "n d"]:
    """Encode one crop for each context of each selected region, as the paper does (equations 8-10).

    Args:
        encoder: The feature extractor.
        image: The image to crop.
        regions: Its superpixels.
        selected: The mask of the regions to encode. The features of the others are 0.
        crop_size: The encoder's input size in pixels.
        fill_color: The color that masks the region in the crop of the whole image.
    """
    mean_colors = regions.compute_means(image)

    def encode_region(index: Array) -> Array:
        mask = regions.labels == index
        crop = partial(_crop_to_mask, crop_size=crop_size)
        crops = [
            crop(jnp.where(mask[..., None], image, mean_colors[index][None, None]), mask),
            crop(image, mask | regions.adjacency[index][regions.labels]),
            crop(jnp.where(mask[..., None], fill_color[None, None], image), jnp.ones_like(mask)),
        ]
        return encoder(jnp.stack(crops)).ravel()

    # The selected regions sort first, so the loop can stop after them.
    order = jnp.argsort(~selected, stable=True)

    def write_row(step: Array, features: Array) -> Array:
        return features.at[order[step]].set(encode_region(order[step]))

    zeros = jnp.zeros((len(selected), *jax.eval_shape(encode_region, order[0]).shape))
    return jax.lax.fori_loop(0, selected.sum(), write_row, zeros)


def _crop_to_mask(
    image: RGBImage, mask: Bool[Array, "s s"], crop_size: int
) -> Float[Array, "t t 3"]:
    """Crop `image` to the bounding box of `mask`, and resize the crop bilinearly."""
    projections = jnp.stack([mask.any(axis=1), mask.any(axis=0)])
    start, stop = projections.argmax(axis=1), len(image) - projections[:, ::-1].argmax(axis=1)
    scale = crop_size / (stop - start)
    return jax.image.scale_and_translate(
        image, (crop_size, crop_size, 3), (0, 1), scale, -start * scale, "bilinear", antialias=False
    )

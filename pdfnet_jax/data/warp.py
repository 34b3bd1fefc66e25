"""Affine resampling of square images, with reflection padding and mipmap antialiasing."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8, UInt32

Affine = Float[Array, "2 3"]
"""Maps an output (row, column, 1) to an input (row, column), in image sizes from the center."""

_MAX_MIPMAP_LEVELS = 4
_MIPMAP_BIAS = 0.4  # The next level takes over where an output pixel spans 2^0.6 = 1.5 pixels.


def warp_image(
    image: UInt8[Array, "s s c"],
    affine: Affine,
    output_size: int | None = None,
    *,
    antialias: bool = False,
) -> Float[Array, "t t c"]:
    """Resample bilinearly, with reflection padding. Flips and 90-degree rotations are exact.

    Args:
        image: The source. Its channel count must be a multiple of 4.
        affine: The transform.
        output_size: The size of the result. The default is that of `image`.
        antialias: Sample the mipmap level whose pixels are about as large as the output's.
    """
    output_size = output_size or len(image)
    levels = _build_mipmap(image) if antialias else [image]
    size: int | Array = len(image)
    start: int | Array = 0
    if len(levels) > 1:
        area = abs(affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0])
        level = jnp.log2(area * (len(image) / output_size) ** 2) / 2 + _MIPMAP_BIAS
        level = level.clip(0, len(levels) - 1).astype(jnp.int32)
        sizes = np.array([len(each) for each in levels], np.int32)
        size, start = jnp.asarray(sizes)[level], jnp.asarray(np.cumsum(sizes**2) - sizes**2)[level]

    grid = jnp.indices((output_size, output_size), jnp.float32) + 0.5 - output_size / 2
    rows, columns = grid * (size / output_size)
    coordinates = jnp.stack(
        [a * rows + b * columns + (shift + 0.5) * size for a, b, shift in affine]
    )
    coordinates = jnp.abs(coordinates - 2 * size * jnp.round(coordinates / (2 * size)))
    coordinates = jnp.clip(coordinates - 0.5, 0, size - 1)
    corner = jnp.minimum(coordinates.astype(jnp.int32), size - 2)
    row_weight, column_weight = (coordinates - corner)[..., None]
    words = jnp.concatenate([_pack_channels(each) for each in levels])

    def gather_neighbor(offset: int | Array) -> Float[Array, "t t c"]:
        neighbor_words = words.at[start + corner[0] * size + corner[1] + offset].get(mode="clip")
        neighbor = jax.lax.bitcast_convert_type(neighbor_words, jnp.uint8)
        return neighbor.reshape(output_size, output_size, -1).astype(jnp.float32)

    top = (1 - column_weight) * gather_neighbor(0) + column_weight * gather_neighbor(1)
    bottom = (1 - column_weight) * gather_neighbor(size) + column_weight * gather_neighbor(size + 1)
    return (1 - row_weight) * top + row_weight * bottom


def _pack_channels(image: UInt8[Array, "s s c"]) -> UInt32[Array, "pixels words"]:
    """Pack four channels into a word, which takes a quarter of the gathers of `map_coordinates`."""
    return jax.lax.bitcast_convert_type(image.reshape(len(image) ** 2, -1, 4), jnp.uint32)


def _build_mipmap(image: UInt8[Array, "s s c"]) -> list[Array]:
    """Return `image` and its averages over 2 x 2 blocks, repeated while the size is even."""
    levels = [image]
    while len(levels) < _MAX_MIPMAP_LEVELS and len(image) % 2 == 0 and len(image) >= 4:
        wide = image.astype(jnp.uint16)
        blocks = (wide[row::2, column::2] for row, column in itertools.product((0, 1), repeat=2))
        levels.append(image := ((sum(blocks, jnp.uint16(2))) // 4).astype(jnp.uint8))
    return levels

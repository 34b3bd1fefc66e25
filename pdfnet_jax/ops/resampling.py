"""Resizing, pooling, and conversion between pixels and patches."""

import jax
from jaxtyping import Array, Float, Shaped


def resize(x: Float[Array, "b h w c"], size: tuple[int, ...]) -> Float[Array, "b H W c"]:
    """Resize bilinearly to `size` = (height, width), with half-pixel centers."""
    return jax.image.resize(x, (x.shape[0], *size, x.shape[-1]), "bilinear")


def max_pool(x: Float[Array, "b h w c"]) -> Float[Array, "b h//2 w//2 c"]:
    """Apply 2 x 2 max pooling with stride 2."""
    batch_size, height, width, channels = x.shape
    return x.reshape(batch_size, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def to_patches(
    x: Shaped[Array, "b h w c"], patch_size: int
) -> Shaped[Array, "b rows columns values"]:
    """Flatten each square patch into channels (space-to-depth), in (row, column, channel) order."""
    batch_size, height, width, channels = x.shape
    row_count, column_count = height // patch_size, width // patch_size
    patches = x.reshape(batch_size, row_count, patch_size, column_count, patch_size, channels)
    return patches.swapaxes(2, 3).reshape(batch_size, row_count, column_count, -1)


def from_patches(
    x: Shaped[Array, "b rows columns values"], patch_size: int
) -> Shaped[Array, "b h w c"]:
    """Invert `to_patches` (depth-to-space, or pixel shuffle)."""
    batch_size, row_count, column_count, _ = x.shape
    height, width = row_count * patch_size, column_count * patch_size
    patches = x.reshape(batch_size, row_count, column_count, patch_size, patch_size, -1)
    return patches.swapaxes(2, 3).reshape(batch_size, height, width, -1)

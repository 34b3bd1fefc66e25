"""Winograd convolution F(m x m, 3 x 3), with a quarter or a fifth of the multiplications.

An m x m output tile is A^T [(G k G^T) * (B^T x B)] A, for an n x n input tile x and n = m + 2
(Lavin and Gray, CVPR 2016). Summed over channels, the elementwise * becomes n x n matrix products.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from pdfnet_jax.ops.derivatives import with_vjp

Features = Float[Array, "b h w c"]
Kernel = Float[Array, "3 3 c d"]

# The finite interpolation points for each tile size m, chosen for small rounding errors.
_INTERPOLATION_POINTS = {4: (0, 1, -1, 2, -0.5), 6: (0, 1, -1, 2, -2, 0.5, -0.5)}
# The kernel transform takes as long as multiplying the kernel with this many tiles.
_KERNEL_TRANSFORM_COST = 32

# The transforms would amplify the rounding errors of a lower precision.
_matmul_highest = functools.partial(jnp.matmul, precision="highest")


@jax.jit
def _compute_winograd_vjp(inputs: tuple[Array, Kernel], cotangent: Array) -> tuple[Array, Kernel]:
    # Without the barriers, XLA saves the transformed tiles of the forward pass, and schedules all
    # kernel gradients last. Both increase peak memory.
    (x, kernel), cotangent = lax.optimization_barrier((inputs, cotangent))
    tile_size = _select_tile_size(x)
    a, g, b = _build_transform_matrices(tile_size)
    products = _matmul_highest(
        _transform_tiles(b.T, x, tile_size).mT, _transform_tiles(a, cotangent, tile_size)
    )
    kernel_gradient = _transform_kernel(g.T, products)
    kernel_gradient, cotangent = lax.optimization_barrier((kernel_gradient, cotangent))
    return winograd_conv(cotangent, kernel[::-1, ::-1].mT), kernel_gradient


@with_vjp(_compute_winograd_vjp)
@jax.jit
def winograd_conv(x: Features, kernel: Kernel) -> Float[Array, "b h w d"]:
    """Cross-correlate `x` with a 3 x 3 `kernel`, with stride 1 and "SAME" padding."""
    batch_size, height, width, _ = x.shape
    tile_size = _select_tile_size(x)
    a, g, b = _build_transform_matrices(tile_size)
    # Without a joint barrier, XLA transforms all layers' kernels first, at 4 times their memory.
    x, kernel = lax.optimization_barrier((x, kernel))
    products = _matmul_highest(_transform_tiles(b.T, x, tile_size), _transform_kernel(g, kernel))
    row_count, column_count = _get_grid_shape(x, tile_size)
    tiles = products.reshape(*products.shape[:2], batch_size, row_count, column_count, -1)
    for axis in (3, 4):
        tiles = lax.optimization_barrier(_combine_slices(a.T, list(tiles), axis=axis))
    padded = tiles.reshape(batch_size, tile_size * row_count, tile_size * column_count, -1)
    return padded[:, :height, :width]


def _get_grid_shape(x: Features, tile_size: int) -> tuple[int, int]:
    return math.ceil(x.shape[1] / tile_size), math.ceil(x.shape[2] / tile_size)


def _select_tile_size(x: Features) -> int:
    def estimate_cost(tile_size: int) -> int:
        tile_count = len(x) * math.prod(_get_grid_shape(x, tile_size))
        return (tile_size + 2) ** 2 * (tile_count + _KERNEL_TRANSFORM_COST)

    return min(_INTERPOLATION_POINTS, key=estimate_cost)


def _build_transform_matrices(tile_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return A, G and B (Toom-Cook): A and G evaluate polynomials, and B interpolates."""

    def build_vandermonde(term_count: int) -> np.ndarray:
        finite_rows = np.vander(_INTERPOLATION_POINTS[tile_size], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])  # The last point is infinity.

    interpolation = np.linalg.inv(build_vandermonde(tile_size + 2))
    return build_vandermonde(tile_size), build_vandermonde(3), interpolation


def _transform_kernel(matrix: np.ndarray, x: Float[Array, "k k c d"]) -> Float[Array, "n n c d"]:
    """Compute M x M^T over the first two axes."""
    for _ in range(2):
        x = lax.optimization_barrier(_combine_slices(matrix, list(x), axis=1))
    return x


def _transform_tiles(
    matrix: np.ndarray, x: Features, tile_size: int
) -> Float[Array, "n n tiles c"]:
    """Compute M t M^T for each tile t, extended by a halo to the column count of M."""
    window_size = matrix.shape[1]
    halo = (window_size - tile_size) // 2
    padding = [(halo, halo + -length % tile_size) for length in x.shape[1:3]]
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    for output_axis, axis in ((0, 1), (1, 3)):
        extent = x.shape[axis] - window_size + 1
        slices = [
            lax.slice_in_dim(x, start, start + extent, tile_size, axis)
            for start in range(window_size)
        ]
        x = lax.optimization_barrier(_combine_slices(matrix, slices, axis=output_axis))
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def _combine_slices(matrix: np.ndarray, slices: Sequence[Array], *, axis: int) -> Array:
    """Compute `matrix @ slices` along a new `axis`, as one fused elementwise loop.

    A matmul is slower, because the contracted dimension is small.
    """
    shape = (*slices[0].shape[:axis], len(matrix), *slices[0].shape[axis:])
    slice_axes = [index for index in range(len(shape)) if index != axis]
    # `lax` primitives trace several times faster than `jnp` operators, which reduces start-up time.
    terms = (
        lax.mul(
            lax.broadcast_in_dim(column, shape, [axis]), lax.broadcast_in_dim(x, shape, slice_axes)
        )
        for column, x in zip(matrix.T.astype(slices[0].dtype), slices, strict=True)
    )
    return functools.reduce(lax.add, terms)

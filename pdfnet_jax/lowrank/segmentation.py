"""SLIC and watershed superpixels, with one seed in each cell of a square grid."""

import functools
from collections.abc import Callable
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from pdfnet_jax import ops
from pdfnet_jax.lowrank.features import LabImage
from pdfnet_jax.lowrank.regions import LabelMap, ScalarMap, compute_pixel_centers

_CELL_OFFSETS = np.array(list(product((-1, 0, 1), repeat=2)))  # The 3 x 3 neighborhood of a cell.
_SLIC_ITERATIONS = 10
_UNLABELED = -1


def slic(lab: LabImage, grid_size: int, *, compactness: float = 20.0) -> LabelMap:
    """Segment an image by k-means in color and position (Achanta et al., TPAMI 2012).

    Each pixel is compared with the cluster centers of the nine nearest grid cells.

    Args:
        lab: The image in CIELAB.
        grid_size: The number of grid cells per axis. It must divide the image size.
        compactness: The weight of position. The squared distance is
            `d_lab**2 + (compactness * d_xy / cell_size)**2`.

    Returns:
        Labels in [0, `grid_size**2`). Each superpixel is connected.
    """
    cell_size = len(lab) // grid_size
    points = jnp.concatenate(
        [lab, compactness * grid_size * compute_pixel_centers(len(lab))], axis=-1
    )
    # All pixels of a cell have the same nine candidates, so an iteration is two batched matmuls.
    cells = ops.to_patches(points[None], cell_size)
    cells = cells.reshape(grid_size, grid_size, cell_size**2, 5).mT
    origins = cells.mean(axis=-1)
    cells = jnp.concatenate([cells - origins[..., None], jnp.ones_like(cells[:, :, :1])], axis=2)

    def assign_pixels(centers: Array) -> Array:
        """Return the index in `_CELL_OFFSETS` of each pixel's nearest center."""
        candidates = jnp.stack(
            [_shift_array(centers, offset, fill_value=1e6) - origins for offset in _CELL_OFFSETS],
            axis=2,
        )
        coefficients = jnp.concatenate(
            [-2 * candidates, jnp.square(candidates).sum(-1, keepdims=True)], axis=-1
        )
        costs = jnp.matmul(coefficients, cells, precision="highest")
        return _compute_argmin([costs[:, :, index] for index in range(9)])

    def update_centers(_: Array, centers: Array) -> Array:
        one_hot = assign_pixels(centers)[:, :, None] == jnp.arange(9).reshape(1, 1, 9, 1)
        sums = jnp.matmul(one_hot.astype(float), cells.mT, precision="highest")
        sums = sums.at[..., :5].add(sums[..., 5:] * origins[:, :, None])
        totals = jnp.stack(
            [_shift_array(sums[:, :, index], -offset) for index, offset in enumerate(_CELL_OFFSETS)]
        ).sum(0)
        return jnp.where(totals[..., 5:] > 0, totals[..., :5] / totals[..., 5:], centers)

    assignments = assign_pixels(jax.lax.fori_loop(0, _SLIC_ITERATIONS, update_centers, origins))
    cell_labels = jnp.arange(grid_size**2).reshape(grid_size, grid_size, 1)
    labels = cell_labels + jnp.array(_CELL_OFFSETS @ (grid_size, 1))[assignments]
    return _enforce_connectivity(ops.from_patches(labels[None], cell_size)[0, ..., 0], grid_size**2)


def watershed(gradient: ScalarMap, grid_size: int) -> LabelMap:
    """Segment an image by a watershed, with a marker at the minimum of each grid cell.

    Args:
        gradient: The image's gradient magnitude. The cost of a path is its maximum along the path.
        grid_size: The number of grid cells per axis. It must divide the image size.

    Returns:
        Labels in [0, `grid_size**2`).
    """
    cell_size = len(gradient) // grid_size
    minima = ops.to_patches(gradient[None, ..., None], cell_size).argmin(axis=-1, keepdims=True)
    cell_labels = jnp.arange(grid_size**2).reshape(1, grid_size, grid_size, 1)
    is_marker = jnp.arange(cell_size**2).reshape(1, 1, 1, -1) == minima
    markers = ops.from_patches(jnp.where(is_marker, cell_labels, _UNLABELED), cell_size)[0, ..., 0]

    def relax_costs(costs: ScalarMap) -> ScalarMap:
        min_neighbor_costs = _compute_minimum(_get_neighbors(costs, jnp.inf))
        return jnp.minimum(costs, jnp.maximum(gradient, min_neighbor_costs))

    costs = _iterate_to_fixed_point(relax_costs, jnp.where(markers >= 0, gradient, jnp.inf))
    neighbor_costs = _get_neighbors(costs, jnp.inf)
    is_cheapest = [cost == _compute_minimum(neighbor_costs) for cost in neighbor_costs]
    return _propagate_labels(markers, lambda direction, _: is_cheapest[direction])


def compute_gradient_magnitude(gray: ScalarMap) -> ScalarMap:
    """Return the Sobel magnitude of `gray`, after a Gaussian blur with a sigma of 1 pixel."""
    padded = jnp.pad(apply_gaussian_blur(gray, 1.0), 1, "symmetric")
    dy, dx_transposed = padded[2:] - padded[:-2], (padded[:, 2:] - padded[:, :-2]).T
    dy, dx_transposed = (d[:, :-2] + 2 * d[:, 1:-1] + d[:, 2:] for d in (dy, dx_transposed))
    return jnp.hypot(dy, dx_transposed.T)


def apply_gaussian_blur(x: ScalarMap, sigma: float) -> ScalarMap:
    """Blur `x` with a Gaussian of `sigma` pixels, whose weights are renormalized at the border."""
    kernel = np.exp(-0.5 * (np.subtract.outer(*[np.arange(len(x))] * 2) / sigma) ** 2)
    kernel = np.where(kernel > 1e-6, kernel / kernel.sum(axis=1, keepdims=True), 0)
    return jnp.einsum("ij,jk,lk->il", kernel, x, kernel, precision="highest")


def _enforce_connectivity(labels: LabelMap, label_count: int) -> LabelMap:
    """Keep the component of each label nearest its centroid, and merge the rest into neighbors."""
    flat, positions = labels.ravel(), compute_pixel_centers(len(labels)).reshape(-1, 2)
    sums = jax.ops.segment_sum(jnp.c_[positions, jnp.ones(len(flat))], flat, label_count)[flat]
    squared_distances = jnp.square(positions - sums[:, :2] / sums[:, 2:]).sum(axis=1)
    is_nearest = (
        squared_distances == jax.ops.segment_min(squared_distances, flat, label_count)[flat]
    )
    seed_indices = jax.ops.segment_max(
        jnp.where(is_nearest, jnp.arange(len(flat)), -1), flat, label_count
    )
    seeds = jnp.where(seed_indices[flat] == jnp.arange(len(flat)), flat, _UNLABELED)
    components = _propagate_labels(
        seeds.reshape(labels.shape), lambda _, neighbor_labels: neighbor_labels == labels
    )
    return _propagate_labels(components, lambda *_: True)


def _propagate_labels(labels: LabelMap, is_allowed: Callable) -> LabelMap:
    """Copy labels to unlabeled neighbors wherever `is_allowed(direction, neighbor_labels)`."""

    def dilate_labels(labels: LabelMap) -> LabelMap:
        for direction, neighbor_labels in enumerate(_get_neighbors(labels, _UNLABELED)):
            should_copy = (labels < 0) & is_allowed(direction, neighbor_labels)
            labels = jnp.where(should_copy, neighbor_labels, labels)
        return labels

    return _iterate_to_fixed_point(dilate_labels, labels)


def _iterate_to_fixed_point(
    update: Callable, initial: Shaped[Array, "s s"]
) -> Shaped[Array, "s s"]:
    """Apply `update` until nothing changes, which takes at most one iteration per pixel."""

    def run_two_iterations(state: tuple) -> tuple:
        iteration, _, current = state
        updated = update(jax.lax.optimization_barrier(update(current)))
        return iteration + 2, (updated != current).any(), updated

    def should_continue(state: tuple) -> Array:
        iteration, has_changed, _ = state
        return has_changed & (iteration < initial.size)

    return jax.lax.while_loop(should_continue, run_two_iterations, (0, True, initial))[2]


def _get_neighbors(x: Array, fill_value: float | int) -> list[Array]:
    """Return the values of each pixel's 4-connected neighbors, as one array per direction."""
    return [_shift_array(x, offset, fill_value) for offset in ((0, 1), (1, 0), (0, -1), (-1, 0))]


def _shift_array(
    x: Array, offset: np.ndarray | tuple[int, int], fill_value: float | int = 0
) -> Array:
    """Return y with `y[i, j] = x[i + offset[0], j + offset[1]]`, or `fill_value` outside `x`."""
    padding = [(-int(shift), int(shift), 0) for shift in (*offset, *[0] * (x.ndim - 2))]
    return jax.lax.pad(x, jnp.asarray(fill_value, x.dtype), padding)


def _compute_minimum(arrays: list[Array]) -> Array:
    return functools.reduce(jnp.minimum, arrays)


def _compute_argmin(arrays: list[Array]) -> Array:
    """Return the elementwise argmin. Unlike `jnp.argmin`, this fuses into one vectorized loop."""
    minimum = _compute_minimum(arrays)
    return _compute_minimum(
        [jnp.where(array == minimum, index, len(arrays)) for index, array in enumerate(arrays)]
    )

"""Robust PCA, by the inexact augmented Lagrange multiplier method (Lin, Chen and Ma, 2010)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

Matrix = Float[Array, "m n"]

# By default a TPU rounds the operands to bfloat16, whose error far exceeds the tolerance.
_matmul = partial(jnp.matmul, precision="highest")


class Decomposition(NamedTuple):
    """The two parts of a matrix, each of its shape.

    Attributes:
        low_rank: The low-rank part L.
        sparse: The sparse part S, which contains the outliers.
    """

    low_rank: Matrix
    sparse: Matrix


class DiagnosedDecomposition(NamedTuple):
    """A `Decomposition`, with the state in which the solver stopped.

    Attributes:
        low_rank: The low-rank part L.
        sparse: The sparse part S.
        iteration_count: The number of iterations that ran.
        residual: The Frobenius norm of `data - L - S`, as a fraction of the norm of `data`. The
            solver has converged if this is at most `tolerance`. Its gradient is zero.
    """

    low_rank: Matrix
    sparse: Matrix
    iteration_count: Int[Array, ""]
    residual: Float[Array, ""]


class _State(NamedTuple):
    iteration: Array
    low_rank: Array
    sparse: Array
    dual: Array


@partial(jax.jit, static_argnames=("max_iterations", "return_diagnostics"))
def robust_pca(
    data: Float[ArrayLike, "m n"],
    *,
    sparsity: ArrayLike | None = None,
    tolerance: float | Array = 3e-4,
    max_iterations: int = 40,
    return_diagnostics: bool = False,
) -> Any:
    """Decompose a matrix into a low-rank part and a sparse part (robust PCA).

    This minimizes `nuclear_norm(L) + sparsity * sum(abs(S))` subject to `data = L + S`, which is
    equation 17 of Zhang and He (2020). The solver is the inexact augmented Lagrange multiplier
    (ALM) method of Lin, Chen and Ma (2010). It is jitted. Use `jax.vmap` for a batch.
    `jax.grad` differentiates the iterations that ran, with respect to `data` and `sparsity`.

    Args:
        data: An m x n matrix of finite values. Zero columns, such as padding, are zero in both
            parts.
        sparsity: The weight lambda of the L1 term, by default `1 / sqrt(max(m, n))`. A larger
            value gives a sparser S.
        tolerance: The solver stops when the Frobenius norm of `data - L - S` is at most this
            fraction of the norm of `data`. In float32, the residual plateaus near 1e-4, because
            singular values are computed from the Gram matrix.
        max_iterations: The solver stops after this many iterations, even if it has not converged.
            Each value compiles a new program.
        return_diagnostics: Also return the iteration count and the relative residual.

    Returns:
        The named tuple `(low_rank, sparse)` of L and S or, with `return_diagnostics`,
        `(low_rank, sparse, iteration_count, residual)`.

    Examples:
        >>> low_rank, sparse = robust_pca(jnp.ones((20, 30)).at[3, 4].add(9))
        >>> round(float(low_rank[3, 4])), round(float(sparse[3, 4]))
        (1, 9)
    """
    matrix = jnp.asarray(data, float)
    l1_weight = jnp.asarray(max(matrix.shape) ** -0.5 if sparsity is None else sparsity, float)
    is_tall = matrix.shape[0] > matrix.shape[1]  # The Gram matrix must be the smaller one.
    scale = jnp.abs(matrix).max()
    # The squares of the matrix must neither overflow nor underflow.
    matrix = (matrix.T if is_tall else matrix) / jnp.where(scale > 0, scale, 1)
    state = _solve(max_iterations, matrix, l1_weight, jnp.asarray(tolerance, float))
    low_rank, sparse = (scale * (x.T if is_tall else x) for x in (state.low_rank, state.sparse))
    if not return_diagnostics:
        return Decomposition(low_rank, sparse)
    residual = _compute_residual(matrix, state) / jnp.linalg.norm(matrix).clip(1)
    return DiagnosedDecomposition(
        low_rank, sparse, state.iteration, jax.lax.stop_gradient(residual)
    )


def _run_alm(
    max_iterations: int, matrix: Matrix, l1_weight: Array, tolerance: Array, *, use_scan: bool
) -> _State:
    """Iterate on a matrix whose largest magnitude is 1. Only `use_scan` supports reverse mode."""
    spectral_norm = jnp.sqrt(jnp.linalg.eigvalsh(_matmul(matrix, matrix.T))[-1].clip(1))
    max_residual = tolerance * jnp.linalg.norm(matrix)

    def should_continue(state: _State) -> Array:
        return (state.iteration < max_iterations) & (
            _compute_residual(matrix, state) > max_residual
        )

    def run_iteration(state: _State) -> _State:
        iteration, low_rank, _, dual = state
        mu = 1.25 / spectral_norm * jnp.minimum(1.5**iteration, 1e7)
        sparse = _apply_soft_threshold(matrix - low_rank + dual / mu, l1_weight / mu)
        low_rank = _threshold_singular_values(matrix - sparse + dual / mu, 1 / mu)
        return _State(iteration + 1, low_rank, sparse, dual + mu * (matrix - low_rank - sparse))

    @jax.checkpoint  # The backward pass then stores only the state of each iteration.
    def run_unless_converged(state: _State, _: None) -> tuple[_State, None]:
        return jax.lax.cond(should_continue(state), run_iteration, lambda s: s, state), None

    zeros = jnp.zeros_like(matrix)
    state = _State(jnp.int32(0), zeros, zeros, matrix / jnp.maximum(spectral_norm, 1 / l1_weight))
    if use_scan:
        return jax.lax.scan(run_unless_converged, state, length=max_iterations)[0]
    return jax.lax.while_loop(should_continue, run_iteration, state)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(max_iterations: int, matrix: Matrix, l1_weight: Array, tolerance: Array) -> _State:
    """Use a `while_loop`, which stops early under `vmap` too, unless derivatives are needed."""
    return _run_alm(max_iterations, matrix, l1_weight, tolerance, use_scan=False)


@_solve.defjvp
def _differentiate_solver(max_iterations: int, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(partial(_run_alm, max_iterations, use_scan=True), primals, tangents)


def _compute_residual(matrix: Matrix, state: _State) -> Array:
    return jnp.linalg.norm(matrix - state.low_rank - state.sparse)


def _apply_soft_threshold(x: Matrix, threshold: Array) -> Matrix:
    return x - jnp.clip(x, -threshold, threshold)


def _threshold_singular_values(x: Matrix, threshold: Array) -> Matrix:
    """Soft-threshold the singular values of `x`. Its Gram matrix replaces a slower SVD."""
    return _matmul(_compute_shrinkage(_matmul(x, x.T), threshold), x)


@jax.custom_jvp
def _compute_shrinkage(gram: Float[Array, "m m"], threshold: Array) -> Float[Array, "m m"]:
    """Map each eigenvalue s^2 of `gram` to max(1 - threshold / s, 0)."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(gram)
    shrinkage = 1 - threshold / jnp.maximum(jnp.sqrt(eigenvalues.clip(0)), threshold)
    return _matmul(eigenvectors * shrinkage[None], eigenvectors.T)


@_compute_shrinkage.defjvp
def _differentiate_shrinkage(primals: tuple, tangents: tuple) -> tuple:
    """Apply the Daleckii-Krein formula. The JVP of `eigh` is infinite at repeated eigenvalues."""
    (gram, threshold), (gram_tangent, threshold_tangent) = primals, tangents
    eigenvalues, basis = jnp.linalg.eigh(gram)
    clipped = jnp.maximum(eigenvalues, threshold**2)
    is_kept, s = eigenvalues > threshold**2, jnp.sqrt(clipped)
    gaps = eigenvalues[:, None] - eigenvalues[None]
    # The divided differences of the shrinkage, factored so that close eigenvalues do not cancel.
    kept_fractions = jnp.where(gaps == 0, is_kept[None], (clipped[:, None] - clipped[None]) / gaps)
    slopes = kept_fractions * threshold / (s[:, None] * s[None] * (s[:, None] + s[None]))
    rotated_tangent = slopes * _matmul(_matmul(basis.T, gram_tangent), basis)
    rotated_tangent -= jnp.diag(is_kept / s) * threshold_tangent
    return _compute_shrinkage(gram, threshold), _matmul(_matmul(basis, rotated_tangent), basis.T)

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax.lowrank import robust_pca


def generate_parts(seed, shape=(53, 400)):
    """Return a matrix of rank 3, and a sparse matrix with 3% nonzero entries."""
    rng = np.random.default_rng(seed)
    low_rank = rng.standard_normal((shape[0], 3)) @ rng.standard_normal((3, shape[1]))
    return low_rank, (rng.random(shape) < 0.03) * rng.uniform(-10, 10, shape)


@pytest.fixture(scope="module")
def matrices():
    return np.stack([sum(generate_parts(1)), generate_parts(2)[0], np.zeros((53, 400))])


@pytest.fixture(scope="module")
def batched_result(matrices):
    return jax.vmap(robust_pca)(matrices)


@pytest.mark.parametrize(
    ("shape", "scale"), [((53, 400), 1), ((200, 90), 1e-25), ((53, 400), 1e25)]
)
def test_robust_pca_recovers_low_rank_and_sparse_parts(shape, scale):
    parts = generate_parts(0, shape)
    for actual, expected in zip(robust_pca(scale * sum(parts)), parts, strict=True):
        error = np.linalg.norm(np.float64(actual) / scale - expected)
        assert error < 5e-3 * np.linalg.norm(expected)


def test_robust_pca_under_vmap_matches_unbatched(matrices, batched_result):
    for matrix, actual in zip(matrices, batched_result.sparse, strict=True):
        np.testing.assert_allclose(actual, robust_pca(matrix).sparse, atol=2e-3)


def test_robust_pca_returns_zeros_for_zero_matrix(batched_result):
    assert not np.any(np.array(batched_result)[:, 2])


def test_robust_pca_requests_highest_precision_on_tpu():
    program = jax.export.export(robust_pca, platforms=["tpu"])(np.ones((5, 9), "f4")).mlir_module()
    # Select the matmuls with the data's 9 columns. The others belong to the TPU's eigh.
    matmuls = [line for line in program.splitlines() if "dot_general" in line and "x9x" in line]
    assert matmuls
    assert all("HIGHEST" in line for line in matmuls)


def test_robust_pca_diagnostics_report_convergence(matrices):
    low_rank, sparse, iteration_count, residual = robust_pca(matrices[0], return_diagnostics=True)
    expected = np.linalg.norm(matrices[0] - low_rank - sparse) / np.linalg.norm(matrices[0])
    assert residual == pytest.approx(expected, rel=1e-2)
    assert residual <= 3e-4
    earlier = robust_pca(
        matrices[0], max_iterations=int(iteration_count) - 1, return_diagnostics=True
    )
    assert earlier.iteration_count == iteration_count - 1
    assert earlier.residual > 3e-4


GRADIENT_SHAPE = (24, 12)


@jax.jit
@partial(jax.value_and_grad, argnums=(0, 1))
def compute_loss_and_gradients(data, sparsity):
    low_rank, sparse = robust_pca(data, sparsity=sparsity)
    return jnp.sin(low_rank).sum() + (sparse**2).sum()


@pytest.mark.parametrize("padding", [0, 4], ids=["full", "repeated-singular-values"])
def test_robust_pca_gradient_matches_finite_differences(padding):
    rng, step = np.random.default_rng(0), 1e-6
    data = sum(generate_parts(3, GRADIENT_SHAPE))
    data[:, :padding] = 0
    direction = rng.standard_normal(GRADIENT_SHAPE)
    with jax.enable_x64():
        _, (data_gradient, sparsity_gradient) = compute_loss_and_gradients(data, 0.3)
        actual = np.vdot(data_gradient, direction) + 0.5 * float(sparsity_gradient)
        after, before = (
            float(compute_loss_and_gradients(data + h * direction, 0.3 + 0.5 * h)[0])
            for h in (step, -step)
        )
    assert actual == pytest.approx((after - before) / (2 * step), rel=1e-4)


def test_robust_pca_gradient_is_finite_for_zero_matrix():
    with jax.enable_x64():
        _, (gradient, _) = compute_loss_and_gradients(np.zeros(GRADIENT_SHAPE), 0.3)
    assert np.isfinite(gradient).all()

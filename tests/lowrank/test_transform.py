import numpy as np

from pdfnet_jax.lowrank.transform import learn_transform


def compute_polar_factor(x):
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    return u @ vt


def test_learn_transform_matches_numpy_gradient_descent():
    rng = np.random.default_rng(0)
    backgrounds = rng.standard_normal((3, 6, 20)) * np.array([3, 1, 1, 0.1, 0.1, 0.1])[:, None]
    expected = np.eye(6)
    for _ in range(4):
        gradient = np.mean([compute_polar_factor(expected @ b) @ b.T for b in backgrounds], 0)
        expected -= 0.01 * (gradient - compute_polar_factor(expected))
        expected /= np.linalg.norm(expected, 2)
    assert expected[0, 0] < 0.6  # The reference is far from the initial identity.
    np.testing.assert_allclose(learn_transform(backgrounds, step_count=4), expected, atol=1e-4)

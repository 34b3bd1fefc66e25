import numpy as np

from pdfnet_jax.metrics.bootstrap import compute_intervals, draw_resamples


def test_draw_resamples_matches_seeded_multinomial():
    """Published intervals depend on this sampler and seed."""
    expected = np.random.default_rng(0).multinomial(20, np.full(20, 1 / 20), 1000)
    np.testing.assert_array_equal(list(draw_resamples(20)), expected)


def test_compute_intervals_covers_central_95_percent():
    np.testing.assert_allclose(compute_intervals({"mae": np.arange(1001)})["mae"], (25, 975))

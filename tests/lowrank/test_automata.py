import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from skimage import filters

from pdfnet_jax.lowrank import fuse_automata
from pdfnet_jax.lowrank.automata import compute_otsu_threshold
from tests.lowrank.helpers import normalize_min_max


def fuse_with_numpy(maps, weights):
    probabilities = [(normalize_min_max(x) + 0.001) / 1.002 for x in maps]
    logits = special.logit(probabilities)
    thresholds = [
        special.logit(float(compute_otsu_threshold(jnp.asarray(x.ravel())))) for x in probabilities
    ]
    for _ in range(5):
        votes = [w * np.sign(x - t) for w, x, t in zip(weights, logits, thresholds, strict=True)]
        logits = [x + 0.15 * (sum(votes) - vote) for x, vote in zip(logits, votes, strict=True)]
    return normalize_min_max(sum(normalize_min_max(special.expit(x)) for x in logits))


def test_fuse_automata_matches_numpy_on_nonconstant_maps():
    maps, weights = np.random.default_rng(0).beta(0.5, 1.5, (3, 20, 30)), [0.5, 1.0, 1.5]
    constant_map = np.ones((1, 20, 30))
    actual = fuse_automata(np.concatenate([255 * maps, constant_map]), np.r_[weights, 9])
    np.testing.assert_allclose(actual, fuse_with_numpy(maps, weights), atol=1e-4)


def test_fuse_automata_returns_zeros_for_constant_maps():
    assert not fuse_automata(np.ones((2, 4), np.uint8)).any()


def test_otsu_threshold_matches_scikit_image():
    values = normalize_min_max(np.random.default_rng(0).beta(0.6, 0.9, 5000))
    expected = filters.threshold_otsu(values) + 0.5 / 256  # From the bin center to its upper edge.
    assert compute_otsu_threshold(jnp.asarray(values)) == pytest.approx(expected)

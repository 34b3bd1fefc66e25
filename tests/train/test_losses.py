import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from pdfnet_jax.train.losses import (
    binary_cross_entropy,
    compute_edge_weights,
    iou_loss,
    structure_loss,
)


@pytest.mark.parametrize(
    ("loss", "expected"), [(binary_cross_entropy, np.log(2)), (iou_loss, 1 - 1.5 / 3.5)]
)
def test_loss_matches_closed_form(loss, expected):
    logits, targets = jnp.zeros((1, 2, 2)), jnp.array([[[1.0, 0], [0, 0]]])
    assert loss(logits, targets).item() == pytest.approx(expected)


def test_iou_loss_weights_equal_pixel_repetition():
    logits, targets = jnp.array([[[1.0, -2, 3]]]), jnp.array([[[1.0, 1, 0]]])
    repeated = (x[..., np.array([0, 1, 1, 1])] for x in (logits, targets))
    actual = iou_loss(logits, targets, jnp.array([[[1.0, 3, 0]]]))
    np.testing.assert_allclose(actual, iou_loss(*repeated), atol=1e-6)


def test_edge_weights_match_scipy():
    mask = np.pad(np.ones((20, 20), np.float32), 10)
    expected = 1 + 5 * np.abs(mask - ndimage.uniform_filter(mask, 15, mode="constant"))
    actual = compute_edge_weights(jnp.asarray(mask[None]), strength=5.0)[0]
    np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.parametrize("loss", [binary_cross_entropy, iou_loss])
@pytest.mark.parametrize("target", [0.0, 1.0])
def test_loss_is_zero_for_correct_prediction(loss, target):
    targets = jnp.full((1, 4, 4), target)
    assert loss(1e4 * (2 * targets - 1), targets).item() == 0


@pytest.mark.parametrize("loss", [binary_cross_entropy, iou_loss])
@pytest.mark.parametrize("target", [0.0, 1.0])
def test_loss_is_finite_for_saturated_incorrect_prediction(loss, target):
    targets = jnp.full((1, 4, 4), target)
    logits = -1e4 * (2 * targets - 1)
    value, gradient = jax.value_and_grad(lambda x: loss(x, targets).sum())(logits)
    assert value > 0.9
    chex.assert_tree_all_finite((value, gradient))


def test_structure_loss_matches_published_formula():
    rng = np.random.default_rng(0)
    logits, mask = rng.normal(size=(20, 24)), np.pad(np.ones((9, 12)), ((0, 11), (6, 6)))
    weights = 1 + 5 * abs(ndimage.uniform_filter(mask, 7, mode="constant") - mask)
    probabilities = 1 / (1 + np.exp(-logits))
    bce = np.average(-np.log(np.where(mask, probabilities, 1 - probabilities)), weights=weights)
    intersection = (probabilities * mask * weights).sum()
    union = ((probabilities + mask) * weights).sum() - intersection
    inputs = (np.float32(x[None]) for x in (logits, mask, np.ones_like(mask)))
    terms = jax.jit(structure_loss, static_argnames="kernel_size")(*inputs, kernel_size=7)
    expected = bce + 1 - (intersection + 1) / (union + 1)
    assert sum(terms.values()).item() == pytest.approx(expected, rel=1e-5)

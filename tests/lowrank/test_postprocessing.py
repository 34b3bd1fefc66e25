from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, special
from skimage import color

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.lowrank import postprocessing
from tests.lowrank.helpers import draw_normalized_image

combine_log_odds = jax.jit(partial(postprocessing.combine_log_odds, weights=(0.55, 1.1, 2.6)))


def draw_small_object():
    """Return an object's mask, the mask of its larger superpixel, and the CIELAB image."""
    object_mask, superpixel_mask = np.zeros((2, 96, 96))
    object_mask[40:44, 30:46], superpixel_mask[24:48, 24:48] = 1, 1
    lab = jnp.asarray(np.dstack([30 + 40 * object_mask, np.zeros((96, 96, 2))]))
    return object_mask, superpixel_mask, lab


def test_color_vote_matches_numpy_kernel_densities():
    lab = color.rgb2lab(np.asarray(draw_normalized_image(), float))
    saliency = ndimage.gaussian_filter(np.float64(draw_scene(2, (96, 96))[1] > 0), 3)
    indices = np.indices((96, 96))[..., None] + postprocessing.NEIGHBOR_OFFSETS.T[:, None, None]
    rows, columns = 95 - np.abs(95 - np.abs(indices))  # Reflect at the border.
    squared_distances = np.square(lab[rows, columns] - lab[:, :, None]).sum(axis=-1)
    kernel = np.exp(-squared_distances / (squared_distances.mean(axis=-1, keepdims=True) / 4 + 2))
    foreground, background = (
        (kernel * weights).sum(axis=-1) / (weights.sum(axis=-1) + 0.1)
        for weights in (saliency[rows, columns], 1 - saliency[rows, columns])
    )
    expected = (foreground - background) / (foreground + background + 1e-3)
    actual = jax.jit(postprocessing.compute_color_vote)(jnp.asarray(saliency), jnp.asarray(lab))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_combine_log_odds_preserves_object_smaller_than_superpixel():
    object_mask, superpixel_mask, lab = draw_small_object()
    prior = special.expit(24 * ndimage.gaussian_filter(object_mask, 2) - 10)
    combined, mean = combine_log_odds(prior, superpixel_mask, lab), (prior + superpixel_mask) / 2
    assert np.abs(combined - object_mask).sum() < np.abs(mean - object_mask).sum() / 5


def test_combine_log_odds_adds_no_false_positive():
    _, superpixel_mask, lab = draw_small_object()
    combined = combine_log_odds(np.full((96, 96), 1e-5), 1e-5 * superpixel_mask, lab)
    assert combined.max() < 0.5 / 255

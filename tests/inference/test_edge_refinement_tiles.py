"""Tiled edge refinement, and the edge gate that makes it exact."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.geo.arrays import resize_image
from pdfnet_jax.inference.edge_refinement import refine_edges
from pdfnet_jax.models.refiner import compute_edge_gate


@pytest.mark.parametrize(
    ("image_shape", "refined_shape"),
    [((1, 1), (160, 160)), ((5, 300), (160, 256)), ((200, 233), (200, 233))],
)
def test_edge_tiles_match_whole_image_refinement(image_shape, refined_shape):
    batch_sizes = []

    def refine_logits(images, coarse_logits):
        return coarse_logits + compute_edge_gate(jnp.asarray(coarse_logits)) * images[..., 0]

    def refine_and_count(images, coarse_logits):
        batch_sizes.append(len(images))
        return refine_logits(images, coarse_logits)

    image = np.random.default_rng(0).integers(0, 256, (*image_shape, 3), np.uint8)
    logits = np.full((160, 160), -1e6, np.float32)
    logits[15:55, 10:40] = 2e6
    expected = refine_logits(*(resize_image(x, refined_shape)[None] for x in (image, logits)))[0]
    np.testing.assert_allclose(refine_edges(refine_and_count, logits, image), expected, atol=0.5)
    assert sum(batch_sizes) <= 4


def test_edge_gate_selects_pixels_near_edges():
    masks = np.stack([draw_scene(seed, (64, 64))[1] for seed in range(5)])
    kernel = np.ones((1, 9, 9), bool)
    expected = ndimage.binary_dilation(masks, kernel) & ndimage.binary_dilation(~masks, kernel)
    np.testing.assert_allclose(compute_edge_gate(jnp.where(masks, 5.0, -5.0)), expected, atol=1e-6)

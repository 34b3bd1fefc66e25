"""Scale jitter, random crops, copy-paste, blur and noise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from pdfnet_jax.data.augment import AugmentConfig, augment_example, blur_image
from pdfnet_jax.data.batches import Batch
from pdfnet_jax.data.sampling import is_donor
from pdfnet_jax.data.warp import warp_image

GRAY, EMPTY = np.full((32, 32, 3), 100, np.uint8), np.zeros((32, 32), np.uint8)
SQUARE = np.pad(np.full((6, 6), 255, np.uint8), 13)
RAMPS = np.uint8(np.dstack([*(8 * np.indices((32, 32))), EMPTY]))


def augment_repeatedly(example, **options):
    augment = partial(augment_example, config=AugmentConfig(flips_and_turns=False, **options))
    keys = jax.random.split(jax.random.key(0), 64)
    return jax.device_get(jax.jit(jax.vmap(augment, (0, None)))(keys, example))


def measure_zoom(pixels):
    """Return the source pixels per output pixel of each sample of `RAMPS`."""
    down, right = (np.diff(pixels[..., :2], axis=axis)[:, :31, :31] / 8 for axis in (1, 2))
    areas = abs(down[..., 0] * right[..., 1] - down[..., 1] * right[..., 0])
    return np.sqrt(np.quantile(areas, 0.8, axis=(1, 2)))


def test_antialiased_warp_averages_fine_texture():
    checkerboard = np.uint8(np.dstack([255 * (np.indices((32, 32)).sum(0) % 2)] * 4))
    warp = jax.jit(partial(warp_image, antialias=True))
    np.testing.assert_allclose(warp(checkerboard, 3 * jnp.eye(2, 3)), 128, atol=0.01)
    np.testing.assert_array_equal(warp(checkerboard, jnp.eye(2, 3)), checkerboard)


def test_antialiased_resize_matches_block_means():
    image = np.random.default_rng(0).integers(256, size=(32, 32, 4), dtype=np.uint8)
    actual = jax.jit(partial(warp_image, output_size=8, antialias=True))(image, jnp.eye(2, 3))
    np.testing.assert_allclose(actual, image.reshape(8, 4, 8, 4, 4).mean(axis=(1, 3)), atol=1.01)


def test_scale_jitter_zooms_out_and_crops():
    ranges = {"zoom_out_range": (2.0, 2.0), "crop_range": (3.0, 3.0)}
    samples = augment_repeatedly(
        Batch(RAMPS, SQUARE), zoom_out_probability=0.3, crop_probability=0.3, **ranges
    )
    zooms = measure_zoom(samples.pixels)
    counts = [np.isclose(zooms, zoom, rtol=0.1).sum() for zoom in (1 / 3, 1, 2)]
    assert sum(counts) == 64
    assert min(counts) >= 10


def test_crop_skips_images_with_large_objects():
    samples = augment_repeatedly(Batch(RAMPS, ~SQUARE), crop_probability=1.0)
    assert (samples.pixels == RAMPS).all()


def test_copy_paste_labels_exactly_the_pasted_pixels():
    example = Batch(GRAY, EMPTY, valid=EMPTY, donor_images=2 * GRAY, donor_masks=SQUARE)
    samples = augment_repeatedly(example, copy_paste_probability=0.5)
    np.testing.assert_allclose(samples.pixels[..., 0], 100 + 100 * samples.target, atol=1e-3)
    np.testing.assert_array_equal(samples.weights, samples.target > 0.99)
    assert 20 <= samples.target.any(axis=(1, 2)).sum() <= 44


@pytest.mark.parametrize(
    ("mask", "expected"), [(SQUARE, True), (EMPTY, False), (np.roll(SQUARE, 13, 1), False)]
)
def test_donor_has_complete_object(mask, expected):
    assert is_donor(mask, float(mask.mean() / 255)) == expected


def test_blur_matches_scipy():
    image = np.random.default_rng(0).uniform(0, 255, (12, 12, 3)).astype(np.float32)
    expected = ndimage.gaussian_filter(image, 0.8, radius=3, axes=(0, 1))
    actual = jax.jit(partial(blur_image, sigma=0.8, max_sigma=1.2))(image)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_noise_has_bounded_deviation_and_preserves_target():
    samples = augment_repeatedly(Batch(GRAY, SQUARE), noise_probability=0.5, max_noise=10.0)
    deviations = samples.pixels.std(axis=(1, 2, 3))
    assert 20 <= np.count_nonzero(deviations) <= 44
    assert 8 < deviations.max() < 11
    assert (samples.target == SQUARE / 255).all()

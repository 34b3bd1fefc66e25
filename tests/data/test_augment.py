from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pdfnet_jax.data.augment import AugmentConfig, augment_example, sample_affine_warp
from pdfnet_jax.data.batches import Batch
from pdfnet_jax.data.warp import warp_image

CHANNELS = np.random.default_rng(0).integers(0, 256, (12, 12, 4), np.uint8)
IMAGE = CHANNELS[..., :3]


def draw_samples(config):
    """Augment an image, whose mask is its red channel, 100 times."""
    augment = partial(augment_example, example=Batch(IMAGE, IMAGE[..., 0]), config=config)
    return jax.device_get(jax.jit(jax.vmap(augment))(jax.random.split(jax.random.key(0), 100)))


def downsample_by_2(array):
    return array.reshape(32, 2, 32, 2, -1).mean(axis=(1, 3))


@pytest.fixture(scope="module")
def warped_samples():
    return draw_samples(AugmentConfig(warp_probability=1.0))


@pytest.fixture(scope="module")
def jittered_samples():
    return draw_samples(AugmentConfig(flips_and_turns=False, colour_jitter=0.5))


def test_default_augmentation_yields_exactly_eight_symmetries():
    symmetries = [np.rot90(flip, count) for flip in (IMAGE, IMAGE[::-1]) for count in range(4)]
    actual = {pixels.tobytes() for pixels in draw_samples(AugmentConfig()).pixels}
    assert actual == {np.float32(symmetry).tobytes() for symmetry in symmetries}


def test_warp_keeps_mask_aligned(warped_samples):
    red = warped_samples.pixels[..., 0]
    np.testing.assert_allclose(warped_samples.target * 255, red, atol=1e-3)


def test_warp_differs_for_each_key(warped_samples):
    assert len({pixels.tobytes() for pixels in warped_samples.pixels}) == 100


def test_warp_keeps_low_resolution_hints_aligned():
    ramps = np.dstack([*np.indices((64, 64))] * 4).astype(np.uint8) * 4
    example = Batch(ramps[..., :3], ramps[..., 0], downsample_by_2(ramps).astype(np.uint8))
    config = AugmentConfig(warp_probability=1.0, max_zoom=2.0)
    augment = jax.jit(augment_example, static_argnums=2)
    for seed in range(3):
        sample = augment(jax.random.key(seed), example, config)
        assert np.abs(downsample_by_2(sample.pixels) - sample.hints[..., :3]).mean() < 0.1


def test_color_jitter_changes_only_image(jittered_samples):
    assert np.allclose(jittered_samples.target * 255, IMAGE[..., 0])
    assert jittered_samples.pixels.std(axis=0).min() > 0


def test_color_jitter_clips_to_uint8_range(jittered_samples):
    assert (jittered_samples.pixels.min(), jittered_samples.pixels.max()) == (0, 255)


@given(st.integers(0, 1000))
def test_warp_image_matches_scipy(seed):
    affine = sample_affine_warp(jax.random.key(seed), max_zoom=3.0, max_shift=0.5)
    matrix, shift = np.float64(affine[:, :2]), np.float64(affine[:, 2])
    offset = 5.5 + 12 * shift - matrix @ [5.5, 5.5]
    expected = [
        ndimage.affine_transform(channel, matrix, offset, np.shape(channel), float, 1, "reflect")
        for channel in np.moveaxis(CHANNELS, -1, 0)
    ]
    actual = warp_image(jnp.array(CHANNELS), affine)
    np.testing.assert_allclose(actual, np.dstack(expected), atol=0.01)


def test_augment_example_reuses_no_prng_key(monkeypatch):
    """JAX's key reuse checker misses that `fold_in(key, 1)` equals `split(key)[1]`."""
    keys = []

    def record_key(sample, key, *arguments, **options):
        keys.append(jax.random.key_data(key).tobytes())
        return sample(key, *arguments, **options)

    for name in ("bernoulli", "normal", "uniform"):
        monkeypatch.setattr(jax.random, name, partial(record_key, getattr(jax.random, name)))
    config = AugmentConfig(warp_probability=0.5, colour_jitter=0.2, draft_shift=1.0)
    augment_example(
        jax.random.key(0), Batch(IMAGE, IMAGE[..., 0], coarse_logits=IMAGE[..., 1]), config
    )
    assert len(set(keys)) == len(keys) == 6

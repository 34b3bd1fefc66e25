import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage import color

from pdfnet_jax.lowrank import features
from tests.helpers import REFERENCES

RANDOM_IMAGE = np.random.default_rng(0).random((24, 24, 3), np.float32) ** 2


@pytest.fixture(scope="module")
def pyrtools_reference():
    with np.load(REFERENCES / "steerable.npz") as reference:
        return dict(reference)


@pytest.fixture(scope="module")
def steerable_bands(pyrtools_reference):
    spectrum = np.fft.fft2(pyrtools_reference["image"].astype(float))
    return np.fft.ifft2(spectrum * features.build_steerable_filters(32)).real


def test_to_lab_matches_scikit_image():
    actual = features.to_lab(jnp.array(RANDOM_IMAGE))
    np.testing.assert_allclose(actual, color.rgb2lab(RANDOM_IMAGE), atol=1e-3)


def test_color_features_match_scikit_image_hsv():
    hue, saturation = features.compute_color_features(jnp.array(RANDOM_IMAGE))[3:]
    expected = color.rgb2hsv(RANDOM_IMAGE)[..., :2]
    np.testing.assert_allclose(np.dstack([hue + 0.5, saturation]), expected, atol=1e-5)


@pytest.mark.parametrize("scale", range(3))
def test_steerable_filters_match_pyrtools(scale, steerable_bands, pyrtools_reference):
    decimated = 4**scale * steerable_bands[4 * scale : 4 * scale + 4, :: 2**scale, :: 2**scale]
    expected = pyrtools_reference[f"scale{scale}"]
    np.testing.assert_allclose(np.abs(decimated), np.abs(expected), atol=1e-4)


def test_pixel_features_contain_normalized_steerable_bands(steerable_bands, pyrtools_reference):
    image = jnp.asarray(np.dstack([pyrtools_reference["image"]] * 3), float)
    magnitudes = np.abs(steerable_bands)
    expected = 0.25 * magnitudes / magnitudes.max(axis=(1, 2), keepdims=True)
    actual = np.moveaxis(jax.jit(features.compute_pixel_features)(image)[..., 5:17], -1, 0)
    np.testing.assert_allclose(actual[4:], expected[4:], atol=1e-4)


@pytest.mark.parametrize(
    ("cycles", "filter_index"), [((0, 8), 0), ((4, 0), 18), ((0, 2), 24), ((3, 3), 15)]
)
def test_log_gabor_filters_select_wavelength_and_orientation(cycles, filter_index):
    responses = features.build_log_gabor_filters(48)[:, *cycles]
    frequency, wavelength = np.hypot(*cycles) / 48, 6 * 2 ** (filter_index // 12)
    expected_gain = np.exp(-(np.log(frequency * wavelength) ** 2) / 0.37115)
    assert responses.argmax() == filter_index
    assert responses.max() == pytest.approx(expected_gain, 1e-4)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import filters, measure, segmentation
from sklearn.metrics import adjusted_rand_score

from pdfnet_jax.lowrank.features import to_gray, to_lab
from pdfnet_jax.lowrank.segmentation import compute_gradient_magnitude, slic, watershed
from tests.lowrank.helpers import draw_normalized_image


@pytest.fixture(scope="module")
def image():
    return draw_normalized_image()


@pytest.fixture(scope="module")
def slic_labels(image):
    return np.asarray(jax.jit(slic, static_argnums=1)(to_lab(image), 6))


@pytest.fixture(scope="module")
def gradient(image):
    return compute_gradient_magnitude(to_gray(image))


@pytest.fixture(scope="module")
def watershed_labels(gradient):
    return np.asarray(jax.jit(watershed, static_argnums=1)(gradient, 6))


def test_gradient_magnitude_matches_scikit_image():
    gray = np.random.default_rng(0).random((24, 24, 3), np.float32)[..., 0] ** 2
    expected = filters.sobel(filters.gaussian(gray, 1, truncate=6)) * 4 * 2**0.5
    actual = compute_gradient_magnitude(jnp.array(gray))
    np.testing.assert_allclose(actual[6:-6, 6:-6], expected[6:-6, 6:-6], atol=1e-4)


def test_slic_matches_scikit_image(image, slic_labels):
    expected = segmentation.slic(
        np.asarray(image), n_segments=36, compactness=20, min_size_factor=0.25
    )
    assert adjusted_rand_score(slic_labels.ravel(), expected.ravel()) > 0.8


def test_slic_regions_are_connected(slic_labels):
    component_count = measure.label(slic_labels, background=-1, connectivity=1).max()
    assert component_count == len(np.unique(slic_labels))


def test_watershed_matches_scikit_image(gradient, watershed_labels):
    cells = np.kron(np.arange(36).reshape(6, 6), np.ones((16, 16), int))
    markers = np.zeros((96, 96), int)
    for label, position in enumerate(ndimage.minimum_position(gradient, cells, range(36)), 1):
        markers[position] = label
    expected = segmentation.watershed(np.asarray(gradient), markers)
    assert np.mean(watershed_labels + 1 == expected) > 0.9


def test_watershed_labels_every_pixel(watershed_labels):
    assert watershed_labels.min() == 0

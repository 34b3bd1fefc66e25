import numpy as np
import pytest

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.geo.arrays import resize_to_square

IMAGE = draw_scene(4, (64, 64))[0]
VALID = np.add(*np.indices((64, 64))) > 70


@pytest.fixture(scope="module")
def filled():
    return resize_to_square(IMAGE * VALID[..., None], VALID, 64)


def test_resize_to_square_preserves_valid_pixels(filled):
    np.testing.assert_array_equal(filled[VALID], IMAGE[VALID])


def test_resize_to_square_fills_nodata_from_valid_pixels(filled):
    assert set(map(tuple, filled[~VALID])) <= set(map(tuple, IMAGE[VALID]))


def test_resize_to_square_fills_nodata_with_texture(filled):
    assert np.abs(np.diff(filled[:30, :30].astype(int), axis=0)).mean() > 0.5

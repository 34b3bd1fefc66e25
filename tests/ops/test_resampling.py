import numpy as np
import pytest
from scipy import ndimage

from pdfnet_jax import ops
from tests.ops.helpers import sample_normal

pytestmark = pytest.mark.usefixtures("xla_optimizations")


def test_resize_is_bilinear_with_half_pixel_centers():
    x = sample_normal(1, 3, 5, 2)
    expected = ndimage.zoom(x, (1, 4, 4, 1), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(ops.resize(x, (12, 20)), expected, atol=1e-5)


def test_to_patches_flattens_in_row_major_order():
    x = sample_normal(2, 8, 12, 3)
    np.testing.assert_array_equal(ops.to_patches(x, 4)[1, 1, 2], x[1, 4:8, 8:12].ravel())


def test_from_patches_inverts_to_patches():
    x = sample_normal(2, 8, 12, 3)
    np.testing.assert_array_equal(ops.from_patches(ops.to_patches(x, 4), 4), x)

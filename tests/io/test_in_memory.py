import numpy as np
import pytest

from tests.geo.helpers import SQUARE_IMAGE, SQUARE_UINT16, read_pixels, read_valid_mask
from tests.helpers import write_raster

ARRAY_LAYOUTS = {
    "bands_last": SQUARE_UINT16,
    "bands_first": np.moveaxis(SQUARE_UINT16, -1, 0),
    "four_bands": np.dstack([SQUARE_UINT16, SQUARE_UINT16[..., 0]]),
    "float64": np.float64(SQUARE_UINT16),
}


@pytest.fixture(scope="module")
def file_pixels(tmp_path_factory):
    return read_pixels(write_raster(tmp_path_factory.mktemp("raster") / "a.tif", SQUARE_UINT16))


@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
def test_array_matches_file(file_pixels, layout):
    np.testing.assert_array_equal(read_pixels(ARRAY_LAYOUTS[layout]), file_pixels)


def test_array_uses_requested_bands(file_pixels):
    pixels = read_pixels(SQUARE_UINT16[..., ::-1], bands=(3, 2, 1))
    np.testing.assert_array_equal(pixels, file_pixels)


def test_array_in_unit_range_is_scaled_to_uint8():
    np.testing.assert_array_equal(read_pixels(SQUARE_IMAGE / 255), SQUARE_IMAGE)


def test_array_with_two_axes_is_grayscale():
    np.testing.assert_array_equal(read_pixels(SQUARE_IMAGE[..., 0]), SQUARE_IMAGE[..., [0, 0, 0]])


def test_masked_array_marks_nodata():
    masked_image = np.ma.masked_where(np.dstack([np.tri(64)] * 3), SQUARE_IMAGE)
    np.testing.assert_array_equal(read_valid_mask(masked_image), ~np.tri(64, dtype=bool))


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_rgba_array_marks_transparent_pixels_as_nodata(scale):
    is_opaque = np.tri(64, dtype=bool)
    image = np.dstack([SQUARE_IMAGE, is_opaque * np.uint8(255)]) * scale
    np.testing.assert_array_equal(read_valid_mask(image), is_opaque)


def test_near_infrared_band_is_not_alpha():
    assert read_valid_mask(
        np.dstack([SQUARE_IMAGE, SQUARE_IMAGE[..., 0] * np.tri(64, dtype="u1")])
    ).all()

import numpy as np
import pytest
import rasterio

from tests.geo.helpers import (
    LARGE_MASK,
    NODATA_MASK,
    REFLECTANCE,
    SMALL_IMAGE,
    assert_images_close,
    read_pixels,
    read_valid_mask,
)
from tests.helpers import read_scene, save_image, write_raster

RAW_VALUES = np.uint16(REFLECTANCE * 3000 + 100)
ALPHA = ~NODATA_MASK * np.uint8(255)
RGBA = np.dstack([SMALL_IMAGE, ALPHA])


def fill_nodata(value, dtype=np.uint8):
    return np.where(NODATA_MASK[..., None], dtype(value), SMALL_IMAGE.astype(dtype))


NODATA_WRITERS = {
    "tag": lambda path: write_raster(path, fill_nodata(0), nodata=0),
    "nan": lambda path: write_raster(path, fill_nodata(np.nan, np.float32)),
    "float_min": lambda path: write_raster(path, fill_nodata(-3.4e38, np.float32), nodata=-3.4e38),
    "alpha": lambda path: write_raster(path, RGBA, alpha="yes"),
    "mask_band": lambda path: write_raster(
        path, SMALL_IMAGE, edit=lambda dataset: dataset.write_mask(ALPHA)
    ),
    "png": lambda path: save_image(path.with_suffix(".png"), RGBA),
}
UNTAGGED_FILLS = [
    ("float32", -9999),
    ("float32", -3.4028235e38),
    ("float32", 3.4028235e38),
    ("int16", -32768),
    ("int16", -9999),
    ("int16", 32767),
    ("uint16", 65535),
    ("uint16", 0),
]


@pytest.mark.parametrize("is_mask_internal", [True, False])
@pytest.mark.parametrize("encoding", NODATA_WRITERS)
def test_nodata_is_masked_in_each_encoding(tmp_path, encoding, is_mask_internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_mask_internal):
        path = NODATA_WRITERS[encoding](tmp_path / "a.tif")
    pixels, valid = read_scene(path)
    np.testing.assert_array_equal(valid, ~NODATA_MASK)
    np.testing.assert_array_equal(pixels[valid], SMALL_IMAGE[valid])


def test_nodata_requires_tag_value_in_all_bands(tmp_path):
    red_only = SMALL_IMAGE * np.uint8([[[1, 0, 0]]])
    assert read_valid_mask(write_raster(tmp_path / "a.tif", red_only, nodata=0)).all()


@pytest.fixture(params=UNTAGGED_FILLS, ids=str)
def untagged_fill_path(tmp_path, request):
    dtype, fill_value = request.param
    values = RAW_VALUES.astype(dtype)
    values[:, :40] = fill_value
    return write_raster(tmp_path / "a.tif", values)


def test_untagged_fill_is_nodata(untagged_fill_path):
    valid = read_valid_mask(untagged_fill_path)
    assert not valid[:, :40].any()
    assert valid[:, 42:].all()


def test_untagged_fill_does_not_affect_stretch(tmp_path, untagged_fill_path):
    expected = read_pixels(write_raster(tmp_path / "b.tif", RAW_VALUES[:, 40:]))
    assert_images_close(read_pixels(untagged_fill_path)[:, 40:], expected)


@pytest.fixture
def saturated_path(tmp_path):
    values = np.where(LARGE_MASK[..., None], np.uint16(65535), RAW_VALUES)
    return write_raster(tmp_path / "a.tif", values)


def test_saturated_object_is_valid_and_white(saturated_path):
    pixels, valid = read_scene(saturated_path)
    assert valid.all()
    assert pixels[LARGE_MASK].min() == 255


def test_saturated_object_does_not_affect_stretch(saturated_path):
    assert read_pixels(saturated_path)[~LARGE_MASK].std() > 5

import numpy as np
import pytest

from pdfnet_jax import InputError
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.io.band_inference import infer_band_config
from pdfnet_jax.io.readers import BandFiles
from tests.geo.helpers import (
    LARGE_IMAGE,
    LARGE_MASK,
    REFLECTANCE,
    assert_images_close,
    read_pixels,
    write_calibrated_raster,
)
from tests.helpers import save_image, set_color_tags, write_raster

SCALES = (1e-4,) * 3
RAW_VALUES = REFLECTANCE * 1000 + 21
BGRN = np.dstack([LARGE_IMAGE[..., ::-1], LARGE_IMAGE[..., 1]])


@pytest.fixture
def calibrated_path(tmp_path):
    return write_calibrated_raster(tmp_path / "train.tif", REFLECTANCE, SCALES, (0,) * 3)


@pytest.fixture
def bgrn_path(tmp_path):
    return write_raster(tmp_path / "train.tif", BGRN, photometric="minisblack")


def test_band_config_stretch_is_in_calibrated_units(tmp_path, calibrated_path):
    path = write_calibrated_raster(tmp_path / "a.tif", REFLECTANCE, SCALES, (-0.1,) * 3)
    band_config = infer_band_config([calibrated_path], ())
    assert_images_close(read_pixels(path, band_config=band_config), read_pixels(calibrated_path))


def test_band_config_calibration_applies_to_untagged_raster(tmp_path, calibrated_path):
    path = write_raster(tmp_path / "a.tif", np.rint(REFLECTANCE * 1e4).astype(np.uint16))
    band_config = infer_band_config([calibrated_path], ())
    assert_images_close(read_pixels(path, band_config=band_config), read_pixels(calibrated_path))


def test_band_config_stretch_is_in_raw_units_without_calibration(calibrated_path):
    band_config = BandConfig(3, "uint16", (1, 2, 3), (0.0, 1e4))
    assert_images_close(read_pixels(calibrated_path, band_config=band_config), REFLECTANCE * 255)


def test_band_config_bands_apply_to_same_sensor(bgrn_path):
    band_config = infer_band_config([bgrn_path], (3, 2, 1))
    np.testing.assert_array_equal(read_pixels(bgrn_path, band_config=band_config), LARGE_IMAGE)


def test_band_config_bands_are_overridden_by_tags_of_other_sensor(tmp_path, bgrn_path):
    edit = set_color_tags("red", "green", "blue", "undefined")
    path = write_raster(tmp_path / "a.tif", BGRN[..., [2, 1, 0, 3]], edit=edit)
    band_config = infer_band_config([bgrn_path], (3, 2, 1))
    np.testing.assert_array_equal(read_pixels(path, band_config=band_config), LARGE_IMAGE)


def test_band_config_bands_apply_to_plain_images(tmp_path):
    path = save_image(tmp_path / "a.png", LARGE_IMAGE[..., ::-1])
    band_config = infer_band_config([path], (3, 2, 1))
    np.testing.assert_array_equal(read_pixels(path, band_config=band_config), LARGE_IMAGE)


def test_infer_band_config_rejects_mixed_layouts(tmp_path, calibrated_path):
    float_path = write_raster(tmp_path / "a.tif", REFLECTANCE)
    with pytest.raises(InputError, match=r"a\.tif.*uint16.*train\.tif.*float32"):
        infer_band_config([calibrated_path, float_path], ())


def test_infer_band_config_accepts_band_files(tmp_path):
    values = np.rint(REFLECTANCE * 1e4).astype(np.uint16)
    files = tuple(write_raster(tmp_path / f"{index}.tif", values[..., index]) for index in range(3))
    expected = infer_band_config([write_raster(tmp_path / "all.tif", values)], ())
    assert infer_band_config([BandFiles(tmp_path, files)], ()).stretch == expected.stretch


def test_infer_band_config_treats_rgb_array_as_plain_image(tmp_path):
    images = [write_raster(tmp_path / "a.tif", LARGE_IMAGE), LARGE_IMAGE]
    assert infer_band_config(images, ()) == BandConfig()


@pytest.fixture(scope="module")
def training_band_config(tmp_path_factory):
    return infer_band_config([write_raster(tmp_path_factory.mktemp("a") / "a.tif", RAW_VALUES)], ())


@pytest.mark.parametrize(("gain", "offset"), [(1, 1000), (1, 20_000), (16, 0), (4, 0), (1 / 8, 0)])
def test_band_config_stretch_adapts_to_other_product(tmp_path, training_band_config, gain, offset):
    path = write_raster(tmp_path / "a.tif", RAW_VALUES * gain + offset)
    expected = read_pixels(RAW_VALUES, band_config=training_band_config)
    assert_images_close(read_pixels(path, band_config=training_band_config), expected)


@pytest.mark.parametrize("content", ["background", "clouds"])
def test_band_config_stretch_is_kept_for_other_content(training_band_config, content):
    is_object = np.dstack([LARGE_MASK] * 3)
    values = np.where(is_object, RAW_VALUES.min() if content == "background" else 9000, RAW_VALUES)
    actual, expected = (
        read_pixels(image, band_config=training_band_config) for image in (values, RAW_VALUES)
    )
    np.testing.assert_array_equal(actual[~LARGE_MASK], expected[~LARGE_MASK])

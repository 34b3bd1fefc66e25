import json

import numpy as np
import pytest
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.config import from_dict, to_dict
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.io.readers import open_scene
from tests.geo.helpers import (
    NODATA_MASK,
    REFLECTANCE,
    SMALL_IMAGE,
    assert_images_close,
    read_pixels,
    read_valid_mask,
    write_calibrated_raster,
)
from tests.helpers import save_image, set_attributes, set_color_tags, write_raster

RED, GREEN, BLUE = np.moveaxis(SMALL_IMAGE, -1, 0)
ZEROS = np.zeros_like(RED)
DESCRIPTIONS = ["Coastal blue", "B2 Blue", "GREEN_560nm", "Red edge", "red"]
MULTISPECTRAL_CASES = {
    "color_interpretation": (
        [BLUE, GREEN, RED, ZEROS],
        set_color_tags("blue", "green", "red", "undefined"),
        "3,2,1 by color",
    ),
    "description": (
        [ZEROS, BLUE, GREEN, ZEROS, RED],
        set_attributes(descriptions=DESCRIPTIONS),
        "5,3,2 by description",
    ),
    "order": ([RED, GREEN, BLUE, ZEROS], None, "1,2,3 by band order"),
}


def write_multispectral_raster(directory, case):
    bands, edit, _ = MULTISPECTRAL_CASES[case]
    return write_raster(directory / "a.tif", np.dstack(bands), edit=edit, photometric="minisblack")


@pytest.fixture
def untagged_path(tmp_path):
    return write_raster(tmp_path / "a.tif", np.dstack([ZEROS, ZEROS, BLUE, GREEN, RED]))


def test_band_config_stored_keys_are_stable():
    stored = {
        "band_count": 4,
        "dtype": "uint16",
        "bands": [3, 2, 1],
        "stretch": [0.0, 0.3],
        "window": 512,
        "roles": ["blue", "green", "red", ""],
        "calibration": [[1e-4, -0.1]] * 3,
    }
    band_config = from_dict(BandConfig, stored, origin="model.safetensors")
    assert json.dumps(to_dict(band_config)) == json.dumps(stored)


@pytest.mark.parametrize("case", MULTISPECTRAL_CASES)
def test_select_bands_infers_rgb(tmp_path, case):
    path = write_multispectral_raster(tmp_path, case)
    np.testing.assert_array_equal(read_pixels(path), SMALL_IMAGE)


@pytest.mark.parametrize("case", MULTISPECTRAL_CASES)
def test_select_bands_does_not_treat_fourth_band_as_alpha(tmp_path, case):
    assert read_valid_mask(write_multispectral_raster(tmp_path, case)).all()


@pytest.mark.parametrize("case", MULTISPECTRAL_CASES)
def test_select_bands_reports_rule(tmp_path, case):
    *_, expected_summary = MULTISPECTRAL_CASES[case]
    with open_scene(write_multispectral_raster(tmp_path, case)) as scene:
        assert expected_summary in scene.band_summary


def test_select_bands_uses_requested_bands(untagged_path):
    np.testing.assert_array_equal(read_pixels(untagged_path, bands=(5, 4, 3)), SMALL_IMAGE)


def test_select_bands_requires_bands_for_untagged_multispectral_raster(untagged_path):
    with pytest.raises(InputError, match=r"a\.tif.*`bands`"):
        read_pixels(untagged_path)


@pytest.mark.parametrize(("bands", "text"), [((6, 1, 2), "6,1,2"), ((1, 2), "1,2")])
def test_select_bands_rejects_invalid_bands(untagged_path, bands, text):
    with pytest.raises(InputError, match=rf"a\.tif.*`bands`.*\b5\b.*{text}"):
        read_pixels(untagged_path, bands=bands)


@pytest.mark.parametrize(
    "scale", [np.uint16(1), np.uint16(256), np.uint16(257), np.float32(1), np.float32(1 / 255)]
)
def test_stretch_recovers_upcast_uint8_image(tmp_path, scale):
    path = write_raster(tmp_path / "a.tif", SMALL_IMAGE * scale)
    np.testing.assert_array_equal(read_pixels(path), SMALL_IMAGE)


@pytest.mark.parametrize("window", [np.s_[10:20, 0:64], np.s_[40:48, 3:9]])
def test_stretch_uses_percentiles_of_all_valid_pixels(tmp_path, window):
    values = np.linspace(0, 4000, 48 * 64, dtype=np.float32).reshape(48, 64)
    path = write_raster(tmp_path / "a.tif", np.where(NODATA_MASK, -9999, values), nodata=-9999)
    low, high = np.percentile(values[~NODATA_MASK & (values > 0)], (0.5, 99.5))
    expected = ((values - low) / (high - low) * 255).clip(0, 255)
    with open_scene(path) as scene:
        np.testing.assert_allclose(scene.read(window)[0][..., 1], expected[window], atol=0.51)


def test_stretch_does_not_amplify_noise(tmp_path):
    noise = np.random.default_rng(0).normal(1000, 15, (48, 64, 3)).astype(np.uint16)
    assert read_pixels(write_raster(tmp_path / "a.tif", noise)).std() < 4


@pytest.mark.parametrize("scale", [0.25, 0.003, 1e-6])
def test_stretch_is_scale_invariant(tmp_path, scale):
    dim_path = write_raster(tmp_path / "dim.tif", REFLECTANCE * scale)
    bright_path = write_raster(tmp_path / "bright.tif", REFLECTANCE * 0.9)
    assert_images_close(read_pixels(dim_path), read_pixels(bright_path))


@pytest.fixture(params=[np.uint16(8), np.float32(3)])
def raw_sensor_path(tmp_path, request):
    return save_image(tmp_path / "raw.tif", draw_scene(2, (96, 128))[0][..., 0] * request.param)


def test_stretch_expands_raw_values_without_georeference(raw_sensor_path):
    assert np.ptp(read_pixels(raw_sensor_path)) > 100


def test_stretch_is_equal_for_pil_image_and_file(raw_sensor_path):
    with Image.open(raw_sensor_path) as image:
        np.testing.assert_array_equal(read_pixels(image), read_pixels(raw_sensor_path))


def test_calibration_applies_scale_and_offset_per_band(tmp_path):
    scales, offsets = (2.75e-5, 1e-4, 5e-5), (-0.2, 0, -0.1)
    path = write_calibrated_raster(tmp_path / "a.tif", REFLECTANCE, scales, offsets)
    expected = read_pixels(write_raster(tmp_path / "b.tif", REFLECTANCE))
    assert_images_close(read_pixels(path), expected)

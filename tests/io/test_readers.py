import subprocess
import sys

import numpy as np
import pytest

from tests.geo.helpers import (
    LOSSLESS_JP2,
    SQUARE_IMAGE,
    SQUARE_UINT16,
    read_first_band,
    read_pixels,
)
from tests.helpers import run_cli, save_image, write_raster

pytestmark = pytest.mark.usefixtures("brightness_detector")


@pytest.fixture
def band_paths(tmp_path):
    """Write a Sentinel-2 granule, with B11 at half resolution. Return its RGB band files."""
    paths = [tmp_path / f"in/granule/T33_2024_B0{number}.jp2" for number in (4, 3, 2)]
    for index, path in enumerate(paths):
        write_raster(path, SQUARE_UINT16[..., index], **LOSSLESS_JP2)
    write_raster(paths[0].with_name("T33_2024_B11.jp2"), SQUARE_UINT16[::2, ::2, 0], **LOSSLESS_JP2)
    return paths


@pytest.fixture
def granule_arguments(tmp_path, band_paths):
    return ["predict", tmp_path / "in", "--out", tmp_path / "out"]


@pytest.fixture
def multiband_path(tmp_path):
    return write_raster(tmp_path / "multiband.tif", SQUARE_UINT16)


@pytest.fixture
def expected_map(tmp_path, multiband_path, brightness_detector):
    assert run_cli("predict", multiband_path, "--out", tmp_path / "expected") == 0
    return read_first_band(tmp_path / "expected/multiband.tif")


def test_open_scene_stacks_band_files(band_paths, multiband_path):
    np.testing.assert_array_equal(read_pixels(band_paths), read_pixels(multiband_path))


def test_open_scene_does_not_import_rasterio_for_plain_image(tmp_path):
    script = """
import sys
from pdfnet_jax.io.readers import open_scene
with open_scene(sys.argv[1]) as scene:
    scene.read((slice(0, 8), slice(0, 8)))
assert "rasterio" not in sys.modules
"""
    path = save_image(tmp_path / "a.png", SQUARE_IMAGE)
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_band_files_are_selected_by_name(tmp_path, granule_arguments, expected_map):
    assert run_cli(*granule_arguments, "--bands", "B04.jp2,B03.jp2,B02.jp2") == 0
    actual_map = read_first_band(tmp_path / "out/granule/T33_2024.tif")
    np.testing.assert_array_equal(actual_map, expected_map)


def test_band_files_are_selected_by_path(tmp_path, band_paths, expected_map):
    bands = ",".join(map(str, band_paths))
    assert run_cli("predict", "--out", tmp_path / "out", "--bands", bands) == 0
    np.testing.assert_array_equal(read_first_band(tmp_path / "out/T33_2024.tif"), expected_map)


def test_band_files_reject_missing_band(granule_arguments, assert_cli_error):
    assert_cli_error([*granule_arguments, "--bands", "B04,B03,B01"], "T33_2024", "B01", "--bands")


def test_band_files_reject_different_grids(granule_arguments, assert_cli_error):
    assert_cli_error([*granule_arguments, "--bands", "B11,B03,B02"], "B03.jp2", "B11.jp2", "grid")

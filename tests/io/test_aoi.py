import re

import numpy as np
import pytest
import rasterio
from rasterio import Affine

from tests.geo.helpers import BOX_IMAGE, BOX_MASK, to_wgs84_points, write_box_raster, write_geojson
from tests.helpers import GRID, run_cli, save_image

pytestmark = pytest.mark.usefixtures("brightness_detector")


def predict_in_aoi(image_path, aoi):
    """Return the predicted map as a masked array, and its geotransform."""
    output_directory = image_path.parent / "out"
    arguments = ["predict", image_path, "--out", output_directory, "--window=64", "--aoi", aoi]
    assert run_cli(*arguments) == 0
    with rasterio.open(output_directory / image_path.name) as dataset:
        return dataset.read(1, masked=True), dataset.transform


@pytest.fixture
def two_scene_arguments(tmp_path):
    for name in ("utm_33", "utm_48"):
        write_box_raster(tmp_path / f"in/{name}.tif", name)
    return ["predict", tmp_path / "in", "--out", tmp_path / "out"]


def test_aoi_box_in_raster_crs_crops_on_source_grid(tmp_path):
    west, north, east, south = *GRID @ (10, 5), *GRID @ (80, 75)
    image_path = write_box_raster(tmp_path / "a.tif", "utm_33")
    saliency, transform = predict_in_aoi(image_path, f"{west},{south},{east},{north}")
    np.testing.assert_array_equal(saliency.filled(7), 255 * BOX_MASK[5:75, 10:80])
    assert transform == GRID @ Affine.translation(10, 5)


def test_aoi_box_in_degrees_crosses_antimeridian(tmp_path):
    image_path = write_box_raster(tmp_path / "a.tif", "wgs84_antimeridian")
    saliency, _ = predict_in_aoi(image_path, "179.995,-17.008,-179.998,-17.001")
    np.testing.assert_array_equal(saliency.filled(7), 255 * BOX_MASK[10:80, 10:80])


def test_aoi_box_is_in_pixels_for_plain_image(brightness_detector, tmp_path):
    saliency = brightness_detector(save_image(tmp_path / "a.png", BOX_IMAGE), aoi=(10, 5, 74, 69))
    np.testing.assert_array_equal(saliency > 0.5, BOX_MASK[5:69, 10:74])


def test_aoi_polygon_masks_outside_pixels(tmp_path):
    triangle = to_wgs84_points("utm_33", [(0.2, 0), (90.2, 0), (0.2, 90)])
    aoi_path = write_geojson(tmp_path / "aoi.geojson", triangle)
    saliency, _ = predict_in_aoi(write_box_raster(tmp_path / "a.tif", "utm_33"), aoi_path)
    np.testing.assert_array_equal(~saliency.mask[:90, :90], np.add(*np.indices((90, 90))) < 90)


def test_aoi_outside_all_scenes_is_error(two_scene_arguments, assert_cli_error):
    assert_cli_error([*two_scene_arguments, "--aoi", "-122.5,37,-122,38"], "--aoi")


def test_aoi_skipped_scenes_are_counted(two_scene_arguments, capsys):
    assert run_cli(*two_scene_arguments, "--aoi", "-10,35,40,70") == 0
    output = capsys.readouterr().out
    assert "1 of 2" in output
    assert re.search(r"\b1 outside.*--aoi", output)

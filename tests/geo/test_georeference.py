import json

import numpy as np
import pytest
import shapely
from rasterio.control import GroundControlPoint

from tests.geo.helpers import (
    BOX_IMAGE,
    BOX_MASK,
    GEOREFERENCES,
    read_ground_truth,
    to_wgs84_points,
    write_box_raster,
    write_geojson,
)
from tests.helpers import run_cli, write_raster

pytestmark = pytest.mark.usefixtures("brightness_detector")

NONPOLAR_GEOREFERENCES = [name for name in GEOREFERENCES if name != "pole"]


def predict_polygons(image_path):
    output_directory = image_path.parent / "out"
    assert (
        run_cli("predict", image_path, "--out", output_directory, "--polygons", "--window=64") == 0
    )
    return output_directory / f"{image_path.stem}.geojson"


@pytest.fixture
def gcp_path(tmp_path):
    """Write a raster that crosses the antimeridian, georeferenced by ground control points."""
    corners = [(0, 0), (120, 0), (0, 100), (120, 100)]
    points = zip(corners, to_wgs84_points("wgs84_antimeridian", corners), strict=True)
    gcps = [GroundControlPoint(row, column, x, y) for (column, row), (x, y) in points]
    return write_raster(tmp_path / "a.tif", BOX_IMAGE, crs="EPSG:4326", transform=None, gcps=gcps)


@pytest.fixture
def mars_path(tmp_path):
    return write_raster(tmp_path / "a.tif", BOX_IMAGE, crs="+proj=eqc +R=3396190 +units=m")


@pytest.mark.parametrize("georeference_name", NONPOLAR_GEOREFERENCES)
def test_predicted_polygons_round_trip_through_wgs84(tmp_path, georeference_name):
    image_path = write_box_raster(tmp_path / "a.tif", georeference_name)
    rasterized = read_ground_truth(image_path, predict_polygons(image_path))
    np.testing.assert_array_equal(rasterized, BOX_MASK)


@pytest.mark.parametrize("georeference_name", NONPOLAR_GEOREFERENCES)
def test_predicted_polygons_are_split_at_antimeridian(tmp_path, georeference_name):
    polygons_path = predict_polygons(write_box_raster(tmp_path / "a.tif", georeference_name))
    polygons = shapely.from_geojson(polygons_path.read_text())
    assert np.abs(polygons.bounds).max() <= 180
    assert polygons.area < 1e-4


def test_gcps_project_labels_across_antimeridian(tmp_path, gcp_path):
    labels_path = write_geojson(tmp_path / "labels.geojson", to_wgs84_points("wgs84_antimeridian"))
    np.testing.assert_array_equal(read_ground_truth(gcp_path, labels_path), BOX_MASK)


def test_gcps_give_correct_area_across_antimeridian(gcp_path):
    (feature,) = json.loads(predict_polygons(gcp_path).read_text())["features"]
    assert feature["properties"]["area_m2"] == pytest.approx(2400 * 10.649 * 11.067, rel=1e-3)


@pytest.mark.parametrize("option", ["--polygons", "--window=100m"])
def test_non_earth_crs_rejects_geojson_and_meters(tmp_path, mars_path, option):
    assert run_cli("predict", mars_path, "--out", tmp_path / "out", option) == 1


def test_non_earth_crs_writes_geopackage_without_metric_area(tmp_path, mars_path):
    assert run_cli("predict", mars_path, "--out", tmp_path / "out", "--polygon-format=gpkg") == 0
    assert b"area_m2" not in (tmp_path / "out/a.gpkg").read_bytes()

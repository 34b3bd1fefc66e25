"""`--zones`: each object's zone, and the table of counts."""

import json
from dataclasses import replace

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from rasterio import Affine

from pdfnet_jax.detection.zones import assign_zones, count_by_zone
from pdfnet_jax.io.zones import read_zones
from tests.detection.helpers import BARS, draw_shapes
from tests.helpers import GRID, run_cli, save_image, write_raster

IMAGE = draw_shapes(*BARS)  # The centroids are at columns 60, 200 and 340.

pytestmark = pytest.mark.usefixtures("brightness_detector")


def write_zones(path, column_ranges, crs=32633, **fields):
    """Write full-height strips of `IMAGE`. Without `crs`, write GeoJSON in pixels."""
    boxes = [shapely.box(left, 0, right, 200) for left, right in column_ranges]
    frame = geopandas.GeoDataFrame(fields, geometry=boxes)
    if crs:
        frame.geometry = frame.affine_transform(GRID.to_shapely())
        frame.set_crs(32633).to_crs(crs).to_file(path)
    else:
        path.write_text(frame.to_json())
    return path


def build_command(tmp_path, zones, *options):
    inputs = tmp_path / "in"
    return ["predict", inputs, "--out", tmp_path / "out", "--window=64", "--zones", zones, *options]


def read_counts(tmp_path):
    return pd.read_csv(tmp_path / "out/counts.csv", keep_default_na=False).to_numpy().tolist()


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "in/a.tif", IMAGE)


@pytest.mark.parametrize(("suffix", "crs"), [("geojson", 4326), ("gpkg", 32633), ("shp", 3857)])
def test_zones_name_objects_in_layer_and_polygons(scene, tmp_path, suffix, crs):
    ranges = [(0, 190), (190, 300)]
    zones = write_zones(tmp_path / f"z.{suffix}", ranges, crs, Name=["Süd", "007"])
    options = "--polygons", "--layer", tmp_path / "all.gpkg"
    assert run_cli(*build_command(tmp_path, zones, *options)) == 0
    for path in (tmp_path / "all.gpkg", tmp_path / "out/a.geojson"):
        assert geopandas.read_file(path)["zone"].tolist() == ["Süd", "007", ""]


def test_counts_have_each_object_once_and_empty_zones(tmp_path):
    write_raster(tmp_path / "in/a.tif", IMAGE[:, :210])
    write_raster(tmp_path / "in/b.tif", IMAGE[:, 150:], transform=GRID @ Affine.translation(150, 0))
    ranges = [(0, 100), (110, 140), (160, 300), (5000, 6000)]
    zones = write_zones(tmp_path / "z.gpkg", ranges, name=["=west", "empty", "middle", "distant"])
    assert [run_cli(*build_command(tmp_path, zones)) for _ in range(2)] == [0, 0]
    assert read_counts(tmp_path) == [
        ["'=west", "", "a", 1],
        ["empty", "", "a", 0],
        ["middle", "", "a", 0],
        ["middle", "", "b", 1],
        ["", "", "b", 1],
    ]


def test_zones_in_pixels_apply_to_plain_image(tmp_path):
    save_image(tmp_path / "in/a.png", IMAGE)
    zones = write_zones(tmp_path / "z.geojson", [(0, 250), (250, 400)], None)
    assert run_cli(*build_command(tmp_path, zones)) == 0
    assert read_counts(tmp_path) == [["#1", "", "a", 2], ["#2", "", "a", 1]]


def test_zones_in_pixels_fail_on_georeferenced_scene(scene, tmp_path, assert_cli_error):
    zones = write_zones(tmp_path / "z.geojson", [(0, 250)], None)
    assert_cli_error(build_command(tmp_path, zones), "z.geojson", "--zones", "a.tif")


def test_unknown_zone_field_fails_before_any_work(scene, tmp_path, assert_cli_error):
    zones = write_zones(tmp_path / "z.gpkg", [(0, 250)], pier=["A"])
    assert_cli_error(build_command(tmp_path, zones, "--zone-field=dock"), "--zone-field", "pier")
    assert not (tmp_path / "out").exists()


def test_changed_zones_make_polygons_stale(scene, tmp_path, assert_cli_error):
    zones = write_zones(tmp_path / "z.gpkg", [(0, 250)], name=["A"])
    assert run_cli(*build_command(tmp_path, zones, "--polygons")) == 0
    write_zones(zones, [(0, 100)], name=["A"])
    assert_cli_error(build_command(tmp_path, zones, "--polygons"), "a.geojson", "--overwrite")


def test_nested_zones_assign_smallest(brightness_detector, scene, tmp_path):
    zones = write_zones(tmp_path / "z.gpkg", [(0, 400), (150, 250)], id=[7, 8])
    objects = assign_zones(brightness_detector.objects(scene, window=64), read_zones(zones))
    assert objects["zone"].tolist() == ["7", "8", "7"]


def test_zone_crosses_antimeridian(brightness_detector, tmp_path):
    transform = Affine(1e-4, 0, 179.985, 0, -1e-4, 10)
    scene = write_raster(tmp_path / "a.tif", IMAGE, crs="EPSG:4326", transform=transform)
    (path := tmp_path / "z.geojson").write_text(
        json.dumps(shapely.box(179.9, 9, 180.01, 11).__geo_interface__)
    )
    objects = assign_zones(brightness_detector.objects(scene, window=64), read_zones(path))
    assert objects["zone"].tolist() == ["#1", "#1", ""]


def test_counts_are_by_class(brightness_detector, scene, tmp_path):
    zones = read_zones(write_zones(tmp_path / "z.gpkg", [(0, 100), (100, 400)], zone=["A", "B"]))
    objects = assign_zones(brightness_detector.objects(scene, window=64), zones)
    classes = np.array(["ship", "boat", "boat"], object)
    objects = replace(objects, fields=objects.fields | {"class": classes})
    assert count_by_zone(objects, {"a": objects}, zones) == [
        ("A", "boat", "a", 0),
        ("A", "ship", "a", 1),
        ("B", "boat", "a", 2),
        ("B", "ship", "a", 0),
    ]

"""The layer and the HTML report of a batch."""

import os

import geopandas
import pandas as pd
import pytest
import shapely
from rasterio import Affine

from tests.detection.helpers import BARS, draw_shapes, make_bar
from tests.helpers import GRID, read_directory, run_cli, save_image, write_boxes, write_raster

LAYER_FORMATS = ["gpkg", "geojson", "shp", "parquet", "csv"]

pytestmark = pytest.mark.usefixtures("brightness_detector")


@pytest.fixture
def command(tmp_path):
    """Predicts two overlapping scenes that both contain the second bar. The first one cuts it."""
    image = draw_shapes(*BARS)
    write_raster(tmp_path / "in/=west.tif", image[:, :210])
    write_raster(
        tmp_path / "in/east.tif", image[:, 150:], transform=GRID @ Affine.translation(150, 0)
    )
    return ["predict", tmp_path / "in", "--out", tmp_path / "out", "--window=64"]


def read_layer(path):
    if path.suffix == ".csv":
        table = pd.read_csv(path)
        return geopandas.GeoDataFrame(table, geometry=shapely.from_wkt(table["WKT"]), crs=4326)
    return (geopandas.read_parquet if path.suffix == ".parquet" else geopandas.read_file)(path)


@pytest.mark.parametrize("suffix", LAYER_FORMATS)
def test_layer_has_each_object_once(command, tmp_path, capsys, suffix):
    path = tmp_path / f"layers/all.{suffix}"
    assert [run_cli(*command, "--layer", path) for _ in range(2)] == [0, 0]
    assert "Found 3 objects in 2 scenes; merged 1 duplicate" in capsys.readouterr().out
    layer = read_layer(path).to_crs(32633)
    west_name = "'=west" if suffix == "csv" else "=west"
    assert layer["id"].tolist() == [f"{west_name}-1", "east-1", "east-2"]
    assert layer.area.tolist() == pytest.approx([4 * bar.area for bar in BARS], rel=0.05)


@pytest.mark.parametrize("suffix", LAYER_FORMATS)
def test_changed_layer_requires_overwrite(command, tmp_path, assert_cli_error, suffix):
    path = tmp_path / f"layers/all.{suffix}"
    assert run_cli(*command, "--layer", path) == 0
    before = read_directory(path.parent)
    assert_cli_error([*command, "--layer", path, "--min-area=3000"], "exists", "--overwrite")
    assert read_directory(path.parent) == before
    assert run_cli(*command, "--layer", path, "--min-area=1e6", "--overwrite") == 0
    assert len(read_layer(path)) == 0


@pytest.mark.parametrize("suffix", LAYER_FORMATS)
def test_rerun_completes_partial_summaries(command, tmp_path, suffix):
    layer, report, scene = tmp_path / f"all.{suffix}", tmp_path / "a.html", tmp_path / "in/east.tif"
    content = scene.read_bytes()
    scene.write_bytes(b"II*\0")
    assert run_cli(*command, "--layer", layer, "--report", report) == 1
    assert "<td>east</td><td>failed</td>" in report.read_text()
    scene.write_bytes(content)
    assert run_cli(*command, "--layer", layer, "--report", report) == 0
    assert len(read_layer(layer)) == 3
    assert "<td>failed</td>" not in report.read_text()


def test_rerun_keeps_edited_partial_layer(command, tmp_path):
    layer, scene = tmp_path / "all.csv", tmp_path / "in/east.tif"
    scene.rename(tmp_path / "east.tif")
    assert run_cli(*command, "--layer", layer) == 0
    layer.write_text(edited := layer.read_text() + "user notes\n")
    (tmp_path / "east.tif").rename(scene)
    assert run_cli(*command, "--layer", layer) == 1
    assert layer.read_text() == edited


def test_layer_joins_cut_object_across_crs(tmp_path):
    image = draw_shapes(make_bar(200, 100, 160, 30, 90))
    write_raster(tmp_path / "in/a.tif", image[:, :205])
    crs = "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=0 +datum=WGS84"  # UTM 33N without false easting.
    write_raster(
        tmp_path / "in/b.tif", image[:, 195:], crs=crs, transform=Affine(2, 0, 390, 0, -2, 6e6)
    )
    options = "--out", tmp_path / "out", "--window=64", "--layer", tmp_path / "all.gpkg"
    assert run_cli("predict", tmp_path / "in", *options) == 0
    layer = geopandas.read_file(tmp_path / "all.gpkg")
    assert layer.crs == "EPSG:4326"
    assert layer[["length_m", "pixels"]].to_numpy().tolist() == [pytest.approx([320, 4800], 0.01)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("user.csv", "exists"), ("all.kml", ".gpkg"), ("out/east.geojson", "another output")],
)
def test_invalid_layer_path_fails_before_any_work(command, tmp_path, assert_cli_error, name, cause):
    (user_file := tmp_path / "user.csv").write_text("user notes")
    assert_cli_error([*command, "--polygons", "--layer", tmp_path / name], name, cause)
    assert not (tmp_path / "out").exists()
    assert user_file.read_text() == "user notes"


def test_layer_rejects_mix_of_plain_and_georeferenced(command, tmp_path):
    save_image(tmp_path / "in/plain.png", draw_shapes(*BARS))
    assert run_cli(*command, "--layer", tmp_path / "all.gpkg") == 1
    assert not (tmp_path / "all.gpkg").exists()


def test_summaries_accept_file_name_that_is_not_utf8(tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_shapes(*BARS))
    scene = scene.rename(tmp_path / os.fsdecode(b"S\xfcd.tif"))
    zones = write_boxes(tmp_path / "zones.gpkg", [(0, 0, 400, 200)])
    options = "--window=64", "--zones", zones, "--report", tmp_path / "report.html"
    assert run_cli("predict", scene, "--out", tmp_path / "out", *options) == 0
    assert pd.read_csv(tmp_path / "out/counts.csv")["count"].tolist() == [3]

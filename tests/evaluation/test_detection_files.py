"""`pdfnet evaluate --labels`, on maps and vector files that no model has to predict."""

import csv
import json
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from rasterio import Affine

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.geo.windows import MapBlock, get_full_window
from pdfnet_jax.io.output import open_output
from pdfnet_jax.io.provenance import Provenance
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.io.saliency_maps import write_map
from pdfnet_jax.io.vectors import list_layers
from tests.helpers import GRID, run_cli, save_image, write_boxes, write_raster

BOXES = [(10, 10, 50, 30), (60, 50, 80, 90)]
pytestmark = pytest.mark.filterwarnings("ignore:'crs' was not provided")


@pytest.fixture(autouse=True)
def _use_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw_map(boxes, width=100):
    values = np.zeros((100, width), np.uint8)
    for left, top, right, bottom in boxes:
        values[top:bottom, left:right] = 255
    return values


def write_features(path, shapes, *, is_plain=False, **fields):
    series = geopandas.GeoSeries([shapely.box(*s) if isinstance(s, tuple) else s for s in shapes])
    series = series.affine_transform((Affine.scale(1, -1) if is_plain else GRID).to_shapely())
    path.parent.mkdir(parents=True, exist_ok=True)
    geopandas.GeoDataFrame(fields, geometry=series, crs=None if is_plain else 32633).to_file(path)
    return path


def evaluate(predictions, labels, *options):
    assert run_cli("evaluate", predictions, "--labels", labels, "--json=a.json", *options) == 0
    return next(iter(json.loads(Path("a.json").read_text()).values()))


def count_matches(*arguments):
    """Return the numbers of true positives, false negatives and false positives."""
    record = evaluate(*arguments)
    return [record[key] for key in ("found", "missed", "false_finds")]


def test_higher_score_is_matched_first(tmp_path):
    write_features(tmp_path / "p.gpkg", [BOXES[0], (10, 10, 50, 26)], mean_score=[0.6, 0.9])
    record = evaluate("p.gpkg", write_boxes(tmp_path / "l.gpkg", BOXES[:1]))
    assert (record["average_precision"], record["precision"]) == (1, 0.5)


@pytest.mark.parametrize("labels", ["out/a.gpkg", "out"])
def test_labels_beside_maps_are_not_detections(tmp_path, labels):
    write_raster(tmp_path / "out/a.tif", draw_map([]))
    write_boxes(tmp_path / "out/a.gpkg", BOXES)
    assert count_matches("out", labels) == [0, 2, 0]


def test_labels_in_subdirectory_are_not_detections(tmp_path):
    write_boxes(tmp_path / "out/a.gpkg", BOXES[:1])
    write_boxes(tmp_path / "out/truth/all.gpkg", BOXES)
    assert count_matches("out", "out/truth") == [1, 1, 0]


def test_one_file_cannot_be_predictions_and_labels(tmp_path, assert_cli_error):
    path = write_boxes(tmp_path / "a.gpkg", BOXES)
    assert_cli_error(["evaluate", path, "--labels", path], path)


@pytest.mark.parametrize("predictions", ["p.gpkg", "out"])
@pytest.mark.parametrize("labels", ["l.geojson", "labels"])
def test_plain_images_do_not_match_across_scenes(tmp_path, predictions, labels):
    write_features(tmp_path / "p.gpkg", BOXES[:1], is_plain=True, scene=["a"])
    write_features(tmp_path / "l.geojson", BOXES, is_plain=True, scene=["b", "a"])
    for name, boxes, label in (("a", BOXES[:1], BOXES[1]), ("b", [], BOXES[0])):
        write_features(tmp_path / f"out/{name}.gpkg", boxes, is_plain=True)
        write_features(tmp_path / f"labels/{name}.gpkg", [label], is_plain=True)
    assert count_matches(predictions, labels) == [0, 2, 1]


@pytest.mark.parametrize("name", ["2023/a", "2023/all"])
def test_labels_do_not_apply_to_other_directory(tmp_path, name):
    write_raster(tmp_path / "out/2023/a.tif", draw_map(BOXES))
    write_raster(tmp_path / "out/2024/a.tif", draw_map([]))
    write_boxes(tmp_path / f"labels/{name}.gpkg", BOXES)
    assert count_matches("out", "labels") == [2, 0, 0]


@pytest.mark.parametrize("name", ["utm.geojson", "no_prj.shp"])
def test_layer_rejects_labels_without_valid_crs(tmp_path, assert_cli_error, name):
    predictions = write_boxes(tmp_path / "p.gpkg", BOXES)
    geopandas.read_file(predictions).set_crs(None, allow_override=True).to_file(name)
    assert_cli_error(["evaluate", predictions, "--labels", name], name, "CRS")


@pytest.mark.parametrize("predictions", ["out", "p.gpkg"])
def test_multipolygon_is_one_label_and_empty_polygon_is_none(tmp_path, predictions):
    write_raster(tmp_path / "out/a.tif", draw_map(BOXES[:1]))
    write_boxes(tmp_path / "p.gpkg", BOXES[:1])
    occluded = shapely.box(*BOXES[0]) - shapely.box(28, 0, 32, 100)
    labels = write_features(tmp_path / "l.gpkg", [occluded, shapely.Polygon()])
    assert count_matches(predictions, labels) == [1, 0, 0]


@pytest.mark.parametrize(("overlap", "has_maps"), [(0, True), (20, True), (0, False)])
@pytest.mark.parametrize("labels", ["l.gpkg", "labels"])
def test_tiles_score_as_whole_scene(tmp_path, overlap, has_maps, labels):
    """The seam at 100 halves two objects that are a pixel apart, and cuts a sliver off one."""
    boxes = [(70, 10, 130, 20), (75, 21, 135, 31), (60, 50, 104, 60), (102, 70, 112, 80)]
    false_positive = (90, 90, 110, 96)
    values = draw_map([*boxes, false_positive], 200)
    polygons = shapely.box(*np.transpose([*boxes, false_positive]))
    write_boxes(tmp_path / "l.gpkg", boxes)
    for name, start, stop in (("a", 0, 100 + overlap), ("b", 100, 200)):
        transform = GRID @ Affine.translation(start, 0)
        pieces = shapely.clip_by_rect(polygons, start, 0, stop, 100)
        write_features(tmp_path / f"labels/{name}.gpkg", pieces[:-1])
        if has_maps:
            write_raster(tmp_path / f"out/{name}.tif", values[:, start:stop], transform=transform)
        else:
            write_features(tmp_path / f"out/{name}.gpkg", pieces)
    assert count_matches("out", labels) == [4, 0, 1]


@pytest.mark.parametrize("predictions", ["out", "p.gpkg"])
def test_time_series_scores_each_date(tmp_path, predictions):
    write_raster(tmp_path / "out/may.tif", draw_map(BOXES))
    write_raster(tmp_path / "out/june.tif", draw_map(BOXES[:1]))
    write_features(tmp_path / "p.gpkg", [*BOXES, BOXES[0]], scene=["may", "may", "june"])
    assert count_matches(predictions, write_boxes(tmp_path / "l.gpkg", BOXES)) == [3, 1, 0]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_map_metadata_separates_touching_objects(tmp_path, suffix):
    boxes = [(10, 10, 50, 20), (10, 20, 50, 30), (10, 30, 50, 40)]
    detections = Detections(shapely.box(*np.transpose(boxes)), np.full(3, 0.9))
    block = MapBlock(get_full_window((100, 100)), draw_map(boxes) / np.float32(255))
    with (
        open_scene(write_raster(tmp_path / "a.tif", draw_map([]))) as scene,
        open_output(tmp_path / f"out/a{suffix}") as path,
    ):
        write_map(path, [block], scene, str(Provenance(*["a" * 24] * 4)), detections.to_text())
    labels = write_features(tmp_path / "l.gpkg", boxes, is_plain=suffix == ".png")
    assert count_matches("out", labels) == [3, 0, 0]


@pytest.mark.parametrize("predictions", ["out", "p.gpkg"])
def test_rejected_label_is_not_an_object(tmp_path, predictions):
    write_raster(tmp_path / "out/a.tif", draw_map(BOXES))
    write_boxes(tmp_path / "p.gpkg", BOXES)
    labels = write_features(tmp_path / "l.geojson", BOXES, rejected=[False, True])
    assert count_matches(predictions, labels) == [1, 0, 1]


@pytest.mark.parametrize("predictions", ["out", "p.gpkg"])
def test_point_matches_detection_centered_in_its_square(tmp_path, predictions):
    write_raster(tmp_path / "out/a.tif", draw_map(BOXES))
    write_boxes(tmp_path / "p.gpkg", BOXES)
    labels = write_features(tmp_path / "l.gpkg", shapely.points([(39, 20), (70, 81)]))
    assert count_matches(predictions, labels, "--object-size=40m") == [1, 1, 1]


def test_difficult_label_is_neither_error_nor_match(tmp_path):
    save_image(tmp_path / "out/a.png", draw_map(BOXES))
    rows = [(BOXES[0], 0), (BOXES[1], 1), ((0, 80, 9, 90), 1)]
    lines = [f"{a} {b} {c} {b} {c} {d} {a} {d} ship {flag}\n" for (a, b, c, d), flag in rows]
    (tmp_path / "a.txt").write_text("".join(lines))
    assert count_matches("out", "a.txt") == [1, 0, 0]


def test_classes_are_scored_separately(tmp_path):
    write_features(tmp_path / "p.gpkg", BOXES, **{"class": ["ship", "ship"]})
    labels = write_features(tmp_path / "l.gpkg", BOXES, type=["ship", "tank"])
    record = evaluate("p.gpkg", labels, "--class-field=type", "--csv=a.csv", "--layer=e.gpkg")
    assert [record["f1"], *(r["f1"] for r in record["classes"].values())] == [0.5, 2 / 3, 0]
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [(r["class"], r["missed"]) for r in rows] == [("", "1"), ("ship", "0"), ("tank", "1")]
    assert geopandas.read_file("e.gpkg")["class"].tolist() == ["tank", "ship"]


def test_detections_without_classes_have_only_recall_by_class(tmp_path):
    labels = write_features(tmp_path / "l.gpkg", BOXES, **{"class": ["ship", "tank"]})
    classes = evaluate(write_boxes(tmp_path / "p.gpkg", BOXES[:1]), labels)["classes"]
    assert [(r["recall"], "precision" in r) for r in classes.values()] == [(1, False), (0, False)]


def test_disjoint_class_names_are_rejected(tmp_path, assert_cli_error):
    write_features(tmp_path / "p.gpkg", BOXES, **{"class": ["ship", "tank"]})
    labels = write_features(tmp_path / "l.gpkg", BOXES, **{"class": [0, 1]})
    assert_cli_error(["evaluate", "p.gpkg", "--labels", labels], labels, "--class-field")


def test_error_layer_keeps_other_layers(tmp_path):
    write_boxes(tmp_path / "p.gpkg", BOXES[:1])
    geopandas.read_file("p.gpkg").to_file("project.gpkg", layer="objects")
    labels = write_boxes(tmp_path / "l.gpkg", BOXES)
    evaluate("p.gpkg", labels, "--layer=project.gpkg", "--overwrite")
    assert list_layers(tmp_path / "project.gpkg") == ["objects", "errors"]

"""`pdfnet evaluate --labels`."""

import json

import geopandas
import numpy as np
import pytest
import shapely

from tests.helpers import GRID, run_cli, save_image, write_boxes, write_raster

DETECTIONS = [(10, 10, 50, 30), (100, 10, 140, 50), (10, 100, 40, 130)]
LABELS = [(11, 9, 52, 31), (100, 10, 140, 110), (150, 150, 180, 180)]  # IoU 0.84, 0.4 and 0.

pytestmark = pytest.mark.usefixtures("brightness_detector")


def draw_image():
    pixels = np.full((200, 200, 3), 20, np.uint8)
    for left, top, right, bottom in DETECTIONS:
        pixels[top:bottom, left:right] = 250
    return pixels


def evaluate_counts(tmp_path, predictions, labels, *options):
    """Return the numbers of true positives, false negatives and false positives."""
    path = tmp_path / "metrics.json"
    assert run_cli("evaluate", predictions, "--labels", labels, "--json", path, *options) == 0
    record = json.loads(path.read_text())[predictions.name]
    return [record[key] for key in ("found", "missed", "false_finds")]


@pytest.fixture(params=["map", "map_and_polygons", "polygons", "layer"])
def predictions(request, tmp_path):
    """The output of `pdfnet predict` in each supported form, with labels in `tmp_path`."""
    form, directory, layer = request.param, tmp_path / "out", tmp_path / "a.shp"
    scene = write_raster(tmp_path / "a.tif", draw_image())
    options = ["--overlay", "--layer", layer, *([] if form == "map" else ["--polygons"])]
    assert run_cli("predict", scene, "--out", directory, "--window=64", *options) == 0
    if form == "polygons":
        (directory / "a.tif").unlink()
    write_boxes(tmp_path / "labels/a.gpkg", LABELS)
    if form == "layer":
        return layer
    # The labels of a scene without predictions must not count as false negatives.
    write_boxes(tmp_path / "labels/b.gpkg", [(900, 900, 950, 950)])
    return directory


@pytest.fixture
def command(tmp_path):
    scene, directory = write_raster(tmp_path / "a.tif", draw_image()), tmp_path / "out"
    assert run_cli("predict", scene, "--out", directory, "--polygons") == 0
    return ["evaluate", directory, "--labels", write_boxes(tmp_path / "labels.geojson", LABELS)]


def test_evaluate_matches_at_iou_threshold(tmp_path, predictions):
    assert evaluate_counts(tmp_path, predictions, tmp_path / "labels", "--iou=0.3") == [2, 1, 1]


def test_layer_has_false_negatives_and_false_positives(tmp_path, predictions):
    path = tmp_path / "errors.gpkg"
    assert evaluate_counts(tmp_path, predictions, tmp_path / "labels", "--layer", path) == [1, 2, 2]
    errors = geopandas.read_file(path).to_crs(32633)
    assert list(errors) == ["error", "scene", "result", "mean_score", "geometry"]
    corners = errors[errors["error"] == "miss"].bounds[["minx", "maxy"]].sort_values("minx")
    np.testing.assert_allclose(corners, [GRID @ box[:2] for box in LABELS[1:]], atol=1e-3)
    assert errors["error"].tolist().count("false find") == 2


@pytest.mark.parametrize("y_sign", [1, -1])
def test_labels_of_plain_image_are_in_pixels(tmp_path, y_sign):
    image, directory = save_image(tmp_path / "a.png", draw_image()), tmp_path / "out"
    assert (
        run_cli("predict", image, "--out", directory, "--window=64", "--polygon-format=gpkg") == 0
    )
    boxes = shapely.box(*(np.array(LABELS) * [[1, y_sign, 1, y_sign]]).T)
    (labels := tmp_path / "a.geojson").write_text(geopandas.GeoSeries(boxes).to_json())
    assert evaluate_counts(tmp_path, directory, labels) == [1, 2, 2]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("options", [["--window=64"], ["--window=64", "--polygon-format=gpkg"]])
def test_pixel_labels_match_map_of_aoi(tmp_path, name, options):
    image, directory = save_image(tmp_path / name, draw_image()), tmp_path / "out"
    assert run_cli("predict", image, "--out", directory, "--aoi=70,5,200,90", *options) == 0
    boxes = shapely.box(*np.transpose(DETECTIONS))
    (labels := tmp_path / "a.geojson").write_text(geopandas.GeoSeries(boxes).to_json())
    assert evaluate_counts(tmp_path, directory, labels) == [1, 0, 0]


def test_duplicate_label_logs_warning(tmp_path, capsys):
    detections = write_boxes(tmp_path / "detections.gpkg", DETECTIONS)
    labels = write_boxes(tmp_path / "labels.gpkg", [*DETECTIONS, np.add(DETECTIONS[0], 1)])
    assert evaluate_counts(tmp_path, detections, labels) == [len(DETECTIONS), 1, 0]
    assert "1 pair of labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["--masks", "--labels"]),
        ("--labels=labels.geojson --iou=2", ["--iou"]),
        ("--labels=labels.geojson --curves=a.pdf", ["--curves", "--masks"]),
        ("--labels=labels.geojson --per-image=a.csv", ["--per-image", "--masks"]),
    ],
)
def test_evaluate_rejects_invalid_option(tmp_path, assert_cli_error, options, expected):
    assert_cli_error(["evaluate", tmp_path, *options.split()], *expected)


@pytest.mark.parametrize("name", ["labels.geojson", "out/a.geojson"])
def test_layer_cannot_replace_input(tmp_path, command, assert_cli_error, name):
    original = (path := tmp_path / name).read_bytes()
    assert_cli_error([*command, "--layer", path, "--overwrite"], path)
    assert path.read_bytes() == original


def test_evaluate_rejects_labels_outside_all_scenes(tmp_path, command, assert_cli_error):
    labels = write_boxes(tmp_path / "labels.geojson", [(900, 900, 950, 950)])
    assert_cli_error(command, labels, tmp_path / "out")

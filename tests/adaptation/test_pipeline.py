import shutil
from dataclasses import replace

import geopandas
import numpy as np
import pytest
import shapely

import pdfnet_jax
from pdfnet_jax.adaptation import pipeline
from pdfnet_jax.errors import OutputExistsError
from pdfnet_jax.few_shot.augmentation import get_patch_polygon
from pdfnet_jax.few_shot.training_set import NO_LABEL, get_label_index
from pdfnet_jax.io.files import URL
from pdfnet_jax.models.model_file import read_model_file, write_model_file
from tests.adaptation.helpers import (
    OBJECT_SIZE,
    build_adapt_arguments,
    draw_objects,
    get_sorted_bounds,
)
from tests.helpers import GRID, run_cli, write_boxes, write_raster

BACKGROUND_BOXES = [(x, 80, x + 36, 116) for x in range(80, 400, 100)] + [
    (x, 280, x + 36, 316) for x in (80, 180)
]


@pytest.fixture
def fitted_data(adapted, monkeypatch):
    """The training data of each class. The fit is skipped, and returns the shared detector."""
    (detector,), datasets = pdfnet_jax.load(adapted.path).kind.detectors, []
    monkeypatch.setattr(
        pipeline, "fit_detector", lambda data, *_: datasets.append(data) or detector
    )
    return datasets


def test_adapt_reports_held_out_recall(adapted):
    assert "Finds 6 of 6 held-out labels: recall 1.00 (95% interval 0.61 to 1.00)" in adapted.output


def test_adapt_detects_only_the_labeled_class(adapted):
    pixels, boxes = draw_objects(1, count=3)
    objects = pdfnet_jax.load(adapted.path).objects(pixels)
    np.testing.assert_allclose(get_sorted_bounds(objects.in_pixels), boxes["+"], atol=2)
    assert "class" not in objects.fields


def test_adapt_detects_unlabeled_instances(adapted):
    assert len(pdfnet_jax.load(adapted.path).objects(adapted.arguments[1])) == 13


def test_adapt_outlines_salient_objects(adapted):
    objects = pdfnet_jax.load(adapted.path).objects(draw_objects(1, "+", count=2)[0])
    np.testing.assert_allclose(objects["pixels"], [2 * 12 * 36 - 12 * 12] * 4, rtol=0.05)


def test_adapt_stores_size_in_meters(adapted, tmp_path):
    pixels, boxes = draw_objects(1, "+", count=2)
    finer, detector = pixels.repeat(4, axis=0).repeat(4, axis=1), pdfnet_jax.load(adapted.path)
    scene = write_raster(tmp_path / "a.tif", finer, transform=GRID @ GRID.scale(1 / 4))
    polygons = shapely.transform(detector.objects(scene).in_pixels, lambda xy: xy / 4)
    np.testing.assert_allclose(get_sorted_bounds(polygons), boxes["+"], atol=2)
    # At the labels' GSD, the same pixels show crosses that are too long.
    lengths = detector.objects(write_raster(tmp_path / "b.tif", finer))["length_m"]
    assert lengths.max(initial=0) < 0.9 * 4 * OBJECT_SIZE * GRID.a


@pytest.mark.parametrize("option", [None, "false_finds", "complete"])
def test_adapt_rejects_known_look_alikes(model_path, tmp_path, option):
    pixels, boxes = draw_objects(0, "+y")
    scene = write_raster(tmp_path / "scene.tif", pixels)
    labels = write_boxes(tmp_path / "labels.gpkg", boxes["+"])
    values = {"false_finds": write_boxes(tmp_path / "false.gpkg", boxes["y"][:4]), "complete": True}
    options = {option: values[option]} if option else {}
    detector = pdfnet_jax.adapt(scene, labels, model=model_path, **options)
    count = len(detector.objects(scene))
    assert count == 13 if option else count > 13


def test_adapt_calls_low_recall_unusable(model_path, tmp_path, capsys):
    arguments = build_adapt_arguments(tmp_path, model_path, draw_objects(0)[0], BACKGROUND_BOXES)
    assert run_cli(*arguments) == 0
    assert "UNUSABLE" in capsys.readouterr().out
    assert (
        run_cli("predict", arguments[1], "--out", tmp_path / "maps", "--model", arguments[5]) == 0
    )
    assert "is unusable" in capsys.readouterr().err


def test_adapt_trains_on_fewest_and_smallest_labels(model_path, tmp_path):
    pixels = np.random.default_rng(0).integers(30, 70, (120, 240, 3), np.uint8)
    boxes = [(x, y, x + 6, y + 6) for x in range(20, 240, 50) for y in (30, 85)]
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = 255
    scene = write_raster(tmp_path / "scene.tif", pixels)
    labels = write_boxes(tmp_path / "labels.gpkg", boxes[::2])
    assert len(pdfnet_jax.adapt(scene, labels, model=model_path).objects(scene)) == 10


def test_adapt_keeps_better_first_round(adapted, tmp_path, monkeypatch, capsys):
    (first,) = pdfnet_jax.load(adapted.path).kind.detectors
    worse = replace(
        first, threshold=0.99, validation=first.validation._replace(true_positive_count=4)
    )
    monkeypatch.setattr(pipeline, "fit_detector", lambda *_: worse)
    path = shutil.copy(adapted.path, tmp_path)
    assert run_cli(*adapted.arguments, "--out", path, "--overwrite") == 0
    assert "kept the previous detector" in capsys.readouterr().err
    assert pdfnet_jax.load(path).kind.detectors[0].threshold == first.threshold


def test_adapt_replaces_first_round_if_no_worse(adapted, tmp_path, monkeypatch):
    second = replace(pdfnet_jax.load(adapted.path).kind.detectors[0], threshold=0.123)
    monkeypatch.setattr(pipeline, "fit_detector", lambda *_: second)
    path = shutil.copy(adapted.path, tmp_path)
    assert run_cli(*adapted.arguments, "--out", path, "--overwrite") == 0
    assert pdfnet_jax.load(path).kind.detectors[0].threshold == 0.123


def test_adapt_limits_complete_area_to_aoi(adapted, fitted_data, tmp_path):
    aoi = write_boxes(tmp_path / "aoi.gpkg", [(0, 0, 100, 200)])
    options = "--out", tmp_path / "a.safetensors", "--complete", "--aoi", aoi
    assert run_cli(*adapted.arguments, *options) == 0
    (data,) = fitted_data
    assert sum((tile.complete_area & tile.core).area for tile in data.tiles) == pytest.approx(2e4)
    assert len(data.patches) == 6  # Labels outside the AOI still count.


def write_labels(path, geometries, layer="labels", **columns):
    """Write geometries that are in the pixels of a raster from `write_raster`."""
    geometries = shapely.transform(geometries, lambda xy: np.transpose(GRID @ tuple(xy.T)))
    geopandas.GeoDataFrame(columns, geometry=geometries, crs=32633).to_file(path, layer=layer)
    return path


def test_adapt_names_each_class(model_path, tmp_path):
    pixels, boxes = draw_objects(0, count=4)
    scene = write_raster(tmp_path / "scene.tif", pixels)
    polygons = shapely.box(*np.transpose(boxes["+"][:6] + boxes["o"][:6]))
    labels = write_labels(tmp_path / "a.gpkg", polygons, type=["cross"] * 6 + ["disc é"] * 6)
    path = tmp_path / "a.safetensors"
    pdfnet_jax.adapt(scene, labels, out=path, class_field="type", model=model_path)
    pixels, boxes = draw_objects(1, count=3)
    objects = pdfnet_jax.load(path).objects(pixels)
    for name, symbol in (("cross", "+"), ("disc é", "o")):
        bounds = get_sorted_bounds(objects.in_pixels[objects["class"] == name])
        np.testing.assert_allclose(bounds, boxes[symbol], atol=2)


@pytest.mark.parametrize(("count", "expected_class_count"), [(5, 2), (2, 1)])
def test_adapt_merges_default_classes_with_few_labels(
    adapted, model_path, fitted_data, tmp_path, count, expected_class_count
):
    polygons = shapely.box(*np.transpose(draw_objects(0)[1]["+"]))
    columns = {"class": ["a"] * count + ["b"] * (13 - count)}
    labels = write_labels(tmp_path / "a.gpkg", polygons, **columns)
    pdfnet_jax.adapt(adapted.arguments[1], labels, model=model_path)
    assert len(fitted_data) == expected_class_count


def test_adapt_uses_rejections_as_hard_negatives(adapted, model_path, fitted_data, tmp_path):
    polygons = shapely.box(*np.transpose(draw_objects(0)[1]["+"]))
    labels = write_labels(tmp_path / "a.gpkg", polygons, rejected=np.arange(13) < 4)
    pdfnet_jax.adapt(adapted.arguments[1], labels, model=model_path)
    indices = [get_label_index(patch) for patch in fitted_data[0].patches]
    assert sorted(indices) == [NO_LABEL] * 4 + list(range(9))


def test_adapt_reads_points_from_layer(adapted, fitted_data, tmp_path):
    points = shapely.centroid(shapely.box(*np.transpose(draw_objects(0)[1]["+"])))
    write_labels(tmp_path / "a.gpkg", points[:2], "other")
    labels = "--labels", write_labels(tmp_path / "a.gpkg", points, "trees"), "--labels-layer=trees"
    options = "--out", tmp_path / "a.safetensors", "--object-size", "70m"
    assert run_cli(*adapted.arguments, *labels, *options) == 0
    areas = [get_patch_polygon(patch).area for patch in fitted_data[0].patches]
    assert areas == pytest.approx([35**2] * 13, rel=0.01)


def test_adapt_rejects_aoi_without_complete(adapted, tmp_path, assert_cli_error):
    options = "--out", tmp_path / "a.safetensors", "--aoi", "0,0,9,9"
    assert_cli_error([*adapted.arguments, *options], "--aoi", "--complete")


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([(x, 9, x + 20, 29) for x in (9, 99)], "at least 5 on the scenes, got 2"),
        ([(x, 9000, x + 20, 9020) for x in range(0, 300, 50)], "6 labels are outside the scenes"),
        ([(x, 9, x + 2, 11) for x in range(0, 300, 50)], "got 2 px"),
    ],
)
def test_adapt_rejects_invalid_labels(model_path, tmp_path, assert_cli_error, boxes, cause):
    assert_cli_error(build_adapt_arguments(tmp_path, model_path, draw_objects(0)[0], boxes), cause)
    assert not (tmp_path / "adapted.safetensors").exists()


def test_adapt_requires_overwrite(adapted, assert_cli_error):
    assert_cli_error(adapted.arguments, "--overwrite")


def test_adapt_never_replaces_initial_model(adapted, assert_cli_error):
    assert_cli_error([*adapted.arguments, "--model", adapted.path, "--overwrite"], "is an input")


def test_adapt_keeps_file_written_meanwhile(adapted, model_path, tmp_path, monkeypatch):
    (detector,), path = pdfnet_jax.load(adapted.path).kind.detectors, tmp_path / "a.safetensors"
    monkeypatch.setattr(
        pipeline, "fit_detector", lambda *_: path.write_bytes(b"other") and detector
    )
    with pytest.raises(OutputExistsError):
        pdfnet_jax.adapt(adapted.arguments[1], adapted.arguments[3], out=path, model=model_path)
    assert path.read_bytes() == b"other"


def test_adapt_stores_bands_of_url(adapted, model_path, fitted_data, tmp_path, monkeypatch):
    from pdfnet_jax.io import gdal

    pixels = draw_objects(0)[0]
    values = np.dstack([pixels[..., ::-1], pixels[..., 1]]).astype(np.uint16) * 7
    local, open_raster = write_raster(tmp_path / "scene.tif", values), gdal.open_raster
    monkeypatch.setattr(
        gdal, "open_raster", lambda x: open_raster(local if isinstance(x, URL) else x)
    )
    path, url = tmp_path / "a.safetensors", "http://127.0.0.1/scene.tif"
    pdfnet_jax.adapt(url, adapted.arguments[3], out=path, model=model_path, bands=(3, 2, 1))
    assert pdfnet_jax.load(path).sensor.bands == (3, 2, 1)


def test_load_names_corrupt_tensor(adapted, tmp_path):
    model = read_model_file(adapted.path)
    model.parts["few_shot"]["0/output_kernel"] = model.parts["few_shot"]["0/output_kernel"][1:]
    write_model_file(tmp_path / "a.safetensors", model)
    with pytest.raises(pdfnet_jax.InputError, match="few_shot/0/output_kernel"):
        pdfnet_jax.load(tmp_path / "a.safetensors")


def test_model_file_pins_tensor_names(adapted):
    names = """name settings validation projection_mean projection_matrix hidden_kernel hidden_bias
        output_kernel output_bias""".split()
    assert read_model_file(adapted.path).parts["few_shot"].keys() == {f"0/{x}" for x in names}

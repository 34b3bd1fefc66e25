"""The files that `pdfnet predict` writes for images and georeferenced scenes."""

import errno
import json
import resource
import tracemalloc
from pathlib import Path

import geopandas
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyogrio.raw
import pytest
import rasterio
import rasterio.warp
import shapely
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from scipy import ndimage

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.inference.detector import Detector
from tests.helpers import GRID, read_directory, run_cli, save_image, write_raster

# Two bright objects, of 100 x 30 and 4 x 5 pixels. The first crosses several windows.
SCENE = np.full((150, 200, 3), 20, np.uint8)
SCENE[20:50, 40:140] = SCENE[120:125, 10:14] = 250
OBJECT_MASK = SCENE[..., 0] > 128
IMAGE = draw_scene(0, (70, 90))[0]

pytestmark = pytest.mark.usefixtures("brightness_detector")


def build_command(scene, *options):
    return ["predict", scene, "--out", scene.parent / "out", "--window", "64", *options]


def read_vector_file(path):
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    fields = dict(zip(metadata["fields"], columns, strict=True))
    return metadata["crs"], shapely.from_wkb(geometries), fields


def test_maps_mirror_directories_and_match_api(brightness_detector, tmp_path):
    save_image(tmp_path / "in/a.b c.PNG", IMAGE)
    save_image(tmp_path / "in/deep/a.b c.bmp", IMAGE[::-1])
    file = save_image(tmp_path / "é.tif", IMAGE[:30])
    assert run_cli("predict", tmp_path / "in", file, file, "--out", tmp_path / "out") == 0
    expected = {"a.b c.png": IMAGE, "deep/a.b c.png": IMAGE[::-1], "é.png": IMAGE[:30]}
    assert len(read_directory(tmp_path / "out")) == 3
    for name, image in expected.items():
        with Image.open(tmp_path / "out" / name) as written:
            assert written.mode == "L"
            np.testing.assert_array_equal(written, np.rint(255 * brightness_detector(image)))


def test_plain_image_map_is_single_call_also_with_polygons(brightness_detector, tmp_path):
    path = save_image(tmp_path / "a.png", SCENE)
    assert run_cli("predict", path, "--out", tmp_path / "out", "--polygon-format=gpkg") == 0
    with Image.open(tmp_path / "out/a.png") as written:
        (expected,) = brightness_detector.predictor([SCENE])
        np.testing.assert_array_equal(written, np.rint(255 * expected))
    assert len(read_vector_file(tmp_path / "out/a.gpkg")[1]) == len(
        brightness_detector.objects(path)
    )


def test_unreadable_file_does_not_stop_batch(tmp_path, assert_cli_error):
    save_image(tmp_path / "in/b.jpg", IMAGE)
    (tmp_path / "in/a.jpg").write_text("not an image")
    assert_cli_error(["predict", tmp_path / "in", "--out", tmp_path / "out"], "a.jpg")
    assert [path.name for path in read_directory(tmp_path / "out")] == ["b.png"]


@pytest.mark.parametrize(("name", "cause"), [("absent", "no such"), ("", "no images")])
def test_missing_input_fails(tmp_path, assert_cli_error, name, cause):
    assert_cli_error(["predict", tmp_path / name, "--out", tmp_path], tmp_path / name, cause)


def test_stage_sheet_shows_requested_window(tmp_path, monkeypatch):
    inputs = []

    def compute_stages(image):
        inputs.append(image)
        return {"result": np.zeros((64, 64), np.float32)}

    detector = Detector(lambda images: jnp.float32(images[..., 0]), 64, stages=compute_stages)
    monkeypatch.setattr(pdfnet_jax, "load", lambda *_, **__: detector)
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3))
    image = save_image(tmp_path / "ramp.png", np.ascontiguousarray(ramp))
    assert run_cli(*build_command(image, "--stages")) == 0
    assert np.ptp(inputs[0]) == 63


def test_scene_map_is_cog_with_nodata_mask(tmp_path, capsys):
    valid = np.add(*np.indices(OBJECT_MASK.shape)) < 250
    scene = write_raster(tmp_path / "a.b.TIF", SCENE * valid[..., None], nodata=0)
    assert run_cli(*build_command(scene, "--overlay")) == 0
    assert "bands 1,2,3" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.b.tif", "a.b.overlay.png"}
    with rasterio.open(tmp_path / "out/a.b.tif") as written:
        assert (written.transform, written.crs.to_epsg()) == (GRID, 32633)
        assert written.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        values = written.read(1, masked=True)
    np.testing.assert_array_equal([values.data, values.mask], [255 * OBJECT_MASK, ~valid])


def test_overlay_draws_closed_boundaries(tmp_path):
    assert run_cli(*build_command(write_raster(tmp_path / "a.tif", SCENE), "--overlay")) == 0
    with Image.open(tmp_path / "out/a.overlay.png") as overlay:
        is_line = (np.asarray(overlay) == [[[255, 40, 160]]]).all(axis=-1)
    dilated = ndimage.binary_dilation(OBJECT_MASK, iterations=3)
    is_boundary = dilated & ~ndimage.binary_erosion(OBJECT_MASK, iterations=3)
    assert not (is_line & ~is_boundary).any()
    assert ndimage.label(~is_line)[1] >= 2


def test_map_keeps_transparency(tmp_path):
    alpha = np.tri(150, 200, dtype=np.uint8) * 255
    assert run_cli(*build_command(save_image(tmp_path / "a.png", np.dstack([SCENE, alpha])))) == 0
    with Image.open(tmp_path / "out/a.png") as written:
        np.testing.assert_array_equal(written, np.dstack([alpha * OBJECT_MASK, alpha]))


def test_geopackage_is_in_scene_crs(tmp_path):
    scene = write_raster(tmp_path / "a.tif", SCENE)
    assert run_cli(*build_command(scene, "--polygon-format=gpkg", "--min-area=100")) == 0
    crs, (polygon,), _ = read_vector_file(tmp_path / "out/a.gpkg")
    assert crs == "EPSG:32633"
    assert polygon.equals(shapely.box(500_080, 5_999_900, 500_280, 5_999_960))


def test_geojson_is_in_wgs84(tmp_path):
    assert run_cli(*build_command(write_raster(tmp_path / "a.tif", SCENE), "--polygons")) == 0
    _, polygons, fields = read_vector_file(tmp_path / "out/a.geojson")
    bounds = 500_080, 5_999_900, 500_280, 5_999_960
    expected = rasterio.warp.transform_bounds("EPSG:32633", "EPSG:4326", *bounds)
    assert polygons[0].bounds == pytest.approx(expected, abs=1e-8)
    assert fields["area_m2"] == pytest.approx(np.array([12_000, 80]) / 0.9996**2, rel=1e-5)
    assert fields["mean_score"].tolist() == [1, 1]


def test_geojson_matches_python_api(brightness_detector, tmp_path):
    scene = write_raster(tmp_path / "a.tif", SCENE)
    assert run_cli(*build_command(scene, "--polygons")) == 0
    objects = brightness_detector.objects(scene, window=64)
    expected = geopandas.GeoDataFrame.from_features(objects, crs=objects.crs)
    written = geopandas.read_file(tmp_path / "out/a.geojson")
    assert (expected.crs, expected["id"].tolist()) == (written.crs, ["a-1", "a-2"])
    assert expected.geom_equals_exact(written, 1e-8).all()
    columns = list(objects.fields)
    pd.testing.assert_frame_equal(expected[columns], written[columns], check_dtype=False)


@pytest.mark.parametrize(
    ("crs", "transform", "pixel_area"),
    [  # From WGS 84's radii of curvature at 60 degrees north, and the survey foot.
        ("EPSG:4326", (1e-5, 0, 10, 0, -1e-5, 60), 0.55800 * 1.11412),
        ("EPSG:3857", (2, 0, 0, 0, -2, 8_399_738), 1.00252 * 1.00083),
        ("EPSG:2263", (3, 0, 984_250, 0, -3, 200_000), (3 * 1200 / 3937) ** 2),
    ],
)
def test_areas_and_windows_are_in_ground_meters(tmp_path, crs, transform, pixel_area):
    scene = write_raster(tmp_path / "a.tif", SCENE, crs=crs, transform=rasterio.Affine(*transform))
    assert run_cli(*build_command(scene, "--polygons", f"--window={64 * pixel_area**0.5}m")) == 0
    areas = read_vector_file(tmp_path / "out/a.geojson")[2]["area_m2"]
    assert areas == pytest.approx(np.array([3000, 20]) * pixel_area, rel=1e-3)


def test_empty_scene_gives_empty_collection(tmp_path):
    assert run_cli(*build_command(write_raster(tmp_path / "a.tif", SCENE // 9), "--polygons")) == 0
    assert json.loads((tmp_path / "out/a.geojson").read_text())["features"] == []


def make_coefficients(index, value=1.0):
    return (value * np.eye(20)[index]).tolist()


GCPS = [GroundControlPoint(r, c, 10 + c / 1e4, 50 - r / 1e4) for r in (0, 150) for c in (0, 200)]
RPCS = RPC(
    *(0, 1, 50, 1e-4, make_coefficients(0), make_coefficients(2, -1), -0.5, 1),
    *(10, 1e-4, make_coefficients(0), make_coefficients(1), -0.5, 1),
)


@pytest.mark.parametrize(
    "profile", [{"gcps": GCPS, "crs": "EPSG:4326"}, {"rpcs": RPCS, "crs": None}]
)
def test_gcps_and_rpcs_georeference_outputs(tmp_path, profile):
    scene = write_raster(tmp_path / "a.tif", SCENE, transform=None, **profile)
    assert run_cli(*build_command(scene, "--polygons")) == 0
    with rasterio.open(scene) as source, rasterio.open(tmp_path / "out/a.tif") as written:
        assert (repr(written.gcps), written.rpcs) == (repr(source.gcps), source.rpcs)
    polygon = read_vector_file(tmp_path / "out/a.geojson")[1][0]
    assert polygon.bounds == pytest.approx((10.004, 49.995, 10.014, 49.998), abs=1e-6)


def test_plain_image_cannot_have_geojson(tmp_path, assert_cli_error):
    image = save_image(tmp_path / "a.png", SCENE)
    assert_cli_error(build_command(image, "--polygons"), "a.png", "CRS", "--polygon-format gpkg")


def test_plain_image_polygons_are_in_pixel_coordinates(tmp_path):
    assert (
        run_cli(*build_command(save_image(tmp_path / "a.png", SCENE), "--polygon-format=gpkg")) == 0
    )
    assert read_vector_file(tmp_path / "out/a.gpkg")[1][0].bounds == (40, -50, 140, -20)


def test_full_disk_leaves_no_partial_png(tmp_path, assert_cli_error, monkeypatch):
    def write_partially(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["predict", save_image(tmp_path / "a.jpg", IMAGE), "--out", tmp_path / "out"]
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    assert_cli_error(command, "a.png", "No space")
    assert read_directory(tmp_path / "out") == {}


@pytest.mark.parametrize("max_file_size", [300, 3_000, 30_000, 60_000])
def test_full_disk_leaves_only_complete_files(tmp_path, capsys, max_file_size):
    noise = np.random.default_rng(0).integers(120, 150, (150, 200, 3), np.uint8)
    command = build_command(
        write_raster(tmp_path / "a.tif", noise), "--polygons", "--threshold=0.9"
    )
    assert run_cli(*command, "--out", tmp_path / "complete") == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
    try:
        assert run_cli(*command) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"error: {tmp_path / 'out/a.'}" in capsys.readouterr().err
    for path, content in read_directory(tmp_path / "out").items():
        assert content == (tmp_path / "complete" / path.name).read_bytes()


def test_memory_is_independent_of_scene_height(tmp_path):
    def measure_peak_memory(height):
        scene = write_raster(tmp_path / f"{height}.tif", np.full((height, 512, 3), 20, np.uint8))
        tracemalloc.start()
        assert run_cli(*build_command(scene, "--window=256", "--polygons")) == 0
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    short_peak, long_peak = measure_peak_memory(2000), measure_peak_memory(20_000)
    assert long_peak < 1.5 * short_peak


def test_nodata_is_excluded_from_scores(tmp_path):
    valid = np.indices(OBJECT_MASK.shape)[0] < 100
    write_raster(tmp_path / "masks/a.tif", (OBJECT_MASK | ~valid).astype(np.uint8), nodata=0)
    run_cli(*build_command(write_raster(tmp_path / "a.tif", SCENE * valid[..., None], nodata=0)))
    run_cli("evaluate", tmp_path / "out", "--masks", tmp_path / "masks", "--json", tmp_path / "j")
    metrics = json.loads((tmp_path / "j").read_text())["out"]
    assert [metrics[name] for name in ("mae", "s_measure", "weighted_f")] == pytest.approx(
        [0, 1, 1]
    )


@pytest.mark.parametrize("write_image", [write_raster, save_image])
def test_resumed_search_makes_no_model_call(tmp_path, monkeypatch, write_image):
    def fail_on_call(images):
        pytest.fail("the model was called")

    command = ["predict", write_image(tmp_path / "a.tif", SCENE), "--out", tmp_path / "out"]
    assert run_cli(*command, "--layer", tmp_path / "first.csv") == 0
    monkeypatch.setattr(pdfnet_jax, "load", lambda *_, **__: Detector(fail_on_call, 64))
    assert run_cli(*command, "--layer", tmp_path / "second.csv") == 0
    assert len(pd.read_csv(tmp_path / "first.csv")) > 0
    assert (tmp_path / "second.csv").read_text() == (tmp_path / "first.csv").read_text()

"""The predictions and scores of the shipped models."""

import json
import os
import pickle
import re
import shutil
import socket

import jax
import numpy as np
import pytest
from PIL import Image

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.models.weights import SHIPPED_MODELS
from tests.helpers import evaluate_maps, run_cli, save_image, write_raster

LOWRANK_MODELS = ["lowrank", "lowrank-classic"]
# The S-measure and MAE on every 20th ORSSD test image.
SUBSET_SCORES = {
    "large": [0.9595, 0.0053],
    "large-orssd": [0.9576, 0.0050],
    "light-orssd": [0.9035, 0.0140],
    "lowrank": [0.8576, 0.0156],
    "paper-narrow": [0.9010, 0.0158],
}


@pytest.fixture(scope="module", autouse=True)
def optimized_programs(xla_optimizations):
    """These tests share one optimized program per model, in place of any that is not optimized."""
    jax.clear_caches()


def compute_iou(saliency, mask):
    predicted = saliency > 0.5
    return (predicted & mask).sum() / (predicted | mask).sum()


@pytest.mark.parametrize("name", ["light", "paper-narrow"])
def test_network_segments_objects_offline(name, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("network access"))
    detector = pdfnet_jax.load(name)
    # Every fifth synthetic scene is empty.
    for image, mask in (draw_scene(seed) for seed in range(10) if seed % 5 != 4):
        assert compute_iou(detector(image), mask) > 0.7


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_model_has_no_false_positives_on_water_or_nodata_boundary(name, tmp_path, request):
    if name.startswith("large"):
        request.getfixturevalue("hub")
    water = draw_scene(9, (400, 600))[0]
    valid = np.add(*np.indices((400, 600))) > 350
    write_raster(tmp_path / "in/uint8.tif", water * valid[..., None], nodata=0)
    write_raster(tmp_path / "in/uint16.tif", water * np.uint16(13) + np.uint16(100))
    options = ["--model", name, "--polygons", "--window", 400]
    assert run_cli("predict", tmp_path / "in", "--out", tmp_path, *options) == 0
    features = [json.loads(path.read_text())["features"] for path in tmp_path.glob("*.geojson")]
    assert features == [[], []]


def test_default_model_ignores_nodata_fill_value():
    image, mask = draw_scene(2)
    is_nodata = np.indices(mask.shape)[1] > np.argwhere(mask)[:, 1].mean()
    detector, nodata_mask = pdfnet_jax.load(), np.dstack([is_nodata] * 3)
    black_filled, white_filled = (
        detector(np.ma.array(np.where(nodata_mask, np.uint8(fill_value), image), mask=nodata_mask))
        for fill_value in (0, 255)
    )
    assert black_filled.max() > 0.5
    np.testing.assert_array_equal(black_filled, white_filled)


@pytest.fixture
def assert_orssd_scores(orssd, tmp_path, request):
    """Return a function that asserts a model's [S-measure, MAE] on ORSSD's test images."""

    def assert_scores(name, expected, *, image_stride=1):
        if name.startswith("large"):
            request.getfixturevalue("hub")
        image_paths = sorted((orssd / "test-images").iterdir())[::image_stride]
        assert run_cli("predict", *image_paths, "--out", tmp_path / "maps", "--model", name) == 0
        (tmp_path / "masks").mkdir()
        for path in image_paths:
            shutil.copy(orssd / "test-labels" / f"{path.stem}.png", tmp_path / "masks")
        (metrics,) = evaluate_maps([tmp_path / "maps"], tmp_path / "masks").values()
        # Rounding errors can change the superpixel segmentation.
        tolerance = 2e-3 if name in LOWRANK_MODELS else 2e-4
        assert [metrics["s_measure"], metrics["mae"]] == pytest.approx(expected, abs=tolerance)

    return assert_scores


@pytest.mark.parametrize("name", SUBSET_SCORES)
def test_model_reproduces_orssd_subset_scores(name, assert_orssd_scores):
    assert_orssd_scores(name, SUBSET_SCORES[name], image_stride=20)


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_model_reproduces_readme_orssd_scores(name, assert_orssd_scores, pytestconfig):
    if name in SUBSET_SCORES and not os.environ.get("PDFNET_TEST_ALL_SCORES"):
        pytest.skip("PDFNET_TEST_ALL_SCORES is not set")
    readme = (pytestconfig.rootpath / "README.md").read_text()
    documented = re.search(rf"(?m)^\| `{name}`.* \| (\S+) \| (\S+) \|$", readme).groups()
    assert_orssd_scores(name, list(map(float, documented)))


def test_default_model_reproduces_synthetic_scores(tmp_path):
    """This regression test needs no dataset, so it is never skipped."""
    for seed in range(10):
        for directory, pixels in zip(("images", "masks"), draw_scene(seed), strict=True):
            save_image(tmp_path / directory / f"{seed}.png", pixels)
    assert run_cli("predict", tmp_path / "images", "--out", tmp_path / "maps") == 0
    (metrics,) = evaluate_maps([tmp_path / "maps"], tmp_path / "masks").values()
    assert (metrics["s_measure"], metrics["mae"]) == pytest.approx((0.9850, 0.0020), abs=2e-4)


@pytest.mark.parametrize("name", LOWRANK_MODELS)
def test_lowrank_model_segments_objects_after_pickling(name):
    detector = pickle.loads(pickle.dumps(pdfnet_jax.load(name)))
    for image, mask in map(draw_scene, (2, 3)):  # An island and a lake.
        assert compute_iou(detector(image), mask) > 0.7


@pytest.mark.parametrize("name", LOWRANK_MODELS)
def test_lowrank_model_returns_zeros_for_uniform_images(name):
    detector = pdfnet_jax.load(name)
    for color, shape in [(0, (50, 70)), (255, (1, 1)), ((10, 90, 200), (300, 2))]:
        assert not detector(np.full((*shape, 3), color, np.uint8)).any()


@pytest.mark.parametrize("name", LOWRANK_MODELS)
def test_lowrank_model_returns_probabilities_for_extreme_shapes(name):
    detector, rng = pdfnet_jax.load(name), np.random.default_rng(0)
    for shape in [(1, 2), (2, 900), (40, 40)]:
        saliency = detector(rng.integers(0, 256, (*shape, 3), np.uint8))
        assert 0 <= saliency.min() <= saliency.max() <= 1


def test_demo_draws_maps_below_images(tmp_path):
    assert run_cli("demo", "--out", tmp_path) == 0
    with Image.open(tmp_path / "pdfnet-demo.png") as contact_sheet:
        first_column = np.asarray(contact_sheet)[:, 8:328]
    image_panel, map_panel = first_column[26:282], first_column[308:564]
    image, mask = draw_scene(0)
    np.testing.assert_array_equal(image_panel, image)
    assert map_panel[mask].mean() > 200
    assert map_panel[~mask].mean() < 10

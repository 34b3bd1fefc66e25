"""Tests of `inference.dense`, which need the adapted model of this package's fixtures."""

import distributed
import numpy as np
import pytest

import pdfnet_jax
from tests.adaptation.helpers import draw_objects, get_sorted_bounds
from tests.helpers import GRID, run_cli, write_raster


@pytest.fixture(scope="module")
def detector(adapted):
    return pdfnet_jax.load(adapted.path)


def test_objects_counts_once_across_windows(detector):
    pixels, boxes = draw_objects(2, count=3)
    objects = detector.objects(pixels, window=150)  # The borders cross the central object.
    np.testing.assert_allclose(get_sorted_bounds(objects.in_pixels), boxes["+"], atol=2)


def test_objects_skips_nodata(detector, tmp_path):
    pixels = draw_objects(2, "+", count=2)[0].copy()
    pixels[:, 100:] = 0
    assert len(detector.objects(write_raster(tmp_path / "a.tif", pixels, nodata=0))) == 2


def test_objects_respects_aoi(detector, tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_objects(2, "+", count=3)[0])
    assert len(detector.objects(scene, aoi=(*GRID @ (0, 200), *GRID @ (200, 0)))) == 4


def test_objects_handles_uniform_image(detector):
    assert len(detector.objects(np.full((90, 120, 3), 50, np.uint8))) == 0


def test_objects_rescales_to_object_size(detector):
    pixels = draw_objects(2, "+", count=2)[0].repeat(5, axis=0).repeat(5, axis=1)
    assert len(detector.objects(pixels, object_size=190)) == 4


def test_objects_applies_threshold(detector):
    pixels = draw_objects(2, "+", count=3)[0]
    scores = np.sort(detector.objects(pixels)["mean_score"])
    assert len(detector.objects(pixels, threshold=float(scores[5:7].mean()))) == 3


@pytest.mark.filterwarnings("ignore:Creating scratch directories")  # On a busy machine.
def test_cluster_matches_local_run(adapted, tmp_path):
    scene = write_raster(tmp_path / "a.tif", np.tile(draw_objects(2, count=3)[0], (1, 5, 1)))

    def run_predict(name, *options):
        outputs = "--out", tmp_path / name, "--layer", tmp_path / f"{name}.csv"
        assert run_cli("predict", scene, "--model", adapted.path, *outputs, *options) == 0
        return (tmp_path / f"{name}.csv").read_text().splitlines()

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=2, processes=False, **loopback) as cluster:
        rows = run_predict("cluster", "--scheduler", cluster.scheduler_address)
    assert len(rows) == 1 + 25
    assert rows == run_predict("local")

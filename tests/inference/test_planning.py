import numpy as np
import pytest
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.inference.detector import Detector, plan_scene
from pdfnet_jax.inference.planning import parse_object_size, plan_tiling
from pdfnet_jax.io.readers import open_scene
from tests.helpers import run_cli, write_raster

PIXELS = np.full((600, 600, 3), 20, np.uint8)


@pytest.mark.parametrize(
    ("shape", "window", "expected"),
    [
        ((1264, 900), None, (1264,)),
        ((2200, 2200), None, (384, 1024, 2200)),
        ((2201, 2201), None, (384, 1024, 2201)),
        ((5000, 5000), "300", (300,)),
        ((100, 9000), None, (384,)),
    ],
)
def test_plan_tiling_selects_window_sizes(shape, window, expected):
    assert plan_tiling(Scene("a", shape, print), window).window_sizes == expected


@pytest.mark.parametrize("size", [20, 400, 600, 1280, 1400, 1402, 1600, 1825, 2560, 2561, 20_000])
def test_first_stage_leaves_calls_for_second_stage(size):
    plan = plan_tiling(Scene("a", (size, size), print), needs_detections=True)
    assert plan.count_windows((size, size)) <= 0.75 * plan.max_calls


@pytest.mark.parametrize("reason", ["georeference", "aoi", "detections"])
def test_small_image_is_searched_with_whole_image_as_coarsest_window(tmp_path, reason):
    image = write_raster(tmp_path / "a.tif", PIXELS) if reason == "georeference" else PIXELS
    with open_scene(image, aoi=(0.0, 0.0, 600.0, 600.0) if reason == "aoi" else None) as scene:
        plan = plan_tiling(scene, needs_detections=reason == "detections")
    assert plan.sizes
    assert plan.window_sizes == (384, 600)


def test_training_window_applies_unless_overridden(tmp_path):
    detector = Detector(print, 64, BandConfig(window=256))
    with open_scene(write_raster(tmp_path / "a.tif", np.resize(PIXELS, (1700, 1700, 3)))) as scene:
        plans = [plan_scene(detector, scene, *options) for options in ([], [300], [None, "110"])]
    assert [plan.window_sizes for plan in plans] == [(256,), (300,), (384,)]
    assert [bool(plan.sizes) for plan in plans] == [False, False, True]


@pytest.mark.parametrize("text", ["30m-90m", "30-90m", "90 m - 30 m", "30m\N{EN DASH}90M"])
def test_parse_object_size_accepts_variants(text):
    assert parse_object_size(text) == pytest.approx((30 / 1.15, 90 * 1.15, True))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        *(({"object_size": s}, "object_size") for s in ("big", "-5", "1-2-3", "3m-9px", "inf")),
        ({"object_size": "40m"}, "CRS"),
        *(({"object_size": size}, "object_size") for size in (2, 5000)),
        *(({"window": window}, "window") for window in ("wide", "nan", 4)),
        ({"window": "9m"}, "CRS"),
    ],
)
def test_invalid_size_or_window_raises(brightness_detector, options, pattern):
    with pytest.raises(InputError, match=pattern):
        brightness_detector(Image.new("RGB", (500, 500)), **options)


def test_predict_logs_sizes_and_windows(brightness_detector, tmp_path, capsys):
    scene = write_raster(tmp_path / "a.tif", PIXELS)
    assert run_cli("predict", scene, "--out", tmp_path / "o", "--object-size", "92m-200m") == 0
    assert "80 to 230 m (40 to 115 px), with windows of 272" in capsys.readouterr().err

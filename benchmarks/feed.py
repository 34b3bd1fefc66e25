"""Benchmarks of how fast the host feeds an accelerator, with a model that takes no time."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

import pdfnet_jax
from benchmarks import inputs
from benchmarks.benchmark import Benchmark, call_in_subprocess
from benchmarks.commands import build_predict_workload
from pdfnet_jax.geo.sizes import SizeRange

_TILES_PER_AXIS = 8
_WINDOW_SIZE = 384


def build_image_feed_benchmark(config):
    """Benchmark `pdfnet predict` on ORSSD's test images, from file to file."""
    paths = sorted((config.data_directory / "test-images").iterdir())
    set_up = partial(_set_up_images, paths, config.scratch_directory / "feed")
    title = "Host time per image, on the accelerator path with a constant model"
    return Benchmark(title, {"pdfnet predict": set_up}, item_count=len(paths))


def build_window_feed_benchmark(config):
    """Benchmark one pass of the object search's first stage over a GeoTIFF."""
    from pdfnet_jax.inference.planning import TilingPlan

    path = call_in_subprocess(inputs.write_scene, config, _TILES_PER_AXIS)
    plan = TilingPlan((_WINDOW_SIZE,), SizeRange(32, 128))
    window_count = plan.count_windows((_TILES_PER_AXIS * inputs.TILE_SIZE,) * 2)
    title = "Host time per window, on the accelerator path with a constant model"
    return Benchmark(
        title, {"one pass": partial(_set_up_windows, path, plan)}, item_count=window_count
    )


def _load_constant_detector():
    """Return `light` on the accelerator path, with a program that returns one blob per canvas."""
    import jax

    from pdfnet_jax.batching import DeviceBatcher

    @cache
    def draw_blobs(batch_size, size):
        radii = np.hypot(*(np.indices((size, size)) - 128))
        blob = np.rint(255 * (0.5 - 0.5 * np.tanh((radii - 48) / 2))).astype(np.uint8)
        return np.broadcast_to(blob, (batch_size, size, size))

    batcher = DeviceBatcher(
        lambda _, canvases, shapes: draw_blobs(*canvases.shape[:2]), None, jax.local_devices()[:1]
    )
    detector = pdfnet_jax.load()
    device_predictor = replace(detector.device_predictor, batcher=batcher)
    return replace(detector, device_predictor=device_predictor, capacity=batcher.capacity)


def _set_up_images(paths, output_directory):
    return build_predict_workload(_load_constant_detector(), paths, output_directory)


def _set_up_windows(path, plan):
    from pdfnet_jax.detection.polygonize import polygonize_blocks
    from pdfnet_jax.inference.pipeline import bind_predictor
    from pdfnet_jax.inference.sliding_window import blend_windows
    from pdfnet_jax.io.readers import open_scene

    predictor = _load_constant_detector().predictor

    def run_workload():
        with open_scene(path) as scene, scene.cache_rows(_WINDOW_SIZE):
            predict = bind_predictor(predictor, scene, plan)
            polygonize_blocks(blend_windows(predict, scene.shape, _WINDOW_SIZE, plan.overlap), 0.5)

    return run_workload

"""Benchmarks of the commands against a lower bound: their model calls and codecs alone."""

import io
import shutil
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

import pdfnet_jax
from benchmarks import inputs
from benchmarks.benchmark import Benchmark, call_in_subprocess, defer_call, run_pdfnet, run_python
from pdfnet_jax.geo.arrays import to_uint8

_SCENE_SIZE = 2400


def build_startup_benchmark(config):
    """Benchmark `pdfnet predict` on one image, including process start-up."""
    path = min((config.data_directory / "test-images").iterdir())
    output_directory = config.scratch_directory / "start"
    implementations = {
        "pdfnet predict": defer_call(run_predict_command, [path], output_directory),
        "pdfnet --help": defer_call(run_pdfnet, "--help"),
        "Flax import only": defer_call(run_python, "-c", "import flax.linen"),
    }
    return Benchmark("One image, including start-up", implementations)


def build_images_benchmark(config):
    """Benchmark prediction of many image files."""
    paths = sorted((config.data_directory / "test-images").iterdir())[::4]
    output_directory = config.scratch_directory / "images"
    implementations = {
        "pdfnet predict": partial(set_up_predict, "light", paths, output_directory),
        "model and codecs only": partial(_set_up_images_lower_bound, paths),
    }
    title = "Every fourth test image, file to file, excluding start-up"
    return Benchmark(title, implementations, item_count=len(paths))


def build_scene_benchmark(config):
    """Benchmark sliding-window prediction of one large GeoTIFF."""
    path = call_in_subprocess(inputs.write_scene, config, _SCENE_SIZE // inputs.TILE_SIZE)
    output_directory = config.scratch_directory / "scene"
    set_up = partial(set_up_predict, "light", [path], output_directory)
    implementations = {
        "pdfnet predict": set_up,
        "model and codecs only": partial(_set_up_scene_lower_bound, path, output_directory),
        "pdfnet predict --polygons": partial(set_up, polygon_format="geojson"),
    }
    title = f"A GeoTIFF of {_SCENE_SIZE:,} x {_SCENE_SIZE:,} px, excluding start-up"
    return Benchmark(title, implementations)


def build_tfds_benchmark(config):
    """Benchmark the TFDS builder."""
    data_directory, output_directory = config.data_directory, config.scratch_directory / "tfds"
    implementations = {
        "TFDS builder": partial(_set_up_tfds_build, data_directory, output_directory),
        "decoding only": defer_call(_decode_images, data_directory),
    }
    return Benchmark("Building the data set, excluding start-up", implementations)


def set_up_predict(model, *arguments, **options):
    """Load `model`, and return its workload from `build_predict_workload`."""
    return build_predict_workload(pdfnet_jax.load(model), *arguments, **options)


def build_predict_workload(detector, paths, output_directory, job_runner=None, **options):
    """Return a workload that runs what `pdfnet predict` runs after start-up.

    Args:
        detector: The model.
        paths: The input images.
        output_directory: The directory of the maps. Each call deletes it first.
        job_runner: Replaces `run_jobs`, if given.
        **options: Fields of `PredictOptions`.
    """
    from pdfnet_jax.inference.batch import run_jobs
    from pdfnet_jax.inference.jobs import PredictOptions, plan_jobs

    predict_options = PredictOptions(**options)

    def run_workload():
        shutil.rmtree(output_directory, ignore_errors=True)  # Up-to-date maps would be skipped.
        jobs = plan_jobs(paths, output_directory, predict_options)
        for result in (job_runner or run_jobs)(detector, jobs):
            if result.error:
                raise result.error

    return run_workload


def run_predict_command(paths, output_directory):
    """Run `pdfnet predict` in a new process, after deleting the maps that it would skip."""
    shutil.rmtree(output_directory, ignore_errors=True)
    run_pdfnet("predict", *paths, "--out", output_directory)


def _record_model_calls(paths):
    """Return the maps of `paths`, and a function that replays the network and refiner calls."""
    from pdfnet_jax.inference.edge_refinement import refine_edges

    detector, calls = pdfnet_jax.load(), []

    def record_call(function, *arguments):
        calls.append(partial(function, *arguments))
        return function(*arguments)

    recording_detector = replace(
        detector,
        logits=partial(record_call, detector.logits),
        refine_edges=partial(refine_edges, partial(record_call, *detector.refine_edges.args)),
    )

    def replay_calls():
        for call in calls:
            np.asarray(call())

    return [to_uint8(recording_detector(path)) for path in paths], replay_calls


def _set_up_images_lower_bound(paths):
    maps, replay_model_calls = _record_model_calls(paths)

    def run_workload():
        replay_model_calls()
        for path, saliency in zip(paths, maps, strict=True):
            Image.open(path).load()
            Image.fromarray(saliency).save(io.BytesIO(), "PNG", compress_level=3)

    return run_workload


def _set_up_scene_lower_bound(path, output_directory):
    import rasterio
    import rasterio.shutil

    _, replay_model_calls = _record_model_calls([path])
    map_path, copy_path = output_directory / path.name, output_directory / "copy.tif"

    def run_workload():
        with rasterio.open(path) as dataset:
            dataset.read()
        replay_model_calls()
        rasterio.shutil.copy(map_path, copy_path, driver="COG", compress="deflate")

    return run_workload


def _set_up_tfds_build(data_directory, output_directory):
    from tensorflow_datasets import disable_progress_bar

    from pdfnet_jax.data import tfds

    disable_progress_bar()

    def run_workload():
        with redirect_stdout(io.StringIO()):
            tfds.build_dataset("orssd", source=data_directory, data_dir=output_directory)
        shutil.rmtree(output_directory)

    return run_workload


def _decode_images(data_directory):
    for path in data_directory.glob("*-*/*"):
        Image.open(path).load()

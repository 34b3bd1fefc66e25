"""Scaling benchmarks of tasks without a baseline: a typical input against one 10 times larger."""

import io
import tempfile
from contextlib import redirect_stderr
from functools import partial

import numpy as np
from PIL import Image

import pdfnet_jax
from benchmarks import inputs
from benchmarks.benchmark import Benchmark, call_in_subprocess, defer_call, run_pdfnet
from benchmarks.commands import run_predict_command


def build_predict_benchmark(config):
    """Benchmark `pdfnet predict` on training images, on which no code was tuned."""
    paths = sorted((config.data_directory / "train-images").iterdir())
    output_directory = config.scratch_directory / "maps"
    run_predict_command(paths[:1], output_directory)  # Populate the compilation cache.
    return _build_benchmark(
        "pdfnet predict, on 15 images",
        lambda scale: defer_call(run_predict_command, paths[:: 40 // scale], output_directory),
    )


def build_evaluate_maps_benchmark(config):
    """Benchmark `pdfnet evaluate --masks`, with the images' gray levels as maps."""

    def build_setup(scale):
        directory = _ensure_pairs(config, scale)
        call_in_subprocess(inputs.write_gray_maps, directory)
        return defer_call(
            run_pdfnet, "evaluate", directory / "maps", "--masks", directory / "masks"
        )

    return _build_benchmark("pdfnet evaluate, on 800 maps", build_setup)


def build_fit_benchmark(config):
    """Benchmark `pdfnet_jax.fit`. The model is tiny, so that the work on the data dominates."""
    return _build_benchmark(
        "pdfnet_jax.fit, for 60 steps of smoke on 800 pairs",
        lambda scale: partial(_set_up_fit, _ensure_pairs(config, scale), 800 * scale),
    )


def build_adapt_benchmark(config):
    """Benchmark `pdfnet adapt`."""

    def build_setup(scale):
        directory = config.scratch_directory / f"adapt-{scale}"
        call_in_subprocess(inputs.write_airfields, directory, scale)
        arguments = ["adapt", directory / "scenes", "--labels", directory / "labels"]
        arguments += ["--out", directory / "adapted.safetensors", "--overwrite"]
        if scale == 1:
            run_pdfnet(*arguments)  # Populate the compilation cache.
        return defer_call(run_pdfnet, *arguments)

    return _build_benchmark("pdfnet adapt, from 10 boxes on a scene of 1,280 px", build_setup)


def build_evaluate_objects_benchmark(config):
    """Benchmark `pdfnet evaluate --labels`."""

    def build_setup(scale):
        directory = config.scratch_directory / f"detections-{scale}"
        call_in_subprocess(inputs.write_detections, directory, 24 * scale)
        labels_path = directory / "labels.geojson"
        return defer_call(run_pdfnet, "evaluate", directory / "results", "--labels", labels_path)

    return _build_benchmark("pdfnet evaluate, on 2,400 objects in 24 scenes", build_setup)


def build_check_data_benchmark(config):
    """Benchmark `pdfnet check-data`."""
    return _build_benchmark(
        "pdfnet check-data, on 800 pairs",
        lambda scale: defer_call(run_pdfnet, "check-data", _ensure_pairs(config, scale)),
    )


def build_score_benchmark(config):
    """Benchmark `pdfnet_jax.score`."""
    return _build_benchmark(
        "pdfnet_jax.score, on 200 arrays",
        lambda scale: partial(_set_up_score, _ensure_pairs(config, scale), 200 * scale),
    )


def build_objects_benchmark(config):
    """Benchmark `Detector.objects`."""
    mosaic_shapes = {1: (2, 3), 10: (6, 10)}
    return _build_benchmark(
        "detector.objects, on an array of 1,200 x 1,800 px",
        lambda scale: partial(_set_up_objects, config.data_directory, *mosaic_shapes[scale]),
    )


def _build_benchmark(title, build_setup):
    implementations = {f"{scale}x input": build_setup(scale) for scale in (1, 10)}
    return Benchmark(title, implementations, warm_up=False)


def _ensure_pairs(config, scale):
    """Return a directory of `800 * scale` image and mask pairs, and write it if it is missing."""
    directory = config.scratch_directory / f"pairs-{scale}"
    if not directory.exists():
        inputs.write_pairs(config.data_directory, directory, 800 * scale)
    return directory


def _set_up_fit(directory, pair_count):
    pairs = [
        (directory / f"images/{i}.jpg", directory / f"masks/{i}.png") for i in range(pair_count)
    ]

    def run_workload(pairs=pairs):
        with tempfile.TemporaryDirectory() as workdir, redirect_stderr(io.StringIO()):
            pdfnet_jax.fit("smoke", pairs, workdir=workdir)

    run_workload(pairs[:40])  # Compile the step.
    return run_workload


def _set_up_score(directory, pair_count):
    def read_arrays(pattern):
        paths = (directory / pattern.format(index) for index in range(pair_count))
        return [np.asarray(Image.open(path).convert("L")) for path in paths]

    maps, masks = read_arrays("images/{}.jpg"), read_arrays("masks/{}.png")

    def run_workload():
        pdfnet_jax.score(maps, masks)

    return run_workload


def _set_up_objects(data_directory, row_count, column_count):
    detector = pdfnet_jax.load()
    pixels = inputs.build_mosaic(data_directory, row_count, column_count)
    detector.objects(pixels[: inputs.TILE_SIZE, : inputs.TILE_SIZE])  # Compile the model.

    def run_workload():
        detector.objects(pixels)

    return run_workload

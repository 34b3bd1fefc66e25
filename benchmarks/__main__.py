"""Benchmark pdfnet-jax against baselines, on the same cores, weights and inputs."""

import os
import platform
import sys
import tempfile
from argparse import ArgumentParser
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import cluster, commands, feed, lowrank, metrics, networks, scaling
from benchmarks.benchmark import TABLE_HEADER, BenchmarkConfig
from pdfnet_jax.reporting.formatting import format_table

# Each value takes a BenchmarkConfig and returns a Benchmark.
CPU_BENCHMARKS = {
    "paper": partial(networks.build_inference_benchmark, "paper", 1),
    "paper-batch": partial(networks.build_inference_benchmark, "paper", 8),
    "paper-training": partial(networks.build_training_benchmark, "paper", 2),
    "light": partial(networks.build_inference_benchmark, "light", 1),
    "light-training": partial(networks.build_training_benchmark, "light", 4),
    "start": commands.build_startup_benchmark,
    "images": commands.build_images_benchmark,
    "scene": commands.build_scene_benchmark,
    "image-feed": feed.build_image_feed_benchmark,
    "window-feed": feed.build_window_feed_benchmark,
    "metrics": metrics.build_metrics_benchmark,
    "evaluate": metrics.build_evaluate_benchmark,
    "build": commands.build_tfds_benchmark,
    "rpca": lowrank.build_rpca_benchmark,
    "fusion": lowrank.build_fusion_benchmark,
    "lowrank": lowrank.build_pipeline_benchmark,
    "workers": cluster.build_workers_benchmark,
    "predict": scaling.build_predict_benchmark,
    "evaluate-maps": scaling.build_evaluate_maps_benchmark,
    "fit": scaling.build_fit_benchmark,
    "adapt": scaling.build_adapt_benchmark,
    "evaluate-objects": scaling.build_evaluate_objects_benchmark,
    "check-data": scaling.build_check_data_benchmark,
    "score": scaling.build_score_benchmark,
    "objects": scaling.build_objects_benchmark,
}
GPU_BENCHMARKS = {
    "paper": partial(networks.build_inference_benchmark, "paper", 8),
    "paper-training": partial(networks.build_training_benchmark, "paper", 8),
    "light": partial(networks.build_inference_benchmark, "light", 32),
    "light-training": partial(networks.build_training_benchmark, "light", 32),
    "rpca": lowrank.build_rpca_benchmark,
    "fusion": lowrank.build_fusion_benchmark,
}


def main():
    """Run the selected benchmarks, and exit with an error if a baseline's output differs."""
    arguments = _parse_arguments()
    os.environ["JAX_PLATFORMS"] = "cuda" if arguments.gpu else "cpu"
    # The baselines run on the same GPU, so JAX must not preallocate its memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    versions = [
        f"{package.name} {package.version}"
        for package in distributions()
        if package.name in ("jax", "torch", "onnxruntime")
    ]
    print(f"Python {platform.python_version()}", *versions, sep=", ")
    precision = "bfloat16" if arguments.gpu else arguments.precision
    mismatches = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        config = BenchmarkConfig(arguments.data, Path(scratch_directory), precision, arguments.gpu)
        for name, build_benchmark in (GPU_BENCHMARKS if arguments.gpu else CPU_BENCHMARKS).items():
            if name not in arguments.only:
                continue
            benchmark = build_benchmark(config)
            rows, outputs_match = benchmark.run()
            table = format_table([TABLE_HEADER, *rows])
            print(f"\n{benchmark.title} ({name})\n{table}", flush=True)
            if not outputs_match:
                mismatches.append(name)
    if mismatches:
        sys.exit(f"The outputs differ by more than the tolerance in: {', '.join(mismatches)}")


def _parse_arguments():
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data", type=Path, help="ORSSD directory that contains {train,test}-{images,labels}"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CPU_BENCHMARKS,
        default=CPU_BENCHMARKS,
        metavar="NAME",
        help="benchmarks to run, from %(choices)s (default: all)",
    )
    parser.add_argument("--gpu", action="store_true", help="run the GPU benchmarks, in bfloat16")
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="precision of the networks and their PyTorch port on a CPU (default: %(default)s)",
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()

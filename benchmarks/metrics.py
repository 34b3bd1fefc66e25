"""Benchmarks of the saliency metrics against PySODMetrics."""

import json
from functools import partial

from benchmarks.benchmark import Benchmark, defer_call, run_pdfnet, run_python

_HISTOGRAM_METRICS = ("s_measure", "mae", "max_f", "max_e")
_ALL_METRICS = (*_HISTOGRAM_METRICS, "weighted_f")


def build_metrics_benchmark(config):
    """Benchmark the metrics on arrays in memory."""
    directories = _ensure_maps(config), config.data_directory / "test-labels"
    implementations = {
        "pdfnet-jax": partial(_set_up_metrics, *directories),
        "PySODMetrics": partial(_set_up_baseline_metrics, *directories),
    }
    return Benchmark("S, F, E and MAE on the decoded test maps", implementations)


def build_evaluate_benchmark(config):
    """Benchmark `pdfnet evaluate`, including process start-up."""
    directories = _ensure_maps(config), config.data_directory / "test-labels"
    json_path = config.scratch_directory / "metrics.json"
    implementations = {
        "pdfnet evaluate": defer_call(_run_evaluate_command, *directories, json_path),
        "PySODMetrics script": defer_call(_run_baseline_script, *directories, json_path),
    }
    return Benchmark("All metrics on the test maps, including start-up", implementations)


def _ensure_maps(config):
    """Return the directory of the test images' maps, and predict them if it is missing."""
    map_directory = config.scratch_directory / "test-maps"
    if not map_directory.exists():
        run_pdfnet("predict", config.data_directory / "test-images", "--out", map_directory)
    return map_directory


def _set_up_metrics(map_directory, mask_directory):
    from benchmarks.metrics_baseline import read_pairs
    from pdfnet_jax.metrics.aggregation import score_histogram, summarize_scores
    from pdfnet_jax.metrics.histogram import compute_joint_histogram

    pairs = list(read_pairs(map_directory, mask_directory))

    def run_workload():
        histograms = (compute_joint_histogram(saliency, mask > 128) for saliency, mask in pairs)
        metrics = summarize_scores([score_histogram(histogram) for histogram in histograms])
        return _select_metrics(metrics, _HISTOGRAM_METRICS)

    return run_workload


def _set_up_baseline_metrics(map_directory, mask_directory):
    from benchmarks.metrics_baseline import compute_metrics, read_pairs

    pairs = list(read_pairs(map_directory, mask_directory))
    return lambda: _select_metrics(compute_metrics(pairs), _HISTOGRAM_METRICS)


def _run_evaluate_command(map_directory, mask_directory, json_path):
    run_pdfnet(
        "evaluate", map_directory, "--masks", mask_directory, "--json", json_path, "--overwrite"
    )
    return _select_metrics(json.loads(json_path.read_text())[map_directory.name], _ALL_METRICS)


def _run_baseline_script(map_directory, mask_directory, json_path):
    run_python("-m", "benchmarks.metrics_baseline", map_directory, mask_directory, json_path)
    return _select_metrics(json.loads(json_path.read_text()), _ALL_METRICS)


def _select_metrics(metrics, names):
    return [metrics[name] for name in names]

"""The baseline of the metrics benchmarks: a typical PySODMetrics evaluation script.

Usage: python -m benchmarks.metrics_baseline MAP_DIRECTORY MASK_DIRECTORY OUTPUT.json
"""

import json
import sys
from pathlib import Path

import cv2
import py_sod_metrics as sod

_METRIC_CLASSES = (sod.Smeasure, sod.MAE, sod.Fmeasure, sod.Emeasure)


def read_pairs(map_directory, mask_directory):
    """Yield each map, resized to its mask, with that mask. Both are uint8 arrays."""
    for mask_path in sorted(mask_directory.iterdir()):
        saliency = cv2.imread(str(map_directory / mask_path.name), cv2.IMREAD_GRAYSCALE)
        mask = cv2.imread(str(mask_path), cv2.IMREAD_GRAYSCALE)
        yield cv2.resize(saliency, mask.shape[::-1]), mask


def compute_metrics(pairs, metric_classes=_METRIC_CLASSES):
    """Return the data set metrics of (map, mask) `pairs`, under pdfnet-jax's metric names."""
    accumulators, results = [metric_class() for metric_class in metric_classes], {}
    for pair in pairs:
        for accumulator in accumulators:
            accumulator.step(*pair)
    for accumulator in accumulators:
        results |= accumulator.get_results()
    return {
        "s_measure": results["sm"],
        "mae": results["mae"],
        "max_f": results["fm"]["curve"].max(),
        "max_e": results["em"]["curve"].max(),
        "weighted_f": results.get("wfm"),
    }


def main():
    """Write all metrics, including the weighted F-measure, as JSON."""
    map_directory, mask_directory, json_path = map(Path, sys.argv[1:])
    pairs = read_pairs(map_directory, mask_directory)
    metrics = compute_metrics(pairs, (*_METRIC_CLASSES, sod.WeightedFmeasure))
    json_path.write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()

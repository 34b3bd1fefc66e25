# /// script
# dependencies = ["pysodmetrics==1.6.2"]
# ///
"""Generates metrics.npz: maps, masks, and their PySODMetrics scores. Run it with `uv run`.

PySODMetrics pins an older NumPy, so the tests read its results and do not import it.
"""

from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as sod

rng = np.random.default_rng(0)


def generate_mask(shape, foreground_fraction):
    noise = cv2.GaussianBlur(rng.random(shape), (0, 0), 4)
    return noise > np.quantile(noise, 1 - foreground_fraction)


def generate_map(mask, low=0, high=255):
    """Return a shifted, blurred and noisy copy of `mask`, with values in [low, high]."""
    blurred = cv2.GaussianBlur(np.roll(mask, 2, axis=1) * 1.0, (0, 0), 1.5)
    noisy = (blurred + rng.normal(0, 0.05, mask.shape)).clip(0, 1)
    return np.rint(low + (high - low) * noisy).astype(np.uint8)


small, large = generate_mask((48, 64), 0.05), generate_mask((57, 41), 0.7)
empty = np.zeros((40, 40), bool)
tiny = np.zeros((24, 400), bool)
tiny[10:13, 20:24] = True
cases = {
    "small": (generate_map(small), small),
    "large": (generate_map(large), large),
    "dim": (generate_map(small, 13, 101), small),
    "inverted": (255 - generate_map(small), small),
    "perfect": (small * np.uint8(255), small),
    "black": (np.zeros(small.shape, np.uint8), small),
    "empty": (generate_map(empty), empty),
    "full": (generate_map(~empty), ~empty),
    "speck": (generate_map(tiny), tiny),
    "enlarged": (generate_map(small)[::2, ::3], small),
    "shrunk": (generate_map(small.repeat(3, axis=0).repeat(2, axis=1)), small),
}

arrays = {}
for name, (saliency, mask) in cases.items():
    results = {}
    for metric_class in (sod.Smeasure, sod.MAE, sod.Fmeasure, sod.Emeasure, sod.WeightedFmeasure):
        metric = metric_class()
        metric.step(cv2.resize(saliency, mask.shape[::-1]), mask * np.uint8(255))
        results |= metric.get_results()
    values = {
        "levels": saliency,
        "mask": mask,
        "s_measure": results["sm"],
        "mae": results["mae"],
        "weighted_f": results["wfm"],
        "adaptive_f": results["fm"]["adp"],
        "adaptive_e": results["em"]["adp"],
        "f_curve": results["fm"]["curve"][::-1],
        "e_curve": results["em"]["curve"][::-1],
        "precision_curve": results["pr"]["p"][::-1],
        "recall_curve": results["pr"]["r"][::-1],
    }
    arrays |= {f"{name}.{key}": value for key, value in values.items()}
np.savez_compressed(Path(__file__).with_name("metrics.npz"), **arrays)

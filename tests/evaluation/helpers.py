"""Synthetic masks and maps for the tests of `pdfnet evaluate`."""

import csv
from pathlib import Path

import numpy as np
from scipy import ndimage

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.evaluation.datasets import attach_images, open_datasets, score_dataset
from pdfnet_jax.evaluation.layout import NamedPath
from pdfnet_jax.reporting.comparison import Comparison
from tests.helpers import run_cli, save_image

# The layout of `write_two_datasets`, relative to its root.
BLUR_SIGMAS = {"sharp": 0.5, "soft": 1.0, "blurry": 2.0}
DATASET_SEEDS = {"ORSSD": (1, 2, 3, 5), "EORSSD": (6, 7, 8)}
MASK_OPTIONS = ["--masks", "ORSSD/test-labels", "--masks", "EORSSD/test-labels"]
MAP_DIRECTORIES = [f"maps/{method}" for method in BLUR_SIGMAS]

# The names of `write_special_names_dataset`, some of which are markup or formulas.
IMAGE_NAMES = ["<script>alert(1)", "a_b%c", "=1+1", "$x^$ &amp;", *(f"{n:04}" for n in range(16))]
SPECIAL_METHOD_SIGMAS = {"good": 0.5, "<b>a_b%c": 0.7, "=1+1": 3}


def write_two_datasets(root):
    """Write two data sets with image names in common, and three methods' maps for both."""
    for dataset, seeds in DATASET_SEEDS.items():
        for index, seed in enumerate(seeds):
            image, mask = draw_scene(seed, (48, 64))
            save_image(root / f"{dataset}/test-images/{index:04}.png", image)
            save_image(root / f"{dataset}/test-labels/{index:04}.png", mask)
            for method, sigma in BLUR_SIGMAS.items():
                saliency = np.uint8(ndimage.gaussian_filter(255.0 * mask, sigma))
                save_image(root / f"maps/{method}/{dataset}/{index:04}.png", saliency)
    return root


def build_comparison(root):
    """Write the files of `write_two_datasets`, and score them."""
    write_two_datasets(root)
    datasets, methods = open_datasets(
        [NamedPath("", root / directory) for directory in MAP_DIRECTORIES],
        [NamedPath("", root / directory) for directory in MASK_OPTIONS[1::2]],
    )
    scored = [score_dataset(dataset, stretch=True) for dataset in attach_images(datasets, [])]
    return Comparison(scored, methods, ["mae"], {})


def write_special_names_dataset(root):
    """Write 20 images, and return the command that compares three methods on them.

    Each map is its mask, shifted by up to 2 pixels and blurred by the method's sigma.
    """
    for seed, name in enumerate(IMAGE_NAMES):
        image, mask = draw_scene(seed, (48, 64))
        save_image(root / f"test-images/{name}.jpg", image)
        save_image(root / f"test-labels/{name}.png", mask)
        shifted = np.roll(mask, seed % 3, axis=0)
        for method, sigma in SPECIAL_METHOD_SIGMAS.items():
            saliency = np.uint8(ndimage.gaussian_filter(200.0 * shifted, sigma))
            save_image(root / f"{method}/{name}_sal.png", saliency)
    methods = [root / method for method in SPECIAL_METHOD_SIGMAS]
    return ["evaluate", *methods, "--masks", root / "test-labels"]


def run_evaluate(output_option, *arguments):
    """Write `out.OUTPUT_OPTION` in the working directory, and return its text."""
    path = Path(f"out.{output_option}")
    assert run_cli("evaluate", *arguments, f"--{output_option}", path) == 0
    return path.read_text()


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def parse_latex_rows(text):
    rows = [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if " & " in line]
    return {label: cells for label, *cells in rows}

"""Generates `results-legacy.zip`: result files of `pdfnet evaluate` without structured provenance.

Run it with the package installed from commit 2e8c5c6. Each member is named CASE/OUTPUT_TYPE.SUFFIX.
"""

import contextlib
import tempfile
import zipfile
from pathlib import Path

import geopandas
import numpy as np
import shapely
from PIL import Image

from pdfnet_jax.cli import main

TABLES = ["json.json", "csv.csv", "markdown.md"]
SALIENCY_TABLES = [*TABLES, "latex.tex", "per_image.csv"]
CASES = {
    "one_dataset": (["maps", "--masks=A/masks"], [*SALIENCY_TABLES, "report.html"]),
    "two_datasets": (["maps", "--masks=A/masks", "--masks=B/masks"], SALIENCY_TABLES),
    "detections": (["boxes.gpkg", "--labels=boxes.gpkg"], TABLES),
    **{
        suffix: (["maps", "--masks=A/masks"], [f"curves.{suffix}", f"grid.{suffix}"])
        for suffix in ("pdf", "png", "svg")
    },
}

with (
    zipfile.ZipFile(
        Path(__file__).with_name("results-legacy.zip"), "w", zipfile.ZIP_LZMA
    ) as archive,
    tempfile.TemporaryDirectory() as directory,
    contextlib.chdir(directory),
):
    for path in map(
        Path, ["A/masks/a.png", "A/images/a.png", "B/masks/b.png", "maps/a.png", "maps/b.png"]
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tri(8, dtype=np.uint8) * 255).save(path)
    geopandas.GeoSeries([shapely.box(0, 0, 10, 10)], crs=32633).to_file("boxes.gpkg")
    for case, (arguments, filenames) in CASES.items():
        paths = [Path(case, filename) for filename in filenames]
        options = [f"--{path.stem.replace('_', '-')}={path}" for path in paths]
        assert main(["evaluate", *arguments, "--ignore-extra-maps", *options]) == 0
        for path in paths:
            archive.write(path)

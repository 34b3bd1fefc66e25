import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import shapely
from PIL import Image
from rasterio.enums import ColorInterp

from pdfnet_jax.cli import main
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.models.model_file import read_model_file
from tests.tiny import TINY

REFERENCES = Path(__file__).parent / "references"
GRID = rasterio.Affine(2, 0, 500_000, 0, -2, 6_000_000)


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def evaluate_maps(map_directories, masks, *options):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "metrics.json")
        assert (
            run_cli("evaluate", *map_directories, "--masks", masks, "--json", path, *options) == 0
        )
        return json.loads(path.read_text())


def build_smoke_arguments(workdir, *overrides):
    return ["train", "--config", "smoke", "--workdir", workdir, "--set", "train.seed=0", *overrides]


def build_tiny_arguments(workdir, *overrides):
    return build_smoke_arguments(workdir, *TINY, *overrides)


def read_run_model(workdir):
    return read_model_file(workdir / "model.safetensors")


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(pixels, np.ndarray):
        pixels = Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    pixels.save(path, **options)
    return path


def write_raster(path, pixels, *, edit=None, driver="GTiff", **profile):
    """Write a GeoTIFF of (height, width[, bands]), by default with 2 m pixels in UTM zone 33."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    count, height, width = bands.shape
    profile = {"crs": "EPSG:32633", "transform": GRID} | profile
    with rasterio.open(
        path, "w", driver, width, height, count, dtype=bands.dtype, **profile
    ) as file:
        if edit:
            edit(file)
        file.write(bands)
    return path


def write_boxes(path, boxes, grid=GRID):
    """Write boxes, given in the pixels of a raster from `write_raster`, as a GIS saves them."""
    import geopandas

    path.parent.mkdir(parents=True, exist_ok=True)
    shapes = [shapely.box(*grid @ box[:2], *grid @ box[2:]) for box in map(tuple, boxes)]
    geopandas.GeoSeries(shapes, crs=32633).to_file(path)
    return path


def set_attributes(**attributes):
    """Return an `edit` callback for `write_raster`."""

    def edit_dataset(file):
        for name, value in attributes.items():
            setattr(file, name, value)

    return edit_dataset


def set_color_tags(*names):
    return set_attributes(colorinterp=[ColorInterp[name] for name in names])


def read_scene(image, **options):
    with open_scene(image, **options) as scene:
        return scene.read(get_full_window(scene.shape))


def write_pairs(root, images="images", masks="masks", seeds=range(6)):
    for seed in seeds:
        image, mask = draw_scene(seed, (48, 64))
        save_image(root / images / f"{seed:04}.jpg", image)
        save_image(root / masks / f"{seed:04}.png", mask)
    return root


def zip_directory(directory, path):
    return Path(shutil.make_archive(path.with_suffix(""), "zip", directory))


def get_pair_names(splits):
    return {split: [pair.name for pair in pairs] for split, pairs in splits.items()}


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_metrics_log(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]

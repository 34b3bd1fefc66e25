"""Pairing and scoring of map files against mask files."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import Gray
from pdfnet_jax.geo.scene import RasterLayer, validate_same_grid
from pdfnet_jax.io.files import (
    File,
    is_image_file,
    is_unsupported_image,
    list_directory,
    log_skipped_files,
    normalize_stem,
)
from pdfnet_jax.io.mask_encoding import MaskEncoding
from pdfnet_jax.io.masks import read_mask
from pdfnet_jax.io.saliency_maps import infer_map_scale, read_map
from pdfnet_jax.metrics.aggregation import MapScores, score_map

ImageFiles = dict[str, File]
"""Image files by name: the relative path without its extension."""


def list_image_files(directory: Path) -> ImageFiles:
    """List the image files under `directory`.

    Raises:
        InputError: If the directory is missing, has no images, or has two with one name.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    images: ImageFiles = {}
    files = list_directory(directory)
    unsupported = (file for path, file in files.items() if is_unsupported_image(path))
    log_skipped_files(unsupported, "as in an unsupported format")
    for path, file in files.items():
        name = str(path.parent / normalize_stem(path))
        if is_image_file(path) and images.setdefault(name, file) != file:
            raise InputError(f"{file}: has the same name as {images[name]}; remove one of them")
    if not images:
        raise InputError(f"{directory}: contains no images")
    return images


def find_images(
    image_directory: Path | None, mask_directory: Path, masks: ImageFiles
) -> ImageFiles:
    """Return a data set's input images, by the names of their masks.

    Args:
        image_directory: The default is a sibling of `mask_directory` with a corresponding name,
            such as `test-images` for `test-labels`. Without one, the result is empty.
        mask_directory: The directory of `masks`.
        masks: The data set's masks.
    """
    if image_directory:
        return _align_names(list_image_files(image_directory), masks)
    mask_directory = mask_directory.resolve()
    for word in ("images", "image", "Image", "Images"):
        name = re.sub("(?i)labels?|lables|masks?|gt", word, mask_directory.name)
        if name != mask_directory.name and (sibling := mask_directory.parent / name).is_dir():
            return _align_names(list_image_files(sibling), masks)
    return {}


def pair_maps(directory: Path, masks: ImageFiles, *, ignore_extra_maps: bool) -> ImageFiles:
    """Return the maps in `directory`, by the names of their masks.

    Raises:
        InputError: If a mask has no map, or a map has no mask and `ignore_extra_maps` is not set.
    """
    files = {
        name: file
        for name, file in list_image_files(directory).items()
        if not name.endswith((".overlay", ".stages"))
    }
    maps = _align_names(files, masks)
    if missing := [name for name in masks if name not in maps]:
        others = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"{directory}: no map for the mask {masks[missing[0]]}{others}")
    extra = [file for name, file in maps.items() if name not in masks]
    if extra and not ignore_extra_maps:
        others = f", nor for {len(extra) - 1} more" if len(extra) > 1 else ""
        raise InputError(
            f"{extra[0]}: no mask for this map{others}; set `ignore_extra_maps` to skip such maps"
        )
    return maps


def score_runs(
    runs: Sequence[ImageFiles], masks: ImageFiles, encoding: MaskEncoding, *, stretch: bool = True
) -> list[Sequence[MapScores]]:
    """Score several sets of maps. Each mask is read once, and only a few are in memory at a time.

    Args:
        runs: Sets of maps, each with a map for every mask.
        masks: The ground truth.
        encoding: The meaning of the masks' values.
        stretch: Min-max normalize each map first.

    Returns:
        Each run's per-image scores, in the order of `masks`.
    """
    scales = [infer_map_scale(maps[name] for name in masks) for maps in runs]

    def score_image(name: str) -> list[MapScores]:
        mask = read_mask(masks[name], encoding)
        return [
            score_layer(read_map(maps[name], scale), mask, stretch)
            for maps, scale in zip(runs, scales, strict=True)
        ]

    # Scoring is CPU-bound, so it uses every core.
    scores = map_in_threads(score_image, masks, thread_count=os.process_cpu_count())
    return list(zip(*scores, strict=True))


def score_layer(saliency: RasterLayer, mask: RasterLayer, stretch: bool) -> MapScores:
    """Resize a map to its mask, and score the pixels that are valid in both."""
    validate_same_grid(mask, saliency)
    valid = mask.valid
    if not saliency.valid.all():
        valid = valid & (resize_map(saliency.valid * np.uint8(255), mask.shape) == 255)
    if not valid.any():
        raise InputError(f"{saliency.name}: no pixel is valid in both this map and its mask")
    values = resize_map(saliency.values, mask.shape)
    return score_map(values, mask.values, None if valid.all() else valid, stretch=stretch)


def resize_map(saliency: Gray, shape: tuple[int, ...]) -> Gray:
    """Resize bilinearly without antialiasing, as the standard evaluation scripts do with OpenCV."""
    if saliency.shape == shape:
        return saliency
    row_scale, column_scale = saliency.shape[0] / shape[0], saliency.shape[1] / shape[1]
    resized = Image.fromarray(saliency.astype(np.float32)).transform(
        (shape[1], shape[0]),
        Image.Transform.AFFINE,
        (column_scale, 0, 0, 0, row_scale, 0),
        Image.Resampling.BILINEAR,
    )
    return (np.asarray(resized) + 0.5).astype(np.uint8)


def _align_names(files: ImageFiles, masks: ImageFiles) -> ImageFiles:
    """Rekey `files` like `masks` if the names differ by a common suffix, as in `0004_sal`."""
    suffix_pairs = itertools.product(_find_common_suffixes(files), _find_common_suffixes(masks))
    for file_suffix, mask_suffix in suffix_pairs:
        aligned = {name.removesuffix(file_suffix) + mask_suffix: f for name, f in files.items()}
        if aligned.keys() >= masks.keys():
            return aligned
    return files


def _find_common_suffixes(files: ImageFiles) -> list[str]:
    """Return "" and the common suffixes that start at a separator, shortest first."""
    first_name = next(iter(files), "")
    suffixes = [first_name[match.start() :] for match in re.finditer(r"[-_. ]", first_name)]
    return ["", *(s for s in reversed(suffixes) if all(name.endswith(s) for name in files))]

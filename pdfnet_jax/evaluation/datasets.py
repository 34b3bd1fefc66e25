"""Evaluation data sets: masks, each method's maps, and the results of comparing them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdfnet_jax.data.sources import get_packed_dataset_name, is_packed_dataset, read_test_pairs
from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.attributes import read_attributes
from pdfnet_jax.evaluation.directories import (
    ImageFiles,
    find_images,
    list_image_files,
    pair_maps,
    score_runs,
)
from pdfnet_jax.evaluation.layout import (
    NamedPath,
    find_map_directories,
    find_specific_part,
    group_by_seed,
    infer_dataset_names,
)
from pdfnet_jax.evaluation.published import (
    PublishedMetrics,
    describe_mismatch,
    get_published_metrics,
)
from pdfnet_jax.geo.arrays import RGB, Gray, resize_image
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.io.mask_encoding import MaskEncoding
from pdfnet_jax.io.masks import infer_mask_encoding, read_mask
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.io.saliency_maps import infer_map_scale, read_map
from pdfnet_jax.metrics.comparison import MethodResult, compare_methods


class Thumbnails(NamedTuple):
    """An image if it is available, its mask and each method's map, all of one size."""

    image: RGB | None
    mask: Gray
    maps: dict[str, Gray]


@dataclass(frozen=True)
class Dataset:
    """The files of one data set, and the results on it.

    Attributes:
        name: The name in tables and figures.
        mask_directory: The directory, zip archive or TFDS build of `masks`.
        masks: The ground truth.
        encoding: The meaning of the masks' values.
        maps: For each method, one set of maps per seed.
        images: The input images. `attach_images` sets them.
        published_metrics: Published metrics by method. `attach_published_metrics` sets them.
        results: The results by method. `score_dataset` sets them.
        subsets: The images of each attribute, as data sets. `attach_attributes` sets them.
    """

    name: str
    mask_directory: Path
    masks: ImageFiles
    encoding: MaskEncoding
    maps: Mapping[str, Sequence[ImageFiles]]
    images: ImageFiles = field(default_factory=dict)
    published_metrics: PublishedMetrics = field(default_factory=dict)
    results: Mapping[str, MethodResult] = field(default_factory=dict)
    subsets: Sequence["Dataset"] = ()

    def read_thumbnails(self, image_name: str, size: int) -> Thumbnails:
        """Read one image's thumbnails, with a longer side of `size` pixels and the first seeds."""
        mask = read_mask(self.masks[image_name], self.encoding).values
        shape = tuple(max(round(length * size / max(mask.shape)), 1) for length in mask.shape)
        image = None
        if image_name in self.images:
            with open_scene(self.images[image_name], has_mask=True) as scene:
                image = resize_image(scene.read(get_full_window(scene.shape))[0], shape)
        maps = {
            method: resize_image(read_map(self.maps[method][0][image_name], scale).values, shape)
            for method, scale in self._map_scales.items()
        }
        return Thumbnails(image, resize_image(mask * np.uint8(255), shape), maps)

    @cached_property
    def _map_scales(self) -> dict[str, int]:
        return {method: infer_map_scale(runs[0].values()) for method, runs in self.maps.items()}


def open_datasets(
    maps: Sequence[NamedPath],
    masks: Sequence[NamedPath],
    *,
    ignore_extra_maps: bool = False,
    average_seeds: bool = False,
    mask_objects: Sequence[int] = (),
    mask_void: Sequence[int] = (),
) -> tuple[list[Dataset], list[str]]:
    """Pair every map with its mask, without scoring any.

    Args:
        maps: The directories of the methods' maps.
        masks: The mask directory of each data set, or its zip archive or TFDS build, of which the
            test split is used.
        ignore_extra_maps: Skip the maps that have no mask.
        average_seeds: Treat directories such as a-seed1 and a-seed2 as runs of one method.
        mask_objects: The mask values that mark objects, where the masks are ambiguous.
        mask_void: The mask values to ignore, likewise.

    Returns:
        The data sets, and the method names in the order of `maps`.
    """
    mask_directories = infer_dataset_names(list(map(_name_packed_dataset, masks)))
    mask_files, image_files = {}, {}
    for name, path in mask_directories.items():
        mask_files[name], image_files[name] = _list_masks_and_images(path)
    map_directories = find_map_directories(maps, mask_files)
    run_names = list(map_directories)
    method_runs = group_by_seed(run_names) if average_seeds else {run: [run] for run in run_names}

    def pair_run_maps(run_name: str, dataset_name: str) -> ImageFiles:
        directory = map_directories[run_name][dataset_name]
        # One directory may have the maps of several data sets. None of those maps is extra.
        expected_masks = {
            image_name: file
            for name, path in map_directories[run_name].items()
            if path == directory
            for image_name, file in mask_files[name].items()
        }
        paired = pair_maps(directory, expected_masks, ignore_extra_maps=ignore_extra_maps)
        return {image_name: paired[image_name] for image_name in mask_files[dataset_name]}

    def open_dataset(name: str) -> Dataset:
        method_maps = {
            method: paired
            for method, runs in method_runs.items()
            if (
                paired := [pair_run_maps(run, name) for run in runs if name in map_directories[run]]
            )
        }
        encoding = infer_mask_encoding(
            list(mask_files[name].values()), object_values=mask_objects, ignore_values=mask_void
        )
        return Dataset(
            name, mask_directories[name], mask_files[name], encoding, method_maps, image_files[name]
        )

    return list(map(open_dataset, mask_files)), list(method_runs)


def score_dataset(dataset: Dataset, *, stretch: bool) -> Dataset:
    """Return `dataset` with its `results`. With `stretch`, each map is min-max normalized."""
    all_runs = [maps for runs in dataset.maps.values() for maps in runs]
    scores = iter(score_runs(all_runs, dataset.masks, dataset.encoding, stretch=stretch))
    by_method = {method: [next(scores) for _ in runs] for method, runs in dataset.maps.items()}

    def score_subset(subset: Dataset) -> Dataset:
        is_member = [name in subset.masks for name in dataset.masks]
        subset_scores = {
            method: [list(itertools.compress(run, is_member)) for run in runs]
            for method, runs in by_method.items()
        }
        return replace(subset, results=compare_methods(subset_scores))

    return replace(score_subset(dataset), subsets=list(map(score_subset, dataset.subsets)))


def attach_attributes(datasets: Sequence[Dataset], files: Sequence[NamedPath]) -> list[Dataset]:
    """Return `datasets` with their `subsets`.

    Args:
        datasets: The data sets.
        files: Attribute files. If there are several data sets, each file is named after its own.
    """
    by_name = {dataset.name: dataset for dataset in datasets}
    for name, path in files:
        key = name or (next(iter(by_name)) if len(by_name) == 1 else "")
        if key not in by_name or by_name[key].subsets:
            raise InputError(
                f"{path}: invalid `attributes`: expected NAME=FILE, at most once for each of "
                f"{', '.join(dataset.name for dataset in datasets)}"
            )
        dataset = by_name[key]
        subsets = [
            Dataset(attribute, path, {n: dataset.masks[n] for n in names}, dataset.encoding, {})
            for attribute, names in read_attributes(path, dataset.masks).items()
        ]
        by_name[key] = replace(dataset, subsets=subsets)
    return list(by_name.values())


def attach_images(datasets: Sequence[Dataset], image_directories: Sequence[Path]) -> list[Dataset]:
    """Return `datasets` with their `images`.

    Args:
        datasets: The data sets.
        image_directories: One per data set, or empty to search beside the mask directories.
    """
    if image_directories and len(image_directories) != len(datasets):
        raise InputError(
            f"invalid `image_directories`: expected {len(datasets)}, one for each of `masks` in "
            f"the same order, got {len(image_directories)}"
        )
    return [
        dataset
        if dataset.images and not directory
        else replace(dataset, images=find_images(directory, dataset.mask_directory, dataset.masks))
        for dataset, directory in itertools.zip_longest(datasets, image_directories)
    ]


def attach_published_metrics(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return `datasets`, with `published_metrics` on each that is an official test set.

    Raises:
        InputError: If none of them is.
    """
    mismatches = [(dataset, describe_mismatch(dataset.masks)) for dataset in datasets]
    if all(mismatch for _, mismatch in mismatches):
        details = "; ".join(f"{dataset.mask_directory}: {text}" for dataset, text in mismatches)
        raise InputError(
            f"`published` requires the test set of ORSSD, EORSSD or ORSI-4199; {details}"
        )
    return [
        dataset
        if mismatch
        else replace(dataset, published_metrics=get_published_metrics(dataset.masks))
        for dataset, mismatch in mismatches
    ]


def _name_packed_dataset(masks: NamedPath) -> NamedPath:
    """Name an archive or a build. One such as ORSSD/test.zip is named as a directory would be."""
    if masks.name or not is_packed_dataset(masks.path):
        return masks
    name = get_packed_dataset_name(masks.path)
    return NamedPath(find_specific_part(masks.path.absolute().parent / name), masks.path)


def _list_masks_and_images(path: Path) -> tuple[ImageFiles, ImageFiles]:
    """Return the masks in `path`, and their images if it is a zip archive or a TFDS build."""
    if not is_packed_dataset(path):
        return list_image_files(path), {}
    files = {pair.name: pair.files for pair in read_test_pairs(path)}
    return (
        {name: mask for name, (_, mask) in files.items()},
        {name: image for name, (image, _) in files.items()},
    )

"""Training data: pairs that are decoded once and split for validation."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.data.array_store import ArrayStore
from pdfnet_jax.data.batches import Example, TrainingData
from pdfnet_jax.data.packed_mask import pack_mask
from pdfnet_jax.data.pairs import Pair, Splits, get_size_class
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import (
    MAX_PIXELS,
    hash_pixels,
    resize_image,
    resize_to_square,
)
from pdfnet_jax.geo.bands import BandConfig, Bands
from pdfnet_jax.geo.sizes import get_training_tile_size
from pdfnet_jax.geo.windows import Window, get_full_window
from pdfnet_jax.io.band_inference import infer_band_config
from pdfnet_jax.io.masks import read_scene_mask
from pdfnet_jax.io.readers import open_scene

logger = logging.getLogger(__name__)


def prepare_training_data(
    splits: Splits,
    *,
    size: int,
    validation_fraction: float,
    bands: Bands = (),
    band_config: BandConfig | None = None,
    keep_full_resolution: bool = False,
    source_size: int | None = None,
) -> TrainingData:
    """Decode the pairs, and split them into training and validation examples.

    Args:
        splits: The pairs. Test images are read only to exclude their duplicates.
        size: The network's input size.
        validation_fraction: The fraction to hold out if `splits` has no validation split. With 0,
            the validation split is trained on too.
        bands: The red, green and blue bands of rasters.
        band_config: That of a resumed run. By default, it is inferred from the training images.
        keep_full_resolution: Keep each full-resolution image in its example.
        source_size: The size of the training examples, if it differs from `size`.

    Raises:
        InputError: If a pair is invalid, no training pair remains, or all their masks are empty.
    """
    band_config = band_config or infer_band_config(
        [pair.image for pair in splits.get("train", [])], bands
    )
    options: dict[str, Any] = {
        "bands": bands,
        "band_config": band_config,
        "keep_full_resolution": keep_full_resolution,
    }
    with closing(ArrayStore()) as store:
        train, validation = (
            list(_decode_pairs(splits.get(split, []), store, size=size, **options))
            for split in ("train", "validation")
        )
    hash_pair = partial(_hash_tiles, bands=bands, band_config=band_config)
    test_hashes = set(chain.from_iterable(map_in_threads(hash_pair, splits.get("test", []))))
    train = _exclude_duplicates(train, test_hashes, "test")
    validation = _exclude_duplicates(validation, test_hashes, "test")
    if not validation_fraction:
        train, validation = train + validation, []
    elif not validation:
        validation = select_validation_examples(train, validation_fraction)
        validation_names = {example.name for example in validation}
        train = [example for example in train if example.name not in validation_names]
    train = _exclude_duplicates(train, {example.pixel_hash for example in validation}, "validation")
    _validate_training_examples(train, splits)
    if source_size not in (None, size):
        train = _reload_examples(
            train, splits, size=source_size, bands=bands, band_config=band_config
        )
    if any(example.valid is not None for example in train):  # All batches need one tree structure.
        all_valid = np.full_like(train[0].mask, 255)
        train = [
            replace(example, valid=all_valid) if example.valid is None else example
            for example in train
        ]
    return TrainingData(train, validation, band_config)


def select_validation_examples(examples: list[Example], fraction: float) -> list[Example]:
    """Select `fraction` of the examples, stratified by size class and independent of any seed."""

    def get_sort_key(example: Example) -> tuple[int, bytes]:
        name_hash = hashlib.sha256(os.fsencode(example.name)).digest()
        return get_size_class(example.foreground_fraction), name_hash

    ordered = sorted(examples, key=get_sort_key)
    count = min(max(1, round(fraction * len(ordered))), len(ordered) - 1)
    selected = [ordered[int((index + 0.5) * len(ordered) / count)] for index in range(count)]
    return sorted(selected, key=lambda example: example.name)


def load_examples(
    pair: Pair,
    *,
    size: int,
    bands: Bands,
    band_config: BandConfig,
    keep_full_resolution: bool = False,
) -> list[Example]:
    """Decode a pair into one example, or one per tile if it is large.

    Tiles without valid pixels are omitted. The arguments are those of `prepare_training_data`.
    """
    examples = []
    with open_scene(pair.image, bands=bands, band_config=band_config, has_mask=True) as scene:
        if (pixel_count := scene.shape[0] * scene.shape[1]) > MAX_PIXELS:
            name = pair.name if isinstance(pair.image, np.ndarray) else pair.image
            raise InputError(
                f"{name}: expected at most {MAX_PIXELS:,} pixels for training, got {pixel_count:,}"
            )
        ground_truth = read_scene_mask(pair.mask, scene, pair.encoding)
        for suffix, window in _compute_tile_windows(scene.shape).items():
            pixels, has_data = scene.read(window)
            valid = has_data & ground_truth.valid[window]
            if not valid.any():
                continue
            mask = ground_truth.values[window] & valid
            example = Example(
                name=pair.name + suffix,
                image=resize_to_square(pixels, has_data, size),
                mask=resize_image(mask * np.uint8(255), (size, size)),
                valid=None if valid.all() else resize_image(valid * np.uint8(255), (size, size)),
                ground_truth=pack_mask(mask, valid),
                foreground_fraction=np.count_nonzero(mask) / np.count_nonzero(valid),
                pixel_hash=hash_pixels(pixels),
                full_resolution_image=pixels if keep_full_resolution else None,
            )
            examples.append(example)
    return examples


def _decode_pairs(pairs: Iterable[Pair], store: ArrayStore, **options: Any) -> Iterator[Example]:
    """Yield the results of `load_examples`, with their arrays in `store`."""
    for examples in map_in_threads(partial(load_examples, **options), pairs):
        for example in examples:
            fields, ground_truth = vars(example).items(), example.ground_truth
            arrays: dict[str, Any] = {
                name: store.add_array(value)
                for name, value in fields
                if isinstance(value, np.ndarray)
            }
            bits = store.add_array(ground_truth.foreground_bits)
            yield replace(
                example, ground_truth=replace(ground_truth, foreground_bits=bits), **arrays
            )


def _reload_examples(examples: list[Example], splits: Splits, **options: Any) -> list[Example]:
    """Decode `examples` again with other `options`, because resizing them would lose detail."""
    pairs = [*splits.get("train", []), *splits.get("validation", [])]
    with closing(ArrayStore()) as store:
        reloaded = {
            (example.name, example.pixel_hash): example
            for example in _decode_pairs(pairs, store, **options)
        }
    return [reloaded[example.name, example.pixel_hash] for example in examples]


def _compute_tile_windows(shape: tuple[int, int]) -> dict[str, Window]:
    """Return the windows of a pair's tiles, by the suffix of their example names."""
    if (tile_size := get_training_tile_size(shape)) == max(shape):
        return {"": get_full_window(shape)}
    counts = (max(round(length / tile_size), 1) for length in shape)
    rows, columns = (
        [slice(length * index // count, length * (index + 1) // count) for index in range(count)]
        for length, count in zip(shape, counts, strict=True)
    )
    return {f"@{row.start},{column.start}": (row, column) for row in rows for column in columns}


def _hash_tiles(pair: Pair, *, bands: Bands, band_config: BandConfig) -> list[bytes]:
    with open_scene(pair.image, bands=bands, band_config=band_config, has_mask=True) as scene:
        windows = _compute_tile_windows(scene.shape).values()
        return [hash_pixels(scene.read(window)[0]) for window in windows]


def _exclude_duplicates(examples: list[Example], hashes: set[bytes], split: str) -> list[Example]:
    if names := [example.name for example in examples if example.pixel_hash in hashes]:
        logger.info(f"Excluded duplicates of {split} images: {', '.join(names)}")
    return [example for example in examples if example.pixel_hash not in hashes]


def _validate_training_examples(examples: list[Example], splits: Splits) -> None:
    if not examples:
        raise InputError("the dataset has no training pairs outside its test and validation splits")
    fractions = [example.foreground_fraction for example in examples]
    if not any(fractions):
        first_pair = (splits.get("train") or splits["validation"])[0]
        raise InputError(f"{first_pair.mask}: marks no object, and all other masks are empty too")
    if np.median(fractions) > 0.5:
        logger.warning(
            "The median foreground fraction exceeds 0.5; "
            "if the masks are inverted, set data.mask_objects=[0]"
        )

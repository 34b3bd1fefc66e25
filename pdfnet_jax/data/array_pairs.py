"""Conversion of the (image, mask) tuples that `fit` receives to splits of pairs."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.data.pairs import Pair, Splits, attach_mask_encodings
from pdfnet_jax.data.sources import DataConfig
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import RGB
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.io.named_array import to_layer_source
from pdfnet_jax.io.readers import open_scene


def build_splits(config: DataConfig, **tuples_by_split: Iterable[Any]) -> Splits:
    """Validate (image, mask) tuples, and name each pair by its split and index.

    Args:
        config: Provides the bands and the mask values.
        **tuples_by_split: The tuples of each split. An image or a mask is a path, a PIL image or
            an array. Empty splits are omitted.

    Raises:
        InputError: If a tuple, an image or a mask is invalid, or the masks are ambiguous.
    """
    splits = {
        split: pairs
        for split, tuples in tuples_by_split.items()
        if (pairs := list(map_in_threads(partial(_build_pair, config, split), enumerate(tuples))))
    }
    return attach_mask_encodings(
        splits, object_values=config.mask_objects, ignore_values=config.mask_void
    )


def _build_pair(config: DataConfig, split: str, indexed_item: tuple[int, Any]) -> Pair:
    index, item = indexed_item
    is_sequence = isinstance(item, tuple | list)
    if not (is_sequence and len(item) == 2):
        actual = f"{len(item)} items" if is_sequence else type(item).__name__
        raise InputError(f"{split} pair {index}: expected an (image, mask) tuple, got {actual}")
    image, mask = item
    if isinstance(image, str | os.PathLike):
        image = Path(image)
    elif config.bands:
        raise InputError(
            f"{split} image {index}: data.bands applies only to files; "
            "pass an array of the red, green and blue bands"
        )
    else:
        image = _to_rgb_array(image, f"{split} image {index}")
    return Pair(f"{split}-{index:05}", image, to_layer_source(mask, f"{split} mask {index}"))


def _to_rgb_array(image: Any, name: str) -> RGB:
    """Return the pixels that a detector reads from `image`, as a masked array if it has nodata."""
    try:
        with open_scene(image, has_mask=True) as scene:
            pixels, valid = scene.read(get_full_window(scene.shape))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    pixels = np.ascontiguousarray(pixels)  # A view could keep unused bands in memory.
    if valid.all():
        return pixels
    return np.ma.masked_array(pixels, np.broadcast_to(~valid[..., None], pixels.shape))

"""Masks and saliency maps that are passed as arrays or PIL images instead of files."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import Mask, to_uint8
from pdfnet_jax.io.files import File

Channels = Shaped[np.ndarray, "_height _width _channels"]


@dataclass(frozen=True, eq=False)
class NamedArray:
    """An in-memory mask or saliency map.

    Attributes:
        name: Identifies the array in error messages, as a path identifies a file.
        pixels: Grayscale, RGB or RGBA values.
        valid: False where the input was masked. None if all pixels are valid.
        is_normalized: Whether the input was booleans or floats in [0, 1], now scaled by 255.
    """

    name: str
    pixels: UInt8[np.ndarray, "_height _width _channels"] = field(repr=False)
    valid: Mask | None = field(default=None, repr=False)
    is_normalized: bool = False

    def __str__(self) -> str:
        return self.name


LayerSource = File | NamedArray
"""A mask or a saliency map, in a file or in an array."""


def to_layer_source(layer: Any, name: str) -> LayerSource:
    """Validate a user's mask or saliency map, and convert an array to uint8.

    Args:
        layer: A path, a PIL image, or an array of booleans, floats in [0, 1] or integer values in
            [0, 255]. The masked pixels of a NumPy masked array are invalid, whatever their values.
        name: Identifies an array in error messages.

    Raises:
        InputError: If the shape, the dtype or the range of values is unsupported.
    """
    if isinstance(layer, str | os.PathLike):
        return Path(layer)
    if isinstance(layer, Image.Image) and layer.has_transparency_data:
        layer = layer.convert("RGBA")
    values, valid = _fill_masked_pixels(_to_channels_last(layer, name))
    min_value, max_value, is_float = values.min(), values.max(), values.dtype.kind == "f"
    if (is_float or values.dtype == bool) and min_value >= 0 and max_value <= 1:
        pixels = to_uint8(values.reshape(len(values), -1).astype(np.float32)).reshape(values.shape)
        return NamedArray(name, pixels, valid, is_normalized=True)
    if not (min_value >= 0 and max_value <= 255) or (is_float and (values % 1).any()):
        raise InputError(
            f"{name}: expected booleans, floats in [0, 1] or integers in [0, 255], "
            f"got values from {min_value:.4g} to {max_value:.4g}"
        )
    return NamedArray(name, values.astype(np.uint8, copy=False), valid)


def _to_channels_last(layer: Any, name: str) -> Channels:
    array = layer if isinstance(layer, np.ma.MaskedArray) else np.asarray(layer)
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array.squeeze(2 if array.shape[2] == 1 else 0)
    if not (array.size and array.dtype.kind in "buif" and array.ndim >= 2) or (
        array.shape[2:] not in ((), (3,), (4,))
    ):
        raise InputError(
            f"{name}: expected a numeric array of shape (height, width), "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array[..., None] if array.ndim == 2 else array


def _fill_masked_pixels(array: Channels) -> tuple[Channels, Mask | None]:
    """Copy the darkest valid pixel to the masked ones, so that they add no distinct value."""
    values = np.asarray(array)
    if not np.ma.is_masked(array):
        return values, None
    valid = ~np.ma.getmaskarray(array).any(axis=-1)
    if not valid.any():
        return np.zeros_like(values), valid
    valid_pixels = values[valid]
    darkest_pixel = valid_pixels[valid_pixels.sum(axis=-1).argmin()]
    return np.where(valid[..., None], values, darkest_pixel), valid

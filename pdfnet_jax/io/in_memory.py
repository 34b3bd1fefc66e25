"""Rasters from in-memory images: NumPy arrays and PIL images."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.raster import Raster, find_alpha_candidate, raster_from_array
from pdfnet_jax.geo.windows import Window
from pdfnet_jax.io.images import HIGH_BIT_DEPTH_MODES, get_opaque_mask, to_rgb

IN_MEMORY_NAME = "the image"
"""The name, in messages and outputs, of an image that has no path."""


def from_pil(image: Image.Image, name: str) -> Raster:
    """Convert a PIL image to a raster, in which fully transparent pixels are nodata."""
    if image.mode.startswith(HIGH_BIT_DEPTH_MODES):
        return raster_from_array(name, np.asarray(image)[None])
    return raster_from_array(name, np.moveaxis(to_rgb(image), -1, 0), get_opaque_mask(image))


def from_memory(image: Any) -> Raster:
    """Wrap a PIL image, a masked array or an array-like as a raster.

    Raises:
        InputError: If an array is empty, is not numeric, or does not have 2 or 3 axes.
    """
    if isinstance(image, Image.Image):
        return from_pil(ImageOps.exif_transpose(image), IN_MEMORY_NAME)
    array = np.asanyarray(image)
    band_axis = infer_band_axis(array)
    values = array[None] if band_axis is None else np.moveaxis(array, band_axis, 0)
    valid = ~np.ma.getmaskarray(values).all(axis=0) if np.ma.is_masked(values) else None
    raster = raster_from_array(IN_MEMORY_NAME, np.asarray(values), valid)
    return replace(raster, alpha_candidate=find_alpha_candidate(raster.bands))


def is_data_array(image: Any) -> bool:
    """Return whether `image` is a `DataArray` or a `Dataset`, without importing optional xarray."""
    return hasattr(image, "dims") and hasattr(image, "coords")


def to_data_array(image: Any, saliency: Any, window: Window) -> Any:
    """Wrap `saliency` as a `DataArray`, with the CRS and coordinates of `image` in `window`."""
    from pdfnet_jax.io.data_array import build_map_array  # xarray is optional.

    return build_map_array(image, saliency, window)


def infer_band_axis(array: Any) -> int | None:
    """Return None for a 2D array, 0 if the last axis is longer than the first and 4, else 2."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "uif" or not array.size:
        raise InputError(
            "invalid image array: expected numbers of shape (height, width), (height, width, "
            f"bands) or (bands, height, width), got {array.dtype} of shape {array.shape}"
        )
    if array.ndim == 2:
        return None
    return 0 if array.shape[-1] > max(array.shape[0], 4) else 2

"""Inference of one `BandConfig` (band selection and stretch) for a set of training images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.bands import (
    RGB_NAMES,
    BandConfig,
    Bands,
    apply_calibration,
    compute_stretch,
    format_bands,
    infer_band_roles,
    select_bands,
)
from pdfnet_jax.geo.nodata import STRETCH_SAMPLE_COUNT, BandSelection
from pdfnet_jax.geo.raster import Raster
from pdfnet_jax.geo.sizes import get_training_tile_size
from pdfnet_jax.io.files import File
from pdfnet_jax.io.readers import open_if_raster, open_image

logger = logging.getLogger(__name__)

_MIN_SAMPLES_PER_IMAGE = 1000


class _BandLayout(NamedTuple):
    """The properties that must be equal in all training rasters."""

    band_count: int
    dtype: str
    bands: Bands

    def __str__(self) -> str:
        return f"{self.band_count} bands of {self.dtype} with RGB in {format_bands(self.bands)}"


def infer_band_config(images: Sequence[Any], bands: Bands) -> BandConfig:
    """Infer the preprocessing that all `images` share, from their metadata and a pixel sample.

    Args:
        images: The training images, in any form that `open_scene` accepts. Plain images and uint8
            RGB arrays need no preprocessing unless `bands` is set.
        bands: The user's band selection, or () to infer it.

    Raises:
        InputError: If the rasters differ in band count, dtype or selected bands.
    """
    # For each layout: an image that has it, the rule that selected its bands, and their roles.
    layouts: dict[_BandLayout, tuple[str, str, tuple[str, ...]]] = {}
    samples, tile_sizes = [], []
    for image in images:
        with _open_unless_plain(image) as raster:
            if not raster:
                continue
            selected_bands, rule = select_bands(
                raster.bands, raster.dtype, bands, BandConfig(), raster.name
            )
            if raster.dtype != "uint8" or len(raster.bands) > 4 or bands:
                layout = _BandLayout(len(raster.bands), raster.dtype, selected_bands)
                layouts[layout] = raster.name, rule, infer_band_roles(raster.bands)
            if raster.dtype != "uint8":
                selection = BandSelection(raster, selected_bands).mask_alpha().mask_collar()
                sample_count = max(STRETCH_SAMPLE_COUNT // len(images), _MIN_SAMPLES_PER_IMAGE)
                samples.append((selection.sample_values(sample_count), selection.calibration))
            if raster.georeference:
                tile_sizes.append(get_training_tile_size(raster.shape))
    window_size = int(np.median(tile_sizes)) if len(tile_sizes) == len(images) > 0 else 0
    if not layouts:
        if bands:
            return BandConfig(3, "uint8", bands, roles=RGB_NAMES)
        return BandConfig(window=window_size)

    layout, *other_layouts = layouts
    image, rule, roles = layouts[layout]
    if other_layouts:
        other_image, *_ = layouts[other_layouts[0]]
        raise InputError(
            f"{other_image}: expected {layout}, as in {image}, got {other_layouts[0]}; "
            "all training rasters must have the same band layout"
        )
    default_calibration = next((calibration for _, calibration in samples if calibration), ())
    values = [
        apply_calibration(sample, calibration or default_calibration).ravel()
        for sample, calibration in samples
    ]
    stretch = compute_stretch(
        np.concatenate([[], *values]), layout.dtype, is_georeferenced=bool(tile_sizes)
    )
    logger.info(
        f"Bands {format_bands(layout.bands)} {rule}; "
        f"{stretch[0]:.5g} to {stretch[1]:.5g} stretched to 8 bits"
    )
    return BandConfig(
        band_count=layout.band_count,
        dtype=layout.dtype,
        bands=layout.bands,
        stretch=stretch,
        window=window_size,
        roles=roles,
        calibration=default_calibration,
    )


@contextmanager
def _open_unless_plain(image: Any) -> Iterator[Raster | None]:
    """Open `image`, or yield None if it is a plain image. A plain file is not decoded."""
    with open_if_raster(image) if isinstance(image, File) else open_image(image) as raster:
        yield None if raster is None or raster.is_plain_image else raster

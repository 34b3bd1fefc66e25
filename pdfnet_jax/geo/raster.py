"""`Raster`, the format-independent interface to multiband data, and functions that derive one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Shaped

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import MAX_PIXELS, Mask
from pdfnet_jax.geo.bands import RGB_NAMES, Band, Bands
from pdfnet_jax.geo.windows import (
    Window,
    get_full_window,
    get_window_shape,
    iterate_tiles,
    shift_window,
)

if TYPE_CHECKING:  # GDAL is slow to load, and plain images do not need it.
    from pdfnet_jax.geo.georeference import Georeference

BandValues = Shaped[np.ndarray, "_bands _height _width"]

_MIN_TILE_SIZE = 512


@dataclass(frozen=True)
class Raster:
    """An open raster, backed by a file or an array. Reading is thread-safe.

    Attributes:
        name: Its name in messages.
        shape: Its height and width.
        dtype: Its data type.
        bands: The metadata of each band.
        read: Maps (bands, window) to the raw values, and a mask that is False where a mask band or
            an alpha band is 0. Nodata values are not masked; `BandSelection` does that.
        georeference: Its georeference, if it has one.
        palette: The RGBA color of each value, if it is paletted.
        cache_rows: Maps a row count to a context in which the block cache holds that many rows.
        is_plain_image: Whether it is a uint8 image with no geospatial metadata, such as a photo.
        files: The local files that it is read from.
        remote_signature: For a remote raster, a string that changes when its content does.
        alpha_candidate: In an array, which has no color tags, the band that may be alpha, or 0.
            `read` does not mask it; `BandSelection` does that.
    """

    name: str
    shape: tuple[int, int]
    dtype: str
    bands: tuple[Band, ...]
    read: Callable[[Bands, Window], tuple[BandValues, Mask]]
    georeference: "Georeference | None" = None
    palette: Shaped[np.ndarray, "_n 4"] | None = None
    cache_rows: Callable[[int], AbstractContextManager] = nullcontext
    is_plain_image: bool = False
    files: tuple[Path, ...] = ()
    remote_signature: str = ""
    alpha_candidate: int = 0

    def read_all(self, bands: Bands) -> tuple[BandValues, Mask]:
        """Read all pixels of `bands`. Raise `InputError` if there are more than `MAX_PIXELS`."""
        height, width = self.shape
        if height * width > MAX_PIXELS:
            raise InputError(
                f"{self.name}: {width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels"
            )
        return self.read(bands, get_full_window(self.shape))

    def iterate_windows(self, alignment: int) -> Iterator[Window]:
        """Yield tiles that cover the raster, with offsets that are multiples of `alignment`."""
        tile_size = alignment * -(-_MIN_TILE_SIZE // alignment)
        with self.cache_rows(tile_size):
            yield from iterate_tiles(self.shape, tile_size)

    def get_band_numbers(self, *, alpha: bool) -> Bands:
        """Return the numbers of the alpha bands if `alpha` is set, and otherwise of the rest."""
        return tuple(number for number, band in enumerate(self.bands, 1) if band.is_alpha == alpha)


def raster_from_array(name: str, values: BandValues, valid: Mask | None = None) -> Raster:
    """Wrap an array as a raster. Three uint8 bands are a plain RGB image.

    Args:
        name: The raster's name in messages.
        values: An array of shape (bands, height, width). It is not copied.
        valid: False at nodata pixels. By default all pixels are valid.
    """
    band_count, height, width = values.shape
    is_rgb = values.dtype == np.uint8 and band_count == 3
    all_bands = tuple(range(1, band_count + 1))

    def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        crop = values[:, *window]
        crop = crop if bands == all_bands else crop[np.subtract(bands, 1)]
        return crop, np.ones(crop.shape[1:], bool) if valid is None else valid[window]

    band_metadata = tuple(map(Band, RGB_NAMES)) if is_rgb else (Band(),) * band_count
    return Raster(
        name, (height, width), values.dtype.name, band_metadata, read_window, is_plain_image=is_rgb
    )


def find_alpha_candidate(band_metadata: Sequence[Band]) -> int:
    """Return the number of an array's band that is named alpha, or of an unnamed fourth, or 0."""
    if numbers := [number for number, band in enumerate(band_metadata, 1) if band.is_alpha]:
        return numbers[0]
    descriptions = [band.description for band in band_metadata]
    # rioxarray repeats a single `long_name`, and gives None for a band without a description.
    is_unnamed = len(descriptions) == 4 and descriptions[3] in ("", "None", descriptions[0])
    return 4 if is_unnamed else 0


def stack_rasters(name: str, rasters: Sequence[Raster]) -> Raster:
    """Stack single-band rasters, in the order red, green, blue.

    Raises:
        InputError: If a raster has several bands, or they differ in shape, dtype or pixel grid.
    """
    first = rasters[0]
    for raster in rasters:
        _validate_stackable(raster, first)

    def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        results = (rasters[number - 1].read((1,), window) for number in bands)
        values, masks = zip(*results, strict=True)
        return np.concatenate(values), np.all(masks, axis=0)

    return replace(
        first,
        name=name,
        bands=tuple(
            replace(raster.bands[0], color_interpretation=color)
            for raster, color in zip(rasters, RGB_NAMES, strict=False)
        ),
        read=read_window,
        palette=None,
        cache_rows=lambda row_count: first.cache_rows(len(rasters) * row_count),
        is_plain_image=False,
        files=tuple(file for raster in rasters for file in raster.files),
        remote_signature="".join(raster.remote_signature for raster in rasters),
    )


def _validate_stackable(raster: Raster, reference: Raster) -> None:
    if len(raster.bands) != 1:
        raise InputError(f"{raster.name}: expected 1 band in a band file, got {len(raster.bands)}")
    if (raster.shape, raster.dtype) != (reference.shape, reference.dtype):
        raise InputError(
            f"{raster.name}: expected the pixel grid and dtype of {reference.name}, "
            f"{reference.shape} of {reference.dtype}, got {raster.shape} of {raster.dtype}"
        )
    if (
        reference.georeference
        and raster.georeference
        and not reference.georeference.is_aligned_with(raster.georeference, reference.shape)
    ):
        raise InputError(f"{raster.name}: its pixel grid differs from that of {reference.name}")


def crop_raster(raster: Raster, crop_window: Window) -> Raster:
    """Return a view of `raster` in `crop_window`, with its georeference shifted to match."""
    top, left = crop_window[0].start, crop_window[1].start

    def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        return raster.read(bands, shift_window(window, (top, left)))

    return replace(
        raster,
        shape=get_window_shape(crop_window),
        read=read_window,
        georeference=raster.georeference and raster.georeference.shift_origin(top, left),
    )


def apply_exif_orientation(raster: Raster, orientation: int) -> Raster:
    """Flip and transpose `raster` for an EXIF `orientation` of 2 to 8, which loads all of it."""
    if orientation not in range(2, 9):
        return raster
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    values, valid = (
        (array.mT if orientation > 4 else array)[..., ::row_step, ::column_step]
        for array in raster.read_all(tuple(range(1, len(raster.bands) + 1)))
    )
    oriented = raster_from_array(raster.name, values, valid)
    return replace(raster, shape=oriented.shape, read=oriented.read)

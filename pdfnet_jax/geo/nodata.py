"""Nodata masking of a raster's selected bands: tags, NaN, untagged fill values and collars."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from pdfnet_jax.geo.arrays import Mask
from pdfnet_jax.geo.bands import Bands, Calibration
from pdfnet_jax.geo.collar import Collar, find_collar, find_fill_candidates
from pdfnet_jax.geo.raster import BandValues, Raster
from pdfnet_jax.geo.windows import Window

STRETCH_SAMPLE_COUNT = 1_000_000
"""The number of pixels from which a contrast stretch is estimated."""

# No sensor measures these values, so they are nodata even without a tag.
_FILL_VALUES = (-999, -9999, -32767, -32768, -99999)
_MAX_FLOAT_MAGNITUDE = 1e30

_OVERVIEW_SIZE = 1024
_OPAQUE_VALUES = (1, 255, 65535)
_MIN_BINARY_ALPHA_FRACTION = 0.9  # The other pixels may belong to a feathered edge.


@dataclass(frozen=True)
class BandSelection:
    """A view of some bands of a raster, with their nodata mask.

    Attributes:
        raster: The source raster.
        bands: The selected bands.
        collar: An area that is nodata in addition to what the values and the metadata mark.
        alpha_band: The number of a band whose zeros are nodata too, or 0.
    """

    raster: Raster
    bands: Bands
    collar: Collar | None = None
    alpha_band: int = 0

    @property
    def calibration(self) -> Calibration:
        """The (scale, offset) of each selected band, or () if all are the identity."""
        band_metadata = (self.raster.bands[number - 1] for number in self.bands)
        calibration = tuple((band.scale, band.offset) for band in band_metadata)
        return calibration if any(pair != (1, 0) for pair in calibration) else ()

    def read(self, window: Window) -> tuple[BandValues, Mask]:
        """Return the raw values in `window`, and a mask that is True where any band has data."""
        values, valid = self.raster.read(self.bands, window)
        if (band_masks := self._compute_band_masks(values)) is not None:
            valid = valid & band_masks.any(axis=0)
        if self.alpha_band:
            valid = valid & (self.raster.read((self.alpha_band,), window)[0][0] > 0)
        if self.collar:
            valid = valid & self.collar.compute_footprint_mask(window)
        return values, valid

    def sample_values(self, pixel_count: int) -> Float[np.ndarray, "c n"]:
        """Sample about `pixel_count` pixels on a regular grid, to estimate a contrast stretch.

        Values that would bias the stretch are NaN: nodata, and the limits of the dtype's range,
        which are either fill or saturation.
        """
        height, width = self.raster.shape
        values, valid = self._read_overview(max(1, round((height * width / pixel_count) ** 0.5)))
        max_value = _MAX_FLOAT_MAGNITUDE if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        is_usable = (values < max_value) & (values != np.uint16(65535)) & valid & values.any(axis=0)
        if (band_masks := self._compute_band_masks(values)) is not None:
            is_usable &= band_masks
        return np.where(is_usable, values.astype(float), np.nan).reshape(len(values), -1)

    def mask_alpha(self) -> "BandSelection":
        """Return a selection in which the transparent pixels of an array are nodata.

        An unnamed fourth band is alpha if it is nearly binary, which a near-infrared band is not.
        """
        number = self.raster.alpha_candidate
        if not number or number in self.bands:
            return self
        if not self.raster.bands[number - 1].is_alpha:
            values, _ = BandSelection(self.raster, (number,))._read_overview(self._overview_stride)
            opaque_value = np.nan_to_num(values).max()
            binary_fraction = np.mean((values == opaque_value) | ~(values > 0))
            if opaque_value not in _OPAQUE_VALUES or binary_fraction < _MIN_BINARY_ALPHA_FRACTION:
                return self
        return replace(self, alpha_band=number)

    def mask_collar(self) -> "BandSelection":
        """Return a selection in which the collar is nodata, if the raster has one.

        The search reads the whole raster, so it runs only if a corner has a possible fill value.
        """
        if self.raster.palette is not None:
            return self
        fill_values: set[float] = set()
        rows, columns = ((slice(0, min(2, n)), slice(max(n - 2, 0), n)) for n in self.raster.shape)
        for corner in itertools.product(rows, columns):
            values, valid = self.raster.read(self.bands, corner)
            # A nodata tag marks all of a collar, except in uint8, where lossy compression blurs it.
            if values.dtype != np.uint8:
                _, valid = self.read(corner)
            if valid.any():
                fill_values.update(find_fill_candidates(values))
        if not fill_values:
            return self
        stride = self._overview_stride
        collar = find_collar(*self._read_overview(stride), fill_values, stride=stride)
        return replace(self, collar=collar)

    @property
    def _overview_stride(self) -> int:
        return -(-max(self.raster.shape) // _OVERVIEW_SIZE)

    def _compute_band_masks(self, values: BandValues) -> Bool[np.ndarray, "c h w"] | None:
        """Return each band's validity mask, or None if no value can be nodata."""
        nodata_values = [self.raster.bands[number - 1].nodata for number in self.bands]
        if values.dtype.kind == "u" and all(nodata is None for nodata in nodata_values):
            return None
        band_masks = np.isfinite(values)
        if values.dtype.kind != "u":
            is_float = values.dtype.kind == "f"
            min_value = -_MAX_FLOAT_MAGNITUDE if is_float else np.iinfo(values.dtype).min
            band_masks &= (values > min_value) & ~np.isin(values, _FILL_VALUES)
        for index, nodata in enumerate(nodata_values):
            if nodata is not None:
                with np.errstate(over="ignore"):  # A float32 file's tag may be float64's minimum.
                    band_masks[index] &= values[index] != nodata
        return band_masks

    def _read_overview(self, stride: int) -> tuple[BandValues, Mask]:
        """Read every `stride`-th pixel along both axes."""
        shape = tuple(-(-length // stride) for length in self.raster.shape)
        values = np.empty((len(self.bands), *shape), self.raster.dtype)
        valid = np.empty(shape, bool)
        for window in self.raster.iterate_windows(stride):
            target = tuple(slice(axis.start // stride, -(-axis.stop // stride)) for axis in window)
            window_values, window_valid = self.read(window)
            values[:, *target] = window_values[:, ::stride, ::stride]
            valid[target] = window_valid[::stride, ::stride]
        return values, valid

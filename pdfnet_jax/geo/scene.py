"""`Scene`, an image that is read as uint8 RGB windows, and `RasterLayer`, a mask or a map of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Shaped

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import RGB, Mask
from pdfnet_jax.geo.bands import (
    IDENTITY_STRETCH,
    BandConfig,
    Bands,
    Calibration,
    Stretch,
    apply_calibration,
    compute_stretch,
    format_bands,
    is_stretch_suitable,
    select_bands,
    shift_stretch,
    stretch_to_rgb,
)
from pdfnet_jax.geo.collar import Collar
from pdfnet_jax.geo.nodata import STRETCH_SAMPLE_COUNT, BandSelection
from pdfnet_jax.geo.raster import Raster
from pdfnet_jax.geo.windows import Window, get_window_shape

if TYPE_CHECKING:  # GDAL is slow to load, and plain images do not need it.
    from pdfnet_jax.geo.georeference import Georeference


@dataclass(frozen=True)
class Scene:
    """An image of any size that is read one window at a time, as uint8 RGB.

    Attributes:
        name: Its name in messages.
        shape: Its height and width.
        read: Maps a window to its pixels, and a mask that is False at nodata pixels.
        georeference: Its georeference, if it has one.
        band_summary: A log message that describes the band selection, the stretch and the collar.
            It is empty for a plain image that needs no such decisions.
        cache_rows: Maps a row count to a context in which the block cache holds that many rows.
        has_collar: Whether a collar was detected and is masked as nodata.
        aoi_window: The window of the source image that the area of interest (AOI) selects.
        aoi_mask: Maps a window to a mask that is True inside the AOI. None without an AOI.
    """

    name: str
    shape: tuple[int, int]
    read: Callable[[Window], tuple[RGB, Mask]]
    georeference: "Georeference | None" = None
    band_summary: str = ""
    cache_rows: Callable[[int], AbstractContextManager] = nullcontext
    has_collar: bool = False
    aoi_window: Window = (slice(None), slice(None))
    aoi_mask: Callable[[Window], Mask] | None = None

    @property
    def earth_georeference(self) -> "Georeference | None":
        """The georeference, or None if it has no CRS or that of another planet."""
        return self.georeference if self.georeference and self.georeference.is_on_earth else None

    def read_in_aoi(self, window: Window) -> tuple[RGB, Mask, Mask]:
        """Read `window`, unless it is entirely outside the AOI.

        Returns:
            The pixels, their validity mask, and the mask of the valid pixels inside the AOI. All
            three are zero for a window outside the AOI.
        """
        shape = get_window_shape(window)
        is_in_aoi = self.aoi_mask(window) if self.aoi_mask else np.ones(shape, bool)
        if not is_in_aoi.any():
            return np.zeros((*shape, 3), np.uint8), is_in_aoi, is_in_aoi
        pixels, valid = self.read(window)
        return pixels, valid, is_in_aoi & valid


@dataclass(frozen=True)
class RasterLayer:
    """A ground-truth mask or a saliency map in memory.

    Attributes:
        name: Its name in messages.
        values: Booleans for a mask, and uint8 for a map.
        valid: False at nodata and ignored pixels.
        georeference: Its georeference, if it has one.
        is_soft: Whether the mask had intermediate values, and was thresholded.
    """

    name: str
    values: Shaped[np.ndarray, "_height _width"]
    valid: Mask
    georeference: "Georeference | None" = None
    is_soft: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The height and width."""
        return self.values.shape


def validate_same_grid(mask: RasterLayer, reference: RasterLayer | Scene) -> None:
    """Raise `InputError` if both are georeferenced and their pixel grids differ."""
    if not (mask.georeference and reference.georeference):
        return
    if mask.shape != reference.shape or not reference.georeference.is_aligned_with(
        mask.georeference, mask.shape
    ):
        raise InputError(
            f"{mask.name}: its pixel grid differs from that of {reference.name}; "
            "warp it to that grid"
        )


@dataclass(frozen=True)
class Preprocessing:
    """How one raster is converted to uint8 RGB. It depends on statistics of the whole raster.

    Attributes:
        bands: The selected bands.
        stretch: The contrast stretch.
        calibration: The calibration that precedes the stretch.
        collar: The collar, if there is one.
        alpha_band: As in `BandSelection`.
        summary: As `Scene.band_summary`.
    """

    bands: Bands = ()
    stretch: Stretch = IDENTITY_STRETCH
    calibration: Calibration = ()
    collar: Collar | None = None
    alpha_band: int = 0
    summary: str = ""


def infer_preprocessing(
    raster: Raster, requested_bands: Bands, band_config: BandConfig, *, detect_collar: bool
) -> Preprocessing:
    """Choose the bands, the stretch and the nodata mask that convert `raster` to uint8 RGB.

    Args:
        raster: The source raster.
        requested_bands: The user's band selection, or () to infer it.
        band_config: The preprocessing of the model's training rasters.
        detect_collar: Whether to search for a collar, and mask it as nodata.

    Raises:
        InputError: If the bands are invalid or cannot be inferred.
    """
    bands, rule = select_bands(
        raster.bands, raster.dtype, requested_bands, band_config, raster.name
    )
    selection = BandSelection(raster, bands).mask_alpha()
    if detect_collar:
        selection = selection.mask_collar()
    messages = []
    if not (raster.is_plain_image and (requested_bands or bands == (1, 2, 3))):
        messages.append(f"bands {format_bands(bands)} {rule}")
    stretch = IDENTITY_STRETCH
    calibration: Calibration = ()
    if raster.dtype != "uint8" and raster.palette is None:
        stretch, calibration, rule = _select_stretch(
            selection, band_config, has_requested_bands=bool(requested_bands)
        )
        messages.append(f"{stretch[0]:.5g} to {stretch[1]:.5g} stretched to 8 bits, {rule}")
    if selection.collar:
        messages.append("collar (constant margin) masked as nodata")
    return Preprocessing(
        bands, stretch, calibration, selection.collar, selection.alpha_band, "; ".join(messages)
    )


def build_scene(raster: Raster, preprocessing: Preprocessing) -> Scene:
    """Apply `preprocessing` to `raster`, which must stay open while the scene is read."""
    selection = BandSelection(
        raster, preprocessing.bands, preprocessing.collar, preprocessing.alpha_band
    )

    def read_window(window: Window) -> tuple[RGB, Mask]:
        values, valid = selection.read(window)
        if raster.palette is None:
            return stretch_to_rgb(values, preprocessing.stretch, preprocessing.calibration), valid
        rgba = raster.palette.take(values[0], axis=0, mode="clip")
        return rgba[..., :3], valid & (rgba[..., 3] > 0)

    return Scene(
        raster.name,
        raster.shape,
        read_window,
        raster.georeference,
        band_summary=preprocessing.summary,
        cache_rows=raster.cache_rows,
        has_collar=bool(preprocessing.collar),
    )


def _select_stretch(
    selection: BandSelection, band_config: BandConfig, *, has_requested_bands: bool
) -> tuple[Stretch, Calibration, str]:
    """Return the stretch, the calibration that precedes it, and a phrase that names its source."""
    raster, calibration = selection.raster, selection.calibration
    raw_values, rule = selection.sample_values(STRETCH_SAMPLE_COUNT), "estimated from this image"
    is_same_sensor = (band_config.band_count, band_config.dtype) == (
        len(raster.bands),
        raster.dtype,
    )
    if is_same_sensor and (has_requested_bands or selection.bands == band_config.bands):
        # If the training rasters had no calibration, the model's stretch is in raw values.
        model_calibration = band_config.calibration and (calibration or band_config.calibration)
        values = apply_calibration(raw_values, model_calibration)
        if is_stretch_suitable(band_config.stretch, values):
            return band_config.stretch, model_calibration, "as in training"
        low, high = band_config.stretch
        reason = f"because its values do not fit the model's {low:.5g} to {high:.5g}"
        if stretch := shift_stretch(band_config.stretch, values):
            return stretch, model_calibration, f"shifted {reason}"
        rule = f"{rule} {reason}"
    values = apply_calibration(raw_values, calibration)
    stretch = compute_stretch(values, raster.dtype, is_georeferenced=bool(raster.georeference))
    return stretch, calibration, rule

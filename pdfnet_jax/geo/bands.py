"""Band selection, radiometric calibration and contrast stretch: raster values to uint8 RGB."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Shaped

from pdfnet_jax.config import Count, PositiveCount
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import RGB
from pdfnet_jax.geo.band_names import find_sensor_rgb_bands, has_ambiguous_band_names

Bands = tuple[int, ...]
"""1-based band numbers: three for red, green and blue, or one for grayscale."""

Stretch = tuple[float, float]
"""The input values that a linear contrast stretch maps to 0 and 255."""

Calibration = tuple[tuple[float, float], ...]
"""The (scale, offset) from raw to physical values, per selected band. Empty for the identity."""

RGB_NAMES = ("red", "green", "blue")
IDENTITY_STRETCH = (0.0, 255.0)

# The parts of a band description other than its color, as in "SR_B4 Red 665nm".
_DESCRIPTION_NOISE = re.compile(r"\b(?:band|b(?=\d)|sr|toa|reflectance|nm|[uµ]m)|\d|nm\b|[\W_]")
_COLOR_ABBREVIATIONS = {"r": "red", "g": "green", "b": "blue"}

_UPCAST_WHITE_LEVELS = (1.0, 255.0, 65535.0, 65280.0)  # What 255 becomes in a wider dtype.
_DTYPE_WHITE_LEVELS = {"uint16": 65535.0, "float32": 1.0, "float64": 1.0}
_STRETCH_PERCENTILES = (0.5, 99.5)
_MIN_RANGE_TO_MEDIAN_RATIO = 1.5
_LEVEL_TOLERANCE = 0.1  # As a fraction of a stretch.
_SAME_GAIN_RANGE_RATIOS = (1 / 3, 1.5)  # Of a scene's range of values to a stretch's.


@dataclass(frozen=True)
class Band:
    """The metadata of one raster band, as GDAL defines it."""

    color_interpretation: str = "undefined"
    description: str = ""
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0

    @property
    def is_alpha(self) -> bool:
        """Whether the band is tagged as an alpha channel."""
        return self.color_interpretation == "alpha"


@dataclass(frozen=True)
class BandConfig:
    """The preprocessing of a model's training rasters, which inference applies to similar rasters.

    The field names are keys in model files (input_scaling.sensor), and are public through
    `Detector.sensor`. Do not rename them.

    Attributes:
        band_count: Number of bands in the rasters, or 0 for a model trained on plain images.
        dtype: Their data type.
        bands: The selected bands.
        stretch: The stretch of all rasters, in raw values if `calibration` is empty.
        window: Their median size in pixels if they were georeferenced tiles, and otherwise 0.
        roles: The result of `infer_band_roles` for them. Empty in older model files.
        calibration: That of the selected bands. It is the default for a raster that has none.
    """

    band_count: Count = 0
    dtype: str = ""
    bands: tuple[PositiveCount, ...] = ()
    stretch: Stretch = IDENTITY_STRETCH
    window: Count = 0
    roles: tuple[str, ...] = ()
    calibration: Calibration = ()


def infer_band_roles(band_metadata: Sequence[Band]) -> tuple[str, ...]:
    """Return "red", "green", "blue", "alpha" or "" for each band.

    The sources, by precedence, are Sentinel-2 or Landsat band names, color interpretations, and
    descriptions that name a color. If none identifies one band of each color, all roles are "".
    """
    # The names come first because GDAL tags any three uint8 bands as RGB by default.
    return _infer_sensor_roles(band_metadata) or _infer_color_roles(band_metadata)


def _infer_color_roles(band_metadata: Sequence[Band]) -> tuple[str, ...]:
    from_tags = [band.color_interpretation for band in band_metadata]
    from_descriptions = [_normalize_description(band.description) for band in band_metadata]
    for roles in (from_tags, from_descriptions):
        if all(roles.count(color) == 1 for color in RGB_NAMES):
            return tuple(role if role in (*RGB_NAMES, "alpha") else "" for role in roles)
    return ("",) * len(band_metadata)


def _infer_sensor_roles(band_metadata: Sequence[Band]) -> tuple[str, ...]:
    descriptions = [band.description for band in band_metadata]
    bands = find_sensor_rgb_bands(descriptions)
    roles = dict(zip(bands, RGB_NAMES, strict=False))
    return tuple(roles.get(n, "") for n in range(1, len(descriptions) + 1)) if bands else ()


def _normalize_description(description: str) -> str:
    color = _DESCRIPTION_NOISE.sub("", description.lower().replace("_", " "))
    return _COLOR_ABBREVIATIONS.get(color, color)


def select_bands(
    band_metadata: Sequence[Band],
    dtype: str,
    requested_bands: Bands,
    band_config: BandConfig,
    raster_name: str,
) -> tuple[Bands, str]:
    """Select the RGB bands: by request, else by `band_config`, else by metadata, else by order.

    Args:
        band_metadata: The metadata of all bands of the raster.
        dtype: The raster's data type.
        requested_bands: The user's selection, or ().
        band_config: The model's config. It is ignored if the metadata shows another sensor.
        raster_name: The raster's name in error messages.

    Returns:
        The band numbers, and a phrase for log messages that says which rule selected them.

    Raises:
        InputError: If the selection is out of range, or no rule applies.
    """
    band_count, roles = len(band_metadata), infer_band_roles(band_metadata)
    if requested_bands:
        _validate_bands(requested_bands, band_count, raster_name)
        return requested_bands, "as requested"
    is_other_sensor = any(roles) and (
        # Older model files have the roles that colors alone give.
        dtype != band_config.dtype
        or band_config.roles not in ((), roles, _infer_color_roles(band_metadata))
    )
    if band_config.bands and band_config.band_count == band_count and not is_other_sensor:
        _validate_bands(band_config.bands, band_count, raster_name)
        return band_config.bands, "as in training"
    if any(roles):
        bands = tuple(roles.index(color) + 1 for color in RGB_NAMES)
        tags = tuple(band_metadata[number - 1].color_interpretation for number in bands)
        return bands, "by color interpretation" if tags == RGB_NAMES else "by description"
    descriptions = [band.description for band in band_metadata]
    if has_ambiguous_band_names(descriptions):
        raise InputError(
            f"{raster_name}: its band names {', '.join(descriptions)} are ambiguous: red, green "
            "and blue are B4, B3, B2 in Sentinel-2 and Landsat 8 and 9, but B3, B2, B1 in earlier "
            "Landsat; set `bands` to their positions, such as 3,2,1"
        )
    bands = tuple(number for number, band in enumerate(band_metadata, 1) if not band.is_alpha)
    if len(bands) not in (1, 3, 4):
        raise InputError(
            f"{raster_name}: no metadata identifies red, green and blue among its {len(bands)} "
            "bands; set `bands` to their numbers, such as 3,2,1"
        )
    return bands[:3], "by band order"


def _validate_bands(bands: Bands, band_count: int, raster_name: str) -> None:
    if len(bands) not in (1, 3) or not all(1 <= number <= band_count for number in bands):
        raise InputError(
            f"{raster_name}: invalid `bands`: expected 1 or 3 band numbers from 1 to {band_count}, "
            f"got {format_bands(bands)}"
        )


def format_bands(bands: Bands) -> str:
    """Format band numbers for a message, as in "3,2,1"."""
    return ",".join(map(str, bands))


def apply_calibration(
    values: Shaped[np.ndarray, "c *shape"], calibration: Calibration
) -> np.ndarray:
    """Return `values * scale + offset`, with the bands on the first axis."""
    if not calibration:
        return values
    scales, offsets = np.resize(np.float32(calibration), (len(values), 2)).T
    return (values.T * scales + offsets).T


def compute_stretch(
    values: Float[np.ndarray, "*shape"], dtype: str, *, is_georeferenced: bool
) -> Stretch:
    """Compute one contrast stretch for all bands, which preserves the color balance.

    Args:
        values: A sample of calibrated values. NaN is ignored.
        dtype: The data type of the raster.
        is_georeferenced: Whether the raster is georeferenced. If not, it may be a photograph.
    """
    values = values[~np.isnan(values)]
    if dtype == "uint8" or not values.any():
        return IDENTITY_STRETCH
    for white_level in _UPCAST_WHITE_LEVELS:  # Detect a uint8 image stored in a wider dtype.
        scaled = values * (255 / white_level)
        if np.abs(scaled - np.rint(scaled).clip(0, 255)).max() < 1e-3 and scaled.max() > 0.5:
            return 0.0, white_level
    white_level = _DTYPE_WHITE_LEVELS.get(dtype, 0.0)
    if not is_georeferenced and values.min() >= 0 and white_level / 4 < values.max() <= white_level:
        return 0.0, white_level  # A photograph is already tone-mapped.
    low, high, median = np.percentile(values, (*_STRETCH_PERCENTILES, 50)).tolist()
    # Limit the gain: at full contrast, ripples on calm water become false positives.
    if high > low or median:
        padding = float(max(_MIN_RANGE_TO_MEDIAN_RATIO * abs(median) - (high - low), 0))
    else:
        padding = float(values.max())
    return _pad_range(low, high, padding)


def is_stretch_suitable(stretch: Stretch, values: Float[np.ndarray, "*shape"]) -> bool:
    """Return False if `stretch` would clip most `values`, or make all of them dark or washed out.

    That happens when a product has another offset or gain than the one that `stretch` was made for.
    """
    low, high = stretch
    levels = (values[~np.isnan(values)] - low) / ((high - low) or 1)
    if not levels.size:
        return True
    dark_level, bright_level = np.percentile(levels, _STRETCH_PERCENTILES)
    is_mostly_clipped = np.mean((levels < 0) | (levels > 1)) > 0.5
    is_washed_out = dark_level > 0.5 and bright_level > 1 + _LEVEL_TOLERANCE
    return not (is_mostly_clipped or is_washed_out or levels.max() < _LEVEL_TOLERANCE)


def shift_stretch(stretch: Stretch, values: Float[np.ndarray, "*shape"]) -> Stretch | None:
    """Move `stretch` onto `values`, or return None if their range shows another gain as well."""
    low, high = np.nanpercentile(values, _STRETCH_PERCENTILES).tolist()
    width, (min_ratio, max_ratio) = stretch[1] - stretch[0], _SAME_GAIN_RANGE_RATIOS
    if not min_ratio * width <= high - low <= max_ratio * width:
        return None
    return _pad_range(low, high, max(width - (high - low), 0.0))


def _pad_range(low: float, high: float, padding: float) -> Stretch:
    return low - padding / 3, high + 2 * padding / 3


def stretch_to_rgb(
    values: Shaped[np.ndarray, "c h w"], stretch: Stretch, calibration: Calibration
) -> RGB:
    """Calibrate and stretch raw values to uint8 RGB. A single band is replicated."""
    low, high = stretch
    if values.dtype != np.uint8 or stretch != IDENTITY_STRETCH:
        gain = 255 / ((high - low) or 1)
        scaled = (apply_calibration(values, calibration).clip(low, high) - low) * gain
        values = np.rint(np.nan_to_num(scaled)).astype(np.uint8)
    if len(values) == 3 and values.strides[0] == 1:  # Pixel-interleaved data needs no copy.
        return np.moveaxis(values, 0, -1)
    return np.dstack([*values] * (3 // len(values)))

"""Window sizes and object sizes, in pixels or meters."""

import math
import re
from typing import NamedTuple

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.scene import Scene

MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 32, 8192

_MAX_PHOTO_SIZE = 1400  # ORSSD's largest test image dimension is 1,264 px.
_MAX_UNTILED_TRAINING_SIZE = 2200  # ORSSD's largest training image dimension is 2,146 px.
_TRAINING_TILE_SIZE = 1024


def is_scene_sized(shape: tuple[int, int]) -> bool:
    """Return whether an image is too large to be a photo that is cropped to its salient object."""
    return max(shape) > _MAX_PHOTO_SIZE


def get_training_tile_size(shape: tuple[int, int]) -> int:
    """Return the tile size for a training image: `max(shape)` if it needs no tiling."""
    return max(shape) if max(shape) <= _MAX_UNTILED_TRAINING_SIZE else _TRAINING_TILE_SIZE


def resolve_window_size(window: int | str, scene: Scene) -> int:
    """Convert a window size such as 512 or "500m" to pixels of `scene`.

    Raises:
        InputError: If `window` is malformed or out of range, or in meters while `scene` has no GSD.
    """
    if not (length := parse_length(str(window))):
        raise InputError(
            f"invalid `window`: expected a size in pixels (512) or meters (500m), got {window!r}"
        )
    size, unit = length
    if unit == "m":
        size /= require_gsd(scene, "window")
    if not (size >= MIN_WINDOW_SIZE and min(size, max(scene.shape)) <= MAX_WINDOW_SIZE):
        raise InputError(
            f"{scene.name}: invalid `window`: expected {MIN_WINDOW_SIZE} to {MAX_WINDOW_SIZE} px, "
            f"got {size:.0f} px"
        )
    return round(min(size, MAX_WINDOW_SIZE))


def parse_length(text: str) -> tuple[float, str] | None:
    """Parse a length to (number, unit), with the unit "m", "px" or "". Return None if malformed."""
    match = re.fullmatch(r"\s*(.*?)\s*(m|px|)\s*", text.lower(), re.DOTALL)
    assert match
    try:
        number = float(match[1])
    except ValueError:
        return None
    return None if math.isnan(number) else (number, match[2])


def require_gsd(scene: Scene, parameter_name: str) -> float:
    """Return the ground sample distance of `scene`, in meters per pixel.

    Raises:
        InputError: If `scene` has no CRS on Earth. The message names `parameter_name`.
    """
    if not (georeference := scene.earth_georeference):
        raise InputError(
            f"{scene.name}: has no CRS on Earth, which a size in meters requires; "
            f"set `{parameter_name}` in pixels"
        )
    return georeference.compute_gsd(scene.shape)


class SizeRange(NamedTuple):
    """A closed range of object lengths, in meters if `is_metric` and otherwise in pixels."""

    min_length: float
    max_length: float
    is_metric: bool = False

    def to_pixels(self, scene: Scene) -> "SizeRange":
        """Convert to pixels of `scene`. A metric range raises `InputError` if it has no GSD."""
        gsd = require_gsd(scene, "object_size") if self.is_metric else 1.0
        return SizeRange(self.min_length / gsd, self.max_length / gsd)

    def to_meters(self, gsd: float) -> "SizeRange":
        """Convert from pixels to meters, with `gsd` in meters per pixel."""
        return SizeRange(self.min_length * gsd, self.max_length * gsd, is_metric=True)

    def widen(self, factor: float) -> "SizeRange":
        """Divide the minimum and multiply the maximum by `factor`."""
        return SizeRange(self.min_length / factor, self.max_length * factor, self.is_metric)

    def contains(self, length: float) -> bool:
        """Return whether `length` is in the range, bounds included."""
        return self.min_length <= length <= self.max_length

    def __str__(self) -> str:
        unit = "m" if self.is_metric else "px"
        min_text, max_text = (
            f"{length:,.0f}" if length >= 10 else f"{length:.2g}"
            for length in (self.min_length, self.max_length)
        )
        if math.isinf(self.max_length):
            return f"{min_text} {unit} and longer"
        return f"{min_text} to {max_text} {unit}"

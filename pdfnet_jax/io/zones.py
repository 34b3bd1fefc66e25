"""Reads zones: the named polygons by which objects are counted."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.georeference import Geometries, Georeference, to_wgs84
from pdfnet_jax.io.gdal import GDAL_ERRORS
from pdfnet_jax.io.provenance import compute_short_hash
from pdfnet_jax.io.vectors import Fields, read_features

_DEFAULT_FIELDS = ("zone", "name", "id")
_MIN_SEGMENT_COUNT = 256  # A projected polygon's edges are curves in WGS 84.


@dataclass(frozen=True, eq=False)
class Zones:
    """Polygons with names. Those that share a name are one zone.

    Attributes:
        names: One nonempty string per polygon.
        polygons: In the file's coordinates, for scenes without a CRS on Earth.
        in_wgs84: The same in WGS 84, or None if the file's coordinates are not on Earth.
    """

    names: np.ndarray
    polygons: Geometries
    in_wgs84: Geometries | None

    @cached_property
    def content_hash(self) -> str:
        """The hash of the names and the polygons, for the outputs' provenance."""
        polygons = self.polygons if self.in_wgs84 is None else self.in_wgs84
        return compute_short_hash(repr([self.names.tolist(), shapely.to_wkb(polygons).tolist()]))


def read_zones(path: Path, zone_field: str | None = None) -> Zones:
    """Read zones from a vector file.

    Args:
        path: A GeoJSON, GeoPackage or Shapefile of polygons.
        zone_field: The attribute that names each zone. The default is `zone`, `name` or `id` in any
            letter case, or else the first text attribute. A polygon without a name is "#N", by its
            position in the file.

    Raises:
        InputError: If the file is unreadable, has no polygons, or lacks `zone_field`.
    """
    features = read_features(path)
    if not len(features.polygons):
        raise InputError(f"{path}: invalid `zones`: contains no polygons")
    values = _select_name_column(features.fields, zone_field, path) or [None] * len(
        features.polygons
    )
    names = [_format_name(value) or f"#{index + 1}" for index, value in enumerate(values)]
    polygons = shapely.make_valid(features.polygons, method="structure")
    return Zones(np.array(names, object), polygons, _project_zones(polygons, features.crs))


def _select_name_column(fields: Fields, zone_field: str | None, path: Path) -> list[object]:
    """Return the values of the attribute that names the zones, or [] if there is none."""
    if zone_field is not None:
        if zone_field not in fields:
            raise InputError(
                f"{path}: invalid `zone_field`: expected one of {list(fields)}, got {zone_field!r}"
            )
        return fields[zone_field].tolist()
    columns = [
        *(fields[field] for name in _DEFAULT_FIELDS for field in fields if field.lower() == name),
        *(column for column in fields.values() if any(isinstance(v, str) for v in column)),
    ]
    return next((column.tolist() for column in columns if any(map(_format_name, column))), [])


def _format_name(value: object) -> str:
    if isinstance(value, float):  # GDAL reads an integer column with nulls as floats with NaN.
        return "" if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value)


def _project_zones(polygons: Geometries, crs: CRS | None) -> Geometries | None:
    if not (crs and Georeference(crs).is_on_earth):
        return None
    if crs.is_geographic and (np.abs(shapely.get_coordinates(polygons)[:, 1]) > 90).any():
        return None  # A GeoJSON file in pixels or meters.
    segment_lengths = np.maximum(shapely.length(polygons) / _MIN_SEGMENT_COUNT, 1e-9)
    try:
        return to_wgs84(shapely.segmentize(polygons, segment_lengths), crs)
    except GDAL_ERRORS:  # The coordinates are outside the domain of `crs`.
        return None

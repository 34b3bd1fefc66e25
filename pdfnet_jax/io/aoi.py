"""Conversion of an area of interest (AOI) to a window and a mask on a raster's pixel grid."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from pdfnet_jax.errors import InputError, OutsideAOIError
from pdfnet_jax.geo.arrays import Mask
from pdfnet_jax.geo.georeference import WGS84, Geometries
from pdfnet_jax.geo.polygons import MAX_SEGMENT_DEGREES, PolygonIndex, rasterize_mask
from pdfnet_jax.geo.raster import Raster
from pdfnet_jax.geo.windows import Window
from pdfnet_jax.io.vectors import read_polygons


def locate_aoi(
    aoi: Path | tuple[float, ...], raster: Raster
) -> tuple[Window, Callable[[Window], Mask]]:
    """Intersect an AOI with `raster`.

    Args:
        aoi: A vector file, or a box (west, south, east, north). The box is in degrees if its values
            and the raster's CRS allow that, else in the raster's CRS, or in pixels if it has none.
        raster: The raster whose pixel grid is used.

    Returns:
        The bounding window of the intersection, and a function that maps a window, relative to the
        bounding window, to a mask that is True inside the AOI.

    Raises:
        InputError: If `aoi` is malformed.
        OutsideAOIError: If the intersection is empty.
    """
    height, width = raster.shape
    polygons = shapely.make_valid(to_pixel_polygons(aoi, raster))
    polygons = shapely.clip_by_rect(polygons, 0, 0, width, height)
    polygons = polygons[shapely.area(polygons) > 1e-6]
    if not len(polygons):
        raise OutsideAOIError(f"{raster.name}: does not intersect `aoi`")
    left, top, right, bottom = shapely.total_bounds(polygons).round(6).tolist()
    rows = slice(math.floor(top), math.ceil(bottom))
    columns = slice(math.floor(left), math.ceil(right))
    shifted = shapely.transform(polygons, lambda xy: xy - [[columns.start, rows.start]])
    return (rows, columns), partial(rasterize_mask, shifted)


def to_pixel_polygons(aoi: Path | tuple[float, ...], raster: Raster) -> Geometries:
    """Return an AOI as polygons in the (column, row) coordinates of `raster`, unclipped."""
    georeference = raster.georeference
    if isinstance(aoi, Path):
        return read_polygons(aoi, raster.name, georeference, raster.shape)
    if len(aoi) != 4 or not all(map(math.isfinite, aoi)) or aoi[1] >= aoi[3]:
        raise InputError(
            "invalid `aoi`: expected a finite box (west, south, east, north) with south < north, "
            f"got {aoi}"
        )
    west, south, east, north = aoi
    is_in_degrees = max(abs(west), abs(east)) <= 360 and max(abs(south), abs(north)) <= 90
    if georeference and georeference.is_on_earth and is_in_degrees:
        box = shapely.box(west, south, east + 360 * (east < west), north)
        index = PolygonIndex(np.array([shapely.segmentize(box, MAX_SEGMENT_DEGREES)]), WGS84)
        return index.query_pixel_polygons(georeference, raster.shape)
    boxes = np.array([shapely.box(*aoi)])
    return shapely.transform(boxes, georeference.to_pixels) if georeference else boxes

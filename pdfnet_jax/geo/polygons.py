"""Polygons on a pixel grid: spatial queries across CRSs, rasterization and polygonization."""

from functools import partial

import numpy as np
import rasterio.features
import shapely
import shapely.geometry
from rasterio import Affine
from rasterio.crs import CRS

from pdfnet_jax.geo.arrays import Mask, SaliencyMap
from pdfnet_jax.geo.georeference import WGS84, Geometries, Georeference, guard_gdal, reproject
from pdfnet_jax.geo.windows import Window, get_window_shape

MAX_SEGMENT_DEGREES = 0.01
"""Edges in WGS 84 are split to this length before reprojection, which makes them curves."""

_CLIP_MARGIN_DEGREES = 1.0  # A raster's projection is still valid this far outside its bounds.


class PolygonIndex:
    """A spatial index, in WGS 84, of polygons in `crs` that may be anywhere on the Earth.

    A query reprojects only the polygons near a raster, as others may be outside its CRS's domain.
    """

    def __init__(self, polygons: Geometries, crs: CRS) -> None:
        self._polygons, self._crs = polygons, crs
        wgs84_polygons = shapely.transform(polygons, lambda xy: reproject(xy, crs, WGS84))
        west, _, east, _ = shapely.bounds(wgs84_polygons).T
        wide_indices = np.flatnonzero(east - west > 180)
        # A polygon that crosses the antimeridian becomes narrow with longitudes in [0, 360).
        unwrapped = shapely.transform(
            wgs84_polygons[wide_indices], lambda xy: np.c_[xy[:, 0] % 360, xy[:, 1]]
        )
        west, _, east, _ = shapely.bounds(unwrapped).T
        is_narrow = (east > west) & (east - west < 90)
        wgs84_polygons[wide_indices[is_narrow]] = unwrapped[is_narrow]
        self._tree = shapely.STRtree(wgs84_polygons)

    def query_pixel_polygons(
        self, georeference: Georeference, shape: tuple[int, int]
    ) -> Geometries:
        """Return the polygons that may intersect a raster of `shape`, in its (column, row)."""
        pixel_polygons, raster_bounds = [], georeference.compute_wgs84_bounds(shape)
        for longitude_offset in (-360, 0, 360):
            bounds = raster_bounds + np.array([longitude_offset, 0, longitude_offset, 0])
            clip_bounds = bounds + _CLIP_MARGIN_DEGREES * np.array([-1, -1, 1, 1])
            indices = self._tree.query(shapely.box(*bounds))
            candidates = self._tree.geometries[indices]
            is_inside = shapely.covers(shapely.box(*clip_bounds), shapely.envelope(candidates))
            clipped = shapely.clip_by_rect(shapely.make_valid(candidates[~is_inside]), *clip_bounds)
            for polygons, crs in (
                (self._polygons[indices[is_inside]], self._crs),
                (shapely.segmentize(clipped, MAX_SEGMENT_DEGREES), WGS84),
            ):
                if len(polygons):
                    to_pixels = partial(georeference.project_to_pixels, crs=crs, shape=shape)
                    pixel_polygons += list(shapely.transform(polygons, to_pixels))
        # The signed areas of a self-intersecting polygon can cancel, so it is kept.
        return np.array(
            [polygon for polygon in pixel_polygons if polygon.area or not polygon.is_valid], object
        )


def rasterize_mask(polygons: Geometries, window: Window) -> Mask:
    """Return True for the pixels of `window` whose centers are in `polygons`, in (column, row)."""
    shape = get_window_shape(window)
    if not len(polygons):
        return np.zeros(shape, bool)
    transform = _get_window_transform(window)
    with guard_gdal():
        return rasterio.features.geometry_mask(polygons, shape, transform, invert=True)


def rasterize_values(polygons: Geometries, values: np.ndarray, window: Window) -> SaliencyMap:
    """Rasterize each polygon with its value, on a background of 0. Later polygons overwrite."""
    shape = get_window_shape(window)
    if not len(polygons):
        return np.zeros(shape, np.float32)
    features = list(zip(polygons, values.tolist(), strict=True))
    transform = _get_window_transform(window)
    with guard_gdal():
        return rasterio.features.rasterize(features, shape, transform=transform, dtype="float32")


def polygonize_labels(labels: np.ndarray, window: Window) -> list[tuple[shapely.Polygon, int]]:
    """Return (polygon, label) for each connected component of a label image, except label 0.

    Args:
        labels: The integer label image of `window`.
        window: Its position in the scene. The polygons are in the scene's (column, row).
    """
    rows, columns = (np.flatnonzero(labels.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return []
    # GDAL visits every pixel, so it gets only the bounding box of the components.
    labels = labels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    transform = Affine.translation(window[1].start + columns[0], window[0].start + rows[0])
    with guard_gdal():
        features = list(rasterio.features.shapes(labels, labels > 0, transform=transform))
    return [(_to_polygon(*geometry["coordinates"]), int(label)) for geometry, label in features]


def _to_polygon(shell: list, *holes: list) -> shapely.Polygon:
    """Shapely converts an array much faster than a list of points."""
    return shapely.Polygon(np.array(shell), list(map(np.array, holes)))


def _get_window_transform(window: Window) -> Affine:
    rows, columns = window
    return Affine.translation(columns.start, rows.start)

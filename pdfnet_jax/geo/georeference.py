"""Coordinate transforms between pixels, a raster's CRS and WGS 84. Importing this loads GDAL."""

import itertools
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio.transform
import rasterio.warp
import shapely
from jaxtyping import Float, Shaped
from rasterio import Affine
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import NotGeoreferencedWarning
from rasterio.rpc import RPC

WGS84 = CRS.from_epsg(4326)

Points = Float[np.ndarray, "n 2"]
Geometries = Shaped[np.ndarray, " _shapes"]

_SEMI_MAJOR_AXIS = re.compile(r'ELLIPSOID\["(?:[^"]|"")*",([\d.]+)')
_METERS_PER_AXIS_UNIT = (1, 0.3048)  # Some old ellipsoids are defined in feet.
_ALIGNMENT_TOLERANCE = 0.1  # In pixels.

_gdal_lock = threading.RLock()


@contextmanager
def guard_gdal() -> Iterator[None]:
    """Hold the GDAL lock, and suppress rasterio's `NotGeoreferencedWarning`.

    The lock is needed because threads share GDAL's options and Python's warning filters.
    """
    with _gdal_lock, warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        yield


@dataclass(frozen=True)
class Georeference:
    """The mapping from a raster's pixels to map coordinates.

    It is defined by the first of `transform`, `gcps` and `rpcs` that is set. Pixel coordinates are
    (column, row), with the origin at the upper-left corner of the first pixel.

    Attributes:
        crs: The coordinate reference system, if known.
        transform: The affine geotransform.
        gcps: Ground control points.
        rpcs: Rational polynomial coefficients.
    """

    crs: CRS | None
    transform: Affine | None = None
    gcps: tuple[GroundControlPoint, ...] = ()
    rpcs: RPC | None = None

    @property
    def profile(self) -> dict[str, Any]:
        """The keyword arguments with which `rasterio.open` writes this georeference."""
        if self.transform is not None:
            return {"crs": self.crs, "transform": self.transform, "rpcs": self.rpcs}
        if self.gcps:
            return {"crs": self.crs or CRS(), "gcps": list(self.gcps), "rpcs": self.rpcs}
        return {"rpcs": self.rpcs}

    @property
    def is_on_earth(self) -> bool:
        """Whether the CRS is geographic or projected, on an ellipsoid of the Earth's size."""
        if not (self.crs and (self.crs.is_geographic or self.crs.is_projected)):
            return False
        match = _SEMI_MAJOR_AXIS.search(self.crs.to_wkt(version="WKT2_2019"))
        return match is not None and any(
            6.3e6 < float(match[1]) * unit < 6.4e6 for unit in _METERS_PER_AXIS_UNIT
        )

    def shift_origin(self, top: int, left: int) -> "Georeference":
        """Return the georeference of a crop that starts at row `top` and column `left`."""
        rpcs = self.rpcs and RPC(
            **self.rpcs.to_dict()
            | {"line_off": self.rpcs.line_off - top, "samp_off": self.rpcs.samp_off - left}
        )
        gcps = tuple(
            GroundControlPoint(gcp.row - top, gcp.col - left, gcp.x, gcp.y, gcp.z)
            for gcp in self.gcps
        )
        translation = Affine.translation(left, top)
        transform = None if self.transform is None else self.transform @ translation
        return Georeference(self.crs, transform, gcps, rpcs)

    def to_map(self, pixels: Points) -> Points:
        """Convert (column, row) to (x, y) in the raster's CRS."""
        if self.transform is not None:
            return _apply_affine(self.transform, pixels)
        columns, rows = pixels.T
        model, elevation = self._get_nonaffine_model()
        return np.column_stack(rasterio.transform.xy(model, rows, columns, elevation, offset="ul"))

    def to_pixels(self, points: Points) -> Points:
        """Convert (x, y) in the raster's CRS to (column, row)."""
        if self.transform is not None:
            return _apply_affine(~self.transform, points)
        model, elevation = self._get_nonaffine_model()
        rows, columns = rasterio.transform.rowcol(model, *points.T, zs=elevation, op=float)
        return np.column_stack([columns, rows])

    def project_to_pixels(self, points: Points, crs: CRS, shape: tuple[int, ...]) -> Points:
        """Convert `points` in `crs` to (column, row) of a raster of `shape`.

        Near the antimeridian, x is wrapped to the period that is nearest to the raster.
        """
        assert self.crs
        xs, ys = reproject(points, crs, self.crs).T
        boundary = self.to_map(_sample_boundary(shape))
        # If the raster extends past the x range of a periodic projection, a round trip through
        # WGS 84 shifts that part by one period.
        round_trip = reproject(reproject(boundary, self.crs, WGS84), WGS84, self.crs)
        period = np.abs(round_trip - boundary)[:, 0].max()
        if self.crs.is_geographic or period > 1e6:
            period = 360.0 if self.crs.is_geographic else period
            xs = _wrap_around(xs, boundary[:, 0].mean(), period)
        return self.to_pixels(np.column_stack([xs, ys]))

    def compute_wgs84_bounds(self, shape: tuple[int, ...]) -> Float[np.ndarray, " 4"]:
        """Return the padded (west, south, east, north) of a raster. East may exceed 180."""
        xs, ys = reproject(self.to_map(_sample_boundary(shape)), self.crs, WGS84).T
        xs = np.unwrap(xs, period=360)
        south, north = ys.min(), ys.max()
        if np.ptp(xs) > 300:  # The boundary encloses a pole.
            south, north = south if south > 0 else -90, north if north < 0 else 90
            return np.array([-180, south, 180, north], float)
        padding = 0.02 * max(np.ptp(xs), np.ptp(ys))
        return np.array([xs.min() - padding, south - padding, xs.max() + padding, north + padding])

    def compute_areas(self, polygons: Geometries) -> Float[np.ndarray, " n"]:
        """Return the ellipsoidal areas in square meters of `polygons` in pixel coordinates."""
        if not len(polygons):
            return np.zeros(0)
        origin = self.to_map(shapely.get_coordinates(polygons[0])[:1])
        ((longitude, latitude),) = reproject(origin, self.crs, WGS84).tolist()
        equal_area = CRS.from_dict(proj="laea", lon_0=longitude, lat_0=latitude, datum="WGS84")
        return shapely.area(
            shapely.transform(polygons, lambda xy: reproject(self.to_map(xy), self.crs, equal_area))
        )

    def compute_gsd(self, shape: tuple[int, ...]) -> float:
        """Return the ground sample distance in meters, at the center of a raster of `shape`."""
        row, column = shape[0] / 2, shape[1] / 2
        center_pixel = shapely.box(column, row, column + 1, row + 1)
        return self.compute_areas(np.array([center_pixel])).item() ** 0.5

    def is_aligned_with(self, other: "Georeference", shape: tuple[int, ...]) -> bool:
        """Return whether two rasters of `shape` have the same pixel grid, within 0.1 pixels.

        Only affine georeferences are compared. Others are assumed to be aligned.
        """
        if self.transform is None or other.transform is None:
            return True
        corners = np.array([[0.0, 0], [shape[1], 0], [0, shape[0]]])
        other_corners = other.to_map(corners)
        is_identical = (self.crs, self.transform) == (other.crs, other.transform)
        if is_identical or not (self.is_on_earth and other.is_on_earth):
            projected = self.to_pixels(other_corners)
        else:
            try:
                projected = self.project_to_pixels(other_corners, other.crs, shape)
            except CPLE_BaseError:  # The corners are outside the domain of this CRS.
                return False
        return bool(np.abs(projected - corners).max() < _ALIGNMENT_TOLERANCE)

    def _get_nonaffine_model(self) -> tuple[Any, float]:
        """Return the GCPs or the RPCs, and the elevation at which to evaluate them."""
        if not self.gcps:
            return self.rpcs, self.rpcs.height_off if self.rpcs else 0.0
        xs = np.array([gcp.x for gcp in self.gcps])
        if self.crs and self.crs.is_geographic:
            xs = _wrap_around(xs, float(xs[0]), 360.0)
        gcps = [
            GroundControlPoint(gcp.row, gcp.col, x, gcp.y)
            for gcp, x in zip(self.gcps, xs, strict=True)
        ]
        return gcps, 0.0


def reproject(points: Points, source_crs: CRS, target_crs: CRS) -> Points:
    """Convert (x, y) points from `source_crs` to `target_crs`."""
    if source_crs == target_crs or not len(points):
        return points
    return np.column_stack(rasterio.warp.transform(source_crs, target_crs, *points.T))


def to_wgs84(geometries: Geometries, crs: CRS) -> Geometries:
    """Reproject `geometries` from `crs` to WGS 84.

    A geometry that crosses the antimeridian stays contiguous, with longitudes beyond ±180.
    """
    points, geometry_indices = shapely.get_coordinates(geometries, return_index=True)
    xs, ys = reproject(points, crs, WGS84).T
    first_vertex_xs = xs[np.searchsorted(geometry_indices, geometry_indices)]
    xs = _wrap_around(xs, _wrap_around(first_vertex_xs, 0.0, 360.0), 360.0)
    return shapely.set_coordinates(geometries.copy(), np.column_stack([xs, ys]))


def _apply_affine(transform: Affine, points: Points) -> Points:
    matrix = np.reshape(transform, (3, 3))
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _wrap_around(xs: np.ndarray, center: float | np.ndarray, period: float) -> np.ndarray:
    """Shift `xs` by multiples of `period`, to within half a period of `center`."""
    return xs - period * np.rint((xs - center) / period)


def _sample_boundary(shape: tuple[int, ...]) -> Points:
    """Return (column, row) points along the boundary of a raster, as a closed ring."""
    height, width = shape[:2]
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height], [0, 0]])
    return np.concatenate([np.linspace(*edge, 8) for edge in itertools.pairwise(corners)])

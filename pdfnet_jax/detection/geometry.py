"""The centroid, length, width and orientation of polygons.

Length and width are the sides of the minimum-area rectangle. That rectangle lies diagonally on a
shape with arms, such as an aircraft, so a polygon that fills little of it is measured along its
principal axes. The search, the size filter and the output fields all use this definition.
"""

import numpy as np
import pyproj
import shapely
from jaxtyping import Float

from pdfnet_jax.geo.georeference import WGS84, Geometries, reproject
from pdfnet_jax.geo.scene import Scene

Column = Float[np.ndarray, " n"]

_MIN_RECTANGLE_FILL = 0.7
_ELLIPSOID = pyproj.Geod(ellps="WGS84")


def compute_lengths(
    polygons: Geometries, pixel_basis: Float[np.ndarray, "2 2"] | None = None
) -> Column:
    """Return each polygon's length, after mapping its coordinates through any `pixel_basis`."""
    if pixel_basis is not None:
        polygons = shapely.transform(polygons, lambda xy: xy @ pixel_basis)
    return _measure_axes(center_polygons(polygons, in_degrees=False))[0]


def compute_pixel_basis(scene: Scene) -> Float[np.ndarray, "2 2"]:
    """Return the ground vectors of one column and one row at the center of a scene on Earth.

    They are in units of the GSD, so they only correct for pixels that are not square.
    """
    georeference = scene.earth_georeference
    assert georeference
    pixels = np.array([[0.0, 0], [1, 0], [0, 1]]) + np.divide([scene.shape[::-1]], 2)
    points = reproject(georeference.to_map(pixels), georeference.crs, WGS84)
    basis = _to_local_meters(points[1:], points[[0, 0]])
    return basis / abs(np.linalg.det(basis)) ** 0.5


def measure_polygons(polygons: Geometries, *, in_degrees: bool) -> dict[str, np.ndarray]:
    """Return the output fields for the centroid, length, width and orientation.

    Args:
        polygons: In longitude and latitude if `in_degrees`, or else in any coordinates with y up.
        in_degrees: Whether to measure in meters, on the WGS 84 ellipsoid.
    """
    x, y = shapely.get_coordinates(shapely.centroid(polygons)).T
    length, width, orientation = _measure_axes(center_polygons(polygons, in_degrees=in_degrees))
    if in_degrees:
        centroid = {"centre_lon": ((x + 180) % 360 - 180).round(8), "centre_lat": y.round(8)}
    else:
        centroid = {"centre_x": x.round(3), "centre_y": y.round(3)}
    unit = "_m" if in_degrees else ""
    size = {f"length{unit}": length.round(2), f"width{unit}": width.round(2)}
    return centroid | size | {"orientation": orientation.round(1) % 180}


def center_polygons(polygons: Geometries, *, in_degrees: bool) -> Geometries:
    """Translate each polygon's centroid to the origin. Degrees become meters east and north."""
    points, polygon_indices = shapely.get_coordinates(polygons, return_index=True)
    centroids = shapely.get_coordinates(shapely.centroid(polygons))[polygon_indices]
    offsets = _to_local_meters(points, centroids) if in_degrees else points - centroids
    return shapely.set_coordinates(polygons.copy(), offsets)


def _to_local_meters(points: np.ndarray, origins: np.ndarray) -> Float[np.ndarray, "n 2"]:
    azimuths, _, distances = _ELLIPSOID.inv(*origins.T, *points.T)
    angles = np.radians(azimuths)
    return np.column_stack([distances * np.sin(angles), distances * np.cos(angles)])


def _measure_axes(centered: Geometries) -> tuple[Column, Column, Column]:
    """Return the length, the width, and the length's bearing in degrees clockwise from north."""
    rectangles = shapely.oriented_envelope(centered)
    corners = shapely.get_coordinates(rectangles).reshape(-1, 5, 2)
    east, north = (corners[:, 1] - corners[:, 0]).T
    is_rectangular = shapely.area(centered) > _MIN_RECTANGLE_FILL * shapely.area(rectangles)

    parts, part_owners = shapely.get_parts(centered, return_index=True)
    xy, ring_indices = shapely.get_coordinates(shapely.get_exterior_ring(parts), return_index=True)
    points, polygon_indices = xy @ [1, 1j], part_owners[ring_indices]
    principal_angles = _compute_principal_angles(points, ring_indices, polygon_indices)
    angles = np.where(is_rectangular, np.arctan2(north, east), principal_angles)

    rotated = points * np.exp(-1j * angles)[polygon_indices]
    starts = np.flatnonzero(np.diff(polygon_indices, prepend=-1))
    along, across = (
        np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
        for values in (rotated.real, rotated.imag)
    )
    bearings = np.where(along >= across, 90, 0) - np.degrees(angles)
    return np.maximum(along, across), np.minimum(along, across), bearings % 180


def _compute_principal_angles(
    points: np.ndarray, ring_indices: np.ndarray, polygon_indices: np.ndarray
) -> Column:
    """Return half the argument of the integral of z^2 over each polygon, summed by triangles."""
    a, b = points[:-1], points[1:]
    areas = (a.conj() * b).imag * (ring_indices[:-1] == ring_indices[1:])
    moments = areas * (a * a + a * b + b * b)
    real, imaginary = (np.bincount(polygon_indices[:-1], x) for x in (moments.real, moments.imag))
    return np.arctan2(imaginary, real) / 2

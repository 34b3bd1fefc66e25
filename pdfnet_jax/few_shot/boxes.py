"""Oriented boxes as rows of (x, y, log width, log height, elongation cosine, elongation sine).

The width and height are those of the axis-aligned bounding box, which axis-aligned labels give
exactly. The elongation is the complex number log(length / breadth) * exp(2i * angle). It is
continuous in the object's rotation, and 0 for a square or a disc, whose angle is undefined.
"""

import numpy as np
import shapely
from jaxtyping import Float

from pdfnet_jax.geo.georeference import Geometries

Boxes = Float[np.ndarray, "_count 6"]

BOX_SIZE = 6
_MIN_ELONGATION = np.log(1.35)  # Below this the angle is noise, and the box stays axis-aligned.
_ASPECT_PRIOR_WEIGHT = 0.5


def from_polygons(polygons: Geometries) -> Boxes:
    """Return the box of each polygon."""
    lower, upper = shapely.bounds(polygons).reshape(-1, 2, 2).swapaxes(0, 1)
    corners = shapely.get_coordinates(shapely.oriented_envelope(polygons)).reshape(-1, 5, 2)
    first, second = (np.diff(corners[:, :3], axis=1) @ [1, 1j]).T
    elongation = np.log(np.abs(first / second)) * np.exp(2j * np.angle(first))
    return np.column_stack(
        [(lower + upper) / 2, np.log(upper - lower), elongation.real, elongation.imag]
    )


def compute_axes(boxes: Boxes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the length, the breadth and the angle of the rectangle that best fills each box."""
    elongation = boxes[:, 4] + 1j * boxes[:, 5]
    is_oriented = np.abs(elongation) > _MIN_ELONGATION
    angle = np.angle(elongation) / 2 * is_oriented
    cosine, sine = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    width, height = np.exp(boxes[:, 2:4]).T
    # The bounding box gives the sum of the sides at any angle, but not their difference at 45°.
    total = (width + height) / (cosine + sine)
    prior, weight = (
        total * np.tanh(np.abs(elongation) / 2),
        _ASPECT_PRIOR_WEIGHT * 2 * sine * cosine,
    )
    difference = ((cosine - sine) * (width - height) + weight * prior) / (
        (cosine - sine) ** 2 + weight
    )
    difference = np.clip(difference, -0.9 * total, 0.9 * total)
    return (total + difference) / 2, (total - difference) / 2, angle


def to_polygons(boxes: Boxes) -> Geometries:
    """Return the rectangle of each box."""
    length, breadth, angle = (values[:, None] for values in compute_axes(boxes))
    offsets = length * [[-1, 1, 1, -1]] + 1j * breadth * [[-1, -1, 1, 1]]
    corners = boxes[:, :1] + 1j * boxes[:, 1:2] + offsets / 2 * np.exp(1j * angle)
    return shapely.polygons(np.stack([corners.real, corners.imag], axis=-1))


def to_bounds(boxes: Boxes) -> Float[np.ndarray, "_count 4"]:
    """Return (left, top, right, bottom) of each box."""
    radii = np.exp(boxes[:, 2:4]) / 2
    return np.hstack([boxes[:, :2] - radii, boxes[:, :2] + radii])


def scale_boxes(boxes: Boxes, factors: Float[np.ndarray, " 2"]) -> Boxes:
    """Multiply the x and y coordinates by `factors`, which must be about equal."""
    factors = factors[None]
    return np.hstack([boxes[:, :2] * factors, boxes[:, 2:4] + np.log(factors), boxes[:, 4:]])


def compute_distances(
    points: Float[np.ndarray, "n 2"], boxes: Boxes, min_radius: float
) -> Float[np.ndarray, "n m"]:
    """Return the distances from each box's center, in units of its inscribed ellipse's radius."""
    length, breadth, angle = (values[None] for values in compute_axes(boxes))
    offsets = (points[:, None] - boxes[None, :, :2]) @ [1, 1j] * np.exp(-1j * angle)
    along, across = (np.maximum(side / 2, min_radius) for side in (length, breadth))
    return np.hypot(offsets.real / along, offsets.imag / across)

"""Estimates the shapes of the objects in axis-aligned boxes.

A shape gives a label's angle, and its bounding box after any rotation. The candidates are ellipses
and rounded rectangles that touch all four sides, scored by the image's edges along their outlines.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import shapely
from jaxtyping import Float
from scipy import ndimage

from pdfnet_jax.geo.arrays import RGB

_POINT_COUNT = 48
_EXPONENTS = (2, 8)  # Of a superellipse: an ellipse, and a rounded rectangle.
_ASPECT_RATIOS = (1.7, 2.2, 3, 4.2, 6)
_ANGLES = np.radians(np.arange(0, 180, 7.5))
_SCALES = (0.7, 0.8, 0.9, 1.0)  # Boxes are drawn loosely.
_DISTORTION_DEVIATION = 0.3  # Of the log of the stretch that fits a candidate to a box.
# An elongated shape must have this many times the contrast of the inscribed ellipse. A thin one
# needs more, because at some angle it fits any straight edge.
_MIN_CONTRAST_RATIOS = 1.05 * np.tile(_ASPECT_RATIOS, len(_EXPONENTS)) ** 0.09


def estimate_shapes(
    images: Sequence[RGB], labels: Sequence[shapely.Geometry]
) -> list[shapely.Geometry]:
    """Return the shape in each of the `labels` of one class, each on its own image.

    All get elongated shapes of one family, or all their inscribed ellipses, since one label is too
    little evidence. A label that is not an axis-aligned box is its own shape.
    """
    shapes = list(labels)
    indices = [i for i, label in enumerate(labels) if label.area > 0.9 * label.envelope.area]
    if not indices:
        return shapes
    outlines = _build_outlines()
    scores = np.array([_score_outlines(images[i], labels[i], outlines) for i in indices])
    gains = (scores[:, 1:] - scores[:, :1]).reshape(len(indices), -1, len(_ANGLES))
    family_gains = np.median(gains.max(axis=2), axis=0) - np.log(_MIN_CONTRAST_RATIOS)
    family = family_gains.argmax()
    is_elongated = family_gains[family] > 0
    for index, angle_index in zip(indices, gains[:, family].argmax(axis=1), strict=True):
        outline = outlines[1 + family * len(_ANGLES) + angle_index if is_elongated else 0]
        shapes[index] = shapely.Polygon(_fit_outlines(outline[None], labels[index])[0])
    return shapes


def _build_outlines() -> Float[np.ndarray, "n points 2"]:
    """Return the vertices of a circle, and then of each elongated shape at each angle."""
    circle = np.exp(2j * np.pi * np.arange(_POINT_COUNT) / _POINT_COUNT)
    outlines = [circle]
    for exponent, aspect_ratio, angle in itertools.product(_EXPONENTS, _ASPECT_RATIOS, _ANGLES):
        norms = np.linalg.norm([circle.real, circle.imag], exponent, axis=0)
        outlines.append(
            (aspect_ratio * circle.real + 1j * circle.imag) / norms * np.exp(1j * angle)
        )
    return np.stack([np.real(outlines), np.imag(outlines)], axis=-1)


def _fit_outlines(
    outlines: Float[np.ndarray, "n points 2"], label: shapely.Geometry, scale: float = 1.0
) -> Float[np.ndarray, "n points 2"]:
    lower, upper = np.reshape(label.bounds, (2, 1, 1, 2))
    return (lower + upper) / 2 + scale * (upper - lower) * outlines / np.ptp(outlines, 1)[:, None]


def _score_outlines(
    pixels: RGB, label: shapely.Geometry, outlines: Float[np.ndarray, "n points 2"]
) -> Float[np.ndarray, " n"]:
    """Return the log of the mean gradient across each outline, less a penalty on its stretch."""
    width, height = np.diff(np.reshape(label.bounds, (2, 2)), axis=0)[0]
    gray, sigma = pixels.mean(axis=2, dtype=np.float32), max((width + height) / 80, 0.7)
    gradients = [ndimage.gaussian_filter(gray, sigma, order) for order in ((0, 1), (1, 0))]

    def compute_contrast(scale: float) -> np.ndarray:
        points = _fit_outlines(outlines, label, scale)
        tangents = np.roll(points, -1, axis=1) - np.roll(points, 1, axis=1)
        lengths, coordinates = (
            np.linalg.norm(tangents, axis=2),
            points.transpose(2, 0, 1)[::-1] - 0.5,
        )
        dx, dy = (
            ndimage.map_coordinates(x, coordinates, order=1, mode="nearest") for x in gradients
        )
        across = np.abs(dx * tangents[..., 1] - dy * tangents[..., 0]) / lengths
        return np.average(np.sqrt(across), axis=1, weights=lengths) ** 2

    distortions = np.log(np.divide(*np.ptp(outlines, axis=1).T) * height / width)
    distortions[0] = 0
    contrasts = np.max([compute_contrast(scale) for scale in _SCALES], axis=0)
    return np.log(contrasts + 1e-3) - (distortions / _DISTORTION_DEVIATION) ** 2 / 2

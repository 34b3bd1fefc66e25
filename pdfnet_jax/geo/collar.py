"""Detection of the collar: the fill around a rotated scene's footprint.

It is needed where no nodata tag marks the fill, or where lossy compression has blurred it. A
footprint is convex, with long straight edges, and the fill outside them is constant. A dark lake or
a white roof at the image border has a curved boundary, corners or texture, and so remains valid.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Shaped

from pdfnet_jax.geo.arrays import Mask
from pdfnet_jax.geo.raster import BandValues
from pdfnet_jax.geo.windows import Window

# JPEG artifacts.
_FILL_TOLERANCE = 3  # Error in a constant area, in uint8 values.
_RINGING_TOLERANCE = 10  # Error of most pixels next to an edge, in uint8 values.
_MAX_BLUR_WIDTH = 24  # Distance in pixels over which the blocks blur an edge.

# Edge lengths, as fractions of the image's shorter dimension.
_MIN_EDGE_LENGTH = 0.1
_MIN_SINGLE_EDGE_LENGTH = 0.5

_MIN_COLLAR_WIDTH = 4  # In pixels. A thinner margin is a frame line, which no model detects.
_MIN_CONSTANT_FRACTION = 0.6  # Of the pixels outside an edge.
_SEGMENT_COUNT = 8  # An edge is fitted to this many segments.
_MIN_SEGMENT_FRACTION = 0.6  # Of the segments, those that must be adjacent to data.

HalfPlane = tuple[float, float, float]
"""The coefficients (a, b, c) of a * row + b * column >= c."""

Point = Float[np.ndarray, " 2"]


@dataclass(frozen=True)
class Collar:
    """The area outside a scene's footprint, which is the intersection of `half_planes`."""

    half_planes: tuple[HalfPlane, ...]

    def compute_footprint_mask(self, window: Window) -> Mask:
        """Return True for the pixels of `window` that are inside the footprint."""
        rows, columns = np.ogrid[window]
        return np.all([a * rows >= c - b * columns for a, b, c in self.half_planes], axis=0)


def find_fill_candidates(corner_values: BandValues) -> list[float]:
    """Return the possible fill values, given the pixels at one corner of a raster.

    For uint8 these are black and white. For other dtypes, any constant value is a candidate.
    """
    if corner_values.dtype == np.uint8:
        distances = {0.0: corner_values.max(axis=0), 255.0: 255 - corner_values.min(axis=0)}
        return [fill for fill, error in distances.items() if error.min() <= _RINGING_TOLERANCE]
    first_value = corner_values.flat[0]
    return [float(first_value)] if (corner_values == first_value).all() else []


def find_collar(
    values: BandValues, valid: Mask, fill_values: set[float], *, stride: int
) -> Collar | None:
    """Detect a collar in a subsampled raster.

    Args:
        values: Every `stride`-th pixel along both axes.
        valid: False where `values` is already known to be nodata.
        fill_values: The candidate values of the collar.
        stride: The subsampling factor.

    Returns:
        The collar in full-resolution pixel coordinates, or None if there is none.
    """
    half_planes = [
        half_plane
        for fill_value in sorted(fill_values)
        for half_plane in _find_half_planes(values, valid, fill_value, stride)
    ]
    return Collar(tuple(half_planes)) if half_planes else None


def _find_half_planes(
    values: BandValues, valid: Mask, fill_value: float, stride: int
) -> list[HalfPlane]:
    is_uint8 = values.dtype == np.uint8
    with np.errstate(over="ignore", invalid="ignore"):
        difference = np.abs(values - np.float32(fill_value)).max(axis=0)
        contrast = np.where(valid, difference.clip(0, 1e30), 0)
    is_data = contrast > (_RINGING_TOLERANCE if is_uint8 else 0)
    touches_border = is_data[[0, -1]].any() or is_data[:, [0, -1]].any()
    # Neither an object on a constant background nor a constant area of a drawing is a footprint.
    if not (touches_border or is_data.mean() > 0.25) or _is_constant(values[:, is_data]):
        return []
    if is_uint8:  # The amplitude of the ringing grows with the contrast.
        is_data = contrast > max(_RINGING_TOLERANCE, 0.3 * np.percentile(contrast[is_data], 10))
    fitter = _EdgeFitter(contrast, is_data, valid, stride, _FILL_TOLERANCE if is_uint8 else 0)
    image_size, hull_edges = stride * min(valid.shape), _compute_hull_edges(is_data)

    def fit_edges(min_constant_fraction: float) -> list[tuple[float, HalfPlane]]:
        return [
            (length, half_plane)
            for start, end in hull_edges
            if (length := stride * math.dist(start, end)) >= _MIN_EDGE_LENGTH * image_size
            and (half_plane := fitter.fit_half_plane(start, end, min_constant_fraction))
        ]

    edges = fit_edges(_MIN_CONSTANT_FRACTION)
    if len(edges) >= 2:  # This confirms a collar, so accept its thin parts, which ringing may fill.
        edges = fit_edges(0.0)
    # A single short edge of a bright area may belong to a saturated roof.
    is_bright = fill_value > np.nanmedian(values[0][is_data])
    if is_bright and len(edges) == 1 and edges[0][0] < _MIN_SINGLE_EDGE_LENGTH * image_size:
        return []
    return [half_plane for _, half_plane in edges]


@dataclass(frozen=True)
class _EdgeFitter:
    """A line fitter for the footprint's edges in a subsampled raster.

    Attributes:
        contrast: Each pixel's absolute difference from the fill value.
        is_data: True where `contrast` exceeds the compression artifacts.
        valid: False at known nodata pixels.
        stride: The subsampling factor.
        fill_tolerance: The maximum median `contrast` of a collar.
    """

    contrast: Float[np.ndarray, "h w"]
    is_data: Mask
    valid: Mask
    stride: int
    fill_tolerance: int

    def fit_half_plane(
        self, start: Point, end: Point, min_constant_fraction: float
    ) -> HalfPlane | None:
        """Fit the footprint's boundary along one edge of the data's convex hull.

        Args:
            start: The edge's first vertex, as (row, column) in the subsampled raster.
            end: Its second vertex.
            min_constant_fraction: Fraction of the pixels outside the edge that must be equal.

        Returns:
            The half-plane in full-resolution pixels, or None if no collar borders this edge.
        """
        length = self.stride * math.dist(start, end)
        unit_row, unit_column = (self.stride * (end - start) / length).tolist()
        start_row, start_column = (self.stride * start).tolist()
        rows, columns = (self.stride * np.arange(n, dtype=np.float32) for n in self.valid.shape)
        rows, columns = rows[:, None] - start_row, columns[None] - start_column
        distance = unit_row * columns - unit_column * rows  # Signed: positive inside the hull.
        if distance.min() > -_MIN_COLLAR_WIDTH or not self.valid[distance < -0.5].any():
            return None  # There is no margin, or all of it is already nodata.
        margin = self.contrast[distance <= max(distance.min() / 2, -_MAX_BLUR_WIDTH)]
        median = np.median(margin)
        if median > self.fill_tolerance or np.mean(margin == median) < min_constant_fraction:
            return None

        strip_width = min(_MAX_BLUR_WIDTH + max(8, 2 * self.stride), length / 6)
        strip = np.nonzero((distance >= -0.5) & (distance < strip_width))
        position = unit_row * rows[strip[0], 0] + unit_column * columns[0, strip[1]]
        strip_distance, contrast, is_data = (
            distance[strip],
            self.contrast[strip],
            self.is_data[strip],
        )
        segment_indices = np.floor(_SEGMENT_COUNT * position / length)
        segments = [segment_indices == index for index in range(_SEGMENT_COUNT)]
        segments = [mask for mask in segments if mask.any() and is_data[mask].mean() > 0.5]
        if len(segments) < _MIN_SEGMENT_FRACTION * _SEGMENT_COUNT:
            return None

        # Ringing expands the hull, so fit a Theil-Sen line to where the scene itself begins.
        centers = np.array([position[mask].mean() for mask in segments], float)
        insets = np.array(
            [_estimate_blur_width(strip_distance[mask], contrast[mask]) for mask in segments]
        )
        i, j = np.triu_indices(len(segments), 1)
        slope = float(np.median((insets[i] - insets[j]) / (centers[i] - centers[j])))
        has_ringing = self.contrast[distance < -2].any()
        inset = float(np.median(insets - slope * centers)) + (2.5 if has_ringing else 1)
        a, b = -unit_column - slope * unit_row, unit_row - slope * unit_column
        return a, b, a * start_row + b * start_column + inset


def _is_constant(pixels: Shaped[np.ndarray, "c n"]) -> bool:
    return bool((pixels == pixels[:, :1]).all())


def _estimate_blur_width(
    distance: Float[np.ndarray, " n"], contrast: Float[np.ndarray, " n"]
) -> float:
    """Return the `distance` inside the hull at which `contrast` approaches its plateau."""
    bins = np.rint(distance)
    profile = {float(offset): np.median(contrast[bins == offset]) for offset in np.unique(bins)}
    plateau = np.median(list(profile.values())[len(profile) // 2 :])
    onset = next(offset for offset, median in profile.items() if median >= 0.6 * plateau)
    return min(onset, float(_MAX_BLUR_WIDTH)) if onset > min(profile) else 0.0


def _compute_hull_edges(is_data: Mask) -> list[tuple[Point, Point]]:
    """Return the convex hull's edges, counterclockwise, as pairs of (row, column) vertices."""
    from scipy.spatial import ConvexHull, QhullError  # Slow to import, and rarely needed.

    (rows,) = is_data.any(axis=1).nonzero()
    first_columns = is_data[rows].argmax(axis=1)
    last_columns = is_data.shape[1] - 1 - is_data[rows, ::-1].argmax(axis=1)
    columns = np.concatenate([first_columns, last_columns])
    points = np.column_stack([np.tile(rows, 2), columns]).astype(float)
    try:
        vertices = points[ConvexHull(points).vertices]
    except QhullError:  # The points are collinear.
        return []
    return list(zip(vertices, np.roll(vertices, -1, axis=0), strict=True))

"""Non-maximum suppression (NMS) of polygons."""

from typing import Literal

import numpy as np
import shapely

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.geometry import compute_lengths
from pdfnet_jax.geo.georeference import Geometries

SAME_OBJECT_IOS = 0.3
"""Above this intersection over the smaller area (IoS), two polygons show the same object."""


def non_max_suppression(
    detections: Detections, threshold: float, metric: Literal["iou", "ios"] = "iou"
) -> Detections:
    """Drop each detection that overlaps a kept one of higher score.

    Args:
        detections: The candidates.
        threshold: The overlap above which the lower score is suppressed.
        metric: Intersection over union, or intersection over the smaller area.

    Returns:
        The kept detections, by descending score.
    """
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    pairs, intersections = _compute_intersections(detections.polygons)
    areas = shapely.area(detections.polygons)[pairs]
    denominators = areas.sum(axis=0) - intersections if metric == "iou" else areas.min(axis=0)
    is_kept = np.ones(len(detections), bool)
    return detections[_suppress_pairs(pairs[:, intersections > threshold * denominators], is_kept)]


def remove_fragments(
    detections: Detections, *, min_group_coverage: float = 0.6, min_length_ratio: float = 1 / 24
) -> Detections:
    """Apply NMS in order of area, so that an object suppresses the detections of its parts.

    Args:
        detections: Candidates without duplicates.
        min_group_coverage: A detection is a group, and is dropped in favor of its members, if
            several smaller ones cover more than this fraction of it.
        min_length_ratio: A detection that is shorter than this fraction of its container is a
            separate object, as a ship on a lake is.
    """
    detections = detections[np.argsort(-shapely.area(detections.polygons), kind="stable")]
    pairs, intersections = _compute_intersections(detections.polygons)
    containers, parts = pairs
    areas, lengths = shapely.area(detections.polygons), compute_lengths(detections.polygons)
    is_contained = intersections > SAME_OBJECT_IOS * areas[parts]
    part_counts, covered_areas = (
        np.bincount(containers, weights * is_contained, len(detections))
        for weights in (1, intersections)
    )
    is_group = (part_counts > 1) & (covered_areas > min_group_coverage * areas)
    is_fragment = is_contained & (lengths[parts] > min_length_ratio * lengths[containers])
    return detections[_suppress_pairs(pairs[:, is_fragment], ~is_group)]


def _compute_intersections(polygons: Geometries) -> tuple[np.ndarray, np.ndarray]:
    """Return the (lower, higher) index pairs whose boxes overlap, and their intersection areas."""
    pairs = shapely.STRtree(polygons).query(polygons)
    pairs = pairs[:, pairs[0] < pairs[1]]
    # One at a time, because all intersections together can exceed the polygons' own memory.
    areas = (first.intersection(second).area for first, second in polygons[pairs.T])
    return pairs, np.fromiter(areas, float)


def _suppress_pairs(pairs: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return the keep mask of greedy NMS, in which a kept index suppresses its higher partners."""
    is_kept = is_candidate.copy()
    for lower, higher in pairs[:, np.argsort(pairs[0], kind="stable")].T.tolist():
        is_kept[higher] &= not is_kept[lower]
    return is_kept

"""Axis-aligned boxes as (left, top, right, bottom): IoU and one-to-one matching."""

import numpy as np
import shapely
from jaxtyping import Float, Int, Real

Boxes = Real[np.ndarray, "_boxes 4"]

IOU_TOLERANCE = 1e-9  # Rounding must not reject a pair whose IoU is exactly the threshold.


def compute_pairwise_iou(
    boxes: Boxes, other_boxes: Boxes
) -> tuple[Int[np.ndarray, "2 n"], Float[np.ndarray, " n"]]:
    """Return the index pairs of the boxes that intersect, and each pair's IoU."""
    pairs = shapely.STRtree(shapely.box(*other_boxes.T)).query(shapely.box(*boxes.T))
    first, second = boxes[pairs[0]], other_boxes[pairs[1]]
    intersections = _compute_areas(
        np.hstack([np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:]])
    )
    unions = _compute_areas(first) + _compute_areas(second) - intersections
    return pairs, intersections / np.maximum(unions, 1e-300)


def match_boxes(boxes: Boxes, label_boxes: Boxes, iou_threshold: float) -> Int[np.ndarray, " n"]:
    """Match greedily, in the order of `boxes`, each to the unmatched label of highest IoU.

    Returns:
        For each box, the index of its label, or -1 if no label reaches `iou_threshold`.
    """
    pairs, iou = compute_pairwise_iou(boxes, label_boxes)
    order = np.lexsort((-iou, pairs[0]))
    return match_pairs(pairs[:, order[iou[order] >= iou_threshold - IOU_TOLERANCE]], len(boxes))


def match_pairs(pairs: Int[np.ndarray, "2 _pairs"], box_count: int) -> Int[np.ndarray, " n"]:
    """Accept each (box, label) index pair in order, unless either is already matched.

    Returns:
        For each box, the index of its label, or -1.
    """
    matches, matched_labels = np.full(box_count, -1), set()
    for box_index, label_index in pairs.T.tolist():
        if matches[box_index] < 0 and label_index not in matched_labels:
            matches[box_index] = label_index
            matched_labels.add(label_index)
    return matches


def _compute_areas(boxes: Boxes) -> Float[np.ndarray, " n"]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1, dtype=float)

"""Replaces a box by the outline that a saliency model draws inside it."""

from collections.abc import Callable

import numpy as np
import shapely
from scipy import ndimage

from pdfnet_jax.detection.geometry import compute_lengths
from pdfnet_jax.few_shot.tiles import to_box
from pdfnet_jax.geo.arrays import RGB, SaliencyMap
from pdfnet_jax.geo.georeference import Geometries
from pdfnet_jax.geo.polygons import polygonize_labels, rasterize_mask
from pdfnet_jax.geo.windows import Window, center_window

PredictSaliency = Callable[[RGB], SaliencyMap]

_WINDOW_TO_OBJECT_RATIO = 4
_SLACK = 0.12  # By this fraction of its length, a box may cut its object.
_MIN_FIT = 0.7


def draw_outlines(
    predict: PredictSaliency, pixels: RGB, boxes: Geometries, max_calls: int
) -> tuple[Geometries, np.ndarray]:
    """Return each box's outline or else the box, and a mask of those that have an outline.

    Args:
        predict: The saliency model.
        pixels: The image.
        boxes: Polygons in its pixels, by descending priority.
        max_calls: The budget of model calls. One call serves all boxes in its window.
    """
    polygons, lengths = boxes.copy(), compute_lengths(boxes)
    has_outline, is_pending = np.zeros(len(boxes), bool), np.ones(len(boxes), bool)
    for _ in range(max_calls):
        if not is_pending.any():
            break
        first = is_pending.argmax()
        size = max(_WINDOW_TO_OBJECT_RATIO * lengths[first], 16)
        window = center_window(boxes[first].bounds, size, (pixels.shape[0], pixels.shape[1]))
        is_served = is_pending & shapely.contains(to_box(window), boxes)
        is_served[first] = True
        saliency = predict(pixels[window])
        for index in np.flatnonzero(is_served):
            if outline := _find_outline(saliency, window, boxes[index], lengths[index]):
                polygons[index], has_outline[index] = outline, True
        is_pending &= ~is_served
    return polygons, has_outline


def _find_outline(
    saliency: SaliencyMap, window: Window, box: shapely.Geometry, length: float
) -> shapely.Polygon | None:
    """Return the largest salient component in `box`, if it fills the box and ends there."""
    limit = box.buffer(_SLACK * length, join_style="mitre")
    labels, _ = ndimage.label((saliency > 0.5) & rasterize_mask(np.array([limit]), window))
    components = [polygon for polygon, _ in polygonize_labels(labels, window)]
    if not components:
        return None
    outline = max(components, key=shapely.area)
    iou = (outline.envelope & box.envelope).area / (outline.envelope | box.envelope).area
    cut_fraction = (outline.exterior & limit.boundary.buffer(1)).length / outline.exterior.length
    return outline if iou * (1 - cut_fraction) > _MIN_FIT else None

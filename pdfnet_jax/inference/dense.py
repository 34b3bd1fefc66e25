"""Runs a few-shot model over a scene, one window at a time.

A window's result is an array with one row per polygon vertex, so that it travels from a Dask worker
as a map does: (detection index, class index, score, x, y), relative to the window's corner.
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import shapely
from jaxtyping import Float32

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.geometry import compute_lengths
from pdfnet_jax.detection.nms import non_max_suppression
from pdfnet_jax.few_shot import tiles
from pdfnet_jax.few_shot.model import (
    DUPLICATE_IOS,
    SCORE_THRESHOLD,
    ClassDetector,
    FewShotModel,
    Pyramid,
    encode_pyramid,
)
from pdfnet_jax.few_shot.outlines import draw_outlines
from pdfnet_jax.geo.arrays import RGB, Mask, SaliencyMap, is_uniform
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.geo.windows import Window, get_window_shape
from pdfnet_jax.inference.planning import DensePlan, plan_tiling
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.inference.sliding_window import PredictWindows
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE

VertexTable = Float32[np.ndarray, "_vertices 5"]

_CORE_TOKENS, _MARGIN_TOKENS = 98, 4  # With its margins, a window is 4 x 4 of the encoder's tiles.
_MAX_ZOOM = 4.0
_OUTLINE_CALLS_PER_MEGAPIXEL, _MIN_OUTLINE_CALLS = 4, 6


def plan_dense_detection(
    model: FewShotModel, scene: Scene, window: int | str | None, sizes: SizeRange | None
) -> DensePlan:
    """Scale the model's detectors to `scene`, and choose the windows.

    Args:
        model: The adapted model.
        scene: The scene.
        window: The user's window size, in pixels or as in "500m".
        sizes: The user's object lengths. They replace each class's range, and rescale a class
            whose range does not contain their geometric mean.
    """
    georeference = scene.earth_georeference
    gsd = georeference.compute_gsd(scene.shape) if georeference else 0.0
    detectors = [detector.to_gsd(gsd) for detector in model.detectors]
    if sizes:
        detectors = [_set_sizes(detector, sizes.to_pixels(scene)) for detector in detectors]
    detectors = [replace(detector, zoom=min(detector.zoom, _MAX_ZOOM)) for detector in detectors]
    min_lengths, max_lengths, _ = zip(*(detector.sizes for detector in detectors), strict=True)
    plan = plan_tiling(scene, window, SizeRange(min(min_lengths), max(max_lengths)))
    token_sizes = [PATCH_SIZE / detector.zoom for detector in detectors]
    return DensePlan(
        (int(_CORE_TOKENS * min(token_sizes)),) if window is None else plan.window_sizes,
        plan.sizes,
        detectors=tuple(detectors),
        margin=int(_MARGIN_TOKENS * max(token_sizes)),
    )


def detect_objects(
    predict: PredictWindows, scene: Scene, plan: DensePlan, threshold: float | None = None
) -> Detections:
    """Return the detections in `scene` whose scores exceed `threshold`, by default 0.5.

    Args:
        predict: `detect_in_windows`, in this process or on a cluster.
        scene: The scene.
        plan: Its plan.
        threshold: The score threshold.
    """
    cores = tiles.split_into_cores(scene.shape, plan.window_sizes[0])
    windows = [tiles.expand_window(core, plan.margin, scene.shape) for core in cores]
    names = np.array([detector.name for detector in plan.detectors], object)
    batches = []
    for core, window, table in zip(cores, windows, predict(windows), strict=True):
        detections = _from_vertex_table(table, window, names)
        # Adjacent windows disagree slightly on a center, so both keep it, and NMS selects one.
        area = tiles.to_box(tiles.expand_window(core, plan.margin // 4, scene.shape))
        is_kept = tiles.is_in_core(area, tiles.compute_centers(detections.polygons))
        is_kept &= detections.scores > (SCORE_THRESHOLD if threshold is None else threshold)
        batches.append(detections[is_kept])
    detections = non_max_suppression(Detections.concatenate(batches), DUPLICATE_IOS, "ios")
    return detections if any(names) else replace(detections, class_names=None)


def detect_in_windows(
    predictor: Predictor, scene: Scene, plan: DensePlan, windows: Iterable[Window]
) -> Iterator[VertexTable]:
    """Yield the detections of each window. `predictor` draws their outlines."""
    # The second thread decodes one window while the first is in the encoder.
    return map_in_threads(
        partial(_detect_in_window, predictor, scene, plan), windows, thread_count=2
    )


def predict_saliency(predictor: Predictor, pixels: RGB) -> SaliencyMap:
    """Return the map of one window of a larger image."""
    return predictor([pixels], is_window=True)[0]


def _set_sizes(detector: ClassDetector, sizes: SizeRange) -> ClassDetector:
    length, own_length = (statistics.geometric_mean(x[:2]) for x in (sizes, detector.sizes))
    factor = 1.0 if detector.sizes.contains(length) else length / own_length
    return replace(detector.scale_objects(factor), sizes=sizes)


def _detect_in_window(
    predictor: Predictor, scene: Scene, plan: DensePlan, window: Window
) -> VertexTable:
    @cache  # Classes of similar size share a zoom.
    def encode_window(zoom: float) -> tuple[RGB, Mask, Pyramid]:
        scale = tiles.get_read_scale(zoom)
        pixels, valid = tiles.read_resized(scene, window, scale)
        is_empty = not valid.any() or is_uniform(pixels, valid)
        return pixels, valid, [] if is_empty else encode_pyramid(pixels, zoom, scale)

    shape = get_window_shape(window)
    max_calls = max(
        round(_OUTLINE_CALLS_PER_MEGAPIXEL * math.prod(shape) / 1e6), _MIN_OUTLINE_CALLS
    )
    tables, detection_count = [], 0
    for class_index, detector in enumerate(plan.detectors):
        pixels, valid, pyramid = encode_window(detector.zoom)
        detections = _clip_to_valid(detector.detect_boxes(pyramid), valid)
        polygons, factors = detections.polygons, np.divide(shape, valid.shape)[None, ::-1]
        if detector.has_outlines:
            is_accepted = detections.scores > SCORE_THRESHOLD
            polygons[is_accepted], _ = draw_outlines(
                partial(predict_saliency, predictor), pixels, polygons[is_accepted], max_calls
            )
        lengths = compute_lengths(polygons) * factors.mean()
        is_in_range = (detector.sizes.min_length <= lengths) & (
            lengths <= detector.sizes.max_length
        )
        rings = shapely.get_exterior_ring(polygons[is_in_range])
        points, indices = shapely.get_coordinates(rings, return_index=True)
        columns = indices + detection_count, 0 * indices + class_index
        scores = detections.scores[is_in_range][indices]
        tables.append(np.column_stack([*columns, scores, points * factors]))
        detection_count += len(rings)
    return np.concatenate(tables).astype(np.float32)


def _clip_to_valid(detections: Detections, valid: Mask) -> Detections:
    """Keep the detections that are centered on a valid pixel, clipped to the image."""
    bounds = shapely.box(0, 0, *valid.shape[::-1])
    detections = detections[tiles.is_in_core(bounds, tiles.compute_centers(detections.polygons))]
    columns, rows = tiles.compute_centers(detections.polygons).astype(int).T
    detections = detections[valid[rows, columns]]
    return replace(detections, polygons=shapely.intersection(detections.polygons, bounds))


def _from_vertex_table(table: VertexTable, window: Window, class_names: np.ndarray) -> Detections:
    if not len(table):
        return Detections(class_names=class_names[:0])
    indices, class_indices = table[:, :2].astype(int).T
    points = table[:, 3:] + np.array([[window[1].start, window[0].start]], float)
    is_first = np.diff(indices, prepend=-1) > 0
    polygons = shapely.polygons(shapely.linearrings(points, indices=indices))
    return Detections(
        polygons, table[is_first, 2].astype(float), class_names[class_indices[is_first]]
    )

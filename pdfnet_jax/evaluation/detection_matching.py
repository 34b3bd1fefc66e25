"""Matching of detections to labels, with classes, points, and labels that are optional."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from pdfnet_jax.detection.boxes import IOU_TOLERANCE, compute_pairwise_iou, match_pairs
from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.evaluation.detection_mosaics import Mosaic, SceneObjects
from pdfnet_jax.io.label_geometry import Labels
from pdfnet_jax.metrics.detection import DetectionMetrics, Matches, compute_detection_metrics


class MatchedScene(NamedTuple):
    """The objects of a scene that count, and their matches.

    Attributes:
        objects: The detections and labels.
        matches: Their assignment.
        class_names: The class that each detection counts for: that of its label, or else its own.
    """

    objects: SceneObjects
    matches: Matches
    class_names: np.ndarray


def match_mosaic(mosaic: Mosaic, iou_threshold: float) -> list[MatchedScene]:
    """Match greedily by descending score, and within each class if both sides have classes.

    A point matches a detection whose center is in its square. A difficult label or a crowd is no
    false negative, and a detection on one is no false positive.
    """
    detections = Detections.concatenate(scene.detections for scene in mosaic)
    labels = Labels.concatenate(scene.labels for scene in mosaic)
    pairs, iou = _find_candidates(detections, labels, iou_threshold)
    is_optional = labels.is_difficult | labels.is_crowd
    is_required = ~is_optional[pairs[1]]
    ranks = np.argsort(np.argsort(-detections.scores, kind="stable"))
    pair_order = np.lexsort((-iou[is_required], ranks[pairs[0, is_required]]))
    label_indices = match_pairs(pairs[:, is_required][:, pair_order], len(detections))
    is_true_positive = label_indices >= 0
    is_counted = is_true_positive | ~np.isin(np.arange(len(detections)), pairs[0, ~is_required])
    is_label_matched = np.isin(np.arange(len(labels)), label_indices)
    class_names = np.full(len(detections), "", object)
    if detections.class_names is not None:
        class_names[:] = detections.class_names
    class_names[is_true_positive] = labels.class_names[label_indices[is_true_positive]]

    scene_rows = _split_rows(is_counted, [len(scene.detections) for scene in mosaic])
    scene_label_rows = _split_rows(~is_optional, [len(scene.labels) for scene in mosaic])
    return [
        MatchedScene(
            scene._replace(detections=detections[rows], labels=labels[label_rows]),
            Matches(detections.scores[rows], is_true_positive[rows], is_label_matched[label_rows]),
            class_names[rows],
        )
        for scene, rows, label_rows in zip(mosaic, scene_rows, scene_label_rows, strict=True)
    ]


def compute_class_metrics(scenes: Sequence[MatchedScene]) -> dict[str, DetectionMetrics]:
    """Return the metrics by class, or {} if the labels have no classes or all is of one class.

    If the detections have no classes, a false positive is of no class, so only recall is defined.
    """
    names = {name for scene in scenes for name in scene.objects.labels.class_names} - {""}
    if names:
        names |= {name for scene in scenes for name in scene.class_names} - {""}
    return {
        name: compute_detection_metrics([_select_class(scene, name) for scene in scenes])
        for name in sorted(names if len(names) > 1 else ())
    }


def _select_class(scene: MatchedScene, class_name: str) -> Matches:
    scores, is_true_positive, is_label_matched = scene.matches
    rows, label_rows = (
        scene.class_names == class_name,
        scene.objects.labels.class_names == class_name,
    )
    return Matches(scores[rows], is_true_positive[rows], is_label_matched[label_rows])


def _find_candidates(
    detections: Detections, labels: Labels, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (detection, label) index pairs that may match, and their box IoU."""
    boxes = shapely.bounds(detections.polygons)
    pairs, iou = compute_pairwise_iou(boxes, shapely.bounds(labels.polygons))
    paired_boxes, paired_labels = shapely.box(*boxes[pairs[0]].T), labels[pairs[1]]
    is_candidate = np.where(
        paired_labels.is_point | paired_labels.is_crowd,
        shapely.intersects(paired_labels.polygons, shapely.centroid(paired_boxes)),
        iou >= iou_threshold - IOU_TOLERANCE,
    )
    if detections.class_names is not None:
        is_candidate &= detections.class_names[pairs[0]] == paired_labels.class_names
    return pairs[:, is_candidate], iou[is_candidate]


def _split_rows(is_selected: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    """Return the selected indices within each of the consecutive runs of `counts` rows."""
    runs = np.split(np.arange(len(is_selected)), np.cumsum(counts)[:-1])
    return [rows[is_selected[rows]] for rows in runs]

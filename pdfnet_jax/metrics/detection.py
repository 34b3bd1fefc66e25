"""Object detection metrics: recall, precision, F1 and average precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from pdfnet_jax.metrics.bootstrap import Interval, compute_intervals, draw_resamples

MIN_BOOTSTRAP_SCENES = 8
"""With fewer scenes there are too few distinct resamples, so objects are resampled instead."""


class Matches(NamedTuple):
    """The one-to-one assignment of a scene's detections to its ground-truth labels."""

    scores: Float[np.ndarray, " detections"]
    is_true_positive: Bool[np.ndarray, " detections"]
    is_label_matched: Bool[np.ndarray, " labels"]


@dataclass(frozen=True)
class DetectionMetrics:
    """Recall, precision, F1 and average precision, with 95% intervals and the match counts."""

    values: dict[str, float]
    intervals: dict[str, Interval]
    scene_count: int
    true_positive_count: int
    false_negative_count: int
    false_positive_count: int
    is_resampled_by_scene: bool

    @property
    def label_count(self) -> int:
        """The number of ground-truth objects."""
        return self.true_positive_count + self.false_negative_count


def compute_detection_metrics(scenes: Sequence[Matches]) -> DetectionMetrics:
    """Pool the matches of all scenes. Together they must have a label or a detection."""
    scene_scores, scene_is_object = zip(*map(_append_false_negatives, scenes), strict=True)
    scores, is_object = np.concatenate(scene_scores), np.concatenate(scene_is_object)
    is_resampled_by_scene = len(scenes) >= MIN_BOOTSTRAP_SCENES
    unit_sizes = list(map(len, scene_scores)) if is_resampled_by_scene else [1] * len(scores)
    unit_indices = np.repeat(np.arange(len(unit_sizes)), unit_sizes)
    order = np.argsort(-scores, kind="stable")
    scores, is_object, unit_indices = scores[order], is_object[order], unit_indices[order]

    values = _compute_weighted_metrics(scores, is_object, np.ones(len(scores), int))
    samples = [
        _compute_weighted_metrics(scores, is_object, multiplicities[unit_indices])
        for multiplicities in draw_resamples(len(unit_sizes))
    ]
    is_detection = scores > -np.inf
    return DetectionMetrics(
        values,
        compute_intervals({name: [sample[name] for sample in samples] for name in values}),
        scene_count=len(scenes),
        true_positive_count=int((is_object & is_detection).sum()),
        false_negative_count=int((~is_detection).sum()),
        false_positive_count=int((~is_object).sum()),
        is_resampled_by_scene=is_resampled_by_scene,
    )


def _append_false_negatives(matches: Matches) -> tuple[np.ndarray, np.ndarray]:
    """Return (scores, is_object). A false negative scores -inf, which is below every threshold."""
    count = np.count_nonzero(~matches.is_label_matched)
    return (
        np.append(matches.scores, np.full(count, -np.inf)),
        np.append(matches.is_true_positive, np.ones(count, bool)),
    )


def _compute_weighted_metrics(
    scores: np.ndarray, is_object: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Compute the metrics of rows sorted by descending score. AP is that of PASCAL VOC 2010."""
    detection_count = np.count_nonzero(scores > -np.inf)
    label_count = max(weights @ is_object, 1)
    # No threshold separates tied scores, so they are one point of the precision-recall curve.
    point_indices = np.flatnonzero(np.diff(scores[:detection_count], append=-np.inf))
    true_positives = np.append(0, np.cumsum(weights * is_object)[point_indices])
    positives = np.append(0, np.cumsum(weights)[point_indices])
    precisions = true_positives / np.maximum(positives, 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return {
        "recall": float(true_positives[-1] / label_count),
        "precision": float(precisions[-1]),
        "f1": float(2 * true_positives[-1] / (label_count + positives[-1])),
        "average_precision": float(np.diff(true_positives) @ envelope[1:] / label_count),
    }

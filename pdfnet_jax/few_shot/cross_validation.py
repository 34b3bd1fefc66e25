"""Scores held-out detections against partial labels, and selects the score threshold."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float
from scipy.special import expit, logit

from pdfnet_jax.detection.boxes import match_boxes
from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.few_shot.tiles import Tile, compute_centers, is_in_core

Scores = Float[np.ndarray, " _count"]

_IOU_THRESHOLD = 0.5
_Z_95 = 1.96
_THRESHOLDS = np.linspace(0.05, 0.8, 76)
_SCORE_SMOOTHING = 0.3  # Logits. Ten labels would otherwise give a jagged recall curve.
_MEDIAN_SCORE_FRACTION = 0.72
_PRIOR_MEDIAN_SCORE, _PRIOR_LABEL_COUNT = 0.5, 20


class CrossValidationResult(NamedTuple):
    """The counts of a detector on annotations that it was not trained on.

    Attributes:
        label_count: The held-out labels.
        true_positive_count: Those that it detects, at a box IoU of 0.5.
        false_positive_count: Its detections on hard negatives, or unmatched in a complete area.
        unlabeled_count: Its other detections, which may be unlabeled instances.
    """

    label_count: int
    true_positive_count: int
    false_positive_count: int
    unlabeled_count: int

    @property
    def recall(self) -> float:
        """The fraction of the labels that it detects."""
        return self.true_positive_count / max(self.label_count, 1)

    @property
    def recall_interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of the recall. A bootstrap would give no width at 10 of 10."""
        count, recall = self.label_count, self.recall
        center = count * recall + _Z_95**2 / 2
        radius = _Z_95 * (count * recall * (1 - recall) + _Z_95**2 / 4) ** 0.5
        return (center - radius) / (count + _Z_95**2), (center + radius) / (count + _Z_95**2)

    @property
    def f1(self) -> float:
        """The F1 score, without the detections that may be unlabeled instances."""
        detection_count = self.true_positive_count + self.false_positive_count
        return 2 * self.true_positive_count / max(detection_count + self.label_count, 1)

    @property
    def is_usable(self) -> bool:
        """Whether it detects at least half of the labels."""
        return self.recall >= 0.5


class Outcomes(NamedTuple):
    """The scores of detections, by what they hit. A label that none matches has the score 0."""

    labels: Scores
    false_positives: Scores
    unlabeled: Scores

    @classmethod
    def concatenate(cls, batches: Iterable["Outcomes"]) -> "Outcomes":
        """Pool the scores of `batches`."""
        empty = cls(*np.zeros((3, 0)))
        return cls(*map(np.concatenate, zip(empty, *batches, strict=True)))

    def count_above(self, threshold: float) -> CrossValidationResult:
        """Count the scores above `threshold`."""
        return CrossValidationResult(len(self.labels), *(int((x > threshold).sum()) for x in self))


class Fold(NamedTuple):
    """Holds out every `fold_count`-th annotation, and the background of as many tiles."""

    fold_index: int = 0
    fold_count: int = 1

    def is_held_out(self, indices: np.ndarray | int) -> np.ndarray | np.bool:
        """Return which of the annotation or tile `indices` the fold holds out."""
        return np.asarray(indices) % self.fold_count == self.fold_index


def match_tile(detections: Detections, tile: Tile, tile_index: int, fold: Fold) -> Outcomes:
    """Return the outcomes on the held-out parts of a tile's core.

    Args:
        detections: In the tile's pixels, by descending score.
        tile: The tile.
        tile_index: Its index among the tiles.
        fold: What the detector was not trained on.
    """
    bounds, centers = shapely.bounds(detections.polygons), compute_centers(detections.polygons)
    matches = match_boxes(bounds, shapely.bounds(tile.labels), _IOU_THRESHOLD)
    label_scores = np.zeros(len(tile.labels))
    label_scores[matches[matches >= 0]] = detections.scores[matches >= 0]
    is_owned = is_in_core(tile.core, compute_centers(tile.labels))

    is_unmatched = (matches < 0) & is_in_core(tile.core, centers)
    is_on_negative, is_on_held_out_negative, is_complete = (
        shapely.contains_xy(area, *centers.T) & is_unmatched
        for area in (
            shapely.union_all(tile.negatives),
            shapely.union_all(tile.negatives[fold.is_held_out(tile.negative_indices)]),
            tile.complete_area,
        )
    )
    is_on_background = is_unmatched & ~is_on_negative & fold.is_held_out(tile_index)
    return Outcomes(
        label_scores[is_owned & fold.is_held_out(tile.label_indices)],
        detections.scores[is_on_held_out_negative | (is_on_background & is_complete)],
        detections.scores[is_on_background & ~is_complete],
    )


def select_threshold(outcomes: Outcomes) -> float:
    """Return the score threshold, from the held-out labels and any known false positives.

    The default is a fraction of the labels' median score. The threshold of the best F1 on the
    training scenes is too low for other scenes, whose look-alikes are new to the model. So it only
    raises the default, unless the labels are complete; then its weight grows with their number.
    """
    scores = outcomes.labels[outcomes.labels > 0]
    default = _MEDIAN_SCORE_FRACTION * np.median(np.append(scores, _PRIOR_MEDIAN_SCORE))
    true_positives, false_positives = (
        expit((logit(x.clip(1e-6))[None] - logit(_THRESHOLDS)[:, None]) / _SCORE_SMOOTHING).sum(1)
        for x in (scores, outcomes.false_positives)
    )
    f1 = 2 * true_positives / (true_positives + false_positives + len(outcomes.labels))
    best = _THRESHOLDS[f1.argmax()]
    if len(outcomes.unlabeled) or best > default:
        return float(max(best, default))
    return float(np.average([best, default], weights=[len(scores), _PRIOR_LABEL_COUNT]))

import numpy as np
import pytest
import shapely
from scipy.stats import binomtest

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.few_shot.cross_validation import (
    CrossValidationResult,
    Fold,
    Outcomes,
    match_tile,
    select_threshold,
)
from pdfnet_jax.few_shot.tiles import Tile


@pytest.mark.parametrize("count", [0, 3, 10])
def test_recall_interval_matches_scipy(count):
    expected = binomtest(count, 10).proportion_ci(method="wilson")
    assert CrossValidationResult(10, count, 0, 0).recall_interval == pytest.approx(
        expected, abs=1e-4
    )


def test_result_is_usable_from_half_recall():
    assert [CrossValidationResult(10, n, 0, 0).is_usable for n in (4, 5)] == [False, True]


@pytest.mark.parametrize(
    ("fold_index", "expected"), [(0, [[0.9], [0.7, 0.6], [0.5]]), (1, [[0.8], [], []])]
)
def test_match_tile_scores_only_held_out_parts(fold_index, expected):
    boxes = np.array([shapely.box(x, 0, x + 10, 10) for x in range(0, 100, 20)])
    image = np.zeros((10, 100, 3), np.uint8), np.ones((10, 100), bool), shapely.box(0, 0, 100, 10)
    tile = Tile(*image, boxes[:2], np.array([0, 1]), boxes[2:3], np.array([2]), boxes[3])
    detections = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.5]))
    assert [x.tolist() for x in match_tile(detections, tile, 0, Fold(fold_index, 2))] == expected


@pytest.mark.parametrize(("label_score", "false_score"), [(0.3, 0.05), (0.9, 0.4)])
def test_select_threshold_separates_labels_from_false_positives(label_score, false_score):
    outcomes = Outcomes(np.full(40, label_score), np.full(100, false_score), np.zeros(0))
    assert false_score < select_threshold(outcomes) < label_score

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from pdfnet_jax.metrics.detection import Matches, compute_detection_metrics


@pytest.fixture(scope="module", params=[1, 10])
def scenes(request):
    rng, scenes = np.random.default_rng(0), []
    for _ in range(request.param):
        scores = rng.random(40).round(1)  # Rounding creates ties.
        is_true_positive = rng.random(40) < scores
        scenes.append(Matches(scores, is_true_positive, np.arange(is_true_positive.sum() + 5) >= 5))
    return scenes


@pytest.fixture(scope="module")
def metrics(scenes):
    return compute_detection_metrics(scenes)


def test_detection_metrics_match_scikit_learn(scenes, metrics):
    scores, is_true_positive, is_label_matched = map(np.concatenate, zip(*scenes, strict=True))
    precision, recall, _ = precision_recall_curve(is_true_positive, scores)
    recall *= is_label_matched.mean()
    expected = {
        "recall": recall[0],
        "precision": precision[0],
        "f1": 2 / (1 / recall[0] + 1 / precision[0]),
        "average_precision": -np.diff(recall) @ np.maximum.accumulate(precision)[:-1],
    }
    assert metrics.values == pytest.approx(expected)


def test_precision_interval_matches_normal_approximation(scenes, metrics):
    is_true_positive = np.concatenate([matches.is_true_positive for matches in scenes])
    expected_width = 2 * 1.96 * is_true_positive.std() / len(is_true_positive) ** 0.5
    low, high = metrics.intervals["precision"]
    assert high - low == pytest.approx(expected_width, rel=0.4)

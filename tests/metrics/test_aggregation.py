import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pdfnet_jax.evaluation.directories import resize_map
from pdfnet_jax.metrics.aggregation import score_map, summarize_scores
from tests.helpers import REFERENCES


def load_reference_cases():
    cases = {}
    with np.load(REFERENCES / "metrics.npz") as file:
        for key, value in file.items():
            case, name = key.split(".")
            cases.setdefault(case, {})[name] = value
    return cases


REFERENCE_CASES = load_reference_cases()
MAP_AND_MASK = st.tuples(st.integers(1, 6), st.integers(1, 6)).flatmap(
    lambda shape: st.tuples(arrays(np.uint8, shape), arrays(bool, shape))
)


@pytest.mark.parametrize("case", REFERENCE_CASES)
def test_score_map_matches_pysodmetrics(case):
    expected = dict(REFERENCE_CASES[case])
    saliency, mask = expected.pop("levels"), expected.pop("mask")
    if case in ("large", "inverted", "full"):  # MATLAB's adaptive threshold is not capped.
        del expected["adaptive_e"]
    scores = score_map(resize_map(saliency, mask.shape), mask)._asdict()
    for name, value in expected.items():
        if saliency.shape == mask.shape:
            np.testing.assert_allclose(scores[name], value, atol=1e-6, err_msg=name)
        else:  # OpenCV resizes in fixed point, which changes some uint8 values by 1.
            assert np.mean(scores[name]) == pytest.approx(value.mean(), abs=3e-3), name


def test_score_map_accepts_zero_map_for_empty_mask():
    scores = score_map(np.zeros((50, 50), np.uint8), np.zeros((50, 50), bool))
    assert (scores.s_measure, scores.mae, scores.adaptive_f) == (1, 0, 0)
    assert scores.adaptive_e == pytest.approx(1, abs=1e-3)


@given(MAP_AND_MASK)
def test_score_map_is_bounded(map_and_mask):
    scores = score_map(*map_and_mask)
    assert all(np.isfinite(score).all() for score in scores)
    assert all(0 <= x <= 1 + 1e-9 for x in (scores.s_measure, scores.mae, scores.weighted_f))


@given(MAP_AND_MASK)
def test_s_measure_is_invariant_to_transposition(map_and_mask):
    saliency, mask = map_and_mask
    expected = score_map(saliency, mask).s_measure
    assert score_map(saliency.T, mask.T).s_measure == pytest.approx(expected)


def test_summarize_scores_matches_manual_computation():
    indices = np.arange(16).reshape(4, 4)
    scores = [score_map((indices < count) * np.uint8(255), indices < 4) for count in (2, 8)]
    metrics = summarize_scores(scores)
    for name in ("precision", "recall", "dataset_f"):
        assert metrics[name] == pytest.approx(0.75), name
    assert (metrics["iou"], metrics["adaptive_iou"], metrics["adaptive_f1"]) == (0.5, 0.5, 0.75)
    assert metrics["max_f"] == pytest.approx((0.65 / 0.8 + 0.65 / 1.15) / 2)


def test_summarize_scores_counts_empty_masks_in_max_f_but_not_dataset_f():
    masks = np.eye(8, dtype=bool), np.zeros((8, 8), bool)
    metrics = summarize_scores([score_map(mask * np.uint8(255), mask) for mask in masks])
    assert (metrics["max_f"], metrics["dataset_f"], metrics["empty_masks"]) == (0.5, 1, 1)

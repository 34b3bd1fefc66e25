import numpy as np
import pytest
from scipy import stats

from pdfnet_jax.metrics.aggregation import score_map
from pdfnet_jax.metrics.bootstrap import draw_resamples
from pdfnet_jax.metrics.comparison import compare_methods
from pdfnet_jax.metrics.seed_intervals import SeedSamples, add_seed_variance

IMAGE_COUNT = 100
TRIAL_COUNT = 500


@pytest.fixture(scope="module")
def weights():
    return np.stack(list(draw_resamples(IMAGE_COUNT)), axis=1) / IMAGE_COUNT


def simulate_coverage(weights, seed_count, seed_sigma, trial_count=TRIAL_COUNT):
    """Return how often the interval of the difference of two equally good methods contains 0."""
    rng = np.random.default_rng(seed_count)
    covered_count = 0
    for _ in range(trial_count):
        # Each method has effects of the seed, of the image, and of their interaction.
        scores = (
            rng.normal(0, seed_sigma, (2, seed_count, 1))
            + rng.normal(0, 0.05, (2, 1, IMAGE_COUNT))
            + rng.normal(0, 0.03, (2, seed_count, IMAGE_COUNT))
        )
        differences = (scores[0] - scores[1]).mean(axis=0)
        interval = tuple(np.percentile(differences @ weights, (2.5, 97.5)))
        methods = [SeedSamples(runs.mean(axis=1), runs @ weights) for runs in scores]
        low, high = add_seed_variance(interval, float(differences.mean()), methods)
        covered_count += low <= 0 <= high
    return covered_count / trial_count


@pytest.mark.parametrize("seed_sigma", [0.005, 0.03])
@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_add_seed_variance_has_about_nominal_coverage(weights, seed_count, seed_sigma):
    assert 0.92 < simulate_coverage(weights, seed_count, seed_sigma) < 0.995


def build_runs(maes):
    """Return one run per MAE, in which all images have the same scores."""
    scores = score_map(np.eye(4, dtype=np.uint8), np.eye(4, dtype=bool))
    return [[scores._replace(mae=mae)] * 3 for mae in maes]


def test_compare_methods_matches_welch_without_image_variance():
    first, second = [0.50, 0.52, 0.55], [0.41, 0.47, 0.52, 0.45, 0.46]
    results = compare_methods({"first": build_runs(first), "second": build_runs(second)})
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    assert results["second"].difference.intervals["mae"] == pytest.approx(tuple(expected))


def test_compare_methods_matches_student_interval_for_one_method():
    maes = [0.50, 0.52, 0.55]
    actual = compare_methods({"a": build_runs(maes)})["a"].estimate.intervals["mae"]
    assert actual == pytest.approx(tuple(stats.ttest_1samp(maes, 0).confidence_interval()))


def test_compare_methods_clips_interval_to_metric_range():
    assert compare_methods({"a": build_runs([0.1, 0.9])})["a"].estimate.intervals["mae"] == (0, 1)


def test_add_seed_variance_keeps_interval_of_single_seed():
    samples = SeedSamples(np.array([0.5]), np.array([[0.4, 0.7]]))
    assert add_seed_variance((0.4, 0.7), 0.5, [samples]) == (0.4, 0.7)

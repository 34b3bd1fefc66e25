from matplotlib.figure import Figure

from pdfnet_jax.reporting.plots import plot_curves
from tests.evaluation.helpers import build_comparison


def test_plot_curves_zooms_to_best_f_points(tmp_path):
    comparison = build_comparison(tmp_path)
    plot_curves(comparison, figure := Figure(), zoom=True)
    (x_min, x_max), (y_min, y_max) = figure.axes[0].get_xlim(), figure.axes[0].get_ylim()
    assert (x_max - x_min) * (y_max - y_min) < 0.3
    for result in comparison.datasets[0].results.values():
        assert x_min < result.estimate.values["recall"] < x_max
        assert y_min < result.estimate.values["precision"] < y_max

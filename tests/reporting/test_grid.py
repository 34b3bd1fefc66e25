import numpy as np
import pytest
from matplotlib.figure import Figure

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.reporting.grid import find_named_rows, plot_grid, select_worst_rows
from tests.evaluation.helpers import (
    BLUR_SIGMAS,
    DATASET_SEEDS,
    MAP_DIRECTORIES,
    MASK_OPTIONS,
    build_comparison,
    parse_csv,
    run_evaluate,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("datasets")


@pytest.fixture(scope="module")
def comparison(root):
    return build_comparison(root)


def test_select_worst_rows_returns_lowest_s_measure(root, comparison, monkeypatch):
    monkeypatch.chdir(root)
    rows = parse_csv(run_evaluate("per-image", MAP_DIRECTORIES[0], *MASK_OPTIONS))
    rows.sort(key=lambda row: float(row["s_measure"]))
    expected = [
        next(row["image"] for row in rows if row["data_set"] == name) for name in DATASET_SEEDS
    ]
    assert select_worst_rows(comparison.datasets, 1) == list(enumerate(expected))


def test_plot_grid_draws_named_images(comparison):
    rows = find_named_rows(comparison.datasets, ["EORSSD/0001.png", "0003"])
    plot_grid(comparison, rows, figure := Figure())
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.texts] == ["Image", "Truth", *BLUR_SIGMAS]
    for row, seed in enumerate((7, 5)):
        image, mask = draw_scene(seed, (48, 64))
        tiles = [tile.get_array()[4::15, 4::15] for tile in axes.images[5 * row : 5 * row + 5]]
        assert tiles[0].mean() == pytest.approx(image.mean(), rel=0.05)
        assert tiles[1].mean() / 255 == pytest.approx(mask.mean(), abs=0.015)
        gray_counts = [np.count_nonzero((tile > 5) & (tile < 250)) for tile in tiles[2:]]
        assert gray_counts == sorted(set(gray_counts))  # The methods are in order of blur.

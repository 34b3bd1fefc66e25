"""Precision-recall and F-measure curves, and the Matplotlib style of all figures."""

import io
import warnings
from collections.abc import Callable
from functools import partial

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pdfnet_jax.reporting.comparison import Comparison
from pdfnet_jax.reporting.result_files import build_figure_metadata
from pdfnet_jax.text import escape_unprintable

Curves = Float[np.ndarray, "methods 256"]

PAGE_WIDTH = 7.16
"""The width of both columns of an IEEE page, in inches."""

_LINE_STYLES = ("-", "--", "-.", ":")
_RC_PARAMS: dict = {
    "text.parse_math": False,  # A name may contain "$".
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
    "font.size": 8,
    "lines.linewidth": 1.2,
    "grid.alpha": 0.3,
}


def render_figure(plot: Callable[[Figure], None], file_format: str, *, output_type: str) -> bytes:
    """Return the file content of a figure.

    Args:
        plot: Draws on an empty figure.
        file_format: "pdf", "png" or "svg".
        output_type: The output type in the file's provenance.
    """
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plot(figure := Figure(dpi=200))
        figure.savefig(
            buffer := io.BytesIO(),
            format=file_format,
            metadata=build_figure_metadata(output_type, file_format),
            bbox_inches="tight",
            pad_inches=0.02,
        )
    return buffer.getvalue()


def render_curves(comparison: Comparison, file_format: str, *, zoom: bool = True) -> bytes:
    """Return the figure of `plot_curves` as the content of a PDF, PNG or SVG file."""
    plot = partial(plot_curves, comparison, zoom=zoom)
    return render_figure(plot, file_format, output_type="curves")


def plot_curves(comparison: Comparison, figure: Figure, *, zoom: bool) -> None:
    """Plot the precision-recall and F-measure curves, with one row of axes per data set.

    Args:
        comparison: The results.
        figure: An empty figure.
        zoom: Limit the axes to the region around each method's best F-measure.
    """
    # The line styles distinguish the methods in grayscale print.
    styles: dict[str, dict] = {
        method: {"color": f"C{index % 10}", "linestyle": _LINE_STYLES[(index + index // 20) % 4]}
        for index, method in enumerate(comparison.methods)
    }
    legend_column_count = max(min(len(styles), 110 // (max(map(len, styles)) + 8)), 1)
    row_count = len(comparison.datasets)
    figure.set_size_inches(PAGE_WIDTH, 2.7 * row_count + 0.2 * len(styles) / legend_column_count)
    figure.set_layout_engine("constrained")
    for dataset, (pr_axes, f_axes) in zip(
        comparison.datasets, figure.subplots(row_count, 2, squeeze=False), strict=True
    ):
        scores = [result.per_image for result in dataset.results.values()]
        recall = np.array([method.recall_curve.mean(axis=0) for method in scores])
        precision = np.array([method.precision_curve.mean(axis=0) for method in scores])
        f = np.array([method.f_curve.mean(axis=0) for method in scores])
        for index, method in enumerate(dataset.results):
            pr_axes.plot(recall[index], precision[index], **styles[method])
            f_axes.plot(f[index], **styles[method])
        recall_limits, precision_limits, f_limits = (
            _compute_zoom_limits(recall, precision, f) if zoom else [(0, 1)] * 3
        )
        title = escape_unprintable(comparison.get_prefix(dataset))
        pr_axes.set(
            xlabel="Recall",
            ylabel="Precision",
            xlim=recall_limits,
            ylim=precision_limits,
            title=title,
        )
        f_axes.set(xlabel="Threshold", ylabel="F", xlim=(0, 255), ylim=f_limits, title=title)
        pr_axes.grid()
        f_axes.grid()
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        list(map(escape_unprintable, styles)),
        loc="outside lower center",
        ncols=legend_column_count,
        frameon=False,
    )


def _compute_zoom_limits(recall: Curves, precision: Curves, f: Curves) -> list[tuple[float, float]]:
    """Return axis limits that include each method's best-F point and exclude the curves' tails."""

    def compute_limits(curves: Curves, is_visible: np.ndarray) -> tuple[float, float]:
        maximum = float(curves[is_visible].max())
        min_at_best_f = float(curves[range(len(f)), f.argmax(axis=1)].min())
        margin = max(maximum - min_at_best_f, 0.06)
        return max(min_at_best_f - margin, 0.0), min(maximum + 0.1 * margin, 1.005)

    precision_limits = compute_limits(precision, np.ones_like(f, bool))
    f_limits = compute_limits(f, np.ones_like(f, bool))
    return [compute_limits(recall, precision >= precision_limits[0]), precision_limits, f_limits]

"""The selectable columns of the main table."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from pdfnet_jax.errors import InputError


class ColumnFormat(NamedTuple):
    """The LaTeX header, ranking direction and decimal places of one metric's column."""

    latex: str
    is_lower_better: bool = False
    decimals: int = 4


_F_MEASURE_SYMBOLS = {
    "max_f": r"$F_\beta^{\max}$",
    "mean_f": r"$F_\beta^{\mathrm{mean}}$",
    "adaptive_f": r"$F_\beta^{\mathrm{adp}}$",
    "weighted_f": r"$F_\beta^{w}$",
}
METRIC_COLUMNS = {
    "s_measure": ColumnFormat(r"$S_\alpha$"),
    "mae": ColumnFormat("MAE", is_lower_better=True),
    **{name: ColumnFormat(symbol) for name, symbol in _F_MEASURE_SYMBOLS.items()},
    **{
        f"{name}_nonempty": ColumnFormat(f"{symbol} (nonempty)")
        for name, symbol in _F_MEASURE_SYMBOLS.items()
    },
    "max_e": ColumnFormat(r"$E_\xi^{\max}$"),
    "mean_e": ColumnFormat(r"$E_\xi^{\mathrm{mean}}$"),
    "adaptive_e": ColumnFormat(r"$E_\xi^{\mathrm{adp}}$"),
    "iou": ColumnFormat("IoU"),
    "precision": ColumnFormat("Precision"),
    "recall": ColumnFormat("Recall"),
    "dataset_f": ColumnFormat(r"$F_\beta$"),
    "adaptive_precision": ColumnFormat(r"$P^{\mathrm{adp}}$"),
    "adaptive_recall": ColumnFormat(r"$R^{\mathrm{adp}}$"),
    "adaptive_f1": ColumnFormat(r"$F_1^{\mathrm{adp}}$"),
    "adaptive_iou": ColumnFormat(r"IoU$^{\mathrm{adp}}$"),
}
COMPLEXITY_COLUMNS = {
    "parameters": ColumnFormat("Params (M)", is_lower_better=True, decimals=2),
    "flops": ColumnFormat("FLOPs (G)", is_lower_better=True, decimals=1),
    "speed": ColumnFormat("Speed (fps)", decimals=1),
}
COLUMNS = METRIC_COLUMNS | COMPLEXITY_COLUMNS
_DEFAULT_METRICS = ("s_measure", "mae", "max_f", "max_e", "weighted_f")


def select_columns(columns: Sequence[str], *, has_models: bool) -> tuple[list[str], list[str]]:
    """Split the requested columns into saliency metrics and model complexity metrics.

    Args:
        columns: Column names. An item may have several, separated by commas or spaces.
        has_models: Whether there are model files, which the complexity metrics require.

    Returns:
        The names in each group, or the group's defaults if none of it is requested.
    """
    names = list(dict.fromkeys(name for text in columns for name in text.replace(",", " ").split()))
    for name in names:
        if name not in COLUMNS:
            choices = ", ".join(difflib.get_close_matches(name.lower(), COLUMNS) or COLUMNS)
            raise InputError(f"invalid `columns`: expected a name such as {choices}, got {name}")
        if name in COMPLEXITY_COLUMNS and not has_models:
            raise InputError(f"invalid `columns`: {name} requires `model` METHOD=FILE")
    metric_names = [name for name in names if name in METRIC_COLUMNS]
    complexity_names = [name for name in names if name in COMPLEXITY_COLUMNS]
    default_complexity_names = list(COMPLEXITY_COLUMNS) if has_models else []
    return metric_names or list(_DEFAULT_METRICS), complexity_names or default_complexity_names

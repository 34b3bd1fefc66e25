"""The tables and JSON records of a saliency comparison. Their keys are documented output fields."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pdfnet_jax.evaluation.datasets import Dataset
from pdfnet_jax.metrics.comparison import Estimate, MethodResult
from pdfnet_jax.reporting.columns import COLUMNS
from pdfnet_jax.reporting.comparison import Cell, Comparison, RowLabel
from pdfnet_jax.reporting.formatting import Table
from pdfnet_jax.reporting.result_files import add_json_provenance

_Row = dict[str, object]


def build_main_table(comparison: Comparison, *, include_intervals: bool) -> Table:
    """Build one row per method. `include_intervals` also adds one row per difference."""
    columns: dict[str, Mapping[str, object]] = {}
    for dataset, key, cells in comparison.iterate_columns():
        texts = {str(row): _format_cell(cell, COLUMNS[key].decimals) for row, cell in cells.items()}
        estimates = _format_estimates(dataset, key) if dataset and include_intervals else {}
        columns[(comparison.get_prefix(dataset) if dataset else "") + key] = texts | estimates
    labels = dict.fromkeys(
        [*map(str, comparison.row_labels), *(row for column in columns.values() for row in column)]
    )
    rows = ([label, *(column.get(label) for column in columns.values())] for label in labels)
    return [["method", *columns], *rows]


def build_detailed_table(comparison: Comparison, dataset: Dataset) -> Table:
    """Build one row per metric, and one column per method and per difference from the first."""
    keys = next(iter(dataset.results.values())).estimate.values
    rows = {key: _format_estimates(dataset, key) for key in keys}
    column_names = list(rows["mae"])
    return [
        [comparison.get_prefix(dataset) or "method", *column_names],
        *([key, *map(row.get, column_names)] for key, row in rows.items()),
    ]


def build_size_table(comparison: Comparison, dataset: Dataset) -> Table:
    """Build the table of each method's S-measure by class of object size."""
    size_classes = next(iter(dataset.results.values())).by_size
    header = [f"{label} ({metrics.image_count})" for label, metrics in size_classes.items()]
    return [
        [f"{comparison.get_prefix(dataset)}S by object size", *header],
        *(
            [method, *(result.by_size[label].s_measure for label in size_classes)]
            for method, result in dataset.results.items()
        ),
    ]


def build_attribute_tables(comparison: Comparison) -> list[Table]:
    """Build one table per data set and metric, with a row per method and a column per attribute."""
    tables: list[Table] = []
    for dataset in comparison.datasets:
        header = [format_subset_name(subset) for subset in dataset.subsets]
        for key in comparison.metric_names if dataset.subsets else ():
            subsets = comparison.select_subsets(dataset, [key])
            _, *rows = build_main_table(subsets, include_intervals=False)
            tables.append([[f"{comparison.get_prefix(dataset)}{key} by attribute", *header], *rows])
    return tables


def build_attribute_rows(comparison: Comparison) -> Table:
    """Build the rows that extend the main table, with intervals, to each attribute."""
    columns = list(comparison.iterate_columns())
    rows = []
    for dataset in comparison.datasets:
        for subset in dataset.subsets:
            estimates = {key: _format_estimates(subset, key) for key in comparison.metric_names}
            for label in estimates[comparison.metric_names[0]]:
                cells = (
                    estimates[c.metric_name][label] if c.dataset is dataset else None
                    for c in columns
                )
                rows.append([f"{format_subset_name(subset)}: {label}", *cells])
    return rows


def format_subset_name(subset: Dataset) -> str:
    """Return an attribute's name with its image count."""
    return f"{subset.name} ({len(subset.masks)})"


def build_json_records(comparison: Comparison) -> dict[str, Any]:
    """Build the records by method or, for several data sets, by data set and then by method."""
    by_dataset = {
        dataset.name: {
            method: add_json_provenance(
                _to_json_record(result)
                | _to_attribute_records(dataset, method)
                | {"convention": comparison.protocol}
                | comparison.get_complexity(method)
            )
            for method, result in dataset.results.items()
        }
        | _get_published_records(dataset)
        for dataset in comparison.datasets
    }
    return by_dataset if len(by_dataset) > 1 else by_dataset.popitem()[1]


def build_csv_table(comparison: Comparison) -> Table:
    """Build one row per method, and per method and attribute, with one number per cell."""
    has_attributes = any(dataset.subsets for dataset in comparison.datasets)

    def iterate_rows(dataset: Dataset, attribute: str = "") -> Iterator[_Row]:
        attribute_cell = {"attribute": attribute} if has_attributes else {}
        for method, result in dataset.results.items():
            row: _Row = {"method": method, **attribute_cell, **result.estimate.values}
            if result.difference:
                row |= {f"difference_{k}": value for k, value in result.difference.values.items()}
            for prefix, estimate in (("", result.estimate), ("difference_", result.difference)):
                for key, (low, high) in estimate.intervals.items() if estimate else ():
                    row |= {f"{prefix}{key}_low": low, f"{prefix}{key}_high": high}
            row |= {f"{key}_seed_deviation": value for key, value in result.seed_deviation.items()}
            yield row | comparison.get_complexity(method) | {"convention": comparison.protocol}
        for method, values in _get_published_records(dataset).items():
            yield {"method": method, **values}
        for subset in dataset.subsets:
            yield from iterate_rows(subset, subset.name)

    return _concatenate_rows(comparison, iterate_rows)


def build_per_image_table(comparison: Comparison) -> Table:
    """Build one row per image and method."""

    def iterate_rows(dataset: Dataset) -> Iterator[_Row]:
        for index, image_name in enumerate(dataset.masks):
            attributes = "; ".join(s.name for s in dataset.subsets if image_name in s.masks)
            for method, result in dataset.results.items():
                scores = result.per_image
                yield {
                    "image": image_name,
                    "method": method,
                    "s_measure": float(scores.s_measure[index]),
                    "mae": float(scores.mae[index]),
                    "adaptive_f": float(scores.adaptive_f[index]),
                    "adaptive_e": float(scores.adaptive_e[index]),
                    "weighted_f": float(scores.weighted_f[index]),
                    "iou": float(scores.iou[index]),
                    "foreground_share": float(scores.foreground_fraction[index]),
                } | ({"attributes": attributes} if dataset.subsets else {})

    return _concatenate_rows(comparison, iterate_rows)


def _to_json_record(result: MethodResult) -> dict[str, Any]:
    optional_fields = {
        "intervals": result.estimate.intervals,
        "difference": result.difference and result.difference.values,
        "difference_intervals": result.difference and result.difference.intervals,
        "seed_deviation": result.seed_deviation,
        "by_size": {
            label: {"images": size.image_count, "s_measure": size.s_measure, "mae": size.mae}
            for label, size in result.by_size.items()
        },
    }
    return result.estimate.values | {key: value for key, value in optional_fields.items() if value}


def _to_attribute_records(dataset: Dataset, method: str) -> dict[str, Any]:
    records = {subset.name: _to_json_record(subset.results[method]) for subset in dataset.subsets}
    return {"by_attribute": records} if records else {}


def _get_published_records(dataset: Dataset) -> dict[str, Mapping[str, float]]:
    return {
        str(RowLabel(method, is_published=True)): values
        for method, values in dataset.published_metrics.items()
    }


def _concatenate_rows(
    comparison: Comparison, iterate_rows: Callable[[Dataset], Iterator[_Row]]
) -> Table:
    """Join the rows of all data sets under the union of their keys, with `convention` last."""
    rows = [
        ({"data_set": dataset.name} if len(comparison.datasets) > 1 else {}) | row
        for dataset in comparison.datasets
        for row in iterate_rows(dataset)
    ]
    keys = sorted(dict.fromkeys(k for row in rows for k in row), key=lambda k: k == "convention")
    return [keys, *([row.get(key) for key in keys] for row in rows)]


def _format_cell(cell: Cell, decimals: int) -> str:
    deviation = "" if cell.deviation is None else f" ±{cell.deviation:.{decimals}f}"
    return f"{cell.value:.{decimals}f}{deviation}"


def _format_estimates(dataset: Dataset, key: str) -> _Row:
    """Format one metric with its interval, for each method and each difference from the first."""
    baseline = next(iter(dataset.results))
    estimates = {
        method: _format_estimate(result.estimate, key, result.seed_deviation)
        for method, result in dataset.results.items()
    }
    return estimates | {
        f"{method} - {baseline}": _format_estimate(result.difference, key, {}, sign="+")
        for method, result in dataset.results.items()
        if result.difference
    }


def _format_estimate(
    estimate: Estimate, key: str, deviations: Mapping[str, float], *, sign: str = ""
) -> object:
    if key not in estimate.intervals:  # An image count.
        return estimate.values.get(key)
    low, high = estimate.intervals[key]
    deviation = f" ±{deviations[key]:.4f}" if deviations else ""
    return f"{estimate.values[key]:{sign}.4f}{deviation} [{low:{sign}.4f}, {high:{sign}.4f}]"

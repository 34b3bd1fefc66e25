"""The rows and JSON records of detection metrics by class. Their keys are documented fields."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pdfnet_jax.metrics.detection import DetectionMetrics
from pdfnet_jax.reporting.detection_tables import build_detection_records
from pdfnet_jax.reporting.formatting import Table

_RECALL_KEYS = ("recall", "labels", "found", "missed")
_METRIC_KEYS = (*_RECALL_KEYS, "precision", "f1", "average_precision", "false_finds")


class ClassMetrics(NamedTuple):
    """One method's metrics by class, and whether its detections have classes.

    If they do not, a false positive is of no class, so only the recall of a class is defined.
    """

    by_class: Mapping[str, DetectionMetrics]
    has_classes: bool

    @property
    def keys(self) -> tuple[str, ...]:
        """The output fields that are defined."""
        return _METRIC_KEYS if self.has_classes else _RECALL_KEYS


def build_class_records(metrics: ClassMetrics) -> dict[str, Any]:
    """Build one method's JSON records by class."""
    return {
        name: {key: record[key] for key in metrics.keys}
        | {"intervals": {k: v for k, v in record["intervals"].items() if k in metrics.keys}}
        for name, record in build_detection_records(metrics.by_class, "").items()
    }


def build_table_with_classes(
    build_table: Callable[[Mapping[str, DetectionMetrics]], Table],
    totals: Mapping[str, DetectionMetrics],
    classes: Mapping[str, ClassMetrics],
) -> Table:
    """Build the table of `totals`, with a `class` column and a row per class if there are any."""
    header, *total_rows = table = build_table(totals)
    if not any(metrics.by_class for metrics in classes.values()):
        return table
    keys = [str(title).replace(" ", "_") for title in header[1:]]
    rows = [[header[0], "class", *header[1:]]]
    for (method, *cells), metrics in zip(total_rows, classes.values(), strict=True):
        rows.append([method, "", *cells])
        undefined = set(_METRIC_KEYS) - set(metrics.keys)
        for name, *values in build_table(metrics.by_class)[1:] if metrics.by_class else ():
            pairs = zip(keys, values, strict=True)
            rows.append([method, name, *("" if key in undefined else v for key, v in pairs)])
    return rows

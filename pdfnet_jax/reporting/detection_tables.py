"""The tables and JSON records of detection metrics. Their keys are documented output fields."""

from collections.abc import Mapping
from typing import Any

from pdfnet_jax.metrics.detection import MIN_BOOTSTRAP_SCENES, DetectionMetrics
from pdfnet_jax.reporting.formatting import Table
from pdfnet_jax.reporting.result_files import add_json_provenance


def describe_detection_protocol(iou_threshold: float) -> str:
    """Return a description of the evaluation protocol."""
    return (
        f"Boxes are matched one-to-one at IoU >= {iou_threshold:g}. The 95% confidence intervals "
        "are from bootstrap resamples of the scenes, or of the objects if there are fewer than "
        f"{MIN_BOOTSTRAP_SCENES} scenes."
    )


def build_detection_table(methods: Mapping[str, DetectionMetrics]) -> Table:
    """Build one row per method, with each metric and its interval as text."""
    rows = {
        method: {
            key: "{:.3f} [{:.3f}, {:.3f}]".format(value, *metrics.intervals[key])
            for key, value in metrics.values.items()
        }
        | _get_count_fields(metrics)
        for method, metrics in methods.items()
    }
    header, *body = _to_table(rows)
    return [[str(key).replace("_", " ") for key in header], *body]


def build_detection_csv_table(methods: Mapping[str, DetectionMetrics], protocol: str) -> Table:
    """Build one row per method, with one number per cell."""
    rows = {
        method: metrics.values | _get_count_fields(metrics) | {"convention": protocol}
        for method, metrics in methods.items()
    }
    return _to_table(rows)


def build_detection_records(
    methods: Mapping[str, DetectionMetrics], protocol: str
) -> dict[str, Any]:
    """Build the JSON records by method."""
    return {
        method: add_json_provenance(
            {
                **metrics.values,
                **_get_count_fields(metrics),
                "intervals": metrics.intervals,
                "resampled": "scenes" if metrics.is_resampled_by_scene else "objects",
                "convention": protocol,
            }
        )
        for method, metrics in methods.items()
    }


def _get_count_fields(metrics: DetectionMetrics) -> dict[str, int]:
    return {
        "scenes": metrics.scene_count,
        "labels": metrics.label_count,
        "found": metrics.true_positive_count,
        "missed": metrics.false_negative_count,
        "false_finds": metrics.false_positive_count,
    }


def _to_table(rows: Mapping[str, Mapping[str, object]]) -> Table:
    header = ["method", *next(iter(rows.values()))]
    return [header, *([method, *row.values()] for method, row in rows.items())]

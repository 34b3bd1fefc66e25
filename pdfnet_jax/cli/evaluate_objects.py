"""The detection mode of `pdfnet evaluate`, which --labels selects."""

import json
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from pdfnet_jax.errors import InputError
from pdfnet_jax.reporting.formatting import TERMINAL_WIDTH, format_wrapped_table
from pdfnet_jax.reporting.result_files import (
    format_csv_result,
    format_markdown_result,
    validate_result_paths,
    write_result,
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options of the detection mode to `parser`."""
    add = parser.add_argument_group("object detection, instead of --masks").add_argument
    add(
        "--labels",
        type=Path,
        metavar="FILE|DIR",
        help="ground truth: a vector file, COCO, YOLO, Pascal VOC or DOTA",
    )
    add_label_arguments(add)
    add("--object-size", metavar="LENGTH", help="for point labels: in meters (40m) or pixels (80)")
    add("--iou", type=float, default=0.5, help="minimum box IoU of a match (default: 0.5)")
    add(
        "--layer",
        type=Path,
        metavar="FILE",
        help="write the false negatives and false positives as a vector layer",
    )


def add_label_arguments(add: Callable[..., object]) -> None:
    """Add the options that say how to read --labels. `add` is a parser's `add_argument`."""
    add("--labels-layer", metavar="NAME", help="the layer of a GeoPackage that has several")
    add("--class-field", metavar="NAME", help="the attribute that has the class (default: class)")


def evaluate_detections(arguments: Namespace, outputs: Mapping[str, Path]) -> int:
    """Score detections, write `outputs` (paths by output type), and return the exit status."""
    # These import GDAL, which would slow the start of every command.
    from pdfnet_jax.evaluation import detection_files
    from pdfnet_jax.evaluation.detection_matching import compute_class_metrics
    from pdfnet_jax.inference.planning import parse_object_size
    from pdfnet_jax.metrics.detection import compute_detection_metrics
    from pdfnet_jax.reporting import class_tables, detection_tables

    if unsupported := outputs.keys() - {"json", "csv", "markdown"}:
        raise InputError(
            f"`{min(unsupported)}` requires --masks; --labels supports --json, --csv and --markdown"
        )
    if not 0 < arguments.iou <= 1:
        raise InputError(f"invalid --iou: expected a value in (0, 1], got {arguments.iou}")
    predictions = detection_files.infer_method_names(arguments.maps)
    inputs = [*predictions.values(), arguments.labels]
    validate_result_paths(outputs, inputs, overwrite=arguments.overwrite)
    for path in filter(None, [*outputs.values(), arguments.layer]):
        detection_files.validate_not_input(path, predictions.values(), arguments.labels)

    label_options = {
        "layer": arguments.labels_layer,
        "class_field": arguments.class_field,
        "object_size": parse_object_size(arguments.object_size) if arguments.object_size else None,
    }
    matched = {
        method: detection_files.match_predictions(
            path, arguments.labels, arguments.iou, **label_options
        )
        for method, path in predictions.items()
    }
    metrics = {
        method: compute_detection_metrics([scene.matches for scene in scenes])
        for method, scenes in matched.items()
    }
    classes = {
        method: class_tables.ClassMetrics(
            compute_class_metrics(scenes), scenes[0].objects.detections.class_names is not None
        )
        for method, scenes in matched.items()
    }
    if arguments.layer:
        detection_files.write_error_layer(arguments.layer, matched, overwrite=arguments.overwrite)
    protocol = detection_tables.describe_detection_protocol(arguments.iou)
    table, csv_table = (
        class_tables.build_table_with_classes(build_table, metrics, classes)
        for build_table in (
            detection_tables.build_detection_table,
            partial(detection_tables.build_detection_csv_table, protocol=protocol),
        )
    )
    records = detection_tables.build_detection_records(metrics, protocol)
    for method, class_metrics in classes.items():
        if class_metrics.by_class:
            records[method]["classes"] = class_tables.build_class_records(class_metrics)
    contents = {
        "json": json.dumps(records, indent=2),
        "csv": format_csv_result(csv_table, "csv"),
        "markdown": format_markdown_result(table, protocol),
    }
    for output_type, path in outputs.items():
        write_result(path, output_type, contents[output_type], overwrite=arguments.overwrite)
    transposed = list(zip(*table, strict=True))  # One column for each method or class.
    print(format_wrapped_table(transposed), textwrap.fill(protocol, TERMINAL_WIDTH), sep="\n\n")
    return 0

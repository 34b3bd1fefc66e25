"""Score and compare saliency maps against masks, or detections against labels."""

# Every command loads this module, so the modules that import SciPy, GDAL, JAX or Matplotlib are
# imported inside the functions that need them.

import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pdfnet_jax.cli import evaluate_objects
from pdfnet_jax.cli.check_data import add_mask_arguments
from pdfnet_jax.cli.process import enable_compilation_cache
from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.layout import NamedPath, split_model_name
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.reporting.columns import select_columns
from pdfnet_jax.reporting.formatting import TERMINAL_WIDTH, format_wrapped_table
from pdfnet_jax.reporting.result_files import (
    validate_result_paths,
    write_result,
)

if TYPE_CHECKING:
    from pdfnet_jax.reporting.comparison import Comparison

OPTION_NAMES = {
    "image_directories": "--images",
    "image_names": "--grid-images",
    "worst_count": "--worst",
}

OUTPUT_HELP = {
    "json": "all metrics",
    "csv": "all metrics, one row per method",
    "markdown": "the main table, with confidence intervals",
    "latex": "the main table, for a paper",
    "per_image": "per-image scores, as CSV",
    "curves": "precision-recall and F-measure curves, as .pdf, .png or .svg",
    "grid": "images with their ground truth and each method's map, as .pdf, .png or .svg",
    "report": "a self-contained HTML page with tables, curves and a gallery",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options of `pdfnet evaluate` to `parser`."""
    add = parser.add_argument
    named_path: dict = {"type": NamedPath.from_string, "metavar": "[NAME=]DIR"}
    repeatable: dict = {"action": "append", "default": []}
    name_list: dict = {"action": "extend", "nargs": "+", "default": [], "metavar": "NAME"}
    add("maps", nargs="+", **named_path, help="a directory of predictions for each method")
    add(
        "--masks",
        **named_path,
        **repeatable,
        help="ground-truth masks, or a zip or TFDS build with a test split; once per data set",
    )
    add(
        "--images",
        type=Path,
        metavar="DIR",
        **repeatable,
        help="input images, for --grid and --report (default: beside the masks)",
    )
    add("--ignore-extra-maps", action="store_true", help="skip the maps that have no mask")
    add("--no-stretch", action="store_true", help="do not min-max normalize each map")
    add("--average-seeds", action="store_true", help="average runs such as a-seed1 and a-seed2")
    add_mask_arguments(parser)
    evaluate_objects.add_arguments(parser)

    add = parser.add_argument_group("content of tables and figures").add_argument
    add("--columns", **name_list, help="columns of the main table, such as s_measure max_f mae")
    add(
        "--attributes",
        type=NamedPath.from_string,
        metavar="[NAME=]FILE",
        **repeatable,
        help="add the metrics of overlapping subsets, from a CSV or JSON file of image attributes",
    )
    add(
        "--published",
        action="store_true",
        help="add published results on ORSSD, EORSSD or ORSI-4199",
    )
    add(
        "--model",
        metavar="METHOD=FILE",
        **repeatable,
        help="add a model's parameter count, FLOPs and throughput",
    )
    add("--grid-images", **name_list, help="images of --grid (default: the lowest S-measures)")
    add(
        "--worst", type=int, default=6, metavar="N", help="rows of --grid per data set (default: 6)"
    )
    add("--no-zoom", action="store_true", help="plot the curves on axes from 0 to 1")

    add = parser.add_argument_group("output files").add_argument
    add("--overwrite", action="store_true", help="also replace files that are not earlier results")
    for output_type, help_text in OUTPUT_HELP.items():
        add(f"--{output_type.replace('_', '-')}", type=Path, metavar="FILE", help=help_text)


def run(arguments: Namespace) -> int:
    """Run `pdfnet evaluate` and return its exit status."""
    outputs = {name: path for name in OUTPUT_HELP if (path := getattr(arguments, name))}
    if bool(arguments.masks) == bool(arguments.labels):
        raise InputError("expected either --masks, to score maps, or --labels, to score detections")
    if arguments.labels and arguments.attributes:
        raise InputError("--attributes requires --masks")
    if arguments.labels:
        return evaluate_objects.evaluate_detections(arguments, outputs)
    if arguments.layer:
        raise InputError("--layer requires --labels")
    inputs = [named.path for named in (*arguments.maps, *arguments.masks, *arguments.attributes)]
    inputs += arguments.images
    validate_result_paths(outputs, inputs, overwrite=arguments.overwrite)
    comparison = _build_comparison(arguments)
    for output_type, path in outputs.items():
        content = _render_output(output_type, path.suffix[1:].lower(), comparison, arguments)
        write_result(path, output_type, content, overwrite=arguments.overwrite)
    _print_comparison(comparison)  # Last, so that a broken pipe loses no output file.
    return 0


def _build_comparison(arguments: Namespace) -> "Comparison":
    """Validate all inputs first, because the scoring is slow."""
    from pdfnet_jax.evaluation.datasets import (
        attach_attributes,
        attach_images,
        attach_published_metrics,
        open_datasets,
        score_dataset,
    )
    from pdfnet_jax.reporting.comparison import Comparison

    metric_names, complexity_names = select_columns(
        arguments.columns, has_models=bool(arguments.model)
    )
    datasets, methods = open_datasets(
        arguments.maps,
        arguments.masks,
        ignore_extra_maps=arguments.ignore_extra_maps,
        average_seeds=arguments.average_seeds,
        mask_objects=arguments.mask_objects,
        mask_void=arguments.mask_void,
    )
    datasets = attach_attributes(datasets, arguments.attributes)
    if arguments.published:
        datasets = attach_published_metrics(datasets)
    if arguments.report or arguments.grid:
        datasets = attach_images(datasets, arguments.images)
    if arguments.grid:
        from pdfnet_jax.reporting.grid import validate_grid

        validate_grid(datasets, arguments.grid_images, arguments.worst)
    elif arguments.grid_images:
        raise InputError("--grid-images requires --grid FILE")
    complexity = (
        _measure_models(arguments.model, methods, complexity_names) if arguments.model else {}
    )
    stretch = not arguments.no_stretch
    datasets = [score_dataset(dataset, stretch=stretch) for dataset in datasets]
    return Comparison(datasets, methods, metric_names, complexity, stretch)


def _measure_models(
    models: Sequence[str], methods: Sequence[str], metric_names: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Return the complexity of each `METHOD=FILE` in `models`, by metric name and then method."""
    from pdfnet_jax.evaluation.complexity import measure_complexity

    paths = {}
    for text in models:
        name, model = split_model_name(text)
        method = name or (methods[0] if len(methods) == 1 else Path(model).stem)
        if method not in methods:
            raise InputError(
                f"invalid --model: expected METHOD=FILE for one of {', '.join(methods)}, got {text}"
            )
        paths[method] = resolve_model_path(model)
    enable_compilation_cache()
    by_method = {method: measure_complexity(path, metric_names) for method, path in paths.items()}
    return {
        key: {method: metrics[key] for method, metrics in by_method.items() if key in metrics}
        for key in metric_names
    }


def _render_output(
    output_type: str, file_format: str, comparison: "Comparison", arguments: Namespace
) -> str | bytes:
    match output_type:
        case "curves":
            from pdfnet_jax.reporting.plots import render_curves

            return render_curves(comparison, file_format, zoom=not arguments.no_zoom)
        case "grid":
            from pdfnet_jax.reporting.grid import find_named_rows, render_grid, select_worst_rows

            rows = find_named_rows(comparison.datasets, arguments.grid_images)
            rows = rows or select_worst_rows(comparison.datasets, arguments.worst)
            return render_grid(comparison, rows, file_format)
        case "report":
            from pdfnet_jax.reporting.comparison_report import render_comparison_report

            return render_comparison_report(comparison, zoom=not arguments.no_zoom)
        case _:
            from pdfnet_jax.reporting.table_files import format_table_file

            return format_table_file(comparison, output_type)


def _print_comparison(comparison: "Comparison") -> None:
    from pdfnet_jax.reporting.tables import (
        build_attribute_tables,
        build_detailed_table,
        build_main_table,
        build_size_table,
    )

    tables = [
        build_table(comparison, dataset)
        for dataset in comparison.datasets
        for build_table in (build_detailed_table, build_size_table)
    ]
    tables += build_attribute_tables(comparison)
    tables.append(build_main_table(comparison, include_intervals=False))
    protocol = textwrap.fill(comparison.protocol, TERMINAL_WIDTH)
    print(*map(format_wrapped_table, tables), protocol, sep="\n\n")

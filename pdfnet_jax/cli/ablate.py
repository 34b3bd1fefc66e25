"""Train a grid of overrides and seeds, or PDF-Net's ablations, and compare their test scores."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pdfnet_jax.cli import evaluate, train
from pdfnet_jax.cli.process import enable_compilation_cache
from pdfnet_jax.errors import InputError
from pdfnet_jax.reporting.formatting import Table, format_table, format_wrapped_table
from pdfnet_jax.reporting.result_files import validate_result_paths, write_result

if TYPE_CHECKING:
    from pdfnet_jax.experiments.sweep import SweepRun
    from pdfnet_jax.reporting.comparison import Comparison

OPTION_NAMES = train.CONFIG_KEY_NAMES

_METRIC_COLUMNS = {"F": "dataset_f", "MAE": "mae", "S": "s_measure"}
_OUTPUT_TYPES = ("latex", "markdown", "csv", "json")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    train.add_config_arguments(parser)
    items: dict = {"nargs": "+", "action": "extend", "default": []}
    add = parser.add_argument_group("runs").add_argument
    add(
        "--grid",
        **items,
        type=_parse_axis,
        metavar="KEY=A,B",
        help="train every combination of these values, as in train.learning_rate=1e-3,1e-4",
    )
    add("--seeds", **items, type=int, metavar="N", help="train with each seed, and average")
    add(
        "--variants",
        **items,
        metavar="NAME",
        help="PDF-Net's ablations, such as full (default: all, without --grid and --seeds)",
    )
    add = parser.add_argument_group("table").add_argument
    add("--baselines", **items, metavar="[NAME=]MODEL", help="shipped models or files to score too")
    add("--columns", **items, metavar="NAME", help="metrics, such as s_measure max_f mae")
    add("--published", action="store_true", help="add published results")
    add("--overwrite", action="store_true", help="also replace files that are not earlier results")
    for output_type in _OUTPUT_TYPES:
        add(f"--{output_type}", type=Path, metavar="FILE", help=evaluate.OUTPUT_HELP[output_type])


def run(arguments: Namespace) -> int:
    """Run the sweep, print its table, and return the exit status."""
    _, workdir = train.read_recipe(arguments)
    if "://" in workdir:
        raise InputError(f"invalid --workdir: expected a local directory, got {workdir}")
    grid = dict(arguments.grid)
    if len(grid) < len(arguments.grid):
        raise InputError("invalid --grid: expected each key once, with all its values: KEY=A,B")
    outputs = {name: path for name in _OUTPUT_TYPES if (path := getattr(arguments, name))}
    validate_result_paths(outputs, [], overwrite=arguments.overwrite)

    from pdfnet_jax.experiments.ablations import VARIANT_NAMES
    from pdfnet_jax.experiments.sweep import compare_runs, plan_sweep
    from pdfnet_jax.reporting.table_files import format_table_file
    from pdfnet_jax.reporting.tables import build_main_table

    is_sweep = bool(grid or arguments.seeds)
    runs = plan_sweep(
        arguments.config,
        data=arguments.data or "",
        overrides=arguments.set,
        grid=grid,
        seeds=arguments.seeds,
        variants=arguments.variants or ([] if is_sweep else VARIANT_NAMES),
    )
    enable_compilation_cache()
    comparison = compare_runs(
        runs,
        Path(workdir),
        baselines=arguments.baselines,
        columns=arguments.columns,
        published=arguments.published,
    )
    for output_type, path in outputs.items():
        content = format_table_file(comparison, output_type)
        write_result(path, output_type, content, overwrite=arguments.overwrite)
    if is_sweep or arguments.baselines or arguments.columns or arguments.published:
        print(format_wrapped_table(build_main_table(comparison, include_intervals=True)))
    else:
        print(format_table(_build_paper_table(runs, Path(workdir), comparison)))
    return 0


def _parse_axis(text: str) -> tuple[str, list[str]]:
    """Parse KEY=A,B. A comma inside brackets belongs to a list."""
    key, _, values = text.partition("=")
    items = [item.strip() for item in re.split(r",(?![^\[]*\])", values)]
    if not all(items):
        raise ArgumentTypeError(f"expected KEY=A,B, such as train.steps=100,200, got {text!r}")
    return key.strip(), items


def _build_paper_table(
    runs: Sequence["SweepRun"], workdir: Path, comparison: "Comparison"
) -> Table:
    """Build Table 2 of the PDF-Net paper, with our metrics beside the published ones."""
    from pdfnet_jax.experiments.ablations import PUBLISHED_METRICS
    from pdfnet_jax.models.model_file import read_model_file
    from pdfnet_jax.models.network import Network
    from pdfnet_jax.train.recipe import MODEL_FILENAME

    def build_row(run: "SweepRun") -> list[object]:
        provenance = read_model_file(workdir / run.directory / MODEL_FILENAME).provenance
        measured = comparison.datasets[0].results[run.method].estimate.values
        return [
            run.method,
            Network(run.config.model).count_parameters(),
            provenance["validation_s_measure"],
            *(measured[key] for key in _METRIC_COLUMNS.values()),
            *(PUBLISHED_METRICS[run.method].get(key) for key in _METRIC_COLUMNS.values()),
        ]

    paper_columns = [f"paper {column}" for column in _METRIC_COLUMNS]
    header = ["", "parameters", "validation S", *_METRIC_COLUMNS, *paper_columns]
    return [header, *map(build_row, runs)]

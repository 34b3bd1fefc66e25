"""Build low-rank models, and run ablation studies on them."""

import io
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from pdfnet_jax.cli.process import enable_compilation_cache
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.output import validate_outputs, write_output
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.reporting.formatting import format_table

_METRIC_COLUMNS = {"S": "s_measure", "MAE": "mae", "F1": "adaptive_f1", "IoU": "adaptive_iou"}
_SINGLE_SCALE_COLUMNS = {"precision": "adaptive_precision", "recall": "adaptive_recall"}
_STUDY_NAMES = ("stages", "scales", "superpixels", "fcns", "components", "mae")
_BAR_LENGTH = 60


def add_arguments(parser: ArgumentParser) -> None:
    """Add the subcommands and their options to `parser`."""
    subparsers = parser.add_subparsers(required=True)

    def add_subcommand(name: str, handler: Callable[[Namespace], None]) -> ArgumentParser:
        subparser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        subparser.set_defaults(handler=handler)
        return subparser

    learn_parser = add_subcommand("learn-transform", _learn_transform)
    _add_data_argument(learn_parser)
    _add_build_arguments(learn_parser, "npy")

    pack_parser = add_subcommand("pack", _pack_model)
    _add_build_arguments(pack_parser, "safetensors")
    pack_parser.add_argument(
        "--transform",
        type=Path,
        metavar="FILE.npy",
        help="feature transform T from learn-transform (default: the identity)",
    )
    pack_parser.add_argument(
        "--fcn", metavar="NAME|FILE", help="trained FCN, or a low-rank model that contains one"
    )

    study_parser = add_subcommand("study", _run_studies)
    _add_data_argument(study_parser)
    add_argument = study_parser.add_argument
    add_argument(
        "studies",
        nargs="+",
        choices=_STUDY_NAMES,
        help="ablate each stage, sweep the superpixel counts of the three scales, compare 15 "
        "single scales, compare FCNs, report the explained variance, or draw a histogram of MAE",
    )
    add_argument(
        "--model", default="lowrank", metavar="NAME|FILE", help="low-rank model (default: lowrank)"
    )
    add_argument("--fcns", nargs="+", default=[], metavar="FILE", help="FCNs for the fcns study")
    add_argument(
        "--validation-share",
        type=float,
        default=0.1,
        metavar="FRACTION",
        help="fraction of the training pairs that is held out for validation (default: 0.1)",
    )


def run(arguments: Namespace) -> int:
    """Run the selected subcommand, and return the exit status."""
    enable_compilation_cache()
    arguments.handler(arguments)
    return 0


def _add_data_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", default="", metavar="DIR", help="images and masks, as for pdfnet train"
    )


def _add_build_arguments(parser: ArgumentParser, output_suffix: str) -> None:
    add_argument = parser.add_argument
    add_argument(
        "--config",
        default="lowrank",
        metavar="NAME|FILE",
        help="preset (lowrank, classic or literal) or TOML file (default: lowrank)",
    )
    add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="config overrides",
    )
    add_argument(
        "--out", required=True, type=Path, metavar=f"FILE.{output_suffix}", help="output file"
    )
    add_argument("--overwrite", action="store_true", help="replace an existing output file")


def _learn_transform(arguments: Namespace) -> None:
    """Learn the feature transform T from training images and masks."""
    import numpy as np

    from pdfnet_jax.data.sources import DataConfig
    from pdfnet_jax.experiments.lowrank_studies import fit_transform, load_split
    from pdfnet_jax.lowrank.model import load_lowrank_config

    validate_outputs([arguments.out], overwrite=arguments.overwrite)
    config = load_lowrank_config(arguments.config, arguments.set)
    examples = load_split(DataConfig(arguments.data), "train", size=config.size)
    buffer = io.BytesIO()
    np.save(buffer, fit_transform(config, examples))
    write_output(arguments.out, buffer.getvalue())
    print(f"Wrote {arguments.out}")


def _pack_model(arguments: Namespace) -> None:
    """Combine a config, a feature transform and an FCN into one model file."""
    from pdfnet_jax.lowrank.model import (
        deserialize_lowrank,
        load_lowrank_config,
        read_fcn,
        read_transform,
        serialize_lowrank,
    )
    from pdfnet_jax.models.model_file import write_model_file

    fcn_path = resolve_model_path(arguments.fcn) if arguments.fcn else None
    validate_outputs(
        [arguments.out], inputs=[fcn_path, arguments.transform], overwrite=arguments.overwrite
    )
    model_file = serialize_lowrank(
        load_lowrank_config(arguments.config, arguments.set),
        arguments.transform and read_transform(arguments.transform),
        read_fcn(fcn_path) if fcn_path else None,
    )
    # Verify that the model loads before writing it.
    deserialize_lowrank(model_file, arguments.fcn or arguments.config)
    write_model_file(arguments.out, model_file)
    print(f"Wrote {arguments.out}")


def _run_studies(arguments: Namespace) -> None:
    """Evaluate variants of a model on the validation split."""
    from pdfnet_jax.config import from_dict
    from pdfnet_jax.data.sources import DataConfig
    from pdfnet_jax.experiments import lowrank_studies
    from pdfnet_jax.lowrank.model import deserialize_lowrank
    from pdfnet_jax.models.model_file import read_model_file
    from pdfnet_jax.train.validation import score_examples

    model_file = read_model_file(resolve_model_path(arguments.model))
    model = deserialize_lowrank(model_file, arguments.model)
    if "fcns" in arguments.studies and not (arguments.fcns and model.network):
        raise InputError("the fcns study requires --fcns, and a --model that contains an FCN")
    data_keys = {"source": arguments.data, "validation_share": arguments.validation_share}
    data_config = from_dict(DataConfig, data_keys, origin="--validation-share")
    examples = lowrank_studies.load_split(data_config, "validation", size=model.size)
    variants = {
        "stages": lowrank_studies.iterate_stage_ablations(model),
        "scales": lowrank_studies.iterate_scale_variants(model),
        "superpixels": lowrank_studies.iterate_single_scales(model),
        "fcns": lowrank_studies.iterate_fcn_variants(model, arguments.fcns),
    }
    for study in arguments.studies:
        rows: list[Sequence[object]]
        if study == "components":
            explained_variance = lowrank_studies.compute_explained_variance(model, examples)
            rows = [[study, "explained variance"], *explained_variance.items()]
        elif study == "mae":
            rows = [["MAE", "images", ""]]
            for label, count in lowrank_studies.compute_mae_histogram(model, examples).items():
                bar = "#" * math.ceil(_BAR_LENGTH * count / len(examples))
                rows.append([label, count, bar.ljust(_BAR_LENGTH)])
        else:
            columns = (_SINGLE_SCALE_COLUMNS if study == "superpixels" else {}) | _METRIC_COLUMNS
            rows = [[study, *columns]]
            for label, predictor in variants[study]:
                metrics = score_examples(predictor, examples)
                rows.append([label, *(metrics[key] for key in columns.values())])
        print(format_table(rows), end="\n\n", flush=True)

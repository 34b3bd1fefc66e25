"""Train PDF-Net. The same command resumes a run that was stopped."""

import hashlib
import json
import math
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from pdfnet_jax.cli.process import enable_compilation_cache
from pdfnet_jax.errors import InputError

if TYPE_CHECKING:
    from pdfnet_jax.train.recipe import Recipe
    from pdfnet_jax.train.run_config import Config

_TEST_METRICS_FILENAME = "test-metrics.json"

CONFIG_KEY_NAMES = {
    "bands": "data.bands",
    "mask_objects": "data.mask_objects",
    "mask_void": "data.mask_void",
    "backbone_weights": "train.backbone_weights",
}
OPTION_NAMES = CONFIG_KEY_NAMES | {"process_count": "--hosts", "process_index": "--host-index"}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options of `pdfnet train`."""
    add_config_arguments(parser)
    parser.add_argument(
        "--time-limit",
        type=float,
        default=math.inf,
        metavar="MINUTES",
        help="save a checkpoint and stop after this time",
    )
    parser.add_argument(
        "--extend",
        action="store_true",
        help="allow a run to resume with a larger train.steps or train.epochs",
    )
    parser.add_argument(
        "--profile", action="store_true", help="record a profiler trace of five steps"
    )
    parser.add_argument(
        "--test",
        action="store_true",
        help=f"score the test split when the run finishes, and write {_TEST_METRICS_FILENAME}",
    )
    group = parser.add_argument_group("multi-host training")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="detect the other hosts of a TPU slice or Slurm job",
    )
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="address of host 0, on other clusters; requires --hosts and --host-index",
    )
    group.add_argument("--hosts", type=int, metavar="N", help="number of hosts")
    group.add_argument("--host-index", type=int, metavar="I", help="index of this host, from 0")


def add_config_arguments(parser: ArgumentParser) -> None:
    """Add the options that `read_recipe` reads."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME|FILE",
        help="a preset, such as smoke, convnext or paper, or a TOML file",
    )
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="directory or zip of images and masks, or TFDS directory (default: download ORSSD)",
    )
    parser.add_argument("--workdir", metavar="DIR", help="run directory (default: runs/NAME)")
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config values, as in train.steps=100",
    )


def read_recipe(arguments: Namespace) -> tuple["Recipe", str]:
    """Return the recipe and the run directory that the parsed options specify."""
    from pdfnet_jax.train.recipe import load_recipe

    workdir = arguments.workdir or f"runs/{Path(arguments.config).stem}"
    overrides = list(arguments.set)
    if arguments.data:
        overrides.append(f"data.source={json.dumps(arguments.data, ensure_ascii=False)}")
    try:
        return load_recipe(arguments.config, overrides), workdir
    except InputError as error:
        from pdfnet_jax.train.workdir import MANIFEST_FILENAME, format_resume_command

        if not Path(workdir, MANIFEST_FILENAME).exists() or Path(arguments.config).is_file():
            raise
        # The preset that started this run may have been changed or removed since.
        raise InputError(
            f"{error}; resume the run in {workdir} with: {format_resume_command(workdir)}"
        ) from error


def run(arguments: Namespace) -> int:
    """Train or resume a run, and return the exit status."""
    cluster_options = arguments.coordinator, arguments.hosts, arguments.host_index
    if None in cluster_options and cluster_options != (None, None, None):
        raise InputError("expected all of --coordinator, --hosts and --host-index, or none")
    if not arguments.time_limit >= 0:
        raise InputError(f"invalid --time-limit: expected >= 0, got {arguments.time_limit}")
    recipe, workdir = read_recipe(arguments)

    from pdfnet_jax.train import distributed
    from pdfnet_jax.train.loop import TrainOptions
    from pdfnet_jax.train.recipe import MODEL_FILENAME
    from pdfnet_jax.train.stages import train_recipe
    from pdfnet_jax.train.stopping import StopRequests

    if arguments.distributed or arguments.coordinator:
        distributed.initialize_cluster(*cluster_options)
    enable_compilation_cache()
    *_, final_config = recipe.values()
    if arguments.test:
        from pdfnet_jax.evaluation.model_scoring import validate_test_split

        distributed.run_on_primary(lambda: validate_test_split(final_config.data))
    stop_requests = StopRequests(60 * arguments.time_limit, owns_process=True)
    options = TrainOptions(stop_requests, arguments.extend, arguments.profile)
    stop_reason = train_recipe(recipe, workdir, options)
    if distributed.is_primary():
        print(f"Wrote {workdir.rstrip('/')}/{MODEL_FILENAME}")
        if arguments.test and not max(stop_reason, stop_requests.received_signal):
            _report_test_metrics(final_config, workdir)
    return stop_reason.exit_status


def _report_test_metrics(config: "Config", workdir: str) -> None:
    from pdfnet_jax.evaluation.model_scoring import score_test_split
    from pdfnet_jax.io.buckets import write_file
    from pdfnet_jax.train.recipe import MODEL_FILENAME
    from pdfnet_jax.train.workdir import Workdir

    with closing(Workdir(workdir)) as run_directory:
        model_path = run_directory.fetch_file(MODEL_FILENAME)
        model_hash = hashlib.sha256(model_path.read_bytes()).hexdigest()
        metrics = score_test_split(
            model_path, config.data, backbone_weights=config.train.backbone_weights
        )
        path = run_directory.root / _TEST_METRICS_FILENAME
        write_file(path, json.dumps(metrics | {"model_sha256": model_hash}, indent=1).encode())
    print(f"Test split: S {metrics['s_measure']:.4f}, MAE {metrics['mae']:.4f}; wrote {path}")

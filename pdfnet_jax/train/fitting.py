"""The Python entry point for training, for scripts and notebooks."""

import itertools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pdfnet_jax.data.array_pairs import build_splits
from pdfnet_jax.errors import InputError
from pdfnet_jax.inference.detector import NetworkDetector
from pdfnet_jax.inference.loading import load_detector
from pdfnet_jax.train.loop import TrainOptions
from pdfnet_jax.train.recipe import MODEL_FILENAME, load_recipe
from pdfnet_jax.train.stages import train_recipe
from pdfnet_jax.train.stopping import StopRequests
from pdfnet_jax.train.workdir import Workdir

logger = logging.getLogger(__name__)


def fit(
    config: str | os.PathLike | Mapping[str, Any],
    pairs: Iterable[Any] | None = None,
    *,
    validation: Iterable[Any] | None = None,
    workdir: str | os.PathLike | None = None,
    time_limit: float = math.inf,
    extend: bool = False,
) -> NetworkDetector:
    """Train as `pdfnet train` does, and return the model with the best validation S-measure.

    Args:
        config: A preset name, the path of a TOML file, or a dict with the content of such a file,
            as in `{"extends": "convnext", "train.steps": 3000}`.
        pairs: `(image, mask)` tuples. Images and masks are paths, PIL images or arrays. A mask
            holds booleans, floats in [0, 1] or integers in [0, 255]. By default, the config's
            `data` keys specify the pairs.
        validation: Pairs for model selection. By default, a fraction of `pairs` is held out.
        workdir: The run directory. An existing run there is resumed. The default is a new
            directory: `runs/fit-1`, `runs/fit-2` and so on.
        time_limit: Time in minutes after which to save a checkpoint and return the best model.
        extend: Whether a run may resume with a larger `train.steps` or `train.epochs`.

    Raises:
        InputError: If the config or the pairs are invalid, or `workdir` contains a different run.
        KeyboardInterrupt: After Ctrl-C, once a checkpoint is saved.
    """
    recipe = load_recipe(config)
    *_, final_config = recipe.values()
    if isinstance(pairs, str | os.PathLike):
        raise InputError(
            f"invalid `pairs`: expected (image, mask) tuples, got the path {pairs}; "
            "set data.source to train on a directory"
        )
    if pairs is None and validation is not None:
        raise InputError("`validation` requires `pairs`")
    if validation is not None and not final_config.data.validation_share:
        raise InputError("`validation` would be used for training: data.validation_share is 0")
    splits = None
    if pairs is not None:
        validation_pairs = () if validation is None else validation
        splits = build_splits(final_config.data, train=pairs, validation=validation_pairs)
    options = TrainOptions(StopRequests(60 * time_limit), extend, splits=splits)
    with _enable_console_logging():
        workdir = workdir or _create_default_workdir()
        stop_reason = train_recipe(recipe, workdir, options)
        logger.info(f"Wrote {os.fspath(workdir).rstrip('/')}/{MODEL_FILENAME}")
    max(stop_reason, options.stop_requests.received_signal).reraise_signal()
    with closing(Workdir(workdir)) as run_directory:
        model_path = run_directory.fetch_file(MODEL_FILENAME)
        detector = load_detector(model_path, final_config.train.backbone_weights)
    assert isinstance(detector, NetworkDetector)
    return detector


def _create_default_workdir() -> Path:
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (directory := Path("runs", f"fit-{number}")).mkdir(parents=True)
            break
    return directory


@contextmanager
def _enable_console_logging() -> Iterator[None]:
    """Log to stderr as the CLI does, unless the caller has set the package logger's level."""
    package_logger = logging.getLogger("pdfnet_jax")
    if package_logger.level:
        yield
        return
    previous_propagate, package_logger.propagate = package_logger.propagate, False
    package_logger.addHandler(handler := logging.StreamHandler())
    package_logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(logging.NOTSET)
        package_logger.propagate = previous_propagate

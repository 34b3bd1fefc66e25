"""Execution of a recipe's stages in order, each in its own run directory."""

import itertools
import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace

import jax

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.output import write_output
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.trace_cache import get_compilation_cache_directory
from pdfnet_jax.train import distributed
from pdfnet_jax.train.initialization import validate_start_network
from pdfnet_jax.train.loop import TrainOptions, train_stage
from pdfnet_jax.train.recipe import (
    UNNAMED_STAGE,
    Recipe,
    get_stage_directory,
    get_stage_model_path,
    load_recipe,
)
from pdfnet_jax.train.run_config import LENGTH_KEYS, TrainConfig, get_run_identity
from pdfnet_jax.train.stopping import StopReason
from pdfnet_jax.train.workdir import Workdir

logger = logging.getLogger(__name__)


def train_recipe(
    recipe: Recipe, workdir: str | os.PathLike, options: TrainOptions | None = None
) -> StopReason:
    """Train or resume a recipe, and write `model.safetensors` to `workdir`.

    Args:
        recipe: The result of `load_recipe`.
        workdir: The run directory, local or `gs://`.
        options: The time limit and other options of this invocation.

    Returns:
        The reason for an early stop, or `StopReason.NONE`.
    """
    options = options or TrainOptions()
    _validate_recipe(recipe)
    _validate_compilation_cache()
    with options.stop_requests.catch_signals(), ExitStack() as stack:
        if UNNAMED_STAGE in recipe:
            return train_stage(recipe[UNNAMED_STAGE], workdir, options, UNNAMED_STAGE)
        distributed.require_equal_across_hosts(" ".join(recipe), "their stages")
        run_directory = stack.enter_context(closing(Workdir(workdir)))
        run_directory.require_shared_storage()
        distributed.run_on_primary(lambda: stack.enter_context(run_directory.hold_lock()))
        _save_recipe(recipe, run_directory, extend=options.extend)
        return _train_stages(recipe, run_directory, options)


def _train_stages(recipe: Recipe, workdir: Workdir, options: TrainOptions) -> StopReason:
    stop_reason, stop_requests = StopReason.NONE, options.stop_requests
    for number, (stage, config) in enumerate(recipe.items(), 1):
        logger.info(f"Stage {number} of {len(recipe)}: {stage}")
        if number > 1:
            start_from = str(workdir.local_root / config.train.start_from)
            config = replace(config, train=replace(config.train, start_from=start_from))
        stop_requests.has_progress = False
        stop_reason = train_stage(config, workdir.root / get_stage_directory(stage), options, stage)
        _copy_stage_model(stage, list(recipe)[number:], workdir)
        if not stop_reason and number < len(recipe):
            # The time limit is ignored after a stage that was already complete. Otherwise, a run
            # with a short limit might never reach its next step.
            may_stop = stop_requests.has_progress or stop_requests.received_signal
            local_reason = stop_requests.reason if may_stop else StopReason.NONE
            if stop_reason := StopReason(distributed.all_reduce_max(local_reason)):
                logger.info(f"Stopped after stage {stage}; run the same command to resume")
        if stop_reason:
            break
    return stop_reason


def _validate_recipe(recipe: Recipe) -> None:
    """Validate all stages up front, so that a later one does not fail after hours of training."""
    for config in recipe.values():
        _validate_batch_size(config.train)
    for previous_stage, stage in itertools.pairwise(recipe):
        validate_start_network(
            Network(recipe[stage].model),
            Network(recipe[previous_stage].model),
            f"stage {stage}: the previous stage",
        )


def _validate_batch_size(config: TrainConfig) -> None:
    device_count, accumulation_steps = jax.device_count(), config.accumulation
    if config.batch_size % (divisor := device_count * accumulation_steps):
        detail = f" x {accumulation_steps} accumulation steps" if accumulation_steps > 1 else ""
        raise InputError(
            f"invalid train.batch_size: expected a multiple of {divisor} "
            f"({device_count} devices{detail}), got {config.batch_size}"
        )


def _validate_compilation_cache() -> None:
    """Require all hosts to share one compilation cache, or to have none.

    Only the primary process writes the cache. On GPUs, a process with a cache miss waits forever
    for one with a cache hit.
    """
    directory = get_compilation_cache_directory()
    distributed.require_equal_across_hosts(
        str(bool(directory)), "whether JAX_COMPILATION_CACHE_DIR is set"
    )
    if directory:
        distributed.require_shared_directory(
            directory, "set JAX_COMPILATION_CACHE_DIR to a shared directory, or unset it"
        )


@distributed.primary_only
def _save_recipe(recipe: Recipe, workdir: Workdir, *, extend: bool) -> None:
    """Write `recipe` to the run directory, if it is compatible with the stored one."""
    if not workdir.has_staged_run():
        if workdir.has_single_run():
            raise workdir.create_mismatch_error(["it has no stages"])
        workdir.require_absent_files(workdir.config_path, workdir.model_path)
    elif (stored_recipe := load_recipe(str(workdir.config_path))) == recipe:
        return
    else:
        _validate_recipe_change(stored_recipe, recipe, workdir, extend=extend)
    workdir.write_config(recipe)


def _validate_recipe_change(
    stored_recipe: Recipe, recipe: Recipe, workdir: Workdir, *, extend: bool
) -> None:
    """Allow changes to stages that have not started, and an extension of the last started one."""
    started_stages = [stage for stage in stored_recipe if _has_stage_started(stage, workdir)]
    if list(recipe)[: len(started_stages)] != started_stages:
        raise workdir.create_mismatch_error(
            [f"it has started the stages {', '.join(started_stages)}"]
        )
    for stage in started_stages:
        stored, requested = get_run_identity(stored_recipe[stage]), get_run_identity(recipe[stage])
        for key in LENGTH_KEYS:
            if stage != started_stages[-1] and requested[key] != stored[key]:
                raise workdir.create_mismatch_error(
                    [f"later stages depend on stages.{stage}.{key} = {stored[key]}"]
                )
        workdir.require_same_identity(stored, requested, extend=extend, stage=stage)


def _has_stage_started(stage: str, workdir: Workdir) -> bool:
    return workdir.fetch_file(get_stage_model_path(stage)).exists()


@distributed.primary_only
def _copy_stage_model(stage: str, later_stages: list[str], workdir: Workdir) -> None:
    """Copy the model of `stage` to the recipe's run directory, unless a later stage has started."""
    content = workdir.fetch_file(get_stage_model_path(stage)).read_bytes()
    is_up_to_date = workdir.model_path.exists() and workdir.model_path.read_bytes() == content
    if not is_up_to_date and not any(_has_stage_started(name, workdir) for name in later_stages):
        write_output(workdir.model_path, content)
        workdir.upload_changes()

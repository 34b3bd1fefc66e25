"""The training loop, which every process runs for every task."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from pdfnet_jax.data.batches import TrainingData
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.pairs import Splits
from pdfnet_jax.data.sources import open_source
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.models.serialization import deserialize_band_config
from pdfnet_jax.train import distributed
from pdfnet_jax.train.initialization import resolve_input_scaling
from pdfnet_jax.train.input_pipeline import iterate_batches
from pdfnet_jax.train.monitoring import create_progress_bar, log_compilation
from pdfnet_jax.train.run import Run, open_run, require_finite
from pdfnet_jax.train.run_config import Config, resolve_epochs
from pdfnet_jax.train.schedules import create_learning_rate_schedule
from pdfnet_jax.train.step import StepOutput, create_parallel_step
from pdfnet_jax.train.stopping import StopReason, StopRequests
from pdfnet_jax.train.tasks import create_task
from pdfnet_jax.train.workdir import read_latest_model

logger = logging.getLogger(__name__)

_PROFILED_STEPS = range(3, 8)  # Earlier steps include compilation.


@dataclass(frozen=True)
class TrainOptions:
    """Options of one invocation, which are not stored with the run.

    Attributes:
        stop_requests: The time limit and the signal state, which request an early stop.
        extend: Whether the run may resume with a larger `train.steps` or `train.epochs`.
        profile: Whether to record a profiler trace.
        splits: Pairs to use instead of the config's data source.
    """

    stop_requests: StopRequests = field(default_factory=StopRequests)
    extend: bool = False
    profile: bool = False
    splits: Splits | None = None


def train_stage(
    config: Config, workdir: str | os.PathLike, options: TrainOptions, stage: str
) -> StopReason:
    """Train one config, or resume its run in `workdir`.

    Args:
        config: The config to train.
        workdir: The run directory, local or `gs://`.
        options: The options of this invocation.
        stage: The stage name, or `UNNAMED_STAGE` for a config without stages.

    Returns:
        The reason for an early stop, or `StopReason.NONE`.
    """
    # A resumed run keeps its input normalization, since a later release might infer another.
    latest_model = distributed.run_on_all(lambda: read_latest_model(workdir))
    band_config = deserialize_band_config(latest_model, str(workdir)) if latest_model else None
    data = _load_data(config, options.splits, band_config)
    config = resolve_epochs(config, len(data.train))
    if config.augment.copy_paste_probability and not data.donors:
        raise InputError(
            "augment.copy_paste_probability requires a training mask whose objects cover 0.1% to "
            "25% of it and do not touch its border"
        )
    input_scaling = distributed.run_on_all(lambda: resolve_input_scaling(config, latest_model))
    with open_run(
        create_task(config, input_scaling), data, workdir, extend=options.extend, stage=stage
    ) as run:
        logger.info(
            f"{len(data.train)} training and {len(data.validation)} validation pairs; "
            f"{jax.device_count()} x {jax.devices()[0].device_kind}; "
            f"at step {run.state.step} of {config.train.steps}"
        )
        if (
            run.state.step == 0
            and config.train.start_from
            and data.validation
            and not run.has_validation_score()
        ):
            # The starting model is a candidate too, so fine-tuning never lowers the best score.
            run.save_checkpoint({"step": 0}, validate=True)
        has_remaining_steps = run.state.step < config.train.steps
        stop_reason = _run_loop(run, options) if has_remaining_steps else StopReason.NONE
        run.write_final_outputs()
        if distributed.is_primary():
            _log_best_model(run, stop_reason)
    return stop_reason


def _log_best_model(run: Run, stop_reason: StopReason) -> None:
    best_model, config = run.checkpoint.best_model, run.task.config.train
    start_from = config.start_from
    if not math.isfinite(best_model.s_measure):
        return
    label = f"{config.export_checkpoint.capitalize()} on validation"
    summary = f"{label}: S {best_model.s_measure:.4f}, at step {best_model.step}"
    first_record = next(iter(run.workdir.read_metrics()), {})
    if best_model.step and first_record.get("step") == 0:
        summary += f"; the starting model has {first_record['validation_s_measure']:.4f}"
    logger.info(summary)
    if start_from and run.state.step and not best_model.step and not stop_reason:
        logger.warning(
            f"No checkpoint improved on train.start_from ({start_from}) in validation, so the "
            "model file contains that model's weights. Training treats unlabeled objects as "
            "background; if only some objects are labeled, use pdfnet adapt"
        )


def _load_data(
    config: Config, splits: Splits | None, band_config: BandConfig | None
) -> TrainingData:
    with ExitStack() as stack:
        if splits is None:
            splits = distributed.run_primary_first(
                lambda: stack.enter_context(open_source(config.data))
            )
        return distributed.run_on_all(
            lambda: prepare_training_data(
                splits,
                size=config.model.size,
                validation_fraction=config.data.validation_share,
                bands=config.data.bands,
                band_config=band_config,
                keep_full_resolution=config.model.has_image_refiner,
                source_size=config.source_size,
            )
        )


def _run_loop(run: Run, options: TrainOptions) -> StopReason:
    """Run the remaining steps, with logging and checkpointing."""
    config, previous_seconds = run.task.config.train, run.checkpoint.elapsed_seconds
    start_time = last_log_time = time.monotonic()
    outputs: list[StepOutput] = []
    step_iterator = _iterate_steps(run, options)
    for step in (progress_bar := create_progress_bar(int(run.state.step), config.steps)):
        outputs.append(next(step_iterator))
        # Blocking on the previous step keeps the progress bar accurate and the devices busy.
        ready_output = outputs[max(len(outputs) - 2, 0)]
        progress_bar.set_postfix(loss=require_finite(ready_output.loss, step), refresh=False)
        stop_reason = StopReason(int(ready_output.stop_reason))
        is_checkpoint_step = step % config.checkpoint_every == 0 or step == config.steps
        if not (is_checkpoint_step or stop_reason) and step % config.log_every:
            continue
        mean_output = jax.tree.map(lambda *values: np.mean(values), *jax.device_get(outputs))
        image_count = len(outputs) * config.batch_size
        record = {
            "step": step,
            "loss": require_finite(mean_output.loss, step),
            **{f"loss/{name}": float(term) for name, term in mean_output.loss_terms.items()},
            "learning_rate": float(create_learning_rate_schedule(config)(step - 1)),
            "images_per_second": image_count / (time.monotonic() - last_log_time),
            "seconds": previous_seconds + time.monotonic() - start_time,
        }
        if is_checkpoint_step or stop_reason:
            # An early stop skips validation, which is slow and could change the selected model.
            run.save_checkpoint(record, validate=is_checkpoint_step)
        else:
            run.log_metrics(record)
        if stop_reason and step < config.steps:
            progress_bar.close()
            logger.info(f"Stopped at step {step}; run the same command to resume")
            return stop_reason
        outputs, last_log_time = [], time.monotonic()
    return StopReason.NONE


def _iterate_steps(run: Run, options: TrainOptions) -> Iterator[StepOutput]:
    """Dispatch one training step per iteration, and update `run.state`."""
    config = run.task.config.train
    examples = distributed.run_on_all(
        lambda: run.task.prepare_examples(run.data.train, run.state.params)
    )
    first_step, scales = int(run.state.step), config.scales
    step_functions = [create_parallel_step(replace(run.task, scale=scale)) for scale in scales]
    batches = iterate_batches(replace(run.data, train=examples), run.task.config, first_step)
    with closing(batches), ExitStack() as profiler_stack:
        for iteration, batch in enumerate(batches):
            step = first_step + iteration
            if options.profile and distributed.is_primary() and iteration == _PROFILED_STEPS.start:
                profiler_stack.enter_context(jax.profiler.trace(run.workdir.tensorboard_directory))
            run_step, is_compiled = step_functions[step % len(scales)], iteration >= len(scales)
            with nullcontext() if is_compiled else log_compilation("the training step"):
                run.state, output = run_step(run.state, batch, options.stop_requests.reason)
            options.stop_requests.has_progress = True
            if iteration == _PROFILED_STEPS[-1] or step == config.steps - 1:
                jax.block_until_ready(output)
                profiler_stack.close()
            yield output

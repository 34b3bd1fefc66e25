"""The state of a training run, with its checkpointing, validation and logging."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import SupportsFloat

import jax
import numpy as np

from pdfnet_jax.data.batches import TrainingData
from pdfnet_jax.errors import InputError
from pdfnet_jax.inference.network_predictor import build_network_predictor
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.io.buckets import read_if_exists, write_file
from pdfnet_jax.models.model_file import write_model_file
from pdfnet_jax.train import distributed
from pdfnet_jax.train.checkpoints import BestModel, Checkpoint, CheckpointStore
from pdfnet_jax.train.initialization import create_zero_state, initialize_train_state
from pdfnet_jax.train.model_export import build_lineage, export_best_model
from pdfnet_jax.train.monitoring import (
    METRIC_LABELS,
    EventWriter,
    draw_curves,
    draw_sample_sheet,
    log_message,
)
from pdfnet_jax.train.run_config import get_run_identity
from pdfnet_jax.train.step import TrainState
from pdfnet_jax.train.tasks import TrainingTask
from pdfnet_jax.train.validation import compute_validation_metrics
from pdfnet_jax.train.workdir import MetricsRecord, Workdir

_MAX_SAMPLE_COUNT = 4


class Run:
    """A training run. All processes call the same methods, but only the primary accesses files.

    Attributes:
        state: The train state after the latest step. The loop updates it.
        checkpoint: The latest checkpoint. It is valid only in the primary process.
    """

    def __init__(
        self, task: TrainingTask, data: TrainingData, workdir: Workdir, resources: ExitStack
    ) -> None:
        self.task, self.data, self.workdir, self._resources = task, data, workdir, resources
        self.state = create_zero_state(task)
        self.checkpoint = _create_initial_checkpoint(self.state)
        self._event_writer: EventWriter | None = None
        self._is_predictor_compiled = False

    @distributed.primary_only
    def restore_or_initialize(self, *, extend: bool, stage: str) -> None:
        """Lock the run directory, and restore its latest checkpoint or start a new run."""
        self._resources.enter_context(self.workdir.hold_lock())
        self._store = self._resources.enter_context(
            closing(CheckpointStore(self.workdir.checkpoint_directory))
        )
        config = self.task.config
        if (step := self._store.latest_step) is None:
            self.checkpoint = _create_initial_checkpoint(initialize_train_state(self.task))
            self.workdir.initialize_run(config, self.data, build_lineage(config, stage))
        else:
            self.workdir.resume_run(config, self.data, step, extend=extend, is_stage=bool(stage))
            self.checkpoint = self._store.restore_checkpoint(self.checkpoint)

    def has_validation_score(self) -> bool:
        """Return whether any checkpoint has been validated."""
        return bool(distributed.all_reduce_max(math.isfinite(self.checkpoint.best_model.s_measure)))

    @distributed.primary_only
    def log_metrics(self, record: MetricsRecord) -> None:
        """Write `record` to TensorBoard and to the metrics log."""
        if not self._event_writer:
            writer = EventWriter(self.workdir.tensorboard_directory, first_step=record["step"])
            self._event_writer = self._resources.enter_context(closing(writer))
        self._event_writer.write_scalars(record)
        self.workdir.append_metrics(record)

    def save_checkpoint(self, record: MetricsRecord, *, validate: bool) -> None:
        """Log `record`, save a checkpoint, and export the best parameters so far.

        Args:
            record: The training metrics of the current step.
            validate: Whether to add validation metrics to `record` and log sample predictions.
        """
        state = jax.tree.map(np.array, self.state)  # Copied: the next step donates these buffers.
        require_finite(sum(param.sum() for param in state.trainable.values()), record["step"])
        trainable = state.trainable if state.ema is None else state.ema
        predictor = build_network_predictor(self.task.network, {**state.frozen, **trainable})
        if validate and self.data.validation:
            record |= self._run_validation(predictor, record["step"])
        self.log_metrics(record)
        if validate:
            self._log_sample_predictions(predictor, record["step"])
        best_model = self.checkpoint.best_model
        s_measure = record.get("validation_s_measure", -math.inf)
        # Before the first validation both scores are -inf, so the latest parameters are selected.
        if s_measure >= best_model.s_measure or self.task.config.train.export_checkpoint == "last":
            best_model = BestModel(int(state.step), s_measure, trainable)
        elapsed_seconds = record.get("seconds", self.checkpoint.elapsed_seconds)
        self.checkpoint = Checkpoint(state, best_model, elapsed_seconds)
        distributed.run_on_primary(self._write_checkpoint_and_model)

    @distributed.primary_only
    def write_final_outputs(self) -> None:
        """Write the curves, and any output that a kill after the last checkpoint left missing."""
        self._write_checkpoint_and_model()
        if records := self.workdir.read_metrics():
            png, path = draw_curves(records), self.workdir.curves_path
            if read_if_exists(path) != png:
                write_file(path, png)

    def _run_validation(self, predictor: Predictor, step: int) -> dict[str, float]:
        if not self._is_predictor_compiled:
            log_message("Compiling the network for validation")
        metrics = compute_validation_metrics(predictor, self.data.validation)
        self._is_predictor_compiled = True
        log_message(
            f"Validation at step {step}: "
            + ", ".join(f"{METRIC_LABELS[key]} {value:.4f}" for key, value in metrics.items())
        )
        return metrics

    def _write_checkpoint_and_model(self) -> None:
        # Upload the log first: the steps before a checkpoint are never run, or logged, again.
        self.workdir.upload_changes()
        self._store.save_checkpoint(self.checkpoint)
        lineage = self.workdir.read_lineage()
        model = export_best_model(self.task, self.data, self.checkpoint, lineage)
        write_model_file(self.workdir.model_path, model)
        self.workdir.upload_changes()

    @distributed.primary_only
    def _log_sample_predictions(self, predictor: Predictor, step: int) -> None:
        assert self._event_writer
        examples = self.data.validation or self.data.train
        samples = examples[:: math.ceil(len(examples) / _MAX_SAMPLE_COUNT)]
        self._event_writer.write_image("predictions", draw_sample_sheet(samples, predictor), step)


@contextmanager
def open_run(
    task: TrainingTask, data: TrainingData, workdir: str | os.PathLike, *, extend: bool, stage: str
) -> Iterator[Run]:
    """Start or resume the run in `workdir`, with the same train state in every process."""
    identity = get_run_identity(task.config, is_stage=bool(stage))
    distributed.require_equal_across_hosts(f"{identity} {data.sha256}", "their config or data")
    with ExitStack() as resources:
        run_directory = resources.enter_context(closing(Workdir(workdir)))
        run_directory.require_shared_storage()
        run = Run(task, data, run_directory, resources)
        run.restore_or_initialize(extend=extend, stage=stage)
        run.state = distributed.broadcast_from_primary(run.checkpoint.state)
        yield run


def require_finite(value: SupportsFloat, step: int) -> float:
    """Return `value` as a float, or raise `InputError` if training has diverged by `step`."""
    if not math.isfinite(value):
        raise InputError(f"training diverged by step {step}; lower train.learning_rate")
    return float(value)


def _create_initial_checkpoint(state: TrainState) -> Checkpoint:
    return Checkpoint(state, BestModel(0, -math.inf, state.trainable), 0.0)

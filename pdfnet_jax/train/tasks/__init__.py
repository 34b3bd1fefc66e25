"""Training tasks. Each supplies the training loop with its examples and its loss."""

from pdfnet_jax.models.network import InputScaling
from pdfnet_jax.train.run_config import Config
from pdfnet_jax.train.tasks.base import SupervisedTask, TrainingTask
from pdfnet_jax.train.tasks.distillation import DistillationTask
from pdfnet_jax.train.tasks.refinement import RefinerTask

__all__ = ["TrainingTask", "create_task"]


def create_task(config: Config, input_scaling: InputScaling = InputScaling()) -> TrainingTask:
    """Return the task that `config` selects: refiner, distillation or supervised training."""
    if config.train.refiner_chip:
        return RefinerTask(config, input_scaling)
    return (DistillationTask if config.train.teacher else SupervisedTask)(config, input_scaling)

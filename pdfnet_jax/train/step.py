"""The data-parallel training step, with gradient accumulation and mixed precision."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from pdfnet_jax.data.augment import AugmentedSample, augment_example
from pdfnet_jax.data.batches import Batch
from pdfnet_jax.models.network import Params
from pdfnet_jax.models.registry import Registry
from pdfnet_jax.train.custom_augmentation import apply_custom_augmentation
from pdfnet_jax.train.forward import DEVICE_AXIS, SampleKeys
from pdfnet_jax.train.losses import LossTerms
from pdfnet_jax.train.run_config import Config, TrainConfig, resolve_training_precision
from pdfnet_jax.train.schedules import LearningRate, create_optimizer
from pdfnet_jax.train.tasks import TrainingTask

_CUSTOM_AUGMENTATION_STREAM = 2**16  # Above the indices that `augment_example` derives keys from.


class TrainState(NamedTuple):
    """The state between steps. It has no device axis, so it restores on any number of devices.

    `ema` is the exponential moving average of `trainable`, or None if `train.ema_decay` is 0.
    """

    step: Any
    trainable: Params
    frozen: Params
    optimizer_state: Any
    ema: Params | None = None

    @property
    def params(self) -> Params:
        """The frozen and the trainable parameters."""
        return {**self.frozen, **self.trainable}


class StepArguments(NamedTuple):
    """The config values that are arguments of the compiled step, so that a sweep compiles once."""

    seed: Any
    learning_rate: LearningRate

    @classmethod
    def from_config(cls, config: TrainConfig) -> "StepArguments":
        """Return the values of `config` as 32-bit scalars."""
        learning_rate = jax.tree.map(np.float32, LearningRate.from_config(config))
        return cls(np.int32(config.seed), learning_rate)


class StepOutput(NamedTuple):
    """The loss of the global batch, and the maximum `StopReason` over all processes."""

    loss: Float[Array, ""]
    loss_terms: LossTerms
    stop_reason: Int[Array, ""]


def train_step(
    task: TrainingTask, state: TrainState, batch: Batch, arguments: StepArguments
) -> tuple[TrainState, Float[Array, ""], LossTerms]:
    """Run one optimizer step on one device's shard of a batch, under the axis `DEVICE_AXIS`.

    Returns:
        The new state, and the loss and its terms, averaged over the global batch.
    """
    config, shard_size = task.config.train, len(batch.images)
    chex.assert_equal_shape_prefix([batch.images, batch.masks], 3)
    # A sample's keys depend on the step and its index in the global batch, not on the sharding.
    step_key = jax.random.fold_in(jax.random.key(arguments.seed), state.step)
    derive_keys = jax.vmap(partial(jax.random.fold_in, step_key))
    global_indices = jax.lax.axis_index(DEVICE_AXIS) * shard_size + jnp.arange(shard_size)

    def compute_mean_loss(
        params: Params, indices: Int[Array, " b"], microbatch: Batch
    ) -> tuple[Float[Array, ""], tuple[LossTerms, Params]]:
        samples = _augment_batch(task, derive_keys(indices), microbatch)
        # Without the barrier, XLA repeats the resampling for each layer that reads the samples.
        samples = jax.lax.optimization_barrier(samples)
        model_keys = derive_keys(config.batch_size + indices)
        terms, statistics = task.compute_loss({**state.params, **params}, samples, model_keys)
        return jnp.mean(sum(terms.values())), (jax.tree.map(jnp.mean, terms), statistics)

    accumulate_gradients = optax.microbatch(
        jax.value_and_grad(compute_mean_loss, has_aux=True),
        argnums=(1, 2),
        microbatch_size=shard_size // config.accumulation if config.accumulation > 1 else None,
        accumulator=optax.microbatching.AccumulationType.MEAN,
    )
    params = task.select_optimized_params(state.trainable)
    with jax.default_matmul_precision(resolve_training_precision(config, jax.default_backend())):
        shard_results = accumulate_gradients(params, global_indices, batch)
    (loss, (terms, statistics)), gradients = jax.lax.pmean(shard_results, DEVICE_AXIS)
    updates, optimizer_state = create_optimizer(config, arguments.learning_rate).update(
        gradients, state.optimizer_state, params, value=loss
    )
    trainable = {**state.trainable, **optax.apply_updates(params, updates), **statistics}
    ema = _update_ema(state, trainable, config.ema_decay)
    return TrainState(state.step + 1, trainable, state.frozen, optimizer_state, ema), loss, terms


def create_parallel_step(
    task: TrainingTask, devices: Sequence[Any] | None = None
) -> Callable[..., tuple[TrainState, StepOutput]]:
    """Map `train_step` over devices with `jax.pmap`.

    Runs in one process share the compiled step if they differ only in their seed, their learning
    rate, or settings that the step does not read.

    Args:
        task: The training task.
        devices: The devices to use. The default is all devices of all processes.

    Returns:
        A function of the train state, whose buffers are donated, this process's shard of a batch,
        and this process's `StopReason`.
    """
    run_device_step = _build_device_step(
        replace(task, config=_strip_runtime_settings(task.config)),
        tuple(devices) if devices else None,
        Registry.replacement_count,
    )
    local_devices = devices or jax.local_devices()
    device_count = len(local_devices)
    replicated_sharding = NamedSharding(Mesh(local_devices, (DEVICE_AXIS,)), PartitionSpec())
    arguments = jax.device_put(StepArguments.from_config(task.config.train), replicated_sharding)

    def run_step(
        state: TrainState, batch: Batch, stop_reason: int = 0
    ) -> tuple[TrainState, StepOutput]:
        if not isinstance(state.step, jax.Array):
            # Host arrays differ in type from the step's outputs, which would cause a recompilation.
            state = jax.device_put(state, replicated_sharding)
        stop_reasons = np.full(device_count, stop_reason, np.int32)
        return run_device_step(state, _shard_batch(batch, device_count), stop_reasons, arguments)

    return run_step


@lru_cache(maxsize=16)
def _build_device_step(
    task: TrainingTask, devices: tuple[Any, ...] | None, replacement_count: int
) -> Callable[..., tuple[TrainState, StepOutput]]:
    """Return the mapped step. `replacement_count` only invalidates the LRU cache."""

    @partial(
        jax.pmap,
        axis_name=DEVICE_AXIS,
        in_axes=(None, 0, 0, None),
        out_axes=None,
        devices=devices,
        donate_argnums=0,
    )
    def run_device_step(
        state: TrainState, batch: Batch, stop_reason: Array, arguments: StepArguments
    ) -> tuple[TrainState, StepOutput]:
        state, loss, terms = train_step(task, state, batch, arguments)
        return state, StepOutput(loss, terms, jax.lax.pmax(stop_reason, DEVICE_AXIS))

    return run_device_step


def _strip_runtime_settings(config: Config) -> Config:
    """Reset the values that the compiled step does not depend on, to form its cache key."""
    train = config.train
    has_constant_schedule = train.schedule == "constant" and not train.warmup_share
    train = replace(
        train,
        seed=0,
        learning_rate=0.0,
        steps=0 if has_constant_schedule else train.steps,
        epochs=0.0,
        start_from=train.start_from and "model",
        backbone_weights="",
        log_every=1,
        checkpoint_every=1,
        export_checkpoint="best",
        data_memory_fraction=0.0,
    )
    return Config(config.model, augment=config.augment, train=train)


def _augment_batch(task: TrainingTask, keys: SampleKeys, batch: Batch) -> AugmentedSample:
    config = task.config.augment
    samples = jax.vmap(partial(augment_example, config=config, size=task.sample_size))(keys, batch)
    if not config.function:
        return samples
    custom_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, _CUSTOM_AUGMENTATION_STREAM)
    return jax.vmap(partial(apply_custom_augmentation, config.function))(custom_keys, samples)


def _update_ema(state: TrainState, trainable: Params, decay: float) -> Params | None:
    """Update the bias-corrected average, in which the initial parameters have no weight."""
    if not decay:
        return None
    step_size = (1 - decay) / -jnp.expm1((state.step + 1) * math.log(decay))
    return optax.incremental_update(trainable, state.ema, step_size)


def _shard_batch(batch: Any, device_count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(device_count, -1, *x.shape[1:]), batch)

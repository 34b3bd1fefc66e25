"""Initialization of the parameters and the train state."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax
import numpy as np

from pdfnet_jax.config import to_dict
from pdfnet_jax.errors import InputError
from pdfnet_jax.models.backbones.pretrained import load_backbone_params, load_input_scaling
from pdfnet_jax.models.model_file import ModelFile, Tensors, read_model_file
from pdfnet_jax.models.network import InputScaling, Network, Params
from pdfnet_jax.models.serialization import deserialize_input_scaling, read_network
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.train.run_config import Config, TrainConfig
from pdfnet_jax.train.schedules import LearningRate, create_optimizer
from pdfnet_jax.train.step import TrainState
from pdfnet_jax.train.tasks import TrainingTask

# The model keys that may differ from those of `train.start_from`. An FCN skip connection, attention
# and a refiner are initialized to have no effect, so they can be added to a trained model.
_CHANGEABLE_MODEL_KEYS = ("size", "overview_size", "fcn_stride", "refiner_resolution")
_ADDABLE_MODEL_KEYS = ("attention_paths", "refiner_widths")
_OUTPUT_BIAS_NAME = "head/logits/bias"


def initialize_train_state(task: TrainingTask) -> TrainState:
    """Create the train state at step 0, with the initial parameters that the config specifies."""
    return create_train_state(task, initialize_params(task.network, task.config.train))


def create_zero_state(task: TrainingTask) -> TrainState:
    """Create an all-zero train state, as the template for a restore or a broadcast."""
    zeros = {
        name: np.zeros(shape, np.float32) for name, shape in task.network.get_param_shapes().items()
    }
    trainable, frozen = _partition_params(task, zeros)
    optimizer = create_optimizer(task.config.train)
    shapes = jax.eval_shape(optimizer.init, task.select_optimized_params(trainable))
    optimizer_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    ema = jax.tree.map(np.array, trainable) if task.config.train.ema_decay else None
    return TrainState(np.zeros((), np.int32), trainable, frozen, optimizer_state, ema)


def create_train_state(task: TrainingTask, params: Params) -> TrainState:
    """Create the train state at step 0 from the network parameters `params`."""
    trainable, frozen = _partition_params(task, params)
    config = task.config.train
    optimizer_state = jax.device_get(
        _initialize_optimizer(
            replace(config, seed=0, learning_rate=0.0),  # So that a sweep compiles it once.
            LearningRate.from_config(config),
            task.select_optimized_params(trainable),
        )
    )
    ema = jax.tree.map(np.array, trainable) if task.config.train.ema_decay else None
    return TrainState(np.zeros((), np.int32), trainable, frozen, optimizer_state, ema)


def initialize_params(network: Network, config: TrainConfig) -> Params:
    """Load `config.start_from` or else the pretrained backbone, and initialize the remainder."""
    loaded_params: Tensors = {}
    if config.start_from:
        loaded_params = _load_start_params(network, config)
    elif network.config.has_backbone:
        loaded_params = load_backbone_params(network, config.backbone_weights)
    if loaded_params.keys() == network.get_param_shapes().keys():
        return loaded_params

    # With this many shapes, the default PRNG takes several times as long to compile.
    key = jax.random.key(config.seed, impl="unsafe_rbg")
    new_params = _initialize_missing_params(network, frozenset(loaded_params), key)
    if config.initial_bias and _OUTPUT_BIAS_NAME not in loaded_params:
        if _OUTPUT_BIAS_NAME not in new_params:
            raise InputError(f"train.initial_bias requires a parameter named {_OUTPUT_BIAS_NAME}")
        new_params[_OUTPUT_BIAS_NAME] += config.initial_bias
    return loaded_params | jax.device_get(new_params)


def resolve_input_scaling(config: Config, latest_model: ModelFile | None) -> InputScaling:
    """Return the input normalization of a resumed run, its starting model, or its backbone."""
    train = config.train
    if latest_model:
        return deserialize_input_scaling(latest_model, "the run's model")
    if train.start_from:
        start_model = read_model_file(resolve_model_path(train.start_from))
        return deserialize_input_scaling(start_model, train.start_from)
    if not config.model.has_backbone:
        return InputScaling()
    return load_input_scaling(config.model.backbone, train.backbone_weights)


def validate_start_network(network: Network, start_network: Network, start_name: str) -> None:
    """Raise `InputError` unless `network` can be initialized from `start_network`.

    Args:
        network: The network to train.
        start_network: The network that supplies the initial parameters.
        start_name: The name of `start_network` in the error message.
    """
    requested_values, start_values = (
        to_dict(each.config) | to_dict(each.scaling) for each in (network, start_network)
    )
    for key, value in start_values.items():
        may_differ = (
            key in _CHANGEABLE_MODEL_KEYS
            or (key in _ADDABLE_MODEL_KEYS and not value)
            or (key == "backbone" and _has_same_backbone_shapes(network, start_network))
        )
        if not may_differ and value != requested_values[key]:
            raise InputError(
                f"{start_name} has model.{key} = {value}, "
                f"but this config has {requested_values[key]}"
            )


@partial(jax.jit, static_argnums=0)
def _initialize_optimizer(config: TrainConfig, learning_rate: LearningRate, params: Params) -> Any:
    return create_optimizer(config, learning_rate).init(params)


@partial(jax.jit, static_argnums=(0, 1))
def _initialize_missing_params(
    network: Network, loaded_names: frozenset[str], key: jax.Array
) -> dict[str, jax.Array]:
    return {name: param for name, param in network.init(key).items() if name not in loaded_names}


def _partition_params(task: TrainingTask, params: Params) -> tuple[Params, Params]:
    """Add the task's auxiliary parameters, and split the result into trainable and frozen."""
    params = {**params, **task.create_auxiliary_params()}
    for pattern in task.config.train.frozen:
        if not any(fnmatchcase(name, pattern.removeprefix("!")) for name in params):
            raise InputError(f"invalid train.frozen: {pattern!r} matches no model parameter")
    frozen = {name: param for name, param in params.items() if not task.is_trainable(name)}
    trainable = {name: param for name, param in params.items() if name not in frozen}
    if not task.select_optimized_params(trainable):
        raise InputError("invalid train.frozen: it leaves no trainable parameter")
    return trainable, frozen


def _has_same_backbone_shapes(network: Network, other_network: Network) -> bool:
    shapes, other_shapes = (
        {name: s for name, s in each.get_param_shapes().items() if name.startswith("backbone/")}
        for each in (network, other_network)
    )
    return shapes == other_shapes


def _load_start_params(network: Network, config: TrainConfig) -> Tensors:
    path = resolve_model_path(config.start_from)
    start_network, params = read_network(path, config.backbone_weights)
    validate_start_network(network, start_network, f"train.start_from: {config.start_from}")
    if start_network.config.backbone != network.config.backbone:
        # Parameters that still have their pretrained values take the new backbone's quantization.
        pretrained_params = load_backbone_params(start_network, config.backbone_weights)
        params |= {
            name: param
            for name, param in load_backbone_params(network, config.backbone_weights).items()
            if np.array_equal(pretrained_params[name], params[name])
        }
    return {name: param for name, param in params.items() if name in network.get_param_shapes()}

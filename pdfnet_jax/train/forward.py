"""The forward pass in training mode, with RNG streams and synchronized batch normalization.

The result does not depend on how the batch is sharded over the devices.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
from flax import linen as nn
from jaxtyping import Array, Float, Key

from pdfnet_jax.models.network import ForwardOutput, Network, Params

DEVICE_AXIS = "devices"
_GROUP_AXIS = "groups"

SampleKeys = Key[Array, " b"]


def run_training_forward(
    network: Network,
    params: Params,
    images: Float[Array, "b h w 3"],
    keys: SampleKeys,
    mutable_statistics: Collection[str],
) -> ForwardOutput:
    """Run the network on one device's shard of a batch. Sown losses have one value per image.

    Args:
        network: The network.
        params: Its parameters and batch statistics.
        images: The augmented images.
        keys: One PRNG key per image.
        mutable_statistics: Names of the batch statistics to update. The other batch normalization
            layers use their running averages.
    """
    layout = network.get_layout()
    # A module samples a whole batch's masks from one key, and may reduce a loss over the batch. So
    # that neither depends on the sharding, each image is its own batch.
    is_per_image = bool(layout.rng_streams or layout.loss_collections)
    if not (is_per_image or mutable_statistics):
        return network.forward(params, images)
    group_count = len(images) if is_per_image else 1
    apply_network = partial(network.forward, params, update_statistics=bool(mutable_statistics))
    with nn.intercept_methods(partial(_synchronize_batch_norm, mutable_statistics)):
        output = jax.vmap(apply_network, axis_name=_GROUP_AXIS)(
            images.reshape(group_count, -1, *images.shape[1:]), keys[:group_count]
        )
    logits, features, auxiliary_outputs = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2),
        (output.logits, output.features, output.auxiliary_outputs),
    )
    statistics = {name: output.statistics[name].mean(axis=0) for name in mutable_statistics}
    return ForwardOutput(logits, features, statistics, auxiliary_outputs, output.losses)


def _synchronize_batch_norm(
    mutable_statistics: Collection[str], method: Callable, args: tuple, kwargs: dict, context: Any
) -> Any:
    """Make each `nn.BatchNorm` reduce over all devices, or use its running averages if frozen."""
    layer, axis_names = context.module, (_GROUP_AXIS, DEVICE_AXIS)
    is_batch_norm = isinstance(layer, nn.BatchNorm) and context.method_name == "__call__"
    if not is_batch_norm or layer.axis_name == axis_names:
        return method(*args, **kwargs)
    clone_layer = partial(layer.clone, parent=layer.scope, axis_name=axis_names)
    if "/".join((*layer.path, "mean")) in mutable_statistics:
        return clone_layer()(*args, **kwargs)
    return clone_layer(use_running_average=True)(args[0])

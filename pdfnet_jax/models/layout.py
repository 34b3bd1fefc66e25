"""What a Flax module needs from its caller: its variables, RNG streams and loss collections."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jaxtyping import Array

BATCH_STATS = "batch_stats"


class ParamLayout(NamedTuple):
    """The structure of a network's parameters.

    Attributes:
        shapes: The shape of each tensor, by name.
        statistics: The names of the tensors that are batch statistics.
        rng_streams: The RNG streams that its modules ask for, such as "dropout".
        loss_collections: The collections that its modules sow losses into, such as "losses".
    """

    shapes: dict[str, tuple[int, ...]]
    statistics: frozenset[str]
    rng_streams: tuple[str, ...]
    loss_collections: tuple[str, ...]


def initialize_variables(module: nn.Module, size: int, rngs: dict[str, Array]) -> Mapping[str, Any]:
    """Return the Flax collections of `module`, for images of `size` x `size` pixels."""
    return module.init(rngs, jnp.zeros((1, size, size, 3)))


def flatten_collection(variables: Mapping[str, Any], collection: str) -> dict[str, Any]:
    """Return the variables of `collection` by tensor name."""
    return flatten_dict(variables.get(collection, {}), sep="/")


def trace_layout(module: nn.Module, size: int) -> ParamLayout:
    """Trace the initialization of `module`, without allocating its parameters."""
    key = jax.eval_shape(lambda: jax.random.key(0))
    requested_streams = {"params"}

    class RecordingRngs(dict):
        def __contains__(self, stream: Any) -> bool:  # `has_rng` and `make_rng` both call this.
            requested_streams.add(stream)
            return super().__contains__(stream)

    def record_streams(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if (scope := context.module.scope) is not None:
            scope.rngs = RecordingRngs(scope.rngs)
        return method(*args, **kwargs)

    rngs: dict[str, Any] = {}
    # Code that runs only if one stream exists may ask for another.
    while rngs.keys() != requested_streams:
        rngs = dict.fromkeys(requested_streams, key)
        with nn.intercept_methods(record_streams):
            variables = jax.eval_shape(lambda rngs: initialize_variables(module, size, rngs), rngs)
    params, statistics = (flatten_collection(variables, name) for name in ("params", BATCH_STATS))
    return ParamLayout(
        {name: param.shape for name, param in (params | statistics).items()},
        frozenset(statistics),
        tuple(sorted(requested_streams - {"params"})),
        tuple(name for name in variables if "loss" in name),
    )

"""The predictor of a neural network."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax

from pdfnet_jax.batching import DeviceBatcher
from pdfnet_jax.inference.device_program import DevicePredictor
from pdfnet_jax.inference.edge_refinement import refine_edges
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.models import trace_cache
from pdfnet_jax.models.layers import merge_lora
from pdfnet_jax.models.network import Network, Params

_TRACE_OPTIONS = ("jax_default_matmul_precision", "jax_enable_x64")


def build_network_predictor(
    network: Network,
    params: Params,
    devices: Sequence[Any] | None = None,
    precision: str | None = None,
) -> Predictor:
    """Return the predictor of `network`.

    Args:
        network: The model definition.
        params: Its parameters. LoRA factors are merged into their kernels.
        devices: The devices that run batches. The default is all local accelerators. With none,
            images run one at a time on JAX's default device.
        precision: A value for `jax.default_matmul_precision`, or None for bfloat16 on
            accelerators and JAX's current value on a CPU.
    """
    params = jax.device_put(merge_lora(params))
    logits = DeviceBatcher(partial(_call_method, precision, "__call__", network), params, devices)
    refine = partial(_call_method, precision, "refine_logits", network, params)
    return Predictor(
        logits,
        network.config.size,
        refine_edges=partial(refine_edges, refine) if network.config.has_image_refiner else None,
        capacity=logits.capacity,
        device_predictor=DevicePredictor.create(network, params, precision or "bfloat16", devices),
    )


def _call_method(precision: str | None, method: str, *arguments: Any) -> jax.Array:
    """Call a network's method under jit. Unlike a jitted function, this can be pickled."""
    with jax.default_matmul_precision(precision) if precision else nullcontext():
        return _call_traced(method, *arguments)


@partial(jax.jit, static_argnums=(0, 1))
def _call_traced(method: str, network: Network, *arguments: Any) -> jax.Array:
    function = getattr(network, method)
    # An accelerator's fused attention is a custom call, which `jax.export` cannot serialize.
    if jax.default_backend() != "cpu" or not (cache_directory := network.get_trace_directory()):
        return function(*arguments)
    input_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    settings = [jax.config.values[name] for name in _TRACE_OPTIONS]
    serialized = trace_cache.load_or_trace(
        lambda: jax.export.export(jax.jit(function))(*input_types).serialize(),
        cache_directory,
        (method, network, input_types, settings),
    )
    return jax.export.deserialize(bytearray(serialized)).call(*arguments)

"""Custom derivative rules, and the reference mode that disables the optimized operations."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

Operation = Callable[..., Array]
VJPRule = Callable[[tuple[Array, ...], Array], tuple[Array, ...]]
"""Maps an operation's inputs and its output's cotangent to the cotangents of the inputs."""

_reference_mode = ContextVar("reference_mode", default=False)


@contextmanager
def use_reference_ops() -> Iterator[None]:
    """Trace the reference implementations: standard JAX primitives that exporters support."""
    token = _reference_mode.set(True)
    try:
        yield
    finally:
        _reference_mode.reset(token)


def is_reference_mode() -> bool:
    """Return whether `use_reference_ops` is active."""
    return _reference_mode.get()


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Apply ReLU. Its backward pass saves only the output, where JAX's also saves the input."""
    return jax.nn.relu(x) if is_reference_mode() else _custom_relu(x)


_custom_relu = jax.custom_jvp(jax.nn.relu)


@_custom_relu.defjvp
def _compute_relu_jvp(inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The next layer already saves the output. The barrier stops XLA from saving the input as well.
    output = jax.lax.optimization_barrier(_custom_relu(*inputs))
    return output, jnp.where(output > 0, *tangents, 0)


# Computes an operation's output tangent, and transposes to its VJP rule. The operands are the
# primal output (which provides the abstract value), the inputs, and the input tangents.
_tangent_p = Primitive("tangent")


def with_vjp(vjp_rule: VJPRule) -> Callable[[Operation], Operation]:
    """Return a decorator that makes reverse-mode differentiation of an operation use `vjp_rule`.

    Unlike with `jax.custom_vjp`, the operation still supports forward mode. Its first argument
    must be a batch whose elements are processed independently. Any other arguments are weights.
    """

    def decorate_operation(operation: Operation) -> Operation:
        custom_operation = jax.custom_jvp(operation)

        @custom_operation.defjvp
        def compute_jvp(
            inputs: tuple[Array, ...], tangents: tuple[Array, ...]
        ) -> tuple[Array, Array]:
            output = custom_operation(*inputs)
            operands = output, *inputs, *tangents
            return output, _tangent_p.bind(*operands, operation=operation, vjp_rule=vjp_rule)

        return custom_operation

    return decorate_operation


def _split_operands(operands: tuple) -> tuple[tuple, tuple]:
    """Return the inputs and the input tangents."""
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


def _compute_tangent(_: Array, *operands: Array, operation: Operation, vjp_rule: VJPRule) -> Array:
    return jax.jvp(operation, *_split_operands(operands))[1]


def _transpose_tangent(
    cotangent: Any, _: Array, *operands: Any, vjp_rule: VJPRule, **__: Any
) -> list:
    inputs, tangents = _split_operands(operands)
    input_cotangents = vjp_rule(inputs, ad.instantiate_zeros(cotangent))
    return [None] * (1 + len(inputs)) + [
        input_cotangent if ad.is_undefined_primal(tangent) else None
        for tangent, input_cotangent in zip(tangents, input_cotangents, strict=True)
    ]


def _batch_tangent(
    operands: Any, axes: Any, *, operation: Operation, vjp_rule: VJPRule
) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    axis_size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    batch_indices = (0, 1, 1 + len(operands) // 2)  # The output, the first input, and its tangent.
    if any(axis is not None for index, axis in enumerate(axes) if index not in batch_indices):
        mapped_operands = (batching.bdim_at_front(x, axis, axis_size) for x, axis in pairs)
        mapped_rules = {"operation": jax.vmap(operation), "vjp_rule": jax.vmap(vjp_rule)}
        return _tangent_p.bind(*mapped_operands, **mapped_rules), 0
    # The weights are not mapped. Merging the mapped axis into the batch axis computes one weight
    # gradient, and not one per mapped element.
    merged_operands = (
        jax.lax.collapse(batching.bdim_at_front(x, axis, axis_size), 0, 2)
        if index in batch_indices
        else x
        for index, (x, axis) in enumerate(pairs)
    )
    tangent = _tangent_p.bind(*merged_operands, operation=operation, vjp_rule=vjp_rule)
    return tangent.reshape(axis_size, -1, *tangent.shape[1:]), 0


def _differentiate_tangent(operands: Any, tangents: Any, **rules: Any) -> tuple[Array, Array]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_compute_tangent, **rules), tuple(operands), tangents)


_tangent_p.def_impl(_compute_tangent)
_tangent_p.def_abstract_eval(lambda output, *_, **__: output)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_compute_tangent, multiple_results=False))
ad.primitive_jvps[_tangent_p] = _differentiate_tangent
ad.primitive_transposes[_tangent_p] = _transpose_tangent
batching.primitive_batchers[_tangent_p] = _batch_tangent

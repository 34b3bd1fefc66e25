from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pdfnet_jax import ops
from tests.ops.helpers import (
    apply_reference_conv,
    apply_reference_depthwise_conv,
    assert_leaves_close,
    assert_value_and_vjp_close,
    sample_normal,
)

pytestmark = pytest.mark.usefixtures("xla_optimizations")


def apply_transformations(operation, x, *weights):
    """Return the results of nested `vmap`, `jvp` and `grad` transformations of `operation`."""

    def compute_loss(*inputs):
        return jnp.square(operation(*inputs)).sum()

    inputs, stacked_inputs = (x, *weights), jnp.stack([x, x[..., ::-1]])
    tangents = tuple(array[..., ::-1] for array in inputs)
    stacked_weights = [jnp.stack([weight, 2 * weight]) for weight in weights]
    return (
        jax.vmap(lambda t: jax.jvp(operation, inputs, (t, *tangents[1:]))[1])(stacked_inputs),
        jax.jvp(jax.grad(compute_loss), inputs, tangents)[1],
        jax.grad(lambda w: jax.vmap(lambda x: compute_loss(x, *w))(stacked_inputs).sum())(weights),
        jax.grad(lambda ws: jax.vmap(lambda w: compute_loss(x, *w))(ws).sum())(stacked_weights),
    )


@pytest.mark.parametrize(
    ("operation", "reference", "shapes"),
    [
        (ops.conv, apply_reference_conv, [(2, 9, 14, 16), (3, 3, 16, 16)]),
        (ops.depthwise_conv, apply_reference_depthwise_conv, [(1, 5, 6, 3), (3, 3, 3)]),
        (ops.lora_matmul, lambda x, w, a, b: x @ (w + a @ b), [(5, 6), (6, 7), (6, 2), (2, 7)]),
    ],
)
def test_with_vjp_supports_nested_transformations(operation, reference, shapes):
    inputs = [sample_normal(*shape) for shape in shapes]
    actual, expected = (
        jax.jit(partial(apply_transformations, function))(*inputs)
        for function in (operation, reference)
    )
    assert_leaves_close(actual, expected, tolerance=1e-4)


def test_optimization_barrier_prevents_fusion():
    """The optimized operations depend on this behavior of XLA."""

    def count_fusions(barrier):
        lowered = jax.jit(lambda x: barrier(2 * x + 1) ** 2 + 3).lower(sample_normal(999))
        return lowered.compile().as_text().count(" fusion(")

    assert (count_fusions(lax.optimization_barrier), count_fusions(lambda x: x)) == (2, 1)


@pytest.fixture
def input_with_zeros():
    return sample_normal(3, 5).at[0].set(0)


def test_relu_matches_jax_in_reverse_mode(input_with_zeros):
    assert_value_and_vjp_close(ops.relu, jax.nn.relu, input_with_zeros)


def test_relu_matches_jax_in_forward_mode(input_with_zeros):
    arguments = (input_with_zeros,), (input_with_zeros + 1,)
    chex.assert_trees_all_equal(jax.jvp(ops.relu, *arguments), jax.jvp(jax.nn.relu, *arguments))


def test_backward_pass_saves_one_activation_per_layer():
    x = np.zeros((2, 48, 48, 32), np.float32)

    def compute_loss(kernels, x):
        for kernel in kernels:
            x = ops.relu(ops.conv(x, kernel) + 1)
        return x.sum()

    def measure_temporary_bytes(depth):
        kernels = [np.zeros((3, 3, 32, 32), np.float32)] * depth
        compiled = jax.jit(jax.grad(compute_loss)).lower(kernels, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert (measure_temporary_bytes(7) - measure_temporary_bytes(3)) / 4 < 1.3 * x.nbytes

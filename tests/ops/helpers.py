from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def sample_normal(*shape):
    """Return standard normal values, seeded by `shape`."""
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def apply_reference_conv(x, kernel):
    group_count, layout = x.shape[-1] // kernel.shape[2], ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, group_count)


def apply_reference_depthwise_conv(x, kernel):
    return apply_reference_conv(x, kernel[:, :, None])


def sample_cotangent(shape):
    """Return normal values that differ from those of an input of the same shape."""
    return sample_normal(*shape)[::-1, ::-1]


def compute_value_and_vjp(function, *inputs):
    value, vjp = jax.vjp(function, *inputs)
    return value, *vjp(sample_cotangent(value.shape))


def assert_leaves_close(actual, expected, *, tolerance):
    """Compare two pytrees, with `tolerance` relative to each expected leaf's largest magnitude."""
    leaves = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for actual_leaf, expected_leaf in leaves:
        atol = tolerance * abs(expected_leaf).max()
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=atol)


def assert_value_and_vjp_close(operation, reference, *inputs):
    actual, expected = (
        jax.jit(partial(compute_value_and_vjp, function))(*inputs)
        for function in (operation, reference)
    )
    assert_leaves_close(actual, expected, tolerance=5e-5)

"""Depthwise convolution for CPUs, where XLA's native kernel is slow."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pdfnet_jax.ops.derivatives import with_vjp

Features = Float[Array, "b h w c"]
Kernel = Float[Array, "k k c"]


def _extract_shifted_slices(x: Features, kernel_size: int) -> list[Features]:
    """Return the zero-padded input of each kernel tap, in row-major order."""
    batch_size, height, width, channels = x.shape
    padding = (kernel_size // 2, kernel_size // 2)
    padded = lax.optimization_barrier(jnp.pad(x, ((0, 0), padding, padding, (0, 0))))
    return [
        lax.slice(padded, (0, i, j, 0), (batch_size, i + height, j + width, channels))
        for i in range(kernel_size)
        for j in range(kernel_size)
    ]


@jax.jit
def _compute_depthwise_vjp(
    inputs: tuple[Features, Kernel], cotangent: Features
) -> tuple[Features, Kernel]:
    x, kernel = inputs
    # If the kernel is frozen, XLA eliminates this expensive gradient as dead code.
    tap_gradients = [
        jnp.sum(shifted * cotangent, axis=(0, 1, 2))
        for shifted in _extract_shifted_slices(x, len(kernel))
    ]
    input_gradient = shift_add_depthwise_conv(cotangent, kernel[::-1, ::-1])
    return input_gradient, jnp.stack(tap_gradients).reshape(kernel.shape)


@with_vjp(_compute_depthwise_vjp)
@jax.jit
def shift_add_depthwise_conv(x: Features, kernel: Kernel) -> Features:
    """Compute a depthwise convolution as a sum of shifted slices, which XLA fuses into one loop."""
    taps = lax.split(kernel.ravel(), [x.shape[-1]] * len(kernel) ** 2)
    terms = (
        lax.mul(shifted, lax.broadcast_in_dim(tap, x.shape, [3]))
        for shifted, tap in zip(_extract_shifted_slices(x, len(kernel)), taps, strict=True)
    )
    return lax.optimization_barrier(functools.reduce(lax.add, terms))

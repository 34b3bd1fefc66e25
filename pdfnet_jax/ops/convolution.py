"""Stride-1 convolutions with odd kernel sizes and "SAME" padding, dispatched by platform."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from pdfnet_jax.ops.depthwise import shift_add_depthwise_conv
from pdfnet_jax.ops.derivatives import is_reference_mode
from pdfnet_jax.ops.products import is_bfloat16_precision, matmul
from pdfnet_jax.ops.resampling import resize
from pdfnet_jax.ops.winograd import winograd_conv

Features = Float[Array, "b h w c"]
Kernel = Float[Array, "k k c d"]
DepthwiseKernel = Float[Array, "k k c"]

# Below these counts, the Winograd transforms cost more than the multiplications that they save.
_MIN_WINOGRAD_CHANNELS = 16
_MIN_WINOGRAD_PIXELS = 200
# From this scale factor, it is faster to apply the kernel before upsampling.
_MIN_FUSED_SCALE = 4


def conv(x: Features, kernel: Kernel) -> Float[Array, "b h w d"]:
    """Cross-correlate `x` (NHWC) with a dense `kernel` (HWIO)."""
    if is_reference_mode():
        return _apply_native_conv(x, kernel)
    if len(kernel) == 1:
        return matmul(x, kernel[0, 0])
    accelerator_conv = _apply_bfloat16_conv if is_bfloat16_precision() else _apply_native_conv
    return lax.platform_dependent(x, kernel, cpu=_apply_cpu_conv, default=accelerator_conv)


def conv_upsampled(
    feature_maps: Sequence[Float[Array, "b _h _w _c"]], size: tuple[int, ...], kernel: Kernel
) -> Float[Array, "b H W d"]:
    """Resize feature maps bilinearly, concatenate their channels, and convolve the result.

    Args:
        feature_maps: The inputs, at any resolutions.
        size: The output's (height, width).
        kernel: An HWIO kernel over the concatenated channels.
    """
    channel_offsets = np.cumsum([x.shape[-1] for x in feature_maps[:-1]], dtype=int)
    kernel_slices = jnp.split(kernel, channel_offsets, axis=2)
    terms, resized_maps, resized_kernels = [], [], []
    for x, kernel_slice in zip(feature_maps, kernel_slices, strict=True):
        if _MIN_FUSED_SCALE * x.shape[1] <= size[0] and not is_reference_mode():
            terms.append(_apply_fused_resize_conv(x, kernel_slice, size))
        else:
            resized_maps.append(resize(x, size))
            resized_kernels.append(kernel_slice)
    if resized_maps:
        concatenated = jnp.concatenate(resized_maps, axis=-1)
        terms.append(conv(concatenated, jnp.concatenate(resized_kernels, axis=2)))
    return sum(terms[1:], terms[0])


def depthwise_conv(x: Features, kernel: DepthwiseKernel) -> Features:
    """Cross-correlate each channel of `x` with the same channel of `kernel`."""
    if is_reference_mode():
        return _apply_native_depthwise_conv(x, kernel)
    return lax.platform_dependent(
        x, kernel, cpu=shift_add_depthwise_conv, default=_apply_native_depthwise_conv
    )


def _apply_cpu_conv(x: Features, kernel: Kernel) -> Float[Array, "b h w d"]:
    kernel_size, _, in_channels, out_channels = kernel.shape
    pixel_count = x.size // in_channels
    is_small = in_channels < _MIN_WINOGRAD_CHANNELS or pixel_count < _MIN_WINOGRAD_PIXELS
    if kernel_size != 3 or is_small:
        return _apply_native_conv(x, kernel)
    if out_channels < _MIN_WINOGRAD_CHANNELS:
        return _apply_shift_add_conv(x, kernel)
    return winograd_conv(x, kernel)


def _apply_shift_add_conv(x: Features, kernel: Kernel) -> Float[Array, "b h w d"]:
    """Contract the input channels first, so that only the few output channels are shifted."""
    _, height, width, _ = x.shape
    padding = ((0, 0), (1, 1), (1, 1), (0, 0), (0, 0), (0, 0))
    products = jnp.pad(_compute_tap_products(x, kernel), padding)
    terms = [products[:, i : i + height, j : j + width, j, i] for i, j in np.ndindex(3, 3)]
    return sum(terms[1:], terms[0])


def _compute_tap_products(x: Features, kernel: Kernel) -> Float[Array, "b h w k k d"]:
    """Multiply each pixel by each kernel tap. The tap axes are ordered (column, row)."""
    products = matmul(x, kernel.transpose(2, 1, 0, 3).reshape(x.shape[-1], -1))
    return products.reshape(*x.shape[:3], len(kernel), len(kernel), -1)


def _apply_fused_resize_conv(
    x: Features, kernel: Kernel, size: tuple[int, ...]
) -> Float[Array, "b H W d"]:
    """Compute `conv(resize(x, size), kernel)`, contracting channels at the resolution of `x`.

    The contraction commutes with resizing. One matrix per axis then resizes, shifts and sums the
    tap products.
    """
    kernel_size, (batch_size, height, width, _) = len(kernel), x.shape

    def upsample_axis(
        products: Float[Array, "n sources d"], length: int
    ) -> Float[Array, "n length d"]:
        input_length, padding = products.shape[1] // kernel_size, kernel_size // 2
        interpolation = jax.image.resize(jnp.eye(input_length), (length, input_length), "bilinear")
        padded = jnp.pad(interpolation, ((padding, padding), (0, 0)))
        matrix = jnp.dstack([padded[shift : shift + length] for shift in range(kernel_size)])
        # Repeating the matrix is cheaper than transposing the result.
        return matrix.reshape(1, length, -1).repeat(len(products), axis=0) @ products

    products = _compute_tap_products(x, kernel)
    rows = upsample_axis(products.reshape(batch_size * height, width * kernel_size, -1), size[1])
    rows = rows.reshape(batch_size, height, size[1], kernel_size, -1).swapaxes(2, 3)
    output = upsample_axis(rows.reshape(batch_size, height * kernel_size, -1), size[0])
    return output.reshape(batch_size, *size, -1)


def _apply_native_conv(x: Array, kernel: Array, group_count: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=group_count
    )


def _apply_bfloat16_conv(x: Array, kernel: Array) -> Array:
    return _apply_native_conv(x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)).astype(x.dtype)


def _apply_native_depthwise_conv(x: Features, kernel: DepthwiseKernel) -> Features:
    return _apply_native_conv(x, kernel[:, :, None], group_count=x.shape[-1])

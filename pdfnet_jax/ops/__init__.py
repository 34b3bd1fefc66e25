"""Convolution, matmul, attention and resizing in NHWC: the only platform-dependent code."""

from pdfnet_jax.ops.convolution import conv, conv_upsampled, depthwise_conv
from pdfnet_jax.ops.derivatives import relu, use_reference_ops
from pdfnet_jax.ops.products import dot_product_attention, lora_matmul, matmul
from pdfnet_jax.ops.resampling import from_patches, max_pool, resize, to_patches

__all__ = [
    "conv",
    "conv_upsampled",
    "depthwise_conv",
    "dot_product_attention",
    "from_patches",
    "lora_matmul",
    "matmul",
    "max_pool",
    "relu",
    "resize",
    "to_patches",
    "use_reference_ops",
]

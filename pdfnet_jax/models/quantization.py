"""Symmetric per-channel int8 quantization of stored tensors."""

import jax.numpy as jnp
import numpy as np

from pdfnet_jax.models.model_file import Tensors

_SCALE_SUFFIX = ":scale"  # Appended to a tensor's name to form the stored name of its scales.
_MIN_QUANTIZED_SIZE = 4096  # Smaller tensors, such as biases, save little and are more sensitive.


def quantize_tensors(tensors: Tensors) -> Tensors:
    """Convert each large tensor to int8 with one scale per output channel, and others to float32.

    Quantizing the dequantized result again is lossless.
    """
    quantized = {}
    for name, tensor in tensors.items():
        quantized[name] = tensor = np.asarray(tensor, np.float32)
        if tensor.ndim > 1 and tensor.size >= _MIN_QUANTIZED_SIZE:
            max_abs = np.abs(tensor).max(axis=tuple(range(tensor.ndim - 1)))
            # The product of a bfloat16 scale and an int8 is exact in float32, on every platform.
            scale = (max_abs / 127).clip(min=1e-30).astype(jnp.bfloat16).astype(np.float32)
            quantized[name] = np.rint(tensor / scale).astype(np.int8)
            quantized[name + _SCALE_SUFFIX] = scale
    return quantized


def dequantize_tensors(tensors: Tensors) -> Tensors:
    """Convert stored tensors to float32, applying the scales of those that are int8.

    Raises:
        ValueError: If the scales of an int8 tensor are missing or have the wrong shape.
    """
    dequantized = {}
    for name, tensor in tensors.items():
        if tensor.dtype == np.int8:
            scale = tensors.get(name + _SCALE_SUFFIX)
            if scale is None or scale.shape != tensor.shape[-1:]:
                raise ValueError(
                    f"invalid scales of the int8 tensor {name}: expected shape "
                    f"{tensor.shape[-1:]}, got {'no scales' if scale is None else scale.shape}"
                )
            dequantized[name] = np.multiply(tensor, scale, dtype=np.float32)
        elif not name.endswith(_SCALE_SUFFIX):
            dequantized[name] = tensor.astype(np.float32)
    return dequantized

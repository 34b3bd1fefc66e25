import chex
import numpy as np
import pytest

from pdfnet_jax.models.quantization import dequantize_tensors, quantize_tensors


@pytest.fixture
def params():
    """A kernel whose output channels span several orders of magnitude, or are zero; a bias."""
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((3, 3, 64, 8), np.float32) * np.float32(10) ** np.arange(-4, 4)
    kernel[..., 0] = 0
    return {"kernel": kernel.astype(np.float32), "bias": rng.standard_normal(8, np.float32)}


def test_quantize_tensors_stores_int8_with_scales(params):
    dtypes = {name: tensor.dtype.name for name, tensor in quantize_tensors(params).items()}
    assert dtypes == {"kernel": "int8", "kernel:scale": "float32", "bias": "float32"}


def test_dequantize_tensors_restores_names(params):
    assert dequantize_tensors(quantize_tensors(params)).keys() == params.keys()


def test_quantization_preserves_small_tensors(params):
    restored = dequantize_tensors(quantize_tensors(params))
    np.testing.assert_array_equal(restored["bias"], params["bias"])


def test_quantization_error_is_within_half_a_step_per_channel(params):
    restored = dequantize_tensors(quantize_tensors(params))
    max_error = np.abs(restored["kernel"] - params["kernel"]).max(axis=(0, 1, 2))
    assert (max_error <= np.abs(params["kernel"]).max(axis=(0, 1, 2)) / 253).all()


def test_quantization_is_idempotent(params):
    quantized = quantize_tensors(params)
    chex.assert_trees_all_equal(quantize_tensors(dequantize_tensors(quantized)), quantized)

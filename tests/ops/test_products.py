from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax import ops
from tests.ops.helpers import compute_value_and_vjp, sample_cotangent, sample_normal

pytestmark = pytest.mark.usefixtures("xla_optimizations")


def test_lora_matmul_matches_reference():
    inputs = [sample_normal(*shape) for shape in [(2, 5, 6), (6, 7), (6, 2), (2, 7)]]
    actual = compute_value_and_vjp(ops.lora_matmul, *inputs)
    expected = compute_value_and_vjp(lambda x, w, a, b: x @ w + x @ a @ b, *inputs)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


def test_matmul_rounds_operands_and_cotangent_to_bfloat16():
    x, kernel, cotangent = sample_normal(9, 300), sample_normal(300, 7), sample_cotangent((9, 7))
    with jax.default_matmul_precision("bfloat16"):
        actual = jax.jit(partial(compute_value_and_vjp, ops.matmul))(x, kernel)
    x, kernel, cotangent = (
        np.float64(array.astype("bfloat16")) for array in (x, kernel, cotangent)
    )
    expected = x @ kernel, cotangent @ kernel.T, x.T @ cotangent
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


@pytest.mark.parametrize("key_count", [7, 4])
def test_accelerator_attention_matches_float32(monkeypatch, key_count):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2, n, 16), np.float32) for n in (7, key_count, key_count)]

    def compute_output_and_gradient():
        def compute_loss(*inputs):
            return jnp.square(output := ops.dot_product_attention(*inputs, 8)).sum(), output

        return jax.jit(jax.grad(compute_loss, argnums=1, has_aux=True))(*inputs)

    expected = compute_output_and_gradient()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.default_matmul_precision("bfloat16"):
        actual = compute_output_and_gradient()
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert 0 < np.abs(actual_array - expected_array).max() < 0.03 * np.abs(expected_array).max()


@pytest.mark.parametrize(
    ("platform", "expected"), [("cuda", "bf16"), ("tpu", "bf16"), ("cpu", "f32")]
)
def test_bfloat16_product_is_stored_in_bfloat16_on_accelerators(platform, expected):
    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(ops.matmul).trace(np.ones((3, 4), "f4"), np.ones((4, 5), "f4"))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert f"(tensor<3x4xbf16>, tensor<4x5xbf16>) -> tensor<3x5x{expected}>" in text

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax import ops
from tests.ops.helpers import (
    apply_reference_conv,
    apply_reference_depthwise_conv,
    assert_value_and_vjp_close,
    compute_value_and_vjp,
    sample_normal,
)

pytestmark = pytest.mark.usefixtures("xla_optimizations")


@pytest.mark.parametrize(
    ("shape", "kernel_size"), [((2, 9, 13, 5), 7), ((1, 2, 3, 1), 5), ((3, 8, 8, 4), 3)]
)
def test_depthwise_conv_matches_reference(shape, kernel_size):
    inputs = sample_normal(*shape), sample_normal(kernel_size, kernel_size, shape[-1])
    actual = compute_value_and_vjp(ops.depthwise_conv, *inputs)
    expected = compute_value_and_vjp(apply_reference_depthwise_conv, *inputs)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "kernel_size", "out_channels"),
    [
        ((2, 5, 7, 3), 1, 4),
        ((2, 5, 7, 3), 3, 20),
        ((2, 9, 14, 17), 3, 16),
        ((70, 1, 3, 16), 3, 19),
        ((1, 16, 16, 130), 3, 40),
        ((2, 41, 47, 16), 3, 18),  # Large enough for a Winograd tile size of 6.
        ((3, 7, 11, 16), 3, 2),
        ((1, 6, 6, 16), 7, 16),
    ],
)
def test_conv_matches_reference(shape, kernel_size, out_channels):
    kernel = sample_normal(kernel_size, kernel_size, shape[-1], out_channels)
    assert_value_and_vjp_close(ops.conv, apply_reference_conv, sample_normal(*shape), kernel)


@pytest.mark.parametrize(
    ("output_size", "input_sizes"),
    [
        ((16, 8), [(16, 8), (8, 4), (4, 2), (1, 1)]),
        ((13, 11), [(3, 2), (13, 11)]),
        ((8, 8), [(2, 2)]),
    ],
)
def test_conv_upsampled_matches_unfused_reference(output_size, input_sizes):
    def apply_fused(feature_maps, kernel):
        return ops.conv_upsampled(feature_maps, output_size, kernel)

    def apply_unfused(feature_maps, kernel):
        resized = [
            jax.image.resize(x, (2, *output_size, x.shape[-1]), "bilinear") for x in feature_maps
        ]
        return apply_reference_conv(jnp.concatenate(resized, axis=-1), kernel)

    feature_maps = [sample_normal(2, *size, 3 + index) for index, size in enumerate(input_sizes)]
    kernel = sample_normal(3, 3, sum(x.shape[-1] for x in feature_maps), 5)
    assert_value_and_vjp_close(apply_fused, apply_unfused, feature_maps, kernel)


@pytest.mark.parametrize(("platform", "is_native"), [("cpu", False), ("cuda", True), ("tpu", True)])
@pytest.mark.parametrize(
    ("operation", "kernel_shape"), [(ops.depthwise_conv, (3, 3, 16)), (ops.conv, (3, 3, 16, 16))]
)
def test_conv_is_native_only_on_accelerators(operation, kernel_shape, platform, is_native):
    inputs = sample_normal(4, 8, 8, 16), sample_normal(*kernel_shape)
    traced = jax.jit(partial(compute_value_and_vjp, operation)).trace(*inputs)
    stablehlo = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in stablehlo) == is_native

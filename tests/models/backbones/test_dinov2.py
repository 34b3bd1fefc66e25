import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from pdfnet_jax.models.backbones.dinov2 import DINOv2
from pdfnet_jax.models.layers import merge_lora

BACKBONE = DINOv2(embed_dim=64, depth=3, lora_rank=2, token_stride=24)
apply_backbone = jax.jit(BACKBONE.apply)


@pytest.fixture(scope="module")
def params_and_images():
    rng = np.random.default_rng(0)
    images = jnp.asarray(rng.standard_normal((1, 64, 96, 3), np.float32))
    abstract_params = jax.eval_shape(BACKBONE.init, jax.random.key(0), images)["params"]
    params = {
        name: rng.normal(0, 0.2, param.shape).astype(np.float32)
        for name, param in flatten_dict(abstract_params, sep="/").items()
    }
    return params, images


def compute_pyramid(params, images):
    return apply_backbone({"params": unflatten_dict(params, sep="/")}, images)


def test_dinov2_has_strides_4_to_32(params_and_images):
    pyramid = compute_pyramid(*params_and_images)
    assert [features.shape[1:3] for features in pyramid] == [(16, 24), (8, 12), (4, 6), (2, 3)]


def test_merge_lora_removes_factors(params_and_images):
    params, _ = params_and_images
    block_count, layers_per_block, factors_per_layer = 2, 5, 2
    factor_count = block_count * layers_per_block * factors_per_layer
    assert len(merge_lora(params)) == len(params) - factor_count


def test_merge_lora_preserves_features(params_and_images):
    params, images = params_and_images
    actual, expected = compute_pyramid(merge_lora(params), images), compute_pyramid(params, images)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)

from functools import partial

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from safetensors.numpy import save_file

from pdfnet_jax import InputError
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.backbones.pretrained import (
    download_weights,
    load_backbone_params,
    read_backbone,
)
from pdfnet_jax.models.layers import LORA_B_NAME
from pdfnet_jax.models.network import ModelConfig, Network
from pdfnet_jax.train.recipe import load_config
from tests.helpers import REFERENCES

OIHW_WEIGHT = np.arange(8 * 3 * 4 * 4, dtype=np.float16).reshape(8, 3, 4, 4)


def assert_pyramid_matches(pyramid, reference, prefix, *, tolerance):
    """Compare the first 8 channels of each level with the array "PREFIX.LEVEL" of `reference`."""
    for level, features in enumerate(pyramid):
        error = np.abs(features[..., :8] - reference[f"{prefix}.{level}"]).max()
        assert error < tolerance * np.abs(features).max()


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("name", ["vgg16", "convnext_atto", "convnext_tiny"])
def test_backbone_matches_pytorch(name):
    backbone = BACKBONES[name]
    network = Network(ModelConfig(backbone=name, path_widths=(1,) * len(backbone.strides)))
    params = read_backbone(download_weights(backbone.pretrained), network.get_param_shapes())
    variables = {"params": unflatten_dict(params, sep="/")["backbone"]}
    with np.load(REFERENCES / "backbones.npz") as reference:
        pyramid = jax.jit(backbone.module.apply)(variables, reference["images"].astype(np.float32))
        assert_pyramid_matches(pyramid, reference, name, tolerance=1e-5)


@pytest.mark.usefixtures("hub")
def test_dinov2_matches_pytorch_with_zero_lora_update():
    network = Network(load_config("dinov2").model)
    initial_params = {
        name: np.full(shape, 0 if name.endswith(LORA_B_NAME) else 0.1, np.float32)
        for name, shape in network.get_param_shapes().items()
    }
    params = unflatten_dict(initial_params | load_backbone_params(network), sep="/")["backbone"]
    apply = jax.jit(partial(BACKBONES["dinov2_small"].module.apply, capture_intermediates=True))
    with np.load(REFERENCES / "backbones.npz") as reference:
        _, state = apply({"params": params}, reference["images"].astype(np.float32))
        for level, block_index in enumerate((3, 8, 11)):
            (tokens,) = state["intermediates"][f"encoder.layer.{block_index}"]["__call__"]
            patch_tokens = tokens[:, 1:, :8].reshape(1, 2, 4, 8)
            error = np.abs(patch_tokens - reference[f"dinov2_small.{level}"]).max()
            assert error < 1e-5 * np.abs(tokens).max()


@pytest.fixture
def resnet(hub):
    """ResNet-50's `apply`, bound to pretrained weights and the reference input; the reference."""
    network = Network(load_config("resnet").model)
    tree = unflatten_dict(load_backbone_params(network), sep="/")["backbone"]
    apply = jax.jit(BACKBONES["resnet50"].module.apply, static_argnames="mutable")
    with np.load(REFERENCES / "resnet50.npz") as reference:
        images = reference["images"].astype(np.float32)
        yield partial(apply, {"params": tree, "batch_stats": tree}, images), reference


def test_resnet_matches_pytorch_in_inference_mode(resnet):
    apply, reference = resnet
    assert_pyramid_matches(apply(), reference, "prediction", tolerance=1e-4)


def test_resnet_matches_pytorch_in_training_mode(resnet):
    apply, reference = resnet
    pyramid, mutated = apply(mutable="batch_stats")
    assert_pyramid_matches(pyramid, reference, "training", tolerance=1e-4)
    running_means = mutated["batch_stats"]["layer4.2"]["bn3"]["mean"]
    np.testing.assert_allclose(running_means, reference["means"], atol=1e-4)


@pytest.fixture
def timm_path(tmp_path):
    save_file({"stem.0.weight": OIHW_WEIGHT}, path := tmp_path / "timm.safetensors")
    return path


def test_read_backbone_transposes_oihw_to_hwio(timm_path):
    (kernel,) = read_backbone(timm_path, {"backbone/stem.0/kernel": (1, 1, 48, 8)}).values()
    assert kernel.reshape(4, 4, 3, 8)[1, 2, 0, 5] == OIHW_WEIGHT[5, 0, 1, 2]


@pytest.mark.parametrize(
    ("name", "pytorch_name"), [("stem.0/bias", "stem.0.bias"), ("stem.0/kernel", "stem.0.weight")]
)
def test_read_backbone_rejects_missing_or_mismatched_tensor(timm_path, name, pytorch_name):
    with pytest.raises(InputError, match=rf"timm\.safetensors.*{pytorch_name}"):
        read_backbone(timm_path, {f"backbone/{name}": (8,)})

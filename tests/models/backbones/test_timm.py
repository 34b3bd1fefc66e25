import json
from unittest.mock import Mock

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from pdfnet_jax.errors import InputError
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.backbones.pretrained import (
    load_backbone_params,
    load_input_scaling,
    read_backbone,
    to_pytorch_name,
)
from pdfnet_jax.models.backbones.timm import TIMM_ARCHITECTURES
from pdfnet_jax.models.network import InputScaling, ModelConfig, Network
from tests.helpers import REFERENCES
from tests.references.random_weights import IMAGES, generate_weights, hash_sizes


@pytest.fixture(scope="module")
def reference():
    with np.load(REFERENCES / "timm.npz") as arrays:
        return dict(arrays)


def get_shapes(module):
    variables = jax.eval_shape(module.init, jax.random.key(0), IMAGES)
    return {
        f"backbone/{name}": tensor.shape
        for collection in variables.values()
        for name, tensor in flatten_dict(collection, sep="/").items()
    }


@pytest.mark.parametrize("name", ["resnet18", "vgg11_bn", "convnext_femto", "pvt_v2_b0"])
def test_features_match_timm_on_random_weights(reference, tmp_path, name):
    weights = generate_weights(json.loads(reference[f"{name}.shapes"].item()))
    safetensors.numpy.save_file(weights, path := tmp_path / "model.safetensors")
    backbone = BACKBONES[f"timm/{name}.any_tag"]
    tree = unflatten_dict(read_backbone(path, get_shapes(backbone.module)), sep="/")["backbone"]
    pyramid = jax.jit(backbone.module.apply)({"params": tree, "batch_stats": tree}, IMAGES)
    assert tuple(64 // features.shape[1] for features in pyramid) == backbone.strides
    for level, features in enumerate(pyramid):
        step = max(features.shape[1] // 16, 1)
        expected = reference[f"{name}.{level}"]
        np.testing.assert_allclose(features[:, ::step, ::step, :8], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["wide_resnet50_2", "vgg19", "convnext_nano", "pvt_v2_b1"])
def test_tensor_sizes_match_timm(reference, name):
    shapes = {to_pytorch_name(k): v for k, v in get_shapes(TIMM_ARCHITECTURES[name]).items()}
    assert hash_sizes(shapes) == json.loads(reference["sizes"].item())[name]


def test_unknown_architecture_lists_supported_ones():
    with pytest.raises(ValueError, match=r"pvt_v2_b2.*timm/swin_tiny"):
        ModelConfig(backbone="timm/swin_tiny.in1k")


def test_input_scaling_comes_from_config_beside_weights(tmp_path):
    statistics = {"mean": [0.5, 0.4, 0.3], "std": [0.1, 0.2, 0.3]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": statistics}))
    scaling = load_input_scaling("timm/resnet18.a1_in1k", str(tmp_path / "model.safetensors"))
    assert scaling == InputScaling((0.5, 0.4, 0.3), (0.1, 0.2, 0.3))


def test_random_weights_need_no_download(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=ConnectionError))
    assert load_input_scaling("timm/pvt_v2_b2.in1k", "random") == InputScaling()
    with pytest.raises(InputError, match="backbone_weights"):
        load_input_scaling("timm/pvt_v2_b2.in1k", "pretrained")


def test_hub_repository_loads_by_name(hub):
    network = Network(ModelConfig(backbone="timm/resnet18.a1_in1k", path_widths=(4,) * 4))
    assert sum(param.size for param in load_backbone_params(network).values()) == 11_186_112
    assert load_input_scaling(network.config.backbone, "pretrained") == InputScaling()


def test_pretrained_tensor_with_adapter_in_name_is_loaded(tmp_path):
    safetensors.numpy.save_file({"adapter.bias": np.ones(2, "f4")}, path := tmp_path / "weights")
    shapes = {"backbone/adapter/bias": (2,), "backbone/new_adapter/bias": (2,)}
    assert read_backbone(path, shapes).keys() == {"backbone/adapter/bias"}

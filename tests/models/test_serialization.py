import json

import chex
import numpy as np
import pytest
from safetensors.numpy import save_file

from pdfnet_jax.config import from_dict
from pdfnet_jax.lowrank.model import read_fcn
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.backbones.pretrained import download_weights, load_backbone_params
from pdfnet_jax.models.model_file import read_model_file, read_tensors, write_model_file
from pdfnet_jax.models.network import ModelConfig, Network
from pdfnet_jax.models.serialization import read_network, serialize_network
from pdfnet_jax.models.weights import SHIPPED_MODELS, WEIGHTS_DIRECTORY, resolve_model_path
from pdfnet_jax.train.recipe import load_config
from tests.helpers import save_image

FINE_TUNED_NAME = "backbone/stem.0/bias"


def write_changes_only_model(path, preset, fine_tuned_names=()):
    """Write a model whose backbone is pretrained except for some tensors. Return its parameters."""
    network = Network(load_config(preset).model)
    pretrained = load_backbone_params(network)
    ones = {name: np.ones(shape, np.float32) for name, shape in network.get_param_shapes().items()}
    params = ones | pretrained | {name: ones[name] for name in fine_tuned_names}
    write_model_file(path, serialize_network(network, params, pretrained=pretrained))
    return params


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "changes.safetensors"


@pytest.fixture
def convnext_params(hub, model_path):
    """The parameters of a changes-only ConvNeXt model, which is written to `model_path`."""
    return write_changes_only_model(model_path, "convnext", [FINE_TUNED_NAME])


@pytest.fixture
def offline_weights_path(convnext_params, monkeypatch):
    """The local path of that model's backbone weights. Further downloads fail."""
    path = download_weights(BACKBONES["convnext_atto"].pretrained)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    return path


@pytest.fixture
def predict_arguments(tmp_path, model_path):
    image_path = save_image(tmp_path / "a.jpg", np.zeros((8, 8, 3), np.uint8))
    return ["predict", image_path, "--out", tmp_path, "--model", model_path]


@pytest.mark.usefixtures("convnext_params")
def test_serialize_network_omits_unchanged_tensors(model_path):
    stored_names = read_model_file(model_path).parts["network"].keys()
    assert {name for name in stored_names if name.startswith("backbone/")} == {FINE_TUNED_NAME}


def test_read_network_restores_tensors_from_hub(model_path, convnext_params):
    chex.assert_trees_all_equal(read_network(model_path)[1], convnext_params)


def test_read_network_restores_tensors_from_file(model_path, convnext_params, offline_weights_path):
    _, params = read_network(model_path, str(offline_weights_path))
    chex.assert_trees_all_equal(params, convnext_params)


@pytest.mark.usefixtures("offline_weights_path")
def test_download_error_names_url_and_option(predict_arguments, assert_cli_error):
    assert_cli_error(predict_arguments, "convnext_atto.d2_in1k/resolve/", "--backbone-weights")


def test_predict_rejects_different_backbone_weights(
    tmp_path, model_path, offline_weights_path, predict_arguments, assert_cli_error
):
    tensors, _ = read_tensors(offline_weights_path)
    save_file({name: tensor / 2 for name, tensor in tensors.items()}, path := tmp_path / "halved")
    arguments = [*predict_arguments, "--backbone-weights", path]
    assert_cli_error(arguments, model_path, path, "checksum", "--backbone-weights")


@pytest.mark.usefixtures("hub")
def test_read_network_falls_back_to_hub_without_shipped_backbone(tmp_path, model_path, monkeypatch):
    """A later release may ship a different backbone."""
    params = write_changes_only_model(model_path, "light")
    monkeypatch.setattr("pdfnet_jax.models.backbones.pretrained.WEIGHTS_DIRECTORY", tmp_path)
    chex.assert_trees_all_equal(read_network(model_path)[1], params)


@pytest.fixture(scope="module")
def light_metadata(tmp_path_factory):
    """The raw metadata that the current code writes for the `light` architecture."""
    write_changes_only_model(path := tmp_path_factory.mktemp("light") / "model", "light")
    return read_tensors(path)[1]


def test_serialize_network_uses_stored_method_and_config_keys(light_metadata):
    expected_keys = """architecture size overview_size backbone path_widths compression_kernel
        normalize_features attention_paths head head_width dense_connections dense_units
        cross_path_connections down_up refiner_widths refiner_resolution fcn_stride""".split()
    assert light_metadata["method"] == "pdfnet"
    assert list(json.loads(light_metadata["config"])) == expected_keys


def test_serialize_network_uses_stored_input_scaling_keys(light_metadata):
    assert json.loads(light_metadata["input_scaling"]) == {
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "sensor": {
            "band_count": 0,
            "dtype": "",
            "bands": [],
            "stretch": [0.0, 255.0],
            "window": 0,
            "roles": [],
            "calibration": [],
        },
    }


def test_serialize_network_uses_stored_base_keys(light_metadata):
    assert json.loads(light_metadata["base"]) == {
        "network": {
            "repository": "facebook/dinov2-small",
            "revision": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
            "rounding": "int8",
            "sha256": "173135af552251d01bbe8b5302bf3465607e172ae2c593d3d3b9248709387473",
        }
    }


@pytest.mark.parametrize("name", [name for name in SHIPPED_MODELS if name != "lowrank-classic"])
def test_network_tensor_names_match_shipped_file(name):
    model_file = read_fcn(resolve_model_path(name))
    stored_names = set(model_file.parts["network"])
    if model_file.base:
        stored_names.update(read_tensors(WEIGHTS_DIRECTORY / "dinov2-small.safetensors")[0])
    network = Network(from_dict(ModelConfig, model_file.config, origin=name))
    assert network.get_param_shapes().keys() == {key.removesuffix(":scale") for key in stored_names}


def test_network_uses_stored_tensor_names():
    """This holds even if the shipped files are regenerated."""
    assert Network(load_config("light").model).get_param_shapes().keys() >= {
        "backbone/embeddings/cls_token",
        "backbone/encoder.layer.4/attention.attention.query/adapter_down",
        "backbone/encoder.layer.4/attention.attention.query/adapter_up",
        "backbone/pixel_adapter/conv1/kernel",
        "backbone/early_adapter/kernel",
        "backbone/middle_adapter/kernel",
        "backbone/last_adapter/kernel",
        "paths_0/norm/scale",
        "paths_0/unit1/conv1/kernel",
        "paths_0/layer4/kernel",
        "paths_3/unit2/conv3/bias",
        "paths_3/layer8/bias",
        "head/pixels/kernel",
        "head/project1/kernel",
        "head/logits/kernel",
        "refiner/network/backbone/level1/kernel",
    }

"""The sizes, dtypes and provenance of the shipped model files."""

from dataclasses import replace
from pathlib import Path

import chex
import numpy as np
import pytest

from pdfnet_jax.config import from_dict
from pdfnet_jax.lowrank.model import deserialize_lowrank, load_lowrank_config, read_fcn
from pdfnet_jax.models.backbones.pretrained import load_backbone_params
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.weights import WEIGHTS_DIRECTORY, resolve_model_path
from pdfnet_jax.train.initialization import initialize_params
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.run_config import Config

PRESET_BY_MODEL = {
    name: name for name in ("light", "light-orssd", "large", "large-orssd", "paper-narrow")
} | {"lowrank": "fcn-light"}


@pytest.fixture(params=PRESET_BY_MODEL)
def name(request):
    return request.param


@pytest.fixture
def model_file(name):
    return read_fcn(resolve_model_path(name))


@pytest.fixture
def preset_config(name):
    """The config of the preset's last stage."""
    return load_config(PRESET_BY_MODEL[name])


def test_shipped_network_is_within_size_limit(name):
    max_bytes = 17e6 if name == "paper-narrow" else 8e6  # Only paper-narrow contains a VGG-16.
    assert resolve_model_path(name).stat().st_size <= max_bytes


def test_shipped_weights_total_under_70_mb():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.glob("*.safetensors")) < 70e6


def test_shipped_network_matches_preset_output_config(name, model_file, preset_config):
    # An int8 file stores its scales and small tensors in float32.
    dtypes = ["int8", "float32"] if name == "paper-narrow" else ["float16"]
    assert {tensor.dtype.name for tensor in model_file.parts["network"].values()} == set(dtypes)
    assert preset_config.output.dtype == dtypes[0]
    assert preset_config.output.changes_only == bool(model_file.base)


def test_shipped_network_matches_preset_training_config(name, model_file, preset_config):
    # Keys that are newer than the file take their defaults, so this compares every key.
    sections = {section: model_file.provenance[section] for section in ("train", "augment")}
    recorded = from_dict(Config, {"model": model_file.config} | sections, origin=name)
    start_from = Path(preset_config.train.start_from).name
    assert recorded.train == replace(preset_config.train, start_from=start_from)
    assert (recorded.model, recorded.augment) == (preset_config.model, preset_config.augment)


def test_shipped_network_matches_preset_data_split(model_file, preset_config):
    data = model_file.provenance["data"]
    pair_count = data["training_pairs"] + data["validation_pairs"]
    assert pair_count == {"orssd": 599, "eorssd": 1399}[preset_config.data.dataset]
    assert data["validation_pairs"] == round(preset_config.data.validation_share * pair_count)


@pytest.mark.parametrize(
    ("name", "preset"), [("lowrank", "lowrank"), ("lowrank-classic", "classic")]
)
def test_shipped_lowrank_model_matches_preset(name, preset):
    model = deserialize_lowrank(read_model_file(resolve_model_path(name)), name)
    assert model.config == load_lowrank_config(preset, [])


@pytest.mark.usefixtures("hub")
def test_sparse_stage_initializes_from_large_and_shipped_backbone():
    config = load_config("light", ["stage_order=['sparse']", "train.start_from=large"])
    network = Network(config.model)
    fine_tuned = read_model_file(resolve_model_path("large")).parts["network"]
    expected = load_backbone_params(network) | {
        name: tensor.astype(np.float32) for name, tensor in fine_tuned.items()
    }
    chex.assert_trees_all_equal(initialize_params(network, config.train), expected)

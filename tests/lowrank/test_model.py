import numpy as np
import pytest
from PIL import Image

from pdfnet_jax import load
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.errors import InputError
from pdfnet_jax.lowrank.model import (
    load_lowrank_config,
    read_fcn,
    read_transform,
    serialize_lowrank,
)
from pdfnet_jax.lowrank.pipeline import LowRankConfig
from tests.helpers import REFERENCES

STORED_CONFIG_KEYS = """
    size grids compactness proposals histogram_bins max_bin_share optimisation_sweeps features
    crop_size components variance prior prior_zooms prior_grid prior_reach prior_floor spatial
    sparsity_factor layer_weights fusion_steps refinements refinement_spread prior_share
    evidence_weights least_contrast
""".split()
STORED_CONFIG_VALUES = {
    "features": ["crops", "pooled", "hand-made"],
    "prior": ["fcn", "boundary", "centre", "none"],
    "spatial": ["centre", "prior", "none"],
}


@pytest.fixture(scope="module")
def model_file():
    fcn = read_fcn(REFERENCES / "format-1.safetensors")
    return serialize_lowrank(LowRankConfig(), np.eye(53, dtype=np.float32), fcn)


def test_serialize_lowrank_writes_stable_config_keys(model_file):
    assert list(model_file.config["lowrank"]) == STORED_CONFIG_KEYS


def test_serialize_lowrank_writes_stable_section_names(model_file):
    assert model_file.method == "lowrank"
    assert set(model_file.config) == {"lowrank", "network"}
    assert set(model_file.parts["transform"]) == {"t"}


@pytest.mark.parametrize(("key", "values"), STORED_CONFIG_VALUES.items())
def test_load_lowrank_config_accepts_stored_values(key, values):
    configs = [load_lowrank_config("literal", [f"{key}={value}"]) for value in values]
    assert [getattr(config, key) for config in configs] == values


@pytest.mark.parametrize(
    "transform",
    [np.eye(3), np.full((53, 53), np.nan), np.full((53, 53), "a"), np.full((53, 53), None)],
    ids=["shape", "nan", "string", "pickle"],
)
def test_read_transform_rejects_invalid_array(transform, tmp_path):
    np.save(tmp_path / "transform.npy", transform)
    with pytest.raises(InputError, match=r"transform\.npy"):
        read_transform(tmp_path / "transform.npy")


def test_version_1_model_file_reproduces_reference_map():
    actual = load(REFERENCES / "lowrank-1.safetensors")(draw_scene(2, (64, 64))[0])
    expected = np.asarray(Image.open(REFERENCES / "lowrank-1.png")) / 255
    assert np.abs(actual - expected).mean() < 2e-3 < expected.std() / 20

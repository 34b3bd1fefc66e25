import pytest

from pdfnet_jax.config import flatten_keys, to_dict
from pdfnet_jax.experiments.ablations import build_variant_config
from pdfnet_jax.train.recipe import load_config


@pytest.mark.parametrize(
    ("variant_name", "expected_overrides"),
    [
        ("full", {}),
        ("full-second-seed", {"train.seed": 1}),
        ("no-dense-connections", {"model.dense_connections": False}),
        ("one-dense-unit", {"model.dense_units": 1}),
        ("no-cross-path", {"model.cross_path_connections": False}),
        ("no-down-up", {"model.down_up": False}),
    ],
)
def test_build_variant_config_changes_only_ablated_key(variant_name, expected_overrides):
    config = load_config("ablations-cpu")
    actual = flatten_keys(to_dict(build_variant_config(config, variant_name)))
    assert actual == flatten_keys(to_dict(config)) | expected_overrides

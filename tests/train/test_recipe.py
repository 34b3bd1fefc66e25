"""Loading and serialization of recipes."""

import tomllib

import pytest

from pdfnet_jax import InputError, __version__
from pdfnet_jax.config import flatten_keys, list_presets, to_dict
from pdfnet_jax.train.recipe import is_generated_recipe, load_config, load_recipe, serialize_recipe
from tests.helpers import read_directory
from tests.train.helpers import write_config

STEP_OVERRIDES = ["stages.refiner.train.steps=7", "train.steps=5"]


def get_stage_values(recipe, key):
    return {stage: flatten_keys(to_dict(config))[key] for stage, config in recipe.items()}


@pytest.mark.parametrize("name", list_presets())
def test_preset_round_trip(tmp_path, name):
    recipe = load_recipe(name)
    (tmp_path / "config.toml").write_bytes(serialize_recipe(recipe))
    assert load_recipe(str(tmp_path / "config.toml")) == recipe


def test_serialized_recipe_has_provenance():
    content = serialize_recipe(load_recipe("large"))
    expected = {"generator": "pdfnet-jax", "version": __version__}
    assert tomllib.loads(content.decode())["provenance"] == expected
    assert is_generated_recipe(content)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b"[stages", b"[stages.a]", b"provenance = 1", b'provenance.generator = "other"'],
)
def test_user_file_is_not_generated_recipe(content):
    assert not is_generated_recipe(content)


def test_load_recipe_rejects_foreign_provenance():
    with pytest.raises(InputError, match=r"provenance\.generator"):
        load_recipe({"provenance.generator": "other"})


def test_stage_key_applies_to_one_stage():
    expected = {"paths": 2400, "eorssd": 1400, "refiner": 18000, "scales": 0}
    assert get_stage_values(load_recipe("large"), "train.steps") == expected


def test_top_level_override_applies_to_stages_without_own_override():
    expected = {"paths": 5, "eorssd": 5, "refiner": 7, "scales": 5}
    assert get_stage_values(load_recipe("large", STEP_OVERRIDES), "train.steps") == expected


def test_file_keys_are_equivalent_to_overrides(tmp_path):
    path = write_config(tmp_path, "\n".join(['extends = "large"', *STEP_OVERRIDES]))
    assert load_recipe(path) == load_recipe("large", STEP_OVERRIDES)


def test_file_appends_stage(tmp_path):
    path = write_config(tmp_path, 'extends = "large"\n[stages.extra]')
    assert list(load_recipe(path)) == ["paths", "eorssd", "refiner", "scales", "extra"]


def test_stage_order_selects_and_chains_stages(tmp_path):
    path = write_config(tmp_path, 'extends = "large"\n[stages.extra]')
    recipe = load_recipe(path, ['stage_order=["extra", "paths"]', "train.start_from=custom"])
    expected = {"extra": "custom", "paths": "stages/extra/model.safetensors"}
    assert get_stage_values(recipe, "train.start_from") == expected


@pytest.mark.parametrize("name", ["light", "large"])
def test_fine_tuning_inherits_from_starting_model(name):
    actual, expected = load_config("finetune", [f"train.start_from={name}"]), load_config(name)
    assert (actual.model, actual.train.frozen) == (expected.model, expected.train.frozen)
    assert actual.output.changes_only == expected.output.changes_only


def test_fine_tuning_stages_all_inherit_architecture(tmp_path):
    path = write_config(tmp_path, 'extends = "finetune"\n[stages.a]\n[stages.b]')
    assert {config.model for config in load_recipe(path).values()} == {load_config("light").model}


@pytest.mark.parametrize(
    ("override", "substrings"),
    [
        ("stages.refinr.train.steps=1", ["stage refinr", "eorssd"]),
        ("stages.refiner.train.stpes=1", ["stage refiner", "train.stpes", "train.steps"]),
        ("stages.refiner.train.start_from=light", ["train.start_from", "eorssd"]),
        ("stages.refiner.train.batch_size=6", ["train.batch_size", "4 devices"]),
        ("stages.refiner.model.head_width=8", ["stage refiner", "model.head_width = 32"]),
        ("stage_order=[]", ["stage_order"]),
        ("stage_order=['paths', 'paths']", ["stage_order", "['paths', 'paths']"]),
        ("stage_order=['other']", ["stage other"]),
    ],
)
def test_invalid_stage_is_rejected_before_training(
    tmp_path, assert_cli_error, override, substrings
):
    command = ["train", "--config", "large", "--workdir", tmp_path, "--set", override]
    assert_cli_error(command, *substrings)
    assert read_directory(tmp_path) == {}


@pytest.mark.parametrize("text", ["[[stages]]\ntrain.steps = 1", '[stages."../up"]', "stages = 2"])
def test_malformed_stages_are_rejected(tmp_path, assert_cli_error, text):
    command = ["train", "--config", write_config(tmp_path, text)]
    assert_cli_error(command, "custom.toml", "[stages.NAME]")

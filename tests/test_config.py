"""Config files, presets and overrides."""

import pytest

from pdfnet_jax.train.recipe import load_config


def test_config_file_accepts_bom_and_crlf(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_bytes('\ufeffextends = "light"\r\n[train]\r\nseed = 7\r\n'.encode())
    assert load_config(str(path)) == load_config("light", ["train.seed=7"]) != load_config("light")


def test_overrides_convert_to_field_type():
    overrides = ["train.learning_rate=1", "data.source=2024", "model.path_widths=[1,2,3,4]"]
    config = load_config("smoke", [*overrides, "model.down_up=false", 'output.dtype="float16"'])
    assert (config.train.learning_rate, config.data.source) == (1.0, "2024")
    assert (config.model.path_widths, config.model.down_up) == ((1, 2, 3, 4), False)
    assert config.output.dtype == "float16"


@pytest.mark.parametrize(
    ("override", "substrings"),
    [
        ("train.stpes=1", ["train.stpes", "train.steps"]),
        ("steps=1", ["unknown key steps"]),
        ("train.steps.x=1", ["unknown key train.steps.x"]),
        ("train=1", ["unknown key train"]),
        ("train.steps", ["KEY=VALUE"]),
        ("train.steps=many", ["train.steps", "int"]),
        ("train.steps=-1", ["train.steps", ">= 0"]),
        ("train.learning_rate=nan", ["train.learning_rate"]),
        ("train.batch_size=6", ["train.batch_size", "4 devices"]),
        ("train.accumulation=4", ["train.batch_size", "4 accumulation steps", "multiple of 16"]),
        ("train.frozen=['nothing*']", ["train.frozen", "nothing*"]),
        ("train.backbone_weights=absent.safetensors", ["absent.safetensors", "no such file"]),
        ("model.size=100", ["size", "multiple of 32"]),
        ("model.backbone=resnet", ["resnet", "vgg16"]),
        ("model.head=other", ["head", "other", "register_head"]),
        ("model.path_widths=[1]", ["path_widths", "4"]),
    ],
)
def test_invalid_override_is_reported(assert_cli_error, tmp_path, override, substrings):
    command = ["train", "--config", "smoke", "--workdir", tmp_path, "--set", override]
    assert_cli_error(command, *substrings)


@pytest.mark.parametrize(
    ("text", "substring"),
    [
        ("[trian]\nsteps = 1", "trian.steps"),
        ("[train\n", "line 1"),
        ('extends = "custom.toml"', "invalid extends"),
    ],
)
def test_invalid_config_file_is_reported(assert_cli_error, tmp_path, text, substring):
    (tmp_path / "custom.toml").write_text(text)
    assert_cli_error(["train", "--config", tmp_path / "custom.toml"], "custom.toml", substring)


def test_unknown_preset_error_lists_presets(assert_cli_error):
    assert_cli_error(["train", "--config", "lihgt"], "lihgt", "light", "paper")


def test_unknown_base_preset_error_lists_presets(assert_cli_error, tmp_path):
    (tmp_path / "custom.toml").write_text('extends = "large-eorssd"')
    assert_cli_error(["train", "--config", tmp_path / "custom.toml"], "large-eorssd", "paper")

"""Running and resuming a recipe with several stages."""

import hashlib
import shutil
import tomllib

import pytest
import tomli_w

from tests.helpers import (
    build_tiny_arguments,
    read_directory,
    read_metrics_log,
    read_run_model,
    run_cli,
)
from tests.train.helpers import assert_same_weights, build_start_override, write_config

TWO_STAGE_CONFIG = """
extends = "smoke"
model = { backbone = "tiny", path_widths = [4], dense_units = 1, head_width = 8 }

[stages.first]
train.steps = 3

[stages.second]
train.steps = 2
data.validation_share = 0
"""
LEGACY_HEADER = "# The recipe of this folder's stages, as pdfnet train wrote it.\n"


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("recipe"), TWO_STAGE_CONFIG)


@pytest.fixture(scope="module")
def recipe_run(config_path, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stages")
    assert run_cli("train", "--config", config_path, "--workdir", workdir) == 0
    return workdir


@pytest.fixture
def run_copy(recipe_run, tmp_path):
    return shutil.copytree(recipe_run, tmp_path / "copy")


@pytest.fixture
def resume_command(config_path, run_copy):
    return ["train", "--config", config_path, "--workdir", run_copy]


def read_stages_as_toml(workdir):
    stages = tomllib.loads((workdir / "config.toml").read_text())["stages"]
    return tomli_w.dumps({"stages": stages})


def test_recipe_matches_separate_runs(recipe_run, tmp_path):
    assert run_cli(*build_tiny_arguments(tmp_path / "a", "train.steps=3")) == 0
    overrides = [build_start_override(tmp_path / "a"), "train.steps=2", "data.validation_share=0"]
    assert run_cli(*build_tiny_arguments(tmp_path / "b", *overrides)) == 0
    assert_same_weights(recipe_run, tmp_path / "b")


def test_provenance_identifies_parent_by_hash(recipe_run):
    first_run, provenance = recipe_run / "stages/first", read_run_model(recipe_run).provenance
    digest = hashlib.sha256((first_run / "model.safetensors").read_bytes()).hexdigest()
    assert provenance["parent"] == read_run_model(first_run).provenance | {"sha256": digest}
    assert (provenance["stage"], provenance["parent"]["stage"]) == ("second", "first")


def test_provenance_omits_local_paths(recipe_run):
    assert str(recipe_run) not in str(read_run_model(recipe_run).provenance)


def test_recipe_resumes_at_every_step_after_move(config_path, recipe_run, tmp_path):
    workdir, progress = tmp_path / "0", []
    for invocation in range(1, 6):
        config = config_path if invocation == 1 else workdir / "config.toml"
        assert run_cli("train", "--config", config, "--workdir", workdir, "--time-limit", 0) == 0
        progress.append([read_run_model(workdir).provenance[key] for key in ("stage", "step")])
        workdir = workdir.rename(tmp_path / str(invocation))
    assert progress == [["first", 1], ["first", 2], ["first", 3], ["second", 1], ["second", 2]]
    assert_same_weights(workdir, recipe_run)


def test_resume_leaves_finished_recipe_unchanged(resume_command, run_copy):
    original_files = read_directory(run_copy)
    assert run_cli(*resume_command) == 0
    assert read_directory(run_copy) == original_files


@pytest.mark.parametrize(
    ("arguments", "substring"),
    [
        (["train.seed=1"], "stages.first.train.seed was 0"),
        (["stages.first.train.steps=4", "--extend"], "stages.first.train.steps = 3"),
        (["stages.second.train.steps=3"], "--extend"),
        (["stage_order=['first']"], "first, second"),
    ],
)
def test_resume_rejects_change_to_started_stage(
    resume_command, run_copy, assert_cli_error, arguments, substring
):
    original_files = read_directory(run_copy)
    hint = f"--config {run_copy}/config.toml --workdir {run_copy}"
    assert_cli_error([*resume_command, "--set", *arguments], substring, hint)
    assert read_directory(run_copy) == original_files


def test_resume_rejects_config_without_stages(run_copy, assert_cli_error):
    original_files = read_directory(run_copy)
    hint = f"--config {run_copy}/config.toml --workdir {run_copy}"
    assert_cli_error(build_tiny_arguments(run_copy), "has stages", hint)
    assert read_directory(run_copy) == original_files


@pytest.mark.parametrize("is_legacy", [False, True])
def test_extend_continues_last_stage(resume_command, run_copy, is_legacy):
    if is_legacy:
        (run_copy / "config.toml").write_text(LEGACY_HEADER + read_stages_as_toml(run_copy))
    assert run_cli(*resume_command, "--set", "stages.second.train.steps=3", "--extend") == 0
    assert read_run_model(run_copy).provenance["step"] == 3


def test_recipe_may_change_after_failed_start(config_path, tmp_path):
    command = ["train", "--config", config_path, "--workdir", tmp_path, "--set", "train.steps=0"]
    assert run_cli(*command, "train.backbone_weights=absent") == 1
    assert run_cli(*command, "stages.second.model.attention_paths=1") == 0
    model = read_run_model(tmp_path)
    assert (model.config["attention_paths"], model.provenance["step"]) == (1, 0)
    assert read_metrics_log(tmp_path / "stages/second") == []


@pytest.mark.parametrize("has_all_keys", [False, True])
def test_recipe_preserves_user_config(
    config_path, recipe_run, tmp_path, assert_cli_error, has_all_keys
):
    text = read_stages_as_toml(recipe_run) if has_all_keys else TWO_STAGE_CONFIG
    (tmp_path / "config.toml").write_text(text)
    command = ["train", "--config", config_path, "--workdir", tmp_path]
    assert_cli_error(command, "config.toml", "exists")
    assert (tmp_path / "config.toml").read_text() == text

"""When a run directory may be resumed, and which of its files may be replaced."""

import shutil

import numpy as np
import pytest

from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.workdir import Workdir
from tests.helpers import (
    build_smoke_arguments,
    build_tiny_arguments,
    read_directory,
    run_cli,
    save_image,
    write_pairs,
)
from tests.train.helpers import assert_same_weights, read_metric


@pytest.fixture
def tiny_run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture
def smoke_run_copy(smoke_run, tmp_path):
    return shutil.copytree(smoke_run, tmp_path / "copy")


def test_stored_config_equals_preset(smoke_run):
    assert load_config(str(smoke_run / "config.toml")) == load_config("smoke")


def test_stored_config_includes_defaults(smoke_run):
    assert "seed = 0" in (smoke_run / "config.toml").read_text()


def test_resume_leaves_finished_run_unchanged(smoke_run_copy):
    original_files = read_directory(smoke_run_copy)
    assert run_cli(*build_smoke_arguments(smoke_run_copy)) == 0
    assert read_directory(smoke_run_copy) == original_files


def test_resume_restores_deleted_model(smoke_run, smoke_run_copy):
    (smoke_run_copy / "model.safetensors").unlink()
    assert run_cli(*build_smoke_arguments(smoke_run_copy)) == 0
    assert_same_weights(smoke_run_copy, smoke_run)


def test_resume_rejects_different_config(smoke_run, assert_cli_error):
    assert_cli_error(build_smoke_arguments(smoke_run, "train.steps=70"), "train.steps", 60, 70)


def test_resume_identifies_data_by_content(tmp_path, assert_cli_error):
    command = [*build_tiny_arguments(tmp_path / "run", "train.steps=0"), "--data"]
    assert run_cli(*command, write_pairs(tmp_path / "original")) == 0
    assert run_cli(*command, (tmp_path / "original").rename(tmp_path / "moved")) == 0
    save_image(tmp_path / "moved/masks/0001.png", np.ones((48, 64), bool))
    assert_cli_error([*command, tmp_path / "moved"], "masks", "--workdir")


def test_resume_with_more_steps_requires_extend(tiny_run_copy, assert_cli_error):
    assert_cli_error(build_tiny_arguments(tiny_run_copy, "train.steps=62"), "--extend")


def test_extend_rejects_fewer_steps(tiny_run_copy, assert_cli_error):
    command = [*build_tiny_arguments(tiny_run_copy, "train.steps=50"), "--extend"]
    assert_cli_error(command, "train.steps", 60, 50)


def test_extend_continues_run_and_stores_new_length(tiny_run_copy):
    command = build_tiny_arguments(tiny_run_copy, "train.steps=62")
    assert run_cli(*command, "--extend") == 0
    assert read_metric(tiny_run_copy, "step")[-2:] == [60, 62]
    assert run_cli(*command) == 0


def test_lock_rejects_second_run(tmp_path, assert_cli_error):
    with Workdir(tmp_path).hold_lock():
        assert_cli_error(build_smoke_arguments(tmp_path), tmp_path, "locked")


@pytest.mark.parametrize("filename", ["model.safetensors", "config.toml"])
def test_new_run_preserves_user_file(tmp_path, assert_cli_error, filename):
    (tmp_path / filename).write_text("user content")
    assert_cli_error(build_smoke_arguments(tmp_path), filename, "exists")
    assert (tmp_path / filename).read_text() == "user content"

"""Errors of `pdfnet lowrank`, and of other commands that get the wrong type of model."""

import numpy as np
import pytest

from pdfnet_jax.data.synthetic import draw_scene
from tests.helpers import build_smoke_arguments, save_image


@pytest.fixture
def pack_arguments(tmp_path):
    return ["lowrank", "pack", "--config", "classic", "--out", tmp_path / "model"]


def test_pack_rejects_grid_that_does_not_divide_size(pack_arguments, assert_cli_error):
    assert_cli_error([*pack_arguments, "--set", "grids=[7,16,20]"], "grids", "size", "7")


def test_pack_suggests_key_for_typo(pack_arguments, assert_cli_error):
    assert_cli_error([*pack_arguments, "--set", "grid=3"], "grids")


def test_pack_rejects_transform_of_wrong_shape(pack_arguments, tmp_path, assert_cli_error):
    np.save(tmp_path / "t.npy", np.eye(3))
    assert_cli_error([*pack_arguments, "--transform", tmp_path / "t.npy"], "t.npy", "53 x 53")


def test_study_rejects_validation_share_above_one(assert_cli_error):
    arguments = ["lowrank", "study", "stages", "--validation-share", 2]
    assert_cli_error(arguments, "--validation-share", "<= 1")


def test_export_rejects_lowrank_model(tmp_path, assert_cli_error):
    assert_cli_error(["export", "--model", "lowrank", "--out", tmp_path / "model"], "low-rank")


def test_train_rejects_lowrank_model_as_start(tmp_path, assert_cli_error):
    assert_cli_error(build_smoke_arguments(tmp_path, "train.start_from=lowrank"), "low-rank")


def test_predict_rejects_stages_for_network(tmp_path, assert_cli_error):
    image_path = save_image(tmp_path / "a.jpg", draw_scene(0)[0])
    assert_cli_error(["predict", image_path, "--out", tmp_path, "--stages"], "--stages", "light")

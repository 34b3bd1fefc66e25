"""A custom low-rank model: train an FCN, learn the transform, pack, predict and study."""

import io
import re
from contextlib import redirect_stdout

import numpy as np
import pytest
from PIL import Image

from pdfnet_jax.lowrank.model import deserialize_lowrank
from pdfnet_jax.models.model_file import read_model_file
from tests.helpers import build_smoke_arguments, read_run_model, run_cli, write_pairs
from tests.lowrank.helpers import SMALL_CONFIG_OVERRIDES
from tests.tiny import TINY_FCN


def build_pack_arguments(transform_path, output_path):
    options = ["--config=literal", "--transform", transform_path, "--out", output_path]
    return ["lowrank", "pack", *options, "--set", *SMALL_CONFIG_OVERRIDES]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data"), seeds=range(10))


@pytest.fixture(scope="module")
def fcn_32s_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("fcn-32s")
    overrides = [*TINY_FCN, "model.fcn_stride=32", "train.steps=20"]
    assert run_cli(*build_smoke_arguments(workdir, *overrides)) == 0
    return workdir


@pytest.fixture(scope="module")
def fcn_16s_run(tmp_path_factory, fcn_32s_run):
    workdir = tmp_path_factory.mktemp("fcn-16s")
    overrides = [*TINY_FCN, "model.fcn_stride=16", "train.steps=0"]
    overrides.append(f"train.start_from={fcn_32s_run / 'model.safetensors'}")
    assert run_cli(*build_smoke_arguments(workdir, *overrides)) == 0
    return workdir


@pytest.fixture(scope="module")
def transform_path(tmp_path_factory, data_directory):
    path = tmp_path_factory.mktemp("transform") / "transform.npy"
    options = ["--data", data_directory, "--out", path, "--set", *SMALL_CONFIG_OVERRIDES]
    assert run_cli("lowrank", "learn-transform", *options) == 0
    return path


@pytest.fixture(scope="module")
def model_path(tmp_path_factory, transform_path, fcn_16s_run):
    path = tmp_path_factory.mktemp("model") / "custom.safetensors"
    arguments = build_pack_arguments(transform_path, path)
    assert run_cli(*arguments, "crop_size=32", "--fcn", fcn_16s_run / "model.safetensors") == 0
    return path


@pytest.fixture(scope="module")
def study_lines(model_path, data_directory, fcn_16s_run):
    options = ["--model", model_path, "--data", data_directory]
    options += ["--fcns", fcn_16s_run / "model.safetensors"]
    with redirect_stdout(io.StringIO()) as stdout:
        assert run_cli("lowrank", "study", "mae", "fcns", "components", *options) == 0
    return stdout.getvalue().splitlines()


def test_fcn_16s_extends_parameters_of_fcn_32s(fcn_32s_run, fcn_16s_run):
    names_32s = read_run_model(fcn_32s_run).parts["network"].keys()
    assert read_run_model(fcn_16s_run).parts["network"].keys() > names_32s


def test_learn_transform_writes_unit_spectral_norm(transform_path):
    assert np.linalg.norm(np.load(transform_path), 2) == pytest.approx(1, abs=1e-5)


def test_pack_stores_transform(model_path, transform_path):
    model = deserialize_lowrank(read_model_file(model_path), "")
    np.testing.assert_array_equal(model.transform, np.load(transform_path))


def test_pack_requires_fcn(transform_path, tmp_path, assert_cli_error):
    assert_cli_error(build_pack_arguments(transform_path, tmp_path / "m.safetensors"), "--fcn")


def test_pack_rejects_existing_output(transform_path, model_path, assert_cli_error):
    arguments = build_pack_arguments(transform_path, model_path)
    assert_cli_error(arguments, model_path.name, "--overwrite")


def test_predict_writes_stage_sheet(model_path, data_directory, tmp_path):
    options = ["--out", tmp_path, "--model", model_path, "--stages"]
    assert run_cli("predict", data_directory / "images/0002.jpg", *options) == 0
    with Image.open(tmp_path / "0002.stages.png") as sheet:
        assert sheet.size == (4 * 56 + 8, 2 * 74 + 8)


def test_fcns_study_prints_two_rows_per_fcn(study_lines):
    assert sum("as prior" in line or "alone" in line for line in study_lines) == 2


def test_components_study_prints_increasing_explained_variance(study_lines):
    fractions = [float(line.split()[1]) for line in study_lines if re.match(r"\d+ +\d", line)]
    assert 0 < fractions[0] < fractions[1] < fractions[-1] <= 1.0001


def test_mae_study_counts_image_in_bin_of_its_mae(study_lines):
    (mae,) = [float(line.split()[-3]) for line in study_lines if "as prior" in line]
    ((low, _, high, count, _),) = [line.split() for line in study_lines if line.endswith("#")]
    assert float(low) <= mae <= float(high)
    assert count == "1"


def test_superpixels_study_prints_precision_and_recall(data_directory, monkeypatch, capsys):
    monkeypatch.setattr("pdfnet_jax.experiments.lowrank_studies._SINGLE_GRID_SIZES", [7])
    options = ["--model", "lowrank-classic", "--data", data_directory]
    assert run_cli("lowrank", "study", "superpixels", *options) == 0
    header, row = map(str.split, capsys.readouterr().out.strip().splitlines())
    assert (header[1:3], row[0]) == (["precision", "recall"], "49")
    precision, recall, f1 = (float(row[index]) for index in (1, 2, header.index("F1")))
    assert f1 == pytest.approx(2 * precision * recall / (precision + recall), abs=1e-3)

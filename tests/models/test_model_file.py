from dataclasses import replace

import chex
import numpy as np
import pytest
from safetensors.numpy import save_file

import pdfnet_jax
from pdfnet_jax.models.model_file import ModelFile, read_model_file, read_tensors, write_model_file
from tests.helpers import REFERENCES, save_image

FORMAT_1_PATH = REFERENCES / "format-1.safetensors"


def test_format_1_model_reproduces_reference_map():
    with np.load(REFERENCES / "format-1.npz") as reference:
        saliency = pdfnet_jax.load(FORMAT_1_PATH)(reference["image"])
        np.testing.assert_allclose(saliency, reference["map"], atol=0.01)


@pytest.mark.parametrize(
    "parts", [{}, {"transform": {"t": np.arange(6.0).reshape(2, 3).T}, "fcn": {"a/b": np.ones(2)}}]
)
def test_model_file_round_trips(tmp_path, parts):
    expected = ModelFile("other", {"scales": [1, 2]}, parts=parts, provenance={"note": "é"})
    write_model_file(tmp_path / "model", expected)
    actual = read_model_file(tmp_path / "model")
    chex.assert_trees_all_equal(actual.parts, parts)
    assert replace(actual, parts={}) == replace(expected, parts={})


def test_write_model_file_uses_stored_keys(tmp_path):
    model_file = ModelFile(
        method="pdfnet",
        config={"size": 1},
        input_scaling={"mean": 2},
        parts={"network": {"head/bias": np.ones(2)}},
        base={"network": {"sha256": "3"}},
        provenance={"step": 4},
    )
    write_model_file(tmp_path / "model", model_file)
    tensors, metadata = read_tensors(tmp_path / "model")
    assert tensors.keys() == {"network/head/bias"}
    assert metadata == {
        "format": "pdfnet-jax",
        "format_version": "2",
        "method": "pdfnet",
        "config": '{"size": 1}',
        "input_scaling": '{"mean": 2}',
        "base": '{"network": {"sha256": "3"}}',
        "provenance": '{"step": 4}',
    }


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "invalid.safetensors"


@pytest.fixture
def assert_model_rejected(tmp_path, model_path, assert_cli_error):
    """Return a function that asserts a one-line error that names `model_path` and substrings."""
    image_path = save_image(tmp_path / "a.jpg", np.zeros((8, 8, 3), np.uint8))
    arguments = ["predict", image_path, "--out", tmp_path, "--model", model_path]
    return lambda *substrings: assert_cli_error(arguments, model_path.name, *substrings)


def test_predict_lists_shipped_models_for_missing_file(assert_model_rejected):
    assert_model_rejected("light-orssd")


@pytest.mark.parametrize("end", [-10, 100, 0])
def test_predict_rejects_truncated_model(model_path, assert_model_rejected, end):
    model_path.write_bytes(FORMAT_1_PATH.read_bytes()[:end])
    assert_model_rejected("truncated")


@pytest.mark.parametrize(
    ("key", "value", "substring"),
    [
        ("format", "pt", "'pt'"),
        ("format_version", "3", "format_version"),
        ("method", "other", "method"),
        ("config", "{", "metadata"),
        ("config", '{"depth": 3}', "depth"),
        ("base", '{"network": {"repository": "other/weights"}}', "other/weights"),
    ],
)
def test_predict_rejects_invalid_metadata(model_path, assert_model_rejected, key, value, substring):
    tensors, metadata = read_tensors(FORMAT_1_PATH)
    save_file(tensors, model_path, metadata | {key: value})
    assert_model_rejected(substring)


@pytest.mark.parametrize(
    ("name", "tensor", "substring"),
    [
        ("head/logits/bias", np.zeros(3, np.float32), "shape"),
        ("head/logits/bias", np.full(16, np.nan, np.float32), "NaN"),
        ("head/logits/bias", np.zeros(16, np.int8), "scales"),
        ("head/extra/bias", np.zeros(16, np.float32), "unexpected"),
    ],
)
def test_predict_rejects_invalid_tensor(model_path, assert_model_rejected, name, tensor, substring):
    tensors, metadata = read_tensors(FORMAT_1_PATH)
    save_file(tensors | {f"network/{name}": tensor}, model_path, metadata)
    assert_model_rejected(name, substring)


def test_predict_rejects_missing_tensor(model_path, assert_model_rejected):
    tensors, metadata = read_tensors(FORMAT_1_PATH)
    del tensors["network/head/logits/bias"]
    save_file(tensors, model_path, metadata)
    assert_model_rejected("head/logits/bias")

import pickle
import shutil

import numpy as np
import pytest

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.models.weights import resolve_model_path
from tests.helpers import run_cli, save_image

IMAGE = draw_scene(1)[0]


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """Any CPU can emulate bfloat16."""
    monkeypatch.setattr("pdfnet_jax.inference.loading.has_cpu_bfloat16", lambda: True)


def test_auto_precision_is_bfloat16_for_shipped_model_only(tmp_path, request):
    float32_detector = pdfnet_jax.load()
    request.getfixturevalue("bfloat16_cpu")
    bfloat16_detector = pickle.loads(pickle.dumps(pdfnet_jax.load()))
    float32_map, bfloat16_map = float32_detector(IMAGE), bfloat16_detector(IMAGE)
    assert 0 < np.abs(bfloat16_map - float32_map).mean() < 1e-4
    copy = shutil.copy(resolve_model_path("light"), tmp_path)
    np.testing.assert_array_equal(pdfnet_jax.load(copy)(IMAGE), float32_map)
    np.testing.assert_array_equal(pdfnet_jax.load(copy, precision="bfloat16")(IMAGE), bfloat16_map)


def test_apply_ignores_load_precision():
    detector = pdfnet_jax.load(precision="bfloat16")
    pixels = np.resize(IMAGE, (1, detector.size, detector.size, 3))
    expected = pdfnet_jax.load().logits(pixels)
    np.testing.assert_allclose(detector.apply(detector.params, pixels), expected, atol=1e-4)


@pytest.fixture
def finished_command(tmp_path, brightness_detector):
    command = ["predict", save_image(tmp_path / "a.jpg", IMAGE), "--out", tmp_path / "maps"]
    assert run_cli(*command) == 0
    return command


def test_batch_resumes_on_another_cpu(finished_command, bfloat16_cpu, capsys):
    assert run_cli(*finished_command) == 0
    assert "1 already current" in capsys.readouterr().out


def test_batch_does_not_resume_at_another_precision(finished_command, assert_cli_error):
    assert_cli_error([*finished_command, "--precision", "bfloat16"], "--overwrite")


@pytest.mark.parametrize(("model", "precision"), [("light", "half"), ("lowrank", "bfloat16")])
def test_unsupported_precision_raises(model, precision):
    with pytest.raises(pdfnet_jax.InputError, match=f"precision.*{precision}"):
        pdfnet_jax.load(model, precision=precision)

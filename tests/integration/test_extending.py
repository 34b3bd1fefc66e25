"""Custom backbones, heads, losses and optimizers, in the manual and in the example scripts."""

import inspect
import re
import runpy
import shlex
import sys

import numpy as np
import optax
import pytest
from flax import linen as nn
from PIL import Image

import pdfnet_jax
from pdfnet_jax import InputError
from pdfnet_jax.config import parse_overrides
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.refiner import PatchPyramid
from pdfnet_jax.train import fitting
from pdfnet_jax.train.recipe import load_recipe
from pdfnet_jax.train.run_config import Config
from tests.helpers import read_metrics_log, read_run_model, write_pairs
from tests.tiny import TINY

CONFIG = {"extends": "smoke"} | parse_overrides(Config, TINY)
PAIRS = [draw_scene(seed, (48, 64)) for seed in range(6)]


class ExtraAxisHead(nn.Module):
    def __call__(self, feature_maps, images):
        return images[..., :1]


pdfnet_jax.register_backbone("two-levels", PatchPyramid((8, 8)), (2, 4))
pdfnet_jax.register_head("extra-axis", ExtraAxisHead())
pdfnet_jax.register_loss("batch-mean", lambda logits, *_: logits.mean())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_example(pytestconfig, monkeypatch, capsys):
    """Return a function that runs an example script, and returns the floats that it prints."""

    def run_script(filename, *arguments):
        monkeypatch.setattr(sys, "argv", [filename, *map(str, arguments)])
        runpy.run_path(pytestconfig.rootpath / "examples" / filename)
        return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]

    return run_script


@pytest.fixture
def two_level_backbone(monkeypatch):
    """Make `fit` use a two-level backbone, which compiles faster than that of `smoke`."""
    overrides = [*TINY, "model.backbone=two-levels", "model.path_widths=[8,8]"]
    monkeypatch.setattr(fitting, "load_recipe", lambda config: load_recipe(config, overrides))


def test_manual_backbone_script_trains_and_evaluates(pytestconfig, tmp_path, monkeypatch, capsys):
    page = (pytestconfig.rootpath / "docs/how-to/extending.md").read_text()
    *_, script, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    write_pairs(tmp_path / "PAIRS")
    for command in commands.splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(command)[1:])
        with pytest.raises(SystemExit) as exit_info:
            exec(script, {"__name__": __name__})
        assert exit_info.value.code == 0
        del BACKBONES["strided"]  # Replacing it would clear JAX's caches.
    records = read_metrics_log(tmp_path / "runs/smoke")
    assert records[-1]["loss"] < 0.75 * records[0]["loss"]
    assert float(re.search(r"s_measure +(\S+)", capsys.readouterr().out)[1]) > 0.6


@pytest.mark.usefixtures("two_level_backbone")
def test_loss_example_trains_with_custom_loss(run_example, tmp_path):
    s_measure, _ = run_example("new_loss.py")
    assert s_measure > 0.55
    first, *_, last = read_metrics_log(tmp_path / "runs/fit-1")
    assert last["loss"] == pytest.approx(last["loss/focal"] + last["loss/dice"])
    assert last["loss"] < 0.85 * first["loss"]


@pytest.mark.usefixtures("two_level_backbone")
def test_head_example_trains_with_custom_head(run_example, tmp_path):
    s_measure, _ = run_example("new_head.py")
    assert s_measure > 0.55
    assert "head/Dense_0/kernel" in read_run_model(tmp_path / "runs/top-down").parts["network"]


def test_gradients_example_computes_input_gradients(run_example, smoke_run, tmp_path):
    forward, reverse = run_example("image_gradients.py", smoke_run / "model.safetensors")
    assert forward == pytest.approx(reverse, abs=2e-6)
    assert abs(forward) > 1e-4
    with Image.open(tmp_path / "gradients.png") as image:
        assert np.asarray(image)[:, 64:].std() > 20


def test_custom_optimizer_uses_configured_learning_rate():
    pdfnet_jax.register_optimizer("sign-sgd", optax.sign_sgd)
    config = CONFIG | {"train.optimizer": "sign-sgd", "train.learning_rate": 0.25}
    initial_bias, updated_bias = (
        pdfnet_jax.fit(config | {"train.steps": step_count}, PAIRS).params["head/logits/bias"]
        for step_count in (0, 1)
    )
    np.testing.assert_allclose(abs(updated_bias - initial_bias), 0.25)


def test_register_optimizer_rejects_optimizer_instance():
    register_optimizer = inspect.unwrap(pdfnet_jax.register_optimizer)  # Bypasses beartype.
    with pytest.raises(TypeError, match=r"learning.rate"):
        register_optimizer("instance", optax.lion(0.1))


@pytest.mark.parametrize(
    ("key", "value", "pattern"),
    [
        ("model.head", "extra-axis", r"model\.head.*\(\d, 64, 64, 1\)"),
        ("train.loss", "batch-mean", r"train\.loss.*\(\)"),
    ],
)
def test_fit_rejects_component_with_wrong_output_shape(key, value, pattern):
    with pytest.raises(InputError, match=pattern):
        pdfnet_jax.fit(CONFIG | {key: value}, PAIRS)


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("train.loss", "register_loss"),
        ("train.optimizer", "adamw, adam, muon, sgd.*register_optimizer"),
    ],
)
def test_fit_rejects_unregistered_component(key, pattern):
    with pytest.raises(InputError, match=pattern):
        pdfnet_jax.fit(CONFIG | {key: "unregistered"}, PAIRS)

import os
from dataclasses import replace

import jax
import numpy as np
import pytest

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.inference.onnx_export import export_onnx
from pdfnet_jax.models.model_file import write_model_file
from pdfnet_jax.models.network import Network
from pdfnet_jax.train.recipe import load_config
from tests.helpers import read_run_model, run_cli


@pytest.fixture
def create_session():
    if not os.environ.get("PDFNET_TEST_ONNX"):
        pytest.importorskip("jax2onnx", reason="the onnx extra is not installed")
    import onnxruntime

    return onnxruntime.InferenceSession


def draw_batch(count, size):
    return np.stack([draw_scene(seed, (size, size))[0] for seed in range(count)])


def test_default_model_runs_at_any_batch_size(create_session, tmp_path):
    import onnx

    path = tmp_path / "light.onnx"
    assert run_cli("export", "--out", path) == 0
    detector, session = pdfnet_jax.load(), create_session(path)
    for images in (draw_batch(1, detector.size), draw_batch(3, detector.size)):
        saliency, _ = session.run(None, {"pixels": images.astype(np.float32)})
        np.testing.assert_allclose(saliency, jax.nn.sigmoid(detector.logits(images)), atol=1e-4)
    assert [opset.version for opset in onnx.load(path).opset_import if not opset.domain] == [21]
    assert "Conv" in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("paper", ["model.overview_size=16"]),
        ("convnext", ["model.attention_paths=2", "model.refiner_widths=[4,4]"]),
    ],
)
def test_export_matches_jax(create_session, preset, overrides):
    import onnx

    config = load_config(preset, overrides).model
    path_widths = (4,) * len(config.path_widths)
    network = Network(replace(config, size=32, path_widths=path_widths, head_width=4))
    rng = np.random.default_rng(0)
    params = {
        name: rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[:-1]) ** -0.5)
        for name, shape in network.get_param_shapes().items()
    }
    content = export_onnx(network, params)
    images = draw_batch(2, 32).astype(np.float32)
    _, logits = create_session(content).run(None, {"pixels": images})
    assert logits.std() > 0.01
    np.testing.assert_allclose(logits, jax.jit(network)(params, images), atol=1e-4)
    convolutions = [n for n in onnx.load_from_string(content).graph.node if n.op_type == "Conv"]
    groups = [a.i for node in convolutions for a in node.attribute if a.name == "group" and a.i > 1]
    assert len(groups) == (12 if preset == "convnext" else 0)  # ConvNeXt-atto's depthwise layers.


def test_export_requires_overwrite(tmp_path, assert_cli_error):
    (path := tmp_path / "user.onnx").touch()
    assert_cli_error(["export", "--out", path], "user.onnx", "--overwrite")


def test_export_never_replaces_model(tiny_run, assert_cli_error):
    model = tiny_run / "model.safetensors"
    assert_cli_error(["export", "--model", model, "--out", model, "--overwrite"], "is an input")


@pytest.mark.parametrize("part", ["kind", "few_shot"])
def test_export_rejects_adapted_model(part, tiny_run, tmp_path, assert_cli_error):
    model, path = read_run_model(tiny_run), tmp_path / "adapted.safetensors"
    write_model_file(path, replace(model, parts=model.parts | {part: {"bias": np.zeros(1)}}))
    assert_cli_error(
        ["export", "--model", path, "--out", tmp_path / "a.onnx"], path, "adapted model"
    )
    assert not (tmp_path / "a.onnx").exists()

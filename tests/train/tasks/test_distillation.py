from dataclasses import replace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import pdfnet_jax
from pdfnet_jax import InputError
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.synthetic import generate_pairs
from pdfnet_jax.models.backbones import BACKBONES, HubWeights
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.serialization import read_network
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.tasks.distillation import (
    add_teacher_targets,
    compute_pca_hints,
    load_teacher,
)
from tests.helpers import build_smoke_arguments, read_run_model, run_cli
from tests.tiny import TINY_FCN
from tests.train.helpers import read_metric


def get_student_param_shapes():
    return Network(load_config("smoke", TINY_FCN).model).get_param_shapes()


@pytest.fixture(scope="module")
def student_run(smoke_run, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("student")
    teacher_override = f"train.teacher={smoke_run / 'model.safetensors'}"
    overrides = [teacher_override, "train.teacher_weight=1000", "train.learning_rate=0.01"]
    assert run_cli(*build_smoke_arguments(workdir, *overrides, *TINY_FCN)) == 0
    return workdir


@pytest.fixture(scope="module")
def teacher_targets(smoke_run):
    """The result of `add_teacher_targets`, and the real masks by image content."""
    data = prepare_training_data({"train": generate_pairs(4)}, size=64, validation_fraction=0.0)
    teacher, params = read_network(smoke_run / "model.safetensors")
    examples = add_teacher_targets(data.train, teacher, params, synthetic_count=8, seed=0)
    return examples, {example.image.tobytes(): example.mask for example in data.train}


@pytest.fixture
def offline_teacher(tmp_path, monkeypatch):
    """A pretrained backbone file, and the override for a teacher that stores only its changes."""
    backbone = replace(BACKBONES["tiny-deep"], pretrained=HubWeights("nobody/tiny", "0"))
    monkeypatch.setitem(BACKBONES, "tiny-deep", backbone)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=ConnectionError))
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in get_student_param_shapes().items():
        if name.startswith("backbone/"):
            key = name.removeprefix("backbone/").replace("/", ".").replace("kernel", "weight")
            tensors[key] = rng.normal(0, 0.2, shape[::-1]).astype(np.float32)
    save_file(tensors, path := tmp_path / "backbone.safetensors")
    overrides = [f"train.backbone_weights={path}", "output.changes_only=true", "train.steps=0"]
    assert run_cli(*build_smoke_arguments(tmp_path / "teacher", *TINY_FCN, *overrides)) == 0
    return path, f"train.teacher={tmp_path}/teacher/model.safetensors"


def test_pca_hints_match_svd_without_positional_encoding():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((50, 3, 3, 80)) * 0.97 ** np.arange(80)
    features -= features.mean(axis=0)
    hints = compute_pca_hints(features + 9 * rng.standard_normal((1, 3, 3, 80)))
    u, s, _ = np.linalg.svd(features.reshape(-1, 80), full_matrices=False)
    expected = (u * s)[:, :64]
    actual = (hints.reshape(-1, 64) - 128.0) / 10
    np.testing.assert_allclose(np.abs(actual), np.abs(expected / expected.std()), atol=0.051)


def test_distillation_reduces_hint_loss(student_run):
    first_loss, *_, last_loss = read_metric(student_run, "loss")
    assert first_loss > 500
    assert last_loss < 0.85 * first_loss


def test_student_export_omits_readout(student_run):
    assert read_run_model(student_run).parts["network"].keys() == get_student_param_shapes().keys()


def test_student_provenance_omits_teacher_directory(student_run):
    assert read_run_model(student_run).provenance["train"]["teacher"] == "model.safetensors"


def test_teacher_targets_balance_real_and_synthetic_examples(teacher_targets):
    examples, real_masks = teacher_targets
    real_count = sum(example.image.tobytes() in real_masks for example in examples)
    assert real_count == len(examples) / 2 == 8


def test_teacher_labels_only_synthetic_examples(teacher_targets, smoke_run):
    examples, real_masks = teacher_targets
    detector = pdfnet_jax.load(smoke_run / "model.safetensors")
    for example in examples:
        expected = real_masks.get(example.image.tobytes(), 255 * detector(example.image))
        np.testing.assert_allclose(example.mask, expected, atol=8)


def test_teacher_reuses_student_backbone_weights(offline_teacher, tmp_path):
    path, teacher_override = offline_teacher
    overrides = [*TINY_FCN, teacher_override, f"train.backbone_weights={path}", "train.steps=1"]
    assert run_cli(*build_smoke_arguments(tmp_path / "student", *overrides)) == 0
    assert read_metric(tmp_path / "student", "loss/teacher_hints")[0] == pytest.approx(1, abs=0.5)


def test_teacher_with_other_backbone_requires_own_weights(offline_teacher):
    path, teacher_override = offline_teacher
    with pytest.raises(InputError, match=r"nobody/tiny: .* train\.teacher_backbone_weights"):
        load_teacher(load_config("smoke", [teacher_override]))
    config = load_config("smoke", [teacher_override, f"train.teacher_backbone_weights={path}"])
    _, params = load_teacher(config)
    assert "backbone/level1/kernel" in params

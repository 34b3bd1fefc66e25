import pickle
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import pdfnet_jax
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.synthetic import draw_scene, generate_pairs
from pdfnet_jax.models.serialization import read_network
from pdfnet_jax.train.tasks.refinement import CROPS_PER_IMAGE, sample_edge_crops
from tests.helpers import build_smoke_arguments, read_run_model, run_cli
from tests.train.helpers import build_start_override, read_metric

REFINER = "model.refiner_widths=[8,8]"
REFINER_TRAINING = [
    REFINER,
    "train.refiner_chip=16",
    "train.learning_rate=0.01",
    "train.steps=300",
    "train.checkpoint_every=300",
    "train.log_every=100",
]


def train_refiner(workdir, start_run, override):
    overrides = [build_start_override(start_run), *REFINER_TRAINING, override]
    assert run_cli(*build_smoke_arguments(workdir, *overrides)) == 0
    return workdir


@pytest.fixture(scope="module")
def refiner_run(smoke_run, tmp_path_factory):
    return train_refiner(tmp_path_factory.mktemp("refiner"), smoke_run, "train.weight_decay=0.1")


@pytest.fixture(scope="module")
def image_refiner_run(smoke_run, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("image_refiner")
    return train_refiner(workdir, smoke_run, "model.refiner_resolution=image")


@pytest.fixture(scope="module")
def coarse_detector(smoke_run):
    return pdfnet_jax.load(smoke_run / "model.safetensors")


@pytest.fixture(scope="module")
def image_refiner_detector(image_refiner_run):
    """The detector after a pickle round trip, which must preserve its refiner."""
    return pickle.loads(pickle.dumps(pdfnet_jax.load(image_refiner_run / "model.safetensors")))


@pytest.fixture
def edge_example():
    """An example whose image, inverted mask and coarse logits are the same two rectangles."""
    data = prepare_training_data({"train": generate_pairs(1)}, size=64, validation_fraction=0.0)
    (example,) = data.train
    pattern = np.zeros((64, 64), np.uint8)
    pattern[:30, :30] = pattern[60:, 50:54] = 255
    return replace(
        example, image=np.dstack([pattern] * 3), mask=255 - pattern, coarse_logits=pattern
    )


def test_refiner_reduces_validation_mae(refiner_run):
    initial_mae, *_, final_mae = read_metric(refiner_run, "validation_mae")
    assert final_mae < 0.9 * initial_mae


def test_refiner_training_preserves_other_params(smoke_run, refiner_run):
    expected, actual = (read_run_model(run).parts["network"] for run in (smoke_run, refiner_run))
    chex.assert_trees_all_equal({name: actual[name] for name in expected}, expected)


def test_refiner_inference_matches_training_forward(coarse_detector, refiner_run):
    images, path = draw_scene(2, (64, 64))[0][None], refiner_run / "model.safetensors"
    coarse_logits, actual = coarse_detector.logits(images), pdfnet_jax.load(path).logits(images)
    network, params = read_network(path)
    expected = jax.jit(network.refine_logits)(params, images, coarse_logits)
    np.testing.assert_allclose(expected, actual, atol=1e-4)
    assert np.abs(actual - coarse_logits).max() > 1


def test_start_from_rejects_removing_refiner(refiner_run, tmp_path, assert_cli_error):
    command = build_smoke_arguments(tmp_path, build_start_override(refiner_run))
    assert_cli_error(command, "model.refiner_widths")


def test_image_refiner_reduces_validation_mae(image_refiner_run):
    initial_mae, *_, final_mae = read_metric(image_refiner_run, "validation_mae")
    assert final_mae < 0.95 * initial_mae


def test_image_refiner_improves_prediction(coarse_detector, image_refiner_detector):
    image, mask = draw_scene(102)
    refined_mae = np.abs(image_refiner_detector(image) - mask).mean()
    assert refined_mae < np.abs(coarse_detector(image) - mask).mean()


def test_image_refiner_preserves_network_logits(coarse_detector, image_refiner_detector):
    images = draw_scene(102)[0][None, :64, :64]
    actual, expected = image_refiner_detector.logits(images), coarse_detector.logits(images)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_edge_crops_are_aligned_and_contain_edges(edge_example):
    rng = np.random.default_rng(0)
    crops = list(sample_edge_crops(edge_example, edge_example.coarse_logits > 0, 16, rng))
    assert [crop.image.shape for crop in crops] == [(16, 16, 3)] * CROPS_PER_IMAGE
    for crop in crops:
        assert 0 < crop.coarse_logits.mean() < 255
        np.testing.assert_array_equal(
            [crop.image[..., 0], 255 - crop.mask], [crop.coarse_logits] * 2
        )


@pytest.mark.parametrize("value", [False, True])
def test_edge_crops_are_empty_for_uniform_prediction(edge_example, value):
    foreground, rng = np.full((64, 64), value), np.random.default_rng(0)
    assert list(sample_edge_crops(edge_example, foreground, 16, rng)) == []


@pytest.mark.parametrize(
    ("overrides", "substrings"),
    [
        (["train.refiner_chip=16"], ["model.refiner_widths"]),
        ([REFINER, "train.refiner_chip=16", "train.teacher=light"], ["train.teacher"]),
        ([REFINER, "train.refiner_chip=18"], ["train.refiner_chip", "multiple of 4", "got 18"]),
        ([REFINER, "train.refiner_chip=68"], ["train.refiner_chip", "model.size", "got 68"]),
        (["model.refiner_widths=[8,8,8,8,8,8,8]"], ["size", "multiple of 128"]),
        ([REFINER, "model.architecture=fcn"], ["refiner_widths"]),
    ],
)
def test_invalid_refiner_config_is_rejected(tmp_path, assert_cli_error, overrides, substrings):
    command = build_smoke_arguments(tmp_path, "train.start_from=light", *overrides)
    assert_cli_error(command, *substrings)

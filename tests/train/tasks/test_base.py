"""Named outputs, sown losses, RNG streams and the joint training of a refiner."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import pdfnet_jax
from pdfnet_jax import AuxiliaryOutput, InputError
from pdfnet_jax.data.augment import AugmentedSample
from pdfnet_jax.models.backbones.pretrained import load_backbone_params
from pdfnet_jax.models.network import Network
from pdfnet_jax.train import initialization
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.tasks import create_task
from tests.helpers import build_tiny_arguments, read_metrics_log, read_run_model, run_cli
from tests.tiny import TINY

JOINT_REFINER = [
    *("model.size=32", "model.refiner_widths=[4]", "model.refiner_resolution=image"),
    *("train.crop_size=48", "train.coarse_weight=0.5", "train.initial_bias=-0.25"),
]


class ConstantModel(nn.Module):
    def __call__(self, images):
        logits = jnp.ones(images.shape[:3])
        self.sow("losses", "penalty", 0.75)
        for stream in ("dropout", "drop_path"):
            if self.has_rng(stream):
                self.sow("losses", stream, jax.random.uniform(self.make_rng(stream)))
        return {
            "logits": logits,
            "side": AuxiliaryOutput(-logits[:, ::4, ::4], 0.5),
            "edges": AuxiliaryOutput(2 * logits, target="edges"),
        }


class BackboneModel(nn.Module):
    backbone: nn.Module | None = None

    def __call__(self, images):
        return jax.image.resize(self.backbone(images)[0].mean(-1), images.shape[:3], "nearest")


class ConstantHead(nn.Module):
    def __call__(self, feature_maps, images):
        return {"logits": images[..., 0], "side": jnp.zeros(feature_maps[0].shape[:3])}


pdfnet_jax.register_model("constant", ConstantModel())
pdfnet_jax.register_model("with-backbone", BackboneModel())
pdfnet_jax.register_head("constant", ConstantHead())


def compute_terms(*overrides):
    """Return the loss terms of two 8 x 8 samples whose left half is an object."""
    config = load_config("smoke", [*TINY, "model.size=8", "train.iou_weight=0", *overrides])
    task, target = create_task(config), np.tile(np.float32(np.arange(8) < 4), (2, 8, 1))
    shapes = task.network.get_param_shapes()
    params = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    samples = AugmentedSample(np.zeros((2, 8, 8, 3), np.float32), target, None, None, None)
    keys = jax.random.split(jax.random.key(0))
    return jax.device_get(jax.jit(task.compute_loss)(params, samples, keys)[0])


def compute_constant_bce(logit, foreground_fraction):
    return np.logaddexp(0, logit) - logit * foreground_fraction


@pytest.fixture(scope="module")
def terms():
    return compute_terms("model.architecture=constant")


@pytest.fixture(scope="module")
def joint_runs(tmp_path_factory):
    """The run directories of a network with an image-resolution refiner, at steps 0 and 10."""
    root = tmp_path_factory.mktemp("joint")
    for steps in (0, 10):
        arguments = build_tiny_arguments(root / str(steps), *JOINT_REFINER, f"train.steps={steps}")
        assert run_cli(*arguments) == 0
    return root / "0", root / "10"


def test_auxiliary_output_adds_weighted_mask_loss(terms):
    np.testing.assert_allclose(terms["outputs/side"], 0.5 * compute_constant_bce(-1, 0.5), 1e-6)


def test_edge_output_is_supervised_by_mask_boundary(terms):
    np.testing.assert_allclose(terms["outputs/edges"], compute_constant_bce(2, 2 / 8), 1e-6)


def test_sown_loss_is_added(terms):
    np.testing.assert_array_equal(terms["losses/penalty"], [0.75, 0.75])


def test_each_rng_stream_and_image_has_its_own_key(terms):
    assert len({*terms["losses/dropout"], *terms["losses/drop_path"]}) == 4


def test_head_outputs_are_scaled_by_auxiliary_weight():
    actual = compute_terms("model.head=constant", "train.auxiliary_weight=3")["outputs/side"]
    np.testing.assert_allclose(actual, 3 * np.log(2), 1e-6)


def test_registered_model_receives_backbone():
    network = Network(load_config("smoke", [*TINY, "model.architecture=with-backbone"]).model)
    assert set(network.get_param_shapes()) == {"backbone/level1/kernel", "backbone/level1/bias"}


def test_registered_model_without_backbone_loads_no_pretrained_weights(monkeypatch):
    monkeypatch.delattr(initialization, load_backbone_params.__name__)
    config = load_config("paper", ["model.architecture=constant", "model.size=8"])
    assert initialization.initialize_params(Network(config.model), config.train) == {}


def test_joint_training_updates_network_and_refiner(joint_runs):
    initial, trained = (read_run_model(run).parts["network"] for run in joint_runs)
    for name in ("backbone/level1/kernel", "refiner/network/head/logits/kernel"):
        with pytest.raises(AssertionError):
            chex.assert_trees_all_close(initial[name], trained[name], atol=1e-3)


def test_joint_training_adds_coarse_loss(joint_runs):
    (record,) = read_metrics_log(joint_runs[1])
    final_loss = record["loss/cross_entropy"] + record["loss/iou"]
    assert record["loss/outputs/before_refiner"] == pytest.approx(0.5 * final_loss, rel=0.05)
    assert record["loss"] == pytest.approx(final_loss + record["loss/outputs/before_refiner"])


def test_initial_bias_sets_output_bias(joint_runs):
    bias = read_run_model(joint_runs[0]).parts["network"]["head/logits/bias"]
    np.testing.assert_array_equal(bias, -0.25)


def test_auxiliary_output_rejects_unknown_target():
    with pytest.raises(InputError, match="mask, edges"):
        AuxiliaryOutput(None, target="edge")

"""Dropout and batch normalization in the training step, for any device count."""

import functools

import chex
import jax
import numpy as np
import pytest
from flax import linen as nn

from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.synthetic import generate_pairs
from pdfnet_jax.models.backbones import register_backbone
from pdfnet_jax.train.initialization import initialize_train_state
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.step import create_parallel_step
from pdfnet_jax.train.tasks import create_task
from tests.tiny import TINY

DATA = prepare_training_data({"train": generate_pairs(8)}, size=16, validation_fraction=0.0)
BATCH = DATA.get_batch(0, size=8, seed=0)
FREEZE_STATISTICS = "train.frozen=['*/mean', '*/var']"


class RegularizedBackbone(nn.Module):
    use_dropout: bool = False
    use_batch_norm: bool = False

    @nn.compact
    def __call__(self, x):
        if self.use_batch_norm:
            x = nn.BatchNorm(not self.is_mutable_collection("batch_stats"), momentum=0.5)(x)
        x = nn.Dense(8)(x[:, ::2, ::2])
        is_dropout_active = self.use_dropout and self.has_rng("dropout")
        return [nn.Dropout(0.5, deterministic=not is_dropout_active)(x)]


register_backbone("unregularized", RegularizedBackbone(), (2,))
register_backbone("dropout", RegularizedBackbone(use_dropout=True), (2,))
register_backbone("batch-norm", RegularizedBackbone(use_batch_norm=True), (2,))
register_backbone("both", RegularizedBackbone(use_dropout=True, use_batch_norm=True), (2,))


@functools.cache
def run_first_step(backbone, device_count, *overrides):
    """Return the network, and the training state after one step on `BATCH`."""
    base_overrides = ["model.size=16", "augment.warp_probability=0", "augment.colour_jitter=0"]
    config = load_config(
        "smoke", [*TINY, *base_overrides, f"model.backbone={backbone}", *overrides]
    )
    task = create_task(config)
    train_step = create_parallel_step(task, jax.devices()[:device_count])
    state, _ = train_step(initialize_train_state(task), BATCH)
    return task.network, jax.device_get(state)


@pytest.mark.parametrize(
    ("backbone", "single_device", "multi_device"),
    [
        ("dropout", (1,), (2, "train.accumulation=2")),
        ("batch-norm", (1,), (4,)),
        ("both", (1, "train.accumulation=2"), (2, "train.accumulation=2")),
    ],
)
def test_step_is_independent_of_device_count(backbone, single_device, multi_device):
    _, expected = run_first_step(backbone, *single_device)
    _, actual = run_first_step(backbone, *multi_device)
    # Adam's first update is invariant to the gradient's scale, but its moments are not.
    chex.assert_trees_all_close(
        actual.optimizer_state, expected.optimizer_state, rtol=1e-3, atol=1e-8
    )
    chex.assert_trees_all_close(actual.params, expected.params, atol=1e-4)


def test_dropout_is_active_in_training():
    _, with_dropout = run_first_step("dropout", 1)
    _, without_dropout = run_first_step("unregularized", 1)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(
            with_dropout.optimizer_state, without_dropout.optimizer_state, rtol=0.05
        )


def test_batch_norm_synchronizes_statistics_across_devices():
    network, state = run_first_step("batch-norm", 4)
    images = network.scaling(jax.device_put(BATCH.images))
    mean, variance = (state.params[f"backbone/BatchNorm_0/{name}"] for name in ("mean", "var"))
    np.testing.assert_allclose(mean, images.mean(axis=(0, 1, 2)) / 2, atol=1e-5)
    np.testing.assert_allclose(variance, (1 + images.var(axis=(0, 1, 2))) / 2, atol=1e-5)


def test_batch_norm_inference_is_independent_of_batch():
    network, state = run_first_step("batch-norm", 4)
    single, batched = (jax.jit(network)(state.params, BATCH.images[:count]) for count in (1, 8))
    np.testing.assert_allclose(single[0], batched[0], atol=1e-5)


def test_to_variables_separates_batch_statistics():
    network, state = run_first_step("batch-norm", 4)
    assert network.to_variables(state.params)["batch_stats"]["backbone"].keys() == {"BatchNorm_0"}


def test_frozen_batch_norm_keeps_statistics():
    _, state = run_first_step("batch-norm", 1, FREEZE_STATISTICS)
    np.testing.assert_array_equal(state.params["backbone/BatchNorm_0/mean"], 0)


def test_frozen_batch_norm_uses_running_statistics():
    # With its initial statistics the layer is the identity, so the gradients must be equal.
    states = (
        run_first_step("batch-norm", 1, FREEZE_STATISTICS)[1],
        run_first_step("unregularized", 1)[1],
    )
    actual, expected = (state.optimizer_state[1][0].mu["head/logits/kernel"] for state in states)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max())

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pdfnet_jax.data.batches import Batch
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.synthetic import generate_pairs
from pdfnet_jax.models.network import Network
from pdfnet_jax.train.forward import DEVICE_AXIS
from pdfnet_jax.train.initialization import initialize_train_state
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.schedules import create_optimizer
from pdfnet_jax.train.step import StepArguments, TrainState, create_parallel_step, train_step
from pdfnet_jax.train.tasks import create_task
from tests.tiny import TINY
from tests.train.components import ALL_OPTIONS

SHARDINGS = [(4,), (2, "train.accumulation=2")]
NARROW_PAPER = ["model.size=32", "model.head_width=4", "model.path_widths=[2,2,2,2,2]"]


def build_task_and_batch(*overrides):
    augmentation = ["augment.warp_probability=0.5", "augment.colour_jitter=0.2"]
    config = load_config(
        "smoke", [*TINY, *augmentation, "train.frozen=['head/conv*', '!*2/bias']", *overrides]
    )
    pairs, with_donors = generate_pairs(8), config.augment.copy_paste_probability > 0
    data = prepare_training_data({"train": pairs}, size=config.source_size, validation_fraction=0.0)
    return create_task(config), data.get_batch(0, size=8, seed=0, with_donors=with_donors)


@functools.cache
def run_first_step(device_count, *overrides):
    """Return the initial state, the state after one step, and the loss."""
    task, batch = build_task_and_batch(*overrides)
    initial_state = initialize_train_state(task)
    run_step = create_parallel_step(task, jax.devices()[:device_count])
    state, output = run_step(jax.tree.map(np.copy, initial_state), batch)
    return initial_state, jax.device_get(state), float(output.loss)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def load_small_config(preset):
    return load_config(preset, NARROW_PAPER if preset == "paper" else [])


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_sharded_step_matches_single_device_step(sharding):
    initial_state, expected, expected_loss = run_first_step(1)
    _, actual, actual_loss = run_first_step(*sharding)
    assert actual_loss == pytest.approx(expected_loss, rel=1e-6)
    # Adam's first update is invariant to the gradient scale, but its moments are not.
    chex.assert_trees_all_close(
        actual.optimizer_state, expected.optimizer_state, rtol=1e-4, atol=1e-9
    )
    update, error = (
        flatten_tree(expected.trainable) - flatten_tree(state.trainable)
        for state in (initial_state, actual)
    )
    assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(update)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_step_preserves_frozen_params(sharding):
    initial_state, state, _ = run_first_step(*sharding)
    chex.assert_trees_all_equal(state.frozen, initial_state.frozen)
    assert len(initial_state.frozen) == 3


def test_bfloat16_step_approximates_float32_step():
    _, float32_state, float32_loss = run_first_step(1)
    _, bfloat16_state, bfloat16_loss = run_first_step(1, "train.precision=bfloat16")
    assert bfloat16_loss == pytest.approx(float32_loss, rel=1e-2)
    expected, actual = (
        flatten_tree(optax.tree.get(state.optimizer_state, "mu"))
        for state in (float32_state, bfloat16_state)
    )
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05


def test_bfloat16_step_keeps_float32_params():
    _, state, _ = run_first_step(1, "train.precision=bfloat16")
    assert flatten_tree(state.trainable).dtype == np.float32


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("preset", "uses_bfloat16"), [("smoke", True), ("paper", False)])
def test_network_lowers_for_accelerator(monkeypatch, preset, uses_bfloat16, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    config = load_small_config(preset)
    network, size = Network(config.model), config.model.size

    def create_state(key):
        params = network.init(key)
        return TrainState(jnp.int32(0), params, {}, create_optimizer(config.train).init(params))

    state = jax.eval_shape(create_state, jax.random.key(0))
    batch = Batch(np.zeros((1, 2, size, size, 3), np.uint8), np.zeros((1, 2, size, size), np.uint8))
    mapped_step = jax.vmap(
        functools.partial(
            train_step, create_task(config), arguments=StepArguments.from_config(config.train)
        ),
        (None, 0),
        axis_name=DEVICE_AXIS,
    )
    export = functools.partial(jax.export.export, platforms=[platform])
    program = export(jax.jit(mapped_step))(state, batch).mlir_module()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert any("bf16" in line for line in convolutions) == uses_bfloat16
    inference = export(jax.jit(network))(state.trainable, batch.images[0])
    assert inference.out_avals[0].shape == (2, size, size)


def test_all_options_are_independent_of_device_count():
    (_, expected, expected_loss), (_, actual, actual_loss) = (
        run_first_step(device_count, *ALL_OPTIONS, "train.frozen=[]") for device_count in (1, 4)
    )
    assert actual_loss == pytest.approx(expected_loss, rel=1e-5)
    chex.assert_trees_all_close(
        actual.optimizer_state, expected.optimizer_state, rtol=1e-3, atol=1e-7
    )


def test_seed_and_learning_rate_change_step_without_retracing(monkeypatch):
    _, _, reference_loss = run_first_step.__wrapped__(1)
    monkeypatch.delattr("pdfnet_jax.train.step.train_step")
    initial_state, state, _ = run_first_step.__wrapped__(1, "train.learning_rate=0.25")
    update = state.trainable["head/logits/bias"] - initial_state.trainable["head/logits/bias"]
    np.testing.assert_allclose(abs(update), 0.25, rtol=1e-3)
    task, batch = build_task_and_batch("train.seed=1")
    _, output = create_parallel_step(task, jax.devices()[:1])(initial_state, batch)
    assert float(output.loss) != reference_loss

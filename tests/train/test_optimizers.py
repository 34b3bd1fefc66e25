import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax.train.run_config import TrainConfig
from pdfnet_jax.train.schedules import create_learning_rate_schedule, create_optimizer


def compute_first_updates(config, gradients):
    optimizer = create_optimizer(config)
    updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)
    return updates


@pytest.fixture(scope="module")
def adamw_updates():
    config = TrainConfig(learning_rate=1.0, backbone_rate_factor=0.25, weight_decay=0.5)
    gradients = dict.fromkeys(["backbone/a/bias", "head/bias", "head/kernel"], jnp.ones(()))
    return {name: float(x) for name, x in compute_first_updates(config, gradients).items()}


@pytest.fixture(scope="module")
def muon_updates():
    rng = np.random.default_rng(0)
    column_scales = np.geomspace(1, 20, 8, dtype=np.float32)
    kernel = rng.standard_normal((3, 3, 4, 8), np.float32) * column_scales
    gradients = {"conv/kernel": kernel, "conv/bias": np.float32([3, -0.1])}
    return compute_first_updates(TrainConfig(optimizer="muon", learning_rate=1.0), gradients)


def test_schedule_warms_up_then_decays():
    config = TrainConfig(steps=110, learning_rate=1.1, schedule="cosine", warmup_share=1 / 11)
    schedule = create_learning_rate_schedule(config)
    learning_rates = [float(schedule(step)) for step in (0, 10, 60, 110)]
    assert learning_rates == pytest.approx([0.1, 1.1, 0.55, 0], abs=1e-6)


def test_optimizer_scales_backbone_learning_rate(adamw_updates):
    assert adamw_updates["backbone/a/bias"] == pytest.approx(-0.25, 1e-4)


def test_weight_decay_applies_only_to_kernels(adamw_updates):
    assert adamw_updates["head/bias"] == pytest.approx(-1, 1e-4)
    assert adamw_updates["head/kernel"] == pytest.approx(-1.5, 1e-4)


def test_muon_orthogonalizes_kernel_update(muon_updates):
    update = np.asarray(muon_updates["conv/kernel"]).reshape(-1, 8)
    assert np.linalg.cond(update) < 2
    assert update.std() == pytest.approx(0.2, rel=0.3)


def test_muon_uses_adam_for_biases(muon_updates):
    negative_update, positive_update = muon_updates["conv/bias"].tolist()
    assert positive_update == pytest.approx(-negative_update, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "polynomial", "polynomial_power": 2.0}, [1, 0.25, 0.04, 0]),
        ({"schedule": "step", "milestones": (0.5, 0.8)}, [1, 0.1, 0.01, 0.01]),
    ],
)
def test_schedule_decays_after_warmup(options, expected):
    config = TrainConfig(steps=110, learning_rate=1.0, warmup_share=1 / 11, **options)
    schedule = create_learning_rate_schedule(config)
    actual = [float(schedule(step)) for step in (10, 60, 90, 110)]
    assert actual == pytest.approx(expected, abs=1e-6)


def test_lora_has_own_learning_rate_factor_and_matrix_decay():
    config = TrainConfig(
        optimizer="adamw",
        learning_rate=1.0,
        backbone_rate_factor=0.25,
        lora_rate_factor=0.5,
        weight_decay=1.0,
        weight_decay_mask="matrices",
    )
    gradients = {"backbone/a/adapter_up": jnp.ones((1, 1)), "backbone/a/bias": jnp.ones(1)}
    updates = [x.item() for x in compute_first_updates(config, gradients).values()]
    assert updates == pytest.approx([-1, -0.25], 1e-4)

"""The learning rate schedule and the complete gradient transformation of a `TrainConfig`."""

from typing import Any, NamedTuple

import optax

from pdfnet_jax.models.layers import LORA_A_NAME, LORA_B_NAME
from pdfnet_jax.models.network import Params
from pdfnet_jax.train.optimizers import OPTIMIZERS, OptimizerSettings
from pdfnet_jax.train.run_config import TrainConfig


class LearningRate(NamedTuple):
    """The values that scale a schedule. They may be traced, so that a sweep compiles once.

    Attributes:
        peak: The learning rate after the warmup.
        warmup_offset: The initial learning rate minus `peak`. It is computed on the host in double
            precision, so that a traced schedule equals a constant one bit for bit.
    """

    peak: Any
    warmup_offset: Any

    @classmethod
    def from_config(cls, config: TrainConfig) -> "LearningRate":
        """Return the values for `config.learning_rate`."""
        peak = config.learning_rate
        return cls(peak, peak / (config.warmup_steps + 1) - peak)


def create_learning_rate_schedule(
    config: TrainConfig, learning_rate: LearningRate | None = None
) -> optax.Schedule:
    """Create a linear warmup followed by `config.schedule`. `learning_rate` overrides its scale."""
    peak, warmup_offset = learning_rate or LearningRate.from_config(config)
    warmup_steps = config.warmup_steps
    decay_steps = max(config.steps - warmup_steps, 1)

    def warm_up(step: Any) -> Any:
        return optax.linear_schedule(warmup_offset, 0, warmup_steps)(step) + peak

    match config.schedule:
        case "constant":
            return warm_up
        case "cosine":
            decay = optax.cosine_decay_schedule(peak, decay_steps)
        case "polynomial":
            decay = optax.polynomial_schedule(peak, 0, config.polynomial_power, decay_steps)
        case "step":
            factors: dict[int, float] = {}
            for fraction in config.milestones:
                boundary = round(fraction * config.steps) - warmup_steps
                factors[max(boundary, 0)] = factors.get(max(boundary, 0), 1) * config.step_factor
            decay = optax.piecewise_constant_schedule(peak, factors)
    return optax.join_schedules([warm_up, decay], [warmup_steps])


def create_optimizer(
    config: TrainConfig, learning_rate: LearningRate | None = None
) -> optax.GradientTransformationExtraArgs:
    """Chain gradient clipping, the configured optimizer and the learning rate factors."""
    schedule = create_learning_rate_schedule(config, learning_rate)
    settings = OptimizerSettings(
        config.momentum, config.adam_b2, config.weight_decay, config.weight_decay_mask
    )

    def has_lora_factor(name: str) -> bool:
        return bool(config.lora_rate_factor) and name.endswith((LORA_A_NAME, LORA_B_NAME))

    def get_backbone_mask(params: Params) -> dict[str, bool]:
        return {name: name.startswith("backbone/") and not has_lora_factor(name) for name in params}

    def get_lora_mask(params: Params) -> dict[str, bool]:
        return {name: has_lora_factor(name) for name in params}

    transformations = [
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        OPTIMIZERS[config.optimizer](schedule, settings),
        optax.masked(optax.scale(config.backbone_rate_factor), get_backbone_mask),
    ]
    if config.lora_rate_factor:  # Checkpoints store the chain's structure.
        transformations.append(optax.masked(optax.scale(config.lora_rate_factor), get_lora_mask))
    return optax.chain(*transformations)

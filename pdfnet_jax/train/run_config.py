"""The config of a run, or of one stage of a recipe.

The field names are the public config keys, which run directories and model files also store.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

from pdfnet_jax.config import (
    ConfigDict,
    Count,
    Fraction,
    NonNegative,
    PositiveCount,
    flatten_keys,
    to_dict,
)
from pdfnet_jax.data.augment import AugmentConfig
from pdfnet_jax.data.sources import DataConfig
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.backbones.pretrained import FROM_HUB
from pdfnet_jax.models.network import ModelConfig, Network
from pdfnet_jax.models.registry import Registry, select_source_hashes
from pdfnet_jax.models.serialization import OutputConfig
from pdfnet_jax.train.custom_augmentation import AUGMENTATIONS
from pdfnet_jax.train.losses import LOSSES
from pdfnet_jax.train.optimizers import OPTIMIZERS

LENGTH_KEYS = ("train.steps", "train.epochs")
_CUSTOM_MODEL_STRIDE = 32

_Decay = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_Scale = Annotated[float, msgspec.Meta(gt=0, le=4)]


@dataclass(frozen=True)
class TrainConfig:
    """Training hyperparameters, with the paper's defaults. The manual describes each key."""

    steps: Count = 30_000
    epochs: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.0
    batch_size: PositiveCount = 8
    accumulation: PositiveCount = 1
    seed: Count = 0
    start_from: str = ""
    backbone_weights: str = FROM_HUB
    frozen: tuple[str, ...] = ()
    optimizer: str = "adam"
    momentum: Fraction = 0.9
    adam_b2: _Decay = 0.999
    learning_rate: NonNegative = 1e-4
    backbone_rate_factor: NonNegative = 1.0
    lora_rate_factor: NonNegative = 0.0
    schedule: Literal["constant", "cosine", "polynomial", "step"] = "constant"
    polynomial_power: NonNegative = 0.9
    milestones: tuple[Fraction, ...] = (0.75,)
    step_factor: Fraction = 0.1
    warmup_share: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    weight_decay_mask: Literal["kernels", "matrices"] = "kernels"
    ema_decay: _Decay = 0.0
    initial_bias: Annotated[float, msgspec.Meta(ge=-20, le=20)] = 0.0
    clip_norm: NonNegative = 0.0
    loss: str = "cross_entropy"
    iou_weight: NonNegative = 0.0
    edge_weight: NonNegative = 0.0
    structure_window: PositiveCount = 31
    auxiliary_weight: NonNegative = 1.0
    coarse_weight: NonNegative = 0.0
    crop_size: Count = 0
    scales: Annotated[tuple[_Scale, ...], msgspec.Meta(min_length=1)] = (1.0,)
    teacher: str = ""
    teacher_backbone_weights: str = ""
    teacher_weight: NonNegative = 1.0
    made_up_images: Count = 0
    refiner_chip: Count = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    data_memory_fraction: Fraction = 0.25
    log_every: PositiveCount = 50
    checkpoint_every: PositiveCount = 500
    export_checkpoint: Literal["best", "last"] = "best"

    def __post_init__(self) -> None:
        OPTIMIZERS.validate_name(self.optimizer)
        LOSSES.validate_name(self.loss)
        if self.structure_window % 2 == 0:
            raise ValueError(
                f"invalid train.structure_window: expected an odd size, got {self.structure_window}"
            )

    @property
    def warmup_steps(self) -> int:
        """The number of steps of the linear warmup."""
        return round(self.warmup_share * self.steps)


@dataclass(frozen=True)
class Config:
    """The complete config of a run, with one field per TOML table."""

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    output: OutputConfig = OutputConfig()

    def __post_init__(self) -> None:
        if self.augment.function:
            AUGMENTATIONS.validate_name(self.augment.function)
        self._validate_refiner_chip()
        self._validate_joint_refiner()
        self._validate_precomputed_targets()

    @property
    def source_size(self) -> int:
        """The size at which training examples are stored."""
        return self.augment.source_size or self.get_sample_size(max(self.train.scales))

    def get_input_size(self, scale: float) -> int:
        """Return `model.size` times one of `train.scales`, rounded to a valid input size."""
        model = self.model
        stride = math.gcd(model.size, _CUSTOM_MODEL_STRIDE)
        if model.has_backbone:
            stride = BACKBONES[model.backbone].strides[-1]
        if not model.has_image_refiner:
            stride = math.lcm(stride, model.refiner_stride)
        return _round_to_multiple(scale * model.size, stride)

    def get_sample_size(self, scale: float) -> int:
        """Return the size of the augmented samples, for one of `train.scales`."""
        if not self.train.crop_size:
            return self.get_input_size(scale)
        return _round_to_multiple(scale * self.train.crop_size, self.model.refiner_stride)

    def get_source_hashes(self) -> dict[str, str]:
        """Return the source hash of each custom component that the run uses, by config key."""
        selections: dict[str, tuple[Registry, str]] = {
            "train.loss": (LOSSES, self.train.loss),
            "train.optimizer": (OPTIMIZERS, self.train.optimizer),
            "augment.function": (AUGMENTATIONS, self.augment.function),
        }
        return Network(self.model).get_source_hashes() | select_source_hashes(selections)

    def _validate_joint_refiner(self) -> None:
        model, train = self.model, self.train
        if train.crop_size and not model.has_image_refiner:
            raise ValueError(
                "train.crop_size requires model.refiner_widths and model.refiner_resolution = image"
            )
        if train.crop_size % model.refiner_stride:
            raise ValueError(
                f"invalid train.crop_size: expected a multiple of {model.refiner_stride}, "
                f"got {train.crop_size}"
            )
        is_joint = train.crop_size if model.has_image_refiner else model.refiner_widths
        if train.coarse_weight and not is_joint:
            raise ValueError(
                "train.coarse_weight requires model.refiner_widths, "
                "and train.crop_size if model.refiner_resolution = image"
            )

    def _validate_precomputed_targets(self) -> None:
        """Reject the keys that a teacher's hints or a refiner's coarse logits cannot follow."""
        train, augment = self.train, self.augment
        if train.teacher and not self.model.has_backbone:
            raise ValueError("train.teacher requires a model.architecture that uses model.backbone")
        values: dict[str, object] = {
            "train.scales": train.scales != (1,),
            "augment.copy_paste_probability": augment.copy_paste_probability,
        }
        if train.refiner_chip:
            task_key = "train.refiner_chip"
            values["train.crop_size"] = train.crop_size
            values["train.coarse_weight"] = train.coarse_weight
            values["augment.source_size"] = augment.source_size
        elif train.teacher:
            task_key, values["augment.function"] = "train.teacher", augment.function
        else:
            return
        if keys := [key for key, value in values.items() if value]:
            raise ValueError(f"{task_key} cannot be combined with {', '.join(keys)}")

    def _validate_refiner_chip(self) -> None:
        if not (crop_size := self.train.refiner_chip):
            return
        if not (self.model.refiner_widths and self.train.start_from) or self.train.teacher:
            raise ValueError(
                "train.refiner_chip requires model.refiner_widths and train.start_from, "
                "and cannot be combined with train.teacher"
            )
        if crop_size % self.model.refiner_stride or crop_size > self.model.size:
            raise ValueError(
                f"invalid train.refiner_chip: expected a multiple of {self.model.refiner_stride} "
                f"up to model.size ({self.model.size}), got {crop_size}"
            )


# Prefixes of the keys that may change when a run resumes.
_MUTABLE_KEY_PREFIXES = (
    # These files may move, because their hashes are verified.
    *("data.source", "data.tfds_dir", "train.teacher_backbone_weights"),
    *("train.log_every", "train.accumulation", "train.data_memory_fraction", "output."),
)


def get_run_identity(config: Config, *, is_stage: bool = False) -> ConfigDict:
    """Return the config values, by dotted key, that must not change when a run resumes.

    Args:
        config: The run's config.
        is_stage: Exclude `train.start_from`, which for a stage moves with the run directory.
    """
    excluded = (*_MUTABLE_KEY_PREFIXES, "train.start_from") if is_stage else _MUTABLE_KEY_PREFIXES
    values = flatten_keys(to_dict(config))
    if config.train.epochs:
        values["train.steps"] = 0  # It follows from the epochs and the data.
    return {key: value for key, value in values.items() if not key.startswith(excluded)}


def resolve_epochs(config: Config, pair_count: int) -> Config:
    """Return `config` with the steps that `train.epochs` takes on `pair_count` training pairs."""
    if not config.train.epochs:
        return config
    steps = math.ceil(round(config.train.epochs * pair_count / config.train.batch_size, 6))
    return replace(config, train=replace(config.train, steps=steps))


def _round_to_multiple(value: float, divisor: int) -> int:
    return divisor * max(math.floor(value / divisor + 0.5), 1)


def resolve_training_precision(config: TrainConfig, platform: str) -> str:
    """Return the matmul precision. "auto" is float32 on a CPU, and bfloat16 on accelerators."""
    if config.precision != "auto":
        return config.precision
    return "float32" if platform == "cpu" else "bfloat16"

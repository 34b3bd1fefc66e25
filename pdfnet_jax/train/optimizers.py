"""The optimizer registry: AdamW, Muon, SGD and custom optimizers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import optax
from optax.contrib import MuonDimensionNumbers

from pdfnet_jax.models.network import Params
from pdfnet_jax.models.registry import Registry


class OptimizerSettings(NamedTuple):
    """The hyperparameters of the built-in optimizers, from the `train` config section."""

    momentum: float
    adam_b2: float
    weight_decay: float
    weight_decay_mask: str

    def get_decay_mask(self, params: Params) -> dict[str, bool]:
        """Return whether weight decay applies to each parameter."""
        if self.weight_decay_mask == "matrices":
            return {name: param.ndim > 1 for name, param in params.items()}
        return {name: name.endswith("/kernel") for name in params}


OptimizerFactory = Callable[[optax.Schedule, OptimizerSettings], optax.GradientTransformation]


def _create_adamw(
    learning_rate: optax.Schedule, settings: OptimizerSettings
) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate,
        b1=settings.momentum,
        b2=settings.adam_b2,
        weight_decay=settings.weight_decay,
        mask=settings.get_decay_mask,
    )


def _create_muon(
    learning_rate: optax.Schedule, settings: OptimizerSettings
) -> optax.GradientTransformation:
    return optax.contrib.muon(
        learning_rate,
        beta=settings.momentum,
        weight_decay=settings.weight_decay,
        adam_b2=settings.adam_b2,
        muon_weight_dimension_numbers=_get_muon_dimension_numbers,
        consistent_rms=0.2,  # The RMS of Adam's updates, so that one learning rate suits both.
    )


def _create_sgd(
    learning_rate: optax.Schedule, settings: OptimizerSettings
) -> optax.GradientTransformation:
    return optax.chain(
        optax.add_decayed_weights(settings.weight_decay, settings.get_decay_mask),
        optax.sgd(learning_rate, settings.momentum),
    )


OPTIMIZERS = Registry[OptimizerFactory](
    "optimizer",
    {"adamw": _create_adamw, "adam": _create_adamw, "muon": _create_muon, "sgd": _create_sgd},
)


def register_optimizer(
    name: str, make: Callable[[optax.Schedule], optax.GradientTransformation]
) -> None:
    """Register a custom Optax optimizer, which a config can then select.

    Args:
        name: The value for `train.optimizer`.
        make: A factory that takes the learning rate schedule, such as `optax.lion`. It does not
            receive `train.momentum` or `train.weight_decay`.

    Raises:
        TypeError: If `make` is an optimizer instead of a factory.
    """
    if not callable(make):
        raise TypeError(
            "invalid `make`: expected a function of the learning rate, such as optax.lion, "
            f"got {type(make).__name__}"
        )
    OPTIMIZERS.register(name, lambda learning_rate, _: make(learning_rate), source=make)


def _get_muon_dimension_numbers(
    params: Mapping[str, object],
) -> dict[str, MuonDimensionNumbers | None]:
    """Return the matrix axes of each 2-D or 4-D kernel or LoRA factor. None selects Adam."""
    axes_by_rank = {2: MuonDimensionNumbers(0, 1), 4: MuonDimensionNumbers((0, 1, 2), 3)}
    # Optax calls this a second time with placeholders for Adam's parameters, which have no `ndim`.
    return {name: axes_by_rank.get(getattr(param, "ndim", 0)) for name, param in params.items()}

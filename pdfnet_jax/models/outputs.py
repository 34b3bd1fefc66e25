"""Named outputs of a model or head, for deep supervision and edge supervision."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array

from pdfnet_jax.errors import InputError

PREDICTION_NAME = "logits"
_TARGETS = ("mask", "edges")

ModelOutput = Array | Mapping[str, Any]
"""Logits, or a dict with them under `PREDICTION_NAME` and auxiliary outputs under other names."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AuxiliaryOutput:
    """A map that a model or head returns for the training loss alone.

    Attributes:
        logits: An array of shape (batch, height, width), at any resolution.
        weight: The weight of its loss.
        target: "mask" applies `train.loss` to the ground truth. "edges" applies binary
            cross-entropy to the ground truth's boundary.

    Examples:
        >>> return {"logits": logits, "edges": AuxiliaryOutput(edge_logits, 0.5, target="edges")}
    """

    logits: Any
    weight: float | int = field(default=1.0, metadata={"static": True})
    target: str = field(default="mask", metadata={"static": True})

    def __post_init__(self) -> None:
        if self.target not in _TARGETS:
            raise InputError(
                f"invalid `target`: expected one of {', '.join(_TARGETS)}, got {self.target!r}"
            )


def split_outputs(
    outputs: Any, shape: tuple[Any, ...], config_key: str
) -> tuple[Array, dict[str, AuxiliaryOutput]]:
    """Return the prediction and the auxiliary outputs of a `ModelOutput`.

    Args:
        outputs: A module's result. A bare array in a dict has weight 1 and the mask as its target.
        shape: The expected shape of the prediction.
        config_key: The key that selects the module, for error messages.

    Raises:
        InputError: If the prediction is missing, or a map has the wrong shape.
    """
    named_outputs = dict(outputs) if isinstance(outputs, Mapping) else {PREDICTION_NAME: outputs}
    if (logits := named_outputs.pop(PREDICTION_NAME, None)) is None:
        raise InputError(
            f"invalid {config_key}: expected an output named {PREDICTION_NAME!r}, "
            f"got {', '.join(named_outputs) or 'none'}"
        )
    if (actual := _describe_shape(logits)) != shape:
        raise InputError(
            f"invalid {config_key}: expected logits of shape (batch, height, width) = {shape}, "
            f"alone or in a dict under {PREDICTION_NAME!r}, got {actual}"
        )
    auxiliary_outputs = {
        name: output if isinstance(output, AuxiliaryOutput) else AuxiliaryOutput(output)
        for name, output in named_outputs.items()
    }
    for name, output in auxiliary_outputs.items():
        if getattr(output.logits, "ndim", 0) != 3 or len(output.logits) != shape[0]:
            raise InputError(
                f"invalid {config_key}: expected output {name!r} of shape (batch, height, width), "
                f"got {_describe_shape(output.logits)}"
            )
    return logits, auxiliary_outputs


def _describe_shape(value: Any) -> tuple[Any, ...] | str:
    return getattr(value, "shape", f"a {type(value).__name__}")

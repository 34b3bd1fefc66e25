"""Salient object detection in aerial and satellite images, on JAX.

>>> detector = pdfnet_jax.load("light")
>>> saliency = detector("harbor.jpg")
"""

import importlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pdfnet_jax.errors import InputError
from pdfnet_jax.models.weights import DEFAULT_MODEL, resolve_model_path

if TYPE_CHECKING:
    from pdfnet_jax.adaptation.pipeline import adapt
    from pdfnet_jax.allocator import tune_memory
    from pdfnet_jax.evaluation.scoring import score
    from pdfnet_jax.inference.detector import Detector, NetworkDetector
    from pdfnet_jax.models.architectures import register_model
    from pdfnet_jax.models.backbones import register_backbone
    from pdfnet_jax.models.heads import register_head
    from pdfnet_jax.models.outputs import AuxiliaryOutput
    from pdfnet_jax.train.custom_augmentation import register_augmentation
    from pdfnet_jax.train.fitting import fit
    from pdfnet_jax.train.losses import register_loss
    from pdfnet_jax.train.optimizers import register_optimizer

__all__ = [
    "AuxiliaryOutput",
    "Detector",
    "InputError",
    "NetworkDetector",
    "adapt",
    "fit",
    "load",
    "register_augmentation",
    "register_backbone",
    "register_head",
    "register_loss",
    "register_model",
    "register_optimizer",
    "score",
    "tune_memory",
]

# These are imported on first use, so that a command which runs no model does not import JAX.
_LAZY_MODULES = {
    "Detector": "inference.detector",
    "NetworkDetector": "inference.detector",
    "adapt": "adaptation.pipeline",
    "fit": "train.fitting",
    "score": "evaluation.scoring",
    "register_backbone": "models.backbones",
    "register_head": "models.heads",
    "register_model": "models.architectures",
    "AuxiliaryOutput": "models.outputs",
    "register_augmentation": "train.custom_augmentation",
    "register_loss": "train.losses",
    "register_optimizer": "train.optimizers",
    "tune_memory": "allocator",
}


def load(
    model: str | os.PathLike = DEFAULT_MODEL,
    *,
    average_views: bool = False,
    backbone_weights: str | os.PathLike = "pretrained",
    precision: str = "auto",
) -> "Detector":
    """Load a detector: a function from an image to each pixel's probability of being salient.

    Args:
        model: A shipped model's name, or a model file's path.
        average_views: Test-time augmentation (TTA) over the 8 flips and rotations, at 8 times the
            cost.
        backbone_weights: For a model such as `large`, whose file has only the trained parameters:
            a file to use in place of the download from Hugging Face.
        precision: "float32" or "bfloat16", for a network's matrix products. With "auto", the
            `light` and `large` models use bfloat16 on a CPU that supports it.

    Raises:
        InputError: If there is no such model, or its file is corrupt.
    """
    from pdfnet_jax.inference.loading import load_detector, resolve_precision
    from pdfnet_jax.inference.predictor import add_test_time_augmentation

    matmul_precision = resolve_precision(model, precision)
    detector = load_detector(
        resolve_model_path(model), os.fspath(backbone_weights), matmul_precision
    )
    if average_views:
        return replace(detector, **vars(add_test_time_augmentation(detector.predictor)))
    return detector


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("pdfnet-jax")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

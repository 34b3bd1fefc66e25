"""Builds the detector of a model file."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from pdfnet_jax.errors import InputError
from pdfnet_jax.inference.detector import Detector, NetworkDetector
from pdfnet_jax.inference.lowrank_predictor import build_lowrank_predictor, compute_stage_maps
from pdfnet_jax.inference.network_predictor import build_network_predictor
from pdfnet_jax.lowrank.model import LOWRANK_METHOD, LowRankModel, deserialize_lowrank
from pdfnet_jax.models.layers import merge_lora
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.network import Network, Params
from pdfnet_jax.models.serialization import deserialize_band_config, deserialize_network
from pdfnet_jax.models.weights import PRECISIONS, SHIPPED_IN_BFLOAT16

logger = logging.getLogger(__name__)

OBJECT_CLASS_PART, FEW_SHOT_PART = "kind", "few_shot"


def load_detector(path: Path, backbone_weights: str, precision: str | None = None) -> Detector:
    """Load the detector that a model file describes.

    Args:
        path: The model file.
        backbone_weights: "pretrained", or a file that replaces the download of the backbone.
        precision: A value for `jax.default_matmul_precision`, or None to leave it unchanged.
    """
    model_file, origin = read_model_file(path), str(path)
    if model_file.method != LOWRANK_METHOD:
        network, params = deserialize_network(model_file, origin, backbone_weights)
        detector: Detector = build_network_detector(network, params, precision)
    elif precision == "bfloat16":
        raise InputError(f"{path.stem}: invalid `precision`: a low-rank model cannot use bfloat16")
    else:
        detector = build_lowrank_detector(deserialize_lowrank(model_file, origin, backbone_weights))
    detector = replace(detector, sensor=deserialize_band_config(model_file, origin))
    if FEW_SHOT_PART in model_file.parts:
        from pdfnet_jax.few_shot.model import FewShotModel  # It loads GDAL, which is slow.

        model = FewShotModel.from_tensors(model_file.parts[FEW_SHOT_PART], origin)
        for warning in model.format_warnings():
            logger.warning(f"{origin}: {warning}")
        return replace(detector, kind=model)
    if OBJECT_CLASS_PART not in model_file.parts:
        return detector
    from pdfnet_jax.few_shot.classifier import ObjectClass  # It loads GDAL, which is slow.

    object_class = ObjectClass.from_tensors(model_file.parts[OBJECT_CLASS_PART], origin)
    return replace(detector, kind=object_class)


def build_network_detector(
    network: Network, params: Params, precision: str | None = None
) -> NetworkDetector:
    """Return the public facade of `build_network_predictor`, on all local accelerators."""
    params = jax.device_put(merge_lora(params))
    predictor = build_network_predictor(network, params, precision=precision)
    return NetworkDetector(**vars(predictor), network=network, params=params)


def build_lowrank_detector(model: LowRankModel) -> Detector:
    """Return the public facade of `build_lowrank_predictor`."""
    predictor = build_lowrank_predictor(model)
    return Detector(**vars(predictor), stages=partial(compute_stage_maps, model))


def resolve_precision(model: str | os.PathLike, precision: str) -> str | None:
    """Return a value for `jax.default_matmul_precision`, or None to leave it unchanged."""
    if precision not in PRECISIONS:
        raise InputError(
            f"invalid `precision`: expected {', '.join(PRECISIONS)}, got {precision!r}"
        )
    if precision != "auto":
        return precision
    is_faster = jax.default_backend() == "cpu" and has_cpu_bfloat16()
    return "bfloat16" if model in SHIPPED_IN_BFLOAT16 and is_faster else None


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions."""
    with suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False

"""Export of a run's best parameters to a model file, with their provenance."""

import hashlib
import math
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from pdfnet_jax.config import ConfigDict, to_dict
from pdfnet_jax.data.batches import TrainingData
from pdfnet_jax.models.backbones.pretrained import load_backbone_params
from pdfnet_jax.models.model_file import ModelFile, read_model_file
from pdfnet_jax.models.registry import SOURCE_HASHES_KEY
from pdfnet_jax.models.serialization import serialize_network
from pdfnet_jax.models.weights import resolve_model_path
from pdfnet_jax.train.checkpoints import Checkpoint
from pdfnet_jax.train.run_config import Config
from pdfnet_jax.train.tasks import TrainingTask


def build_lineage(config: Config, stage: str) -> ConfigDict:
    """Return the stage name, the starting model's provenance, and custom components' hashes.

    A run records these at its start, because the starting model's file may change later.
    """
    lineage: ConfigDict = {"stage": stage} if stage else {}
    if source_hashes := config.get_source_hashes():
        lineage[SOURCE_HASHES_KEY] = source_hashes
    if config.train.start_from:
        path = resolve_model_path(config.train.start_from)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        lineage["parent"] = read_model_file(path).provenance | {"sha256": digest}
    return lineage


def export_best_model(
    task: TrainingTask, data: TrainingData, checkpoint: Checkpoint, lineage: ConfigDict
) -> ModelFile:
    """Serialize the best parameters of `checkpoint`. `lineage` is from `build_lineage`."""
    state, best_model, elapsed_seconds = checkpoint
    config, network = task.config, task.network
    backbone_weights = config.train.backbone_weights
    # Model files are distributed, so they must not contain local paths.
    train_config = replace(
        config.train,
        start_from=Path(config.train.start_from).name,
        backbone_weights=Path(backbone_weights).name,
        teacher=Path(config.train.teacher).name,
        teacher_backbone_weights=Path(config.train.teacher_backbone_weights).name,
    )
    s_measure = best_model.s_measure
    provenance = {
        "versions": {package: version(package) for package in ("pdfnet-jax", "jax")},
        "data": {
            "sha256": data.sha256,
            "training_pairs": len(data.train),
            "validation_pairs": len(data.validation),
        },
        "train": to_dict(train_config),
        "augment": to_dict(config.augment),
        "step": best_model.step,
        "validation_s_measure": s_measure if math.isfinite(s_measure) else None,
        "seconds": round(elapsed_seconds),
    }
    changes_only = config.output.changes_only and config.model.has_backbone
    return serialize_network(
        network,
        {**state.frozen, **best_model.trainable},
        band_config=data.band_config,
        dtype=config.output.dtype,
        pretrained=load_backbone_params(network, backbone_weights) if changes_only else None,
        provenance=provenance | lineage,
    )

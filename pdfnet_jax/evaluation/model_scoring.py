"""Scoring of a model on a test split, as `pdfnet predict` and then `pdfnet evaluate` would."""

import importlib.metadata
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from pdfnet_jax.data.pairs import Pair, hash_pairs
from pdfnet_jax.data.sources import DataConfig, get_test_pairs, open_source
from pdfnet_jax.geo.arrays import to_uint8
from pdfnet_jax.geo.bands import Bands
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.inference.detector import Detector
from pdfnet_jax.inference.loading import load_detector
from pdfnet_jax.io.masks import read_scene_mask
from pdfnet_jax.io.output import write_output
from pdfnet_jax.io.provenance import compute_short_hash
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.metrics.aggregation import MapScores, score_map, stack_scores, summarize_scores
from pdfnet_jax.models.backbones.pretrained import FROM_HUB
from pdfnet_jax.models.weights import resolve_model_path


def validate_test_split(config: DataConfig) -> None:
    """Raise `InputError` unless the data source has a test split."""
    with open_source(config) as splits:
        get_test_pairs(splits, config.source or config.dataset)


def score_test_split(
    model: str | os.PathLike, config: DataConfig, *, backbone_weights: str = FROM_HUB
) -> dict[str, float]:
    """Return the metrics of `pdfnet evaluate` for a model, on the test split of a data source.

    Args:
        model: A model file, or a shipped model's name.
        config: The data source.
        backbone_weights: The source of the pretrained backbone, if the model file omits it.
    """
    detector = load_detector(resolve_model_path(model), backbone_weights)
    with open_source(config) as splits:
        pairs = get_test_pairs(splits, config.source or config.dataset)
        return summarize_scores(score_pairs(detector, pairs, config.bands))


def score_model_cached(
    model_path: Path,
    pairs: Sequence[Pair],
    cache_directory: Path,
    *,
    bands: Bands = (),
    backbone_weights: str = FROM_HUB,
) -> list[MapScores]:
    """Return `score_pairs` of a model file, cached under a hash of all that determines it."""
    key = (
        compute_short_hash(model_path.read_bytes()),
        hash_pairs({"test": list(pairs)}),
        [pair.encoding for pair in pairs],
        bands,
        importlib.metadata.version("pdfnet-jax"),
    )
    path = cache_directory / f"{compute_short_hash(repr(key))}.npz"
    if not path.exists():
        scores = score_pairs(load_detector(model_path, backbone_weights), pairs, bands)
        np.savez_compressed(buffer := io.BytesIO(), **stack_scores(scores)._asdict())
        write_output(path, buffer.getvalue())
    with np.load(path) as arrays:
        fields = [arrays[name] for name in MapScores._fields]
    return list(map(MapScores._make, zip(*fields, strict=True)))


def score_pairs(detector: Detector, pairs: Sequence[Pair], bands: Bands = ()) -> list[MapScores]:
    """Predict and score each pair that has valid pixels. Nodata and unlabeled ones are ignored."""
    scores = []
    for pair in tqdm(pairs, desc="Scoring", unit="image", disable=None, leave=False):
        with open_scene(
            pair.image, bands=bands, band_config=detector.sensor, has_mask=True
        ) as scene:
            mask = read_scene_mask(pair.mask, scene, pair.encoding)
            valid = mask.valid & scene.read(get_full_window(scene.shape))[1]
        if valid.any():
            saliency = to_uint8(detector(pair.image, bands=bands))
            scores.append(score_map(saliency, mask.values, None if valid.all() else valid))
    return scores

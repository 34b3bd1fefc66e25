"""Fitting of the low-rank method's feature transform, and its ablation and parameter studies."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, Float, UInt8
from tqdm import tqdm

from pdfnet_jax.data.batches import Example
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.packed_mask import unpack_mask
from pdfnet_jax.data.sources import DataConfig, open_source
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import to_uint8
from pdfnet_jax.inference.lowrank_predictor import build_lowrank_predictor, run_lowrank
from pdfnet_jax.inference.network_predictor import build_network_predictor
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.lowrank.features import FEATURE_COUNT, compute_pixel_features, pool_pixel_features
from pdfnet_jax.lowrank.model import LowRankModel, read_fcn
from pdfnet_jax.lowrank.pipeline import (
    LowRankConfig,
    LowRankWeights,
    compute_saliency,
    segment_scales,
)
from pdfnet_jax.lowrank.transform import learn_transform
from pdfnet_jax.metrics.histogram import compute_joint_histogram
from pdfnet_jax.metrics.saliency import mean_absolute_error
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.serialization import deserialize_network
from pdfnet_jax.models.weights import resolve_model_path

Variants = Iterator[tuple[str, Predictor]]
"""The label and the predictor of each variant of a model."""

_GRID_SWEEP = ((5, 8, 10), (8, 12, 16), (10, 16, 20), (16, 20, 24), (20, 24, 30), (20, 32, 40))
_SINGLE_GRID_SIZES = tuple(range(4, 33, 2))  # The paper does not list its 15 scales.
_MAE_BIN_EDGES = (0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_COMPONENT_COUNTS = (1, 2, 5, 10, 20, 30, 50)


def load_split(data_config: DataConfig, split: str, *, size: int) -> list[Example]:
    """Load the examples of the "train" or "validation" `split`, as network training selects them.

    Raises:
        InputError: If the split is empty.
    """
    with open_source(data_config) as splits:
        data = prepare_training_data(
            splits, size=size, validation_fraction=data_config.validation_share
        )
    if not (examples := {"train": data.train, "validation": data.validation}[split]):
        raise InputError(f"{data_config.source}: too few pairs: the {split} split is empty")
    return examples


def fit_transform(config: LowRankConfig, examples: Sequence[Example]) -> np.ndarray:
    """Learn the feature transform T from the background superpixels of the finest scale."""

    @jax.jit
    def compute_background_features(
        pixels: UInt8[Array, "s s 3"], mask: UInt8[Array, "s s"]
    ) -> Float[Array, "53 n"]:
        image = pixels / 255
        regions = segment_scales(config, image)[-1]
        features = pool_pixel_features(compute_pixel_features(image), regions)
        return features.T * (regions.compute_means(mask / 255) < 0.5)[None]

    backgrounds = [
        compute_background_features(example.image, example.mask)
        for example in tqdm(examples, unit="image", disable=None, leave=False)
    ]
    return np.asarray(learn_transform(np.stack(backgrounds)))


def iterate_scale_variants(model: LowRankModel) -> Variants:
    """Yield `model` with other superpixel counts, skipping grids that do not divide its size."""
    for grids in _GRID_SWEEP:
        if not any(model.config.size % grid_size for grid_size in grids):
            label = ", ".join(str(grid_size**2) for grid_size in grids)
            yield label, _build_variant(model, grids=grids)


def iterate_single_scales(model: LowRankModel) -> Variants:
    """Yield the contrast map (equation 16) of one SLIC scale alone, for 15 superpixel counts.

    As in the paper, the contrast is weighted by the center prior, and is not fused or refined.
    """
    weights = jax.device_put(LowRankWeights(jax.numpy.array(model.transform), model.params))
    for grid_size in _SINGLE_GRID_SIZES:
        config = replace(
            model.config,
            size=grid_size * round(model.config.size / grid_size),
            grids=(grid_size,) * 3,
            prior_grid=grid_size,
            prior="none",
            spatial="centre",
        )
        compute_logits = partial(_compute_first_scale_logits, config, model.network, weights)
        yield str(grid_size**2), Predictor(compute_logits, model.size)


def iterate_fcn_variants(model: LowRankModel, fcns: Sequence[str]) -> Variants:
    """Yield each FCN (a model name or path) on its own, and then in place of the FCN of `model`.

    Raises:
        InputError: If an FCN's input size differs from that of `model`.
    """
    for name in fcns:
        network, params = deserialize_network(read_fcn(resolve_model_path(name)), name)
        if network.config.size != model.size:
            raise InputError(
                f"{name}: invalid input size: expected {model.size} pixels, as in `model`, "
                f"got {network.config.size}"
            )
        yield f"{name}, alone", build_network_predictor(network, params)
        variant = replace(model, network=network, params=params)
        yield f"{name}, as prior", build_lowrank_predictor(variant)


def iterate_stage_ablations(model: LowRankModel) -> Variants:
    """Yield the full `model`, and then one variant without each stage that it has."""
    config = model.config
    coarse_weight, *fine_weights, sparse_weight = config.layer_weights
    prior_weight, fused_weight, color_weight = config.evidence_weights
    prior_only = {"prior_share": 1.0, "evidence_weights": (0.0, 0.0, 0.0)}
    ablations: dict[str, dict[str, Any]] = {
        "no finer scales": {"layer_weights": (coarse_weight, 0.0, 0.0, sparse_weight)},
        "no proposals": {"proposals": False},
        "no region optimization": {"optimisation_sweeps": 0},
        "no deep features": {"features": "hand-made"},
        "no prior": {"prior": "none", "prior_share": 0.0},
        "no RPCA": {"layer_weights": (coarse_weight, *fine_weights, 0.0)},
        "no automata": {"fusion_steps": 0},
        "no color refinement": {"refinements": 0},
        "no prior blending": {"prior_share": 0.0},
        "no fused-map vote": {"evidence_weights": (prior_weight, 0.0, color_weight)},
        "no color vote": {"evidence_weights": (prior_weight, fused_weight, 0.0)},
        "no log-odds": {"evidence_weights": (0.0, 0.0, 0.0)},
        "no multiscale TTA": {"prior_zooms": ()},
        "prior only": prior_only,
    }
    yield "full model", build_lowrank_predictor(model)
    if model.has_learned_transform:
        identity = np.eye(FEATURE_COUNT, dtype=np.float32)
        yield "no T", build_lowrank_predictor(replace(model, transform=identity))
    for label, overrides in ablations.items():
        if replace(config, **overrides) != config:
            yield label, _build_variant(model, **overrides)
    if config.prior_zooms:
        yield "FCN only", _build_variant(model, prior_zooms=(), **prior_only)


def compute_explained_variance(
    model: LowRankModel, examples: Sequence[Example]
) -> dict[int, float]:
    """Return the mean fraction of the feature variance, by PCA component count (equation 26)."""
    results = (run_lowrank(model, example.image[None]) for example in examples)
    fractions = np.mean([result.explained_variance[0] for result in results], axis=0)
    return {
        count: float(fractions[count - 1]) for count in _COMPONENT_COUNTS if count <= len(fractions)
    }


def compute_mae_histogram(model: LowRankModel, examples: Sequence[Example]) -> dict[str, int]:
    """Return the number of images in each range of per-image MAE."""
    predictor, errors = build_lowrank_predictor(model), []
    for example in tqdm(examples, unit="image", disable=None, leave=False):
        mask, valid = unpack_mask(example.ground_truth)
        (saliency,) = predictor.predict_resized(example.image[None], [None], [mask.shape])
        errors.append(mean_absolute_error(compute_joint_histogram(to_uint8(saliency), mask, valid)))
    counts, _ = np.histogram(errors, _MAE_BIN_EDGES)
    return {
        f"{low} to {high}": int(count)
        for (low, high), count in zip(itertools.pairwise(_MAE_BIN_EDGES), counts, strict=True)
    }


@partial(jax.jit, static_argnums=(0, 1))
def _compute_first_scale_logits(
    config: LowRankConfig,
    network: Network | None,
    weights: LowRankWeights,
    images: UInt8[Array, "b s s 3"],
) -> Float[Array, "b t t"]:
    def compute_map(pixels: Array) -> Array:  # JAX eliminates the later stages as dead code.
        return compute_saliency(config, network, weights, pixels).stages["scale 1"]

    return logit(jax.lax.map(compute_map, images).clip(1e-6, 1 - 1e-6))


def _build_variant(model: LowRankModel, **overrides: Any) -> Predictor:
    return build_lowrank_predictor(replace(model, config=replace(model.config, **overrides)))

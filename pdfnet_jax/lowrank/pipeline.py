"""The complete low-rank method: from one image of a fixed size to the map of each stage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, NamedTuple

import jax.numpy as jnp
import msgspec
from jaxtyping import Array, Bool, Float, UInt8

from pdfnet_jax.config import Count, Fraction, NonNegative, PositiveCount
from pdfnet_jax.lowrank import features, postprocessing, priors
from pdfnet_jax.lowrank.automata import fuse_automata
from pdfnet_jax.lowrank.contrast import compute_contrast, fit_pca
from pdfnet_jax.lowrank.deep_features import extract_crop_features, pool_feature_maps
from pdfnet_jax.lowrank.features import FEATURE_COUNT, LabImage, PixelFeatures, RGBImage
from pdfnet_jax.lowrank.proposals import optimize_regions, select_proposals
from pdfnet_jax.lowrank.regions import Regions, ScalarMap, normalize_min_max
from pdfnet_jax.lowrank.rpca import robust_pca
from pdfnet_jax.lowrank.segmentation import compute_gradient_magnitude, slic, watershed
from pdfnet_jax.models.network import Network, Params

STAGES = ("prior", "scale 1", "scale 2", "scale 3", "sparse part", "fused")

GridSize = Annotated[int, msgspec.Meta(ge=2, le=48)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
ZoomFactor = Annotated[float, msgspec.Meta(ge=0.5, le=4)]
FeatureExtractor = Callable[[Regions, Bool[Array, " n"]], Float[Array, "n d"]]
"""Returns one feature vector per region. It may skip the regions outside the mask."""


@dataclass(frozen=True)
class LowRankConfig:
    """The hyperparameters of the low-rank method. The preset `literal` is the paper's pipeline.

    The field names and their string values are config keys that model files store, so they must
    not be renamed. The manual's reference of the low-rank configuration describes each one.
    """

    size: Annotated[int, msgspec.Meta(ge=16, le=1024)] = 240
    grids: tuple[GridSize, GridSize, GridSize] = (10, 16, 20)
    compactness: Positive = 20.0
    proposals: bool = True
    histogram_bins: PositiveCount = 10
    max_bin_share: Fraction = 0.9
    optimisation_sweeps: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 1
    features: Literal["crops", "pooled", "hand-made"] = "crops"
    crop_size: PositiveCount = 224
    components: PositiveCount = 20
    variance: Fraction = 1.0
    prior: Literal["fcn", "boundary", "centre", "none"] = "fcn"
    prior_zooms: Annotated[tuple[ZoomFactor, ...], msgspec.Meta(max_length=7)] = ()
    prior_grid: GridSize = 16
    prior_reach: Positive = 7.0
    prior_floor: Fraction = 0.05
    spatial: Literal["centre", "prior", "none"] = "centre"
    sparsity_factor: Positive = 1.0
    layer_weights: tuple[NonNegative, NonNegative, NonNegative, NonNegative] = (1.0, 1.0, 1.0, 1.0)
    fusion_steps: Count = 5
    refinements: Count = 0
    refinement_spread: Positive = 0.02
    prior_share: Fraction = 0.0
    evidence_weights: tuple[NonNegative, NonNegative, NonNegative] = (0.0, 0.0, 0.0)
    least_contrast: NonNegative = 4.0

    def __post_init__(self) -> None:
        for key, grid_sizes in (("grids", self.grids), ("prior_grid", [self.prior_grid])):
            for grid_size in grid_sizes:
                if self.size % grid_size:
                    raise ValueError(
                        f"invalid {key}: expected a divisor of size = {self.size}, got {grid_size}"
                    )
        if self.crop_size % 32:
            raise ValueError(f"invalid crop_size: expected a multiple of 32, got {self.crop_size}")

    @property
    def needs_network(self) -> bool:
        """Whether the prior or the features come from an FCN."""
        return self.prior == "fcn" or self.features != "hand-made"


class LowRankWeights(NamedTuple):
    """The learned parameters.

    Attributes:
        transform: The feature transform T.
        network: The parameters of the FCN, whose backbone also computes the deep features.
    """

    transform: Float[Array, "53 53"]
    network: Params


class LowRankResult(NamedTuple):
    """The outputs for one image.

    Attributes:
        saliency: The final map, in [0, 1].
        stages: The intermediate maps, by the names in `STAGES`.
        explained_variance: The fraction of the feature variance in the first k principal
            components, for each k (equation 26).
    """

    saliency: ScalarMap
    stages: dict[str, ScalarMap]
    explained_variance: Float[Array, " n"]


def compute_saliency(
    config: LowRankConfig,
    network: Network | None,
    weights: LowRankWeights,
    pixels: UInt8[Array, "t t 3"],
) -> LowRankResult:
    """Run the low-rank method on one image. All maps have the size `config.size`.

    Args:
        config: The hyperparameters.
        network: The FCN, if `config.needs_network`.
        weights: The learned parameters.
        pixels: The image, at the input size of `network`, or without one at `config.size`.
    """
    image = features.resize_square(pixels / 255, config.size)
    lab, pixel_features = features.to_lab(image), features.compute_pixel_features(image)
    scales = segment_scales(config, image)
    fcn_prior, deep_extractor = (
        _run_fcn(config, network, weights.network, pixels, image) if network else (None, None)
    )
    prior = _compute_prior(config, lab, scales[-1], fcn_prior)

    def extract_features(regions: Regions, selected: Array) -> Array:
        if deep_extractor and config.features != "hand-made":
            return deep_extractor(regions, selected)
        return features.pool_pixel_features(pixel_features, regions)

    maps, scale_weights, explained_variance = compute_multiscale_maps(
        config, scales, extract_features, jnp.dstack([image, lab / 100]), prior
    )
    maps.append(compute_sparse_map(config, scales[-1], pixel_features, weights.transform, prior))
    fusion_weights = jnp.append(scale_weights, 1) * jnp.array(config.layer_weights)
    fused = fuse_automata(jnp.stack(maps), fusion_weights, steps=config.fusion_steps)
    return LowRankResult(
        _postprocess_map(config, fused, prior, image, lab),
        dict(zip(STAGES, (prior, *maps, fused), strict=True)),
        explained_variance,
    )


def segment_scales(config: LowRankConfig, image: RGBImage) -> list[Regions]:
    """Return the superpixels of the three scales: SLIC, then two finer watersheds."""
    coarse_grid_size, *fine_grid_sizes = config.grids
    gradient = compute_gradient_magnitude(features.to_gray(image))
    label_maps = [slic(features.to_lab(image), coarse_grid_size, compactness=config.compactness)]
    label_maps += [watershed(gradient, grid_size) for grid_size in fine_grid_sizes]
    return [
        Regions.from_labels(labels, grid_size**2)
        for labels, grid_size in zip(label_maps, config.grids, strict=True)
    ]


def compute_multiscale_maps(
    config: LowRankConfig,
    scales: list[Regions],
    extract_features: FeatureExtractor,
    colors: Float[Array, "s s 6"],
    prior: ScalarMap,
) -> tuple[list[ScalarMap], Float[Array, "3"], Float[Array, " n"]]:
    """Score the superpixels of each scale by their contrast with those of the coarsest scale.

    Args:
        config: The hyperparameters.
        scales: The superpixels of each scale, from coarse to fine.
        extract_features: Computes the features of superpixels.
        colors: Each pixel's RGB, and its CIELAB divided by 100.
        prior: The foreground prior.

    Returns:
        The map (equation 16) and the fusion weight (equation 19) of each scale, and the explained
        variance of the PCA (equation 26).
    """
    coarse, *fine_scales = scales
    coarse_features = extract_features(coarse, coarse.valid)
    pca = fit_pca(
        coarse_features,
        coarse.valid,
        max_components=config.components,
        variance_fraction=config.variance,
    )
    coarse_points = pca.project_features(coarse_features)

    def compute_map(regions: Regions, points: Array, selected: Array, pair_mask: Array) -> Array:
        spatial_weights = {
            "centre": priors.compute_center_prior(regions.compute_centroids()),
            "prior": regions.compute_means(prior),
            "none": jnp.ones(()),
        }[config.spatial]
        scores = selected * compute_contrast(points, coarse_points, pair_mask) * spatial_weights
        return regions.to_map(scores / jnp.maximum(scores.max(), 1e-6))

    distinct_pairs = coarse.valid[None] & ~jnp.eye(len(coarse_points), dtype=bool)
    maps = [compute_map(coarse, coarse_points, coarse.valid, distinct_pairs)]
    weights = [jnp.ones(())]
    for regions in fine_scales:
        selected = _select_regions(config, regions, maps[-1], colors)
        points = pca.project_features(extract_features(regions, selected))
        # Contrast among the proposals alone would favor the background if an object dominates them.
        scale_map = compute_map(regions, points, selected, coarse.valid[None])
        weight_increment = 1 - selected.sum() / (selected * regions.areas).sum()
        maps.append(jnp.where(selected.any(), scale_map, maps[-1]))
        weights.append(weights[-1] + jnp.where(selected.any(), weight_increment, 0))
    return maps, 3 * jnp.stack(weights) / sum(weights), pca.explained_variance


def compute_sparse_map(
    config: LowRankConfig,
    regions: Regions,
    pixel_features: PixelFeatures,
    transform: Float[Array, "53 53"],
    prior: ScalarMap,
) -> ScalarMap:
    """Decompose T F P = L + S, and map the L1 norm of each column of S (equations 17 and 18)."""
    feature_matrix = features.pool_pixel_features(pixel_features, regions).T
    data = transform @ feature_matrix * regions.compute_means(prior).clip(config.prior_floor)[None]
    sparsity = config.sparsity_factor / jnp.sqrt(regions.valid.sum().clip(FEATURE_COUNT))
    column_norms = jnp.abs(robust_pca(data, sparsity=sparsity).sparse).sum(axis=0)
    return regions.to_map(normalize_min_max(column_norms, regions.valid))


def _select_regions(
    config: LowRankConfig, regions: Regions, previous_map: ScalarMap, colors: Float[Array, "s s 6"]
) -> Bool[Array, " n"]:
    if not config.proposals:
        return regions.valid
    proposals = select_proposals(
        previous_map,
        regions,
        bin_count=config.histogram_bins,
        max_bin_fraction=config.max_bin_share,
    )
    return optimize_regions(
        proposals, regions, regions.compute_means(colors), max_iterations=config.optimisation_sweeps
    )


def _compute_prior(
    config: LowRankConfig, lab: LabImage, finest_regions: Regions, fcn_prior: ScalarMap | None
) -> ScalarMap:
    if config.prior == "fcn":
        assert fcn_prior is not None
        return fcn_prior
    if config.prior == "boundary":
        labels = slic(lab, config.prior_grid, compactness=config.compactness)
        regions = Regions.from_labels(labels, config.prior_grid**2)
        return priors.compute_boundary_prior(lab, regions, geodesic_sigma=config.prior_reach)
    if config.prior == "centre":
        centroids = finest_regions.compute_centroids()
        return finest_regions.to_map(priors.compute_center_prior(centroids))
    return jnp.ones(lab.shape[:2])


def _run_fcn(
    config: LowRankConfig,
    network: Network,
    params: Params,
    pixels: UInt8[Array, "t t 3"],
    image: RGBImage,
) -> tuple[ScalarMap, FeatureExtractor]:
    """Return the FCN prior and the extractor of deep features, which share one forward pass."""
    logits, pyramid = network.compute_logits_and_features(params, pixels[None])
    prior = priors.compute_fcn_prior(
        network, params, pixels, logits[0], zoom_factors=config.prior_zooms, size=config.size
    )
    if config.features == "pooled":
        return prior, lambda regions, _: pool_feature_maps([x[0] for x in pyramid[-3:-1]], regions)

    def encode_crops(crops: Array) -> Array:
        return network.compute_logits_and_features(params, 255 * crops)[1][-1].mean(axis=(1, 2))

    mean = jnp.array(network.scaling.mean)
    return prior, partial(
        extract_crop_features, encode_crops, image, crop_size=config.crop_size, fill_color=mean
    )


def _postprocess_map(
    config: LowRankConfig, saliency: ScalarMap, prior: ScalarMap, image: RGBImage, lab: LabImage
) -> ScalarMap:
    for _ in range(config.refinements):
        saliency = postprocessing.refine_by_color(
            saliency, lab, relative_sigma=config.refinement_spread
        )
    # Each stage normalizes its map to a maximum of 1, which is a false positive in an empty scene.
    is_nonuniform = jnp.ptp(image, axis=(0, 1)).max() > 1e-3
    if config.prior == "fcn":
        confidence = prior.max() * is_nonuniform
    else:
        contrast = postprocessing.compute_foreground_contrast(saliency, lab)
        confidence = (contrast / max(config.least_contrast, 1e-3) - 1).clip(0, 1)
    saliency = confidence * (
        config.prior_share * normalize_min_max(prior) + (1 - config.prior_share) * saliency
    )
    if config.prior == "fcn" and any(config.evidence_weights):
        return is_nonuniform * postprocessing.combine_log_odds(
            prior, saliency, lab, weights=config.evidence_weights
        )
    return saliency

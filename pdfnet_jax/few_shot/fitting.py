"""Fits the detector of one class: one head per cross-validation fold, and the score threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Bool, Float

from pdfnet_jax.detection.geometry import compute_lengths
from pdfnet_jax.few_shot.augmentation import get_patch_polygon
from pdfnet_jax.few_shot.cross_validation import (
    CrossValidationResult,
    Fold,
    Outcomes,
    match_tile,
    select_threshold,
)
from pdfnet_jax.few_shot.head import Head, Targets, apply_head, train_member
from pdfnet_jax.few_shot.model import (
    SCORE_THRESHOLD,
    ClassDetector,
    decode_detections,
    encode_pyramid,
)
from pdfnet_jax.few_shot.outlines import PredictSaliency, draw_outlines
from pdfnet_jax.few_shot.tiles import Tile, TrainingData, get_read_scale
from pdfnet_jax.few_shot.training_set import (
    NO_LABEL,
    TrainingSet,
    build_training_set,
    count_encoder_calls,
    get_label_index,
)
from pdfnet_jax.geo.sizes import SizeRange

_MIN_VALIDATION_SCORE = 0.02
_OUTLINE_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class FitConfig:
    """The settings of the fit.

    Attributes:
        step_count: The training steps of each member of the ensemble.
        fold_count: The number of cross-validation folds, and so of members.
        shrinkage: The variance that the linear discriminant adds to each component.
        ignore_level: An unlabeled token has no loss if the discriminant's response is above this,
            on a scale from the background (0) to a held-out label (1).
        min_outline_fraction: The fraction of the labels that saliency must outline, for the
            detector to output outlines.
        size_factors: The range of object lengths, relative to the median label's.
    """

    step_count: int = 400
    fold_count: int = 5
    shrinkage: float = 20.0
    ignore_level: float = 0.25
    min_outline_fraction: float = 0.6
    size_factors: tuple[float, float] = (1 / 3, 3.5)


def count_progress_steps(data: TrainingData, config: FitConfig) -> int:
    """Return how often `fit_detector` calls its `on_progress`. The steps take similar times."""
    return count_encoder_calls(data) + 3 * config.fold_count + _OUTLINE_SAMPLE_COUNT // 2


def fit_detector(
    data: TrainingData,
    predict_saliency: PredictSaliency,
    config: FitConfig,
    on_progress: Callable[[int], object],
) -> ClassDetector:
    """Train and cross-validate the detector of one class. It has no name and no GSD yet.

    Args:
        data: Its tiles and patches.
        predict_saliency: The model that may draw its outlines.
        config: The settings.
        on_progress: Receives the number of completed progress steps since its last call.
    """
    training_set = build_training_set(data, lambda: on_progress(1))
    members, batches = [], []
    for index in range(config.fold_count):
        fold = Fold(index, config.fold_count)
        targets = build_targets(training_set, fold, config)
        members.append(
            train_member(
                training_set.tokens, training_set.neighbors, targets, config.step_count, index
            )
        )
        batches.append(validate_member(members[-1], training_set, data.tiles, fold))
        on_progress(3)
    outcomes = Outcomes.concatenate(batches)
    threshold = select_threshold(outcomes)

    patches = [patch for patch in data.patches if get_label_index(patch) != NO_LABEL]
    outline_fraction = _compute_outline_fraction(predict_saliency, patches)
    on_progress(_OUTLINE_SAMPLE_COUNT // 2)
    lengths = compute_lengths(np.array(list(map(get_patch_polygon, patches))))
    return ClassDetector(
        name="",
        gsd=0.0,
        zoom=data.zoom,
        sizes=_compute_size_range(lengths / get_read_scale(data.zoom), config),
        projection=training_set.projection,
        head=jax.tree.map(lambda *params: np.stack(params), *members),
        threshold=threshold,
        has_outlines=outline_fraction >= config.min_outline_fraction,
        validation=outcomes.count_above(threshold),
    )


def build_targets(training_set: TrainingSet, fold: Fold, config: FitConfig) -> Targets:
    """Return the targets, with no weight on what `fold` holds out or on likely instances."""
    cells = training_set.cells
    is_annotated = cells.label_indices != NO_LABEL
    is_held_out = is_annotated & fold.is_held_out(cells.label_indices)
    for tile_index, grids in enumerate(training_set.tile_grids):
        for grid in grids:
            is_held_out[grid.span] |= ~is_annotated[grid.span] & fold.is_held_out(tile_index)
    is_used = cells.is_usable & ~is_held_out
    responses = compute_discriminant(training_set, is_used, config.shrinkage)
    is_used &= cells.is_known | (responses < config.ignore_level)[:, None]
    values = cells.scores, is_used, cells.offsets, cells.offset_weights * is_used
    return Targets(*(x.astype(np.float32) for x in values))


def compute_discriminant(
    training_set: TrainingSet, is_used: Bool[np.ndarray, "tokens cells"], shrinkage: float
) -> Float[np.ndarray, " tokens"]:
    """Return each token's similarity to the labels: 0 for background, 1 for a held-out label.

    An MLP can tell ten labels from their unlabeled neighbors, and would learn to. A linear
    discriminant with strong shrinkage cannot, so it responds to the whole class.
    """
    tokens, cells, start = training_set.tokens, training_set.cells, training_set.crop_token_count
    inputs = np.hstack([tokens, tokens[training_set.neighbors].mean(axis=1)])
    inputs -= inputs[start:].mean(axis=0, keepdims=True)
    token_scores = cells.scores.mean(axis=1) * is_used.all(axis=1)
    is_center = token_scores > min(0.5, 0.7 * token_scores.max())  # Tiny labels fill no token.
    labels = np.where(is_center, cells.label_indices.max(axis=1), NO_LABEL)
    means = np.array([inputs[labels == x].mean(axis=0) for x in np.unique(labels[is_center])])
    covariance = np.cov(inputs[::3].T) + shrinkage * np.eye(inputs.shape[1])
    directions = np.linalg.solve(covariance, means.T).astype(np.float32)
    similarities = means @ directions
    held_out_responses = (similarities.sum(axis=1) - similarities.diagonal()) / (len(means) - 1)
    responses = inputs @ directions.mean(axis=1)
    background = np.quantile(responses[start:], 0.3)
    return (responses - background) / max(np.median(held_out_responses) - background, 1e-3)


def validate_member(
    member: Head, training_set: TrainingSet, tiles: Sequence[Tile], fold: Fold
) -> Outcomes:
    """Return the outcomes of `member` on the parts of `tiles` that its `fold` holds out."""
    head, batches = jax.tree.map(lambda x: x[None], member), []
    for index, (tile, grids) in enumerate(zip(tiles, training_set.tile_grids, strict=True)):
        if fold.is_held_out(np.r_[index, tile.label_indices, tile.negative_indices]).any():
            neighbors = (training_set.neighbors[grid.span] for grid in grids)
            outputs = (apply_head(head, training_set.tokens, x)[0] for x in neighbors)
            levels = [(x, grid.shape, grid.factors) for x, grid in zip(outputs, grids, strict=True)]
            detections = decode_detections(levels, _MIN_VALIDATION_SCORE)
            batches.append(match_tile(detections, tile, index, fold))
    return Outcomes.concatenate(batches)


def evaluate_detector(detector: ClassDetector, data: TrainingData) -> CrossValidationResult:
    """Return the counts of `detector` on all of `data`, which must have its GSD."""
    pyramids = (
        encode_pyramid(x.pixels, detector.zoom, get_read_scale(data.zoom)) for x in data.tiles
    )
    batches = (
        match_tile(detector.detect_boxes(pyramid), tile, index, Fold())
        for index, (tile, pyramid) in enumerate(zip(data.tiles, pyramids, strict=True))
    )
    return Outcomes.concatenate(batches).count_above(SCORE_THRESHOLD)


def _compute_outline_fraction(predict_saliency: PredictSaliency, patches: Sequence[Tile]) -> float:
    """Return the fraction of a sample of the labels in which saliency draws an outline."""
    sample = patches[:: max(len(patches) // _OUTLINE_SAMPLE_COUNT, 1)][:_OUTLINE_SAMPLE_COUNT]
    masks = [
        draw_outlines(predict_saliency, patch.pixels, np.array([get_patch_polygon(patch)]), 1)[1]
        for patch in sample
    ]
    return float(np.mean(masks))


def _compute_size_range(lengths: Float[np.ndarray, " n"], config: FitConfig) -> SizeRange:
    """A few labels seldom span a class's sizes, so the range extends beyond theirs."""
    min_length, max_length = np.median(lengths) * np.array(config.size_factors)
    low, high = np.quantile(lengths, [0.1, 0.9])
    return SizeRange(float(min(min_length, low / 2)), float(max(max_length, 2 * high)))

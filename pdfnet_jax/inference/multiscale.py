"""The two-stage object search: multiscale proposals, then rescoring on a crop around each.

A small window always contains something salient, and the result depends on the window's position.
The second-stage crop is centered on the proposal and proportional to its length, so its result
depends on neither the scale nor the grid of the first stage.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from scipy import ndimage

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.geometry import compute_lengths, compute_pixel_basis
from pdfnet_jax.detection.nms import SAME_OBJECT_IOS, non_max_suppression, remove_fragments
from pdfnet_jax.detection.polygonize import polygonize_blocks
from pdfnet_jax.few_shot.classifier import ObjectClass
from pdfnet_jax.geo.arrays import SaliencyMap
from pdfnet_jax.geo.polygons import polygonize_labels, rasterize_mask
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.geo.windows import Window, center_window
from pdfnet_jax.inference.planning import WINDOW_TO_OBJECT_RATIO, TilingPlan
from pdfnet_jax.inference.sliding_window import PredictWindows, blend_windows


@dataclass(frozen=True)
class SearchConfig:
    """The thresholds of the search.

    Attributes:
        score_threshold: The mean probability that an object must exceed in the second stage.
        proposal_threshold: The same in the first stage. Nearly anything is salient in a close crop,
            so the second stage cannot reject alone.
        mask_threshold: The probability above which a pixel is part of a polygon.
        gap_threshold: The same for a pixel in a narrow gap, in the second stage. This joins the
            parts of an object that a shadow divides.
        max_gap_fraction: The width of the widest such gap, as a fraction of the crop's size.
        class_threshold: The class probability that an object must exceed, with an object class.
        duplicate_iou: The NMS threshold for repeated detections of one object.
        length_fractions: The range of object lengths that a pass proposes, as fractions of its
            window size. The first and the last pass also cover the sizes beyond.
        crop_size_range: The minimum and the maximum size of a second-stage crop, in pixels.
        length_tolerance: A proposal whose length changes by more than this factor is cropped again.
        min_proposal_coverage: The fraction of a proposal that the second stage must confirm.
        min_component_coverage: The fraction of a proposal that each resulting polygon must cover.
    """

    score_threshold: float = 0.85
    proposal_threshold: float = 0.75
    mask_threshold: float = 0.5
    gap_threshold: float = 0.05
    max_gap_fraction: float = 1 / 32
    class_threshold: float = 0.5
    duplicate_iou: float = 0.5
    length_fractions: tuple[float, float] = (1 / 10, 1 / 2)
    crop_size_range: tuple[float, float] = (64.0, 2560.0)
    length_tolerance: float = 1.4
    min_proposal_coverage: float = 0.6
    min_component_coverage: float = 0.1


CANDIDATE_CONFIG = SearchConfig(score_threshold=0.9, proposal_threshold=0.7, max_gap_fraction=0.0)
"""For an object class. Its classifier rejects false positives, so the proposals favor recall."""


def search_objects(
    predict: PredictWindows,
    scene: Scene,
    plan: TilingPlan,
    object_class: ObjectClass | None = None,
    threshold: float | None = None,
) -> Detections:
    """Return the salient objects of a scene, or those of one class.

    Args:
        predict: Predicts windows of `scene`.
        scene: The scene.
        plan: A plan with object sizes.
        object_class: The class of an adapted model, whose probability becomes the score.
        threshold: The score that an object must exceed, in place of the default.
    """
    if object_class:
        candidates = find_candidates(predict, scene, plan)
        detections = object_class.rescore_detections(candidates, scene)
        threshold = CANDIDATE_CONFIG.class_threshold if threshold is None else threshold
        return non_max_suppression(
            detections[detections.scores > threshold], SAME_OBJECT_IOS, "ios"
        )
    search = _Search(predict, scene, plan, _create_config(threshold))
    detections = search.rescore_proposals(search.generate_proposals())
    detections = detections[detections.scores > search.config.score_threshold]
    return search.filter_by_size(remove_fragments(search.remove_duplicates(detections)))


def find_candidates(predict: PredictWindows, scene: Scene, plan: TilingPlan) -> Detections:
    """Return the detections of both stages that have the planned sizes, for a classifier."""
    search = _Search(predict, scene, plan, CANDIDATE_CONFIG)
    proposals = search.generate_proposals()
    fallbacks = replace(proposals, scores=np.zeros(len(proposals)))  # NMS prefers the second stage.
    candidates = Detections.concatenate([search.rescore_proposals(proposals), fallbacks])
    return search.filter_by_size(search.remove_duplicates(candidates))


def _create_config(threshold: float | None) -> SearchConfig:
    """Lower the earlier thresholds with `threshold`, so that none of them overrides it."""
    config = SearchConfig()
    if threshold is None:
        return config
    proposal_ratio = min(threshold / config.score_threshold, 1)
    return SearchConfig(
        score_threshold=threshold,
        proposal_threshold=config.proposal_threshold * proposal_ratio,
        mask_threshold=min(config.mask_threshold, threshold),
    )


@dataclass(frozen=True)
class _Search:
    predict: PredictWindows
    scene: Scene
    plan: TilingPlan
    config: SearchConfig

    def generate_proposals(self) -> Detections:
        """Run the first stage: one sliding-window pass per window size."""
        proposals = []
        for window_size in self.plan.window_sizes:
            sizes = self._get_proposal_sizes(window_size)
            min_diagonal = sizes.min_length / self._max_pixel_stretch
            with self.scene.cache_rows(window_size):
                blocks = blend_windows(
                    self.predict, self.scene.shape, window_size, self.plan.overlap
                )
                components = polygonize_blocks(blocks, self.config.mask_threshold, min_diagonal)
            components = components[components.scores > self.config.proposal_threshold]
            proposals.append(self.filter_by_size(components, sizes))
        return self.remove_duplicates(Detections.concatenate(proposals))

    def rescore_proposals(self, proposals: Detections) -> Detections:
        """Run the second stage. Under a tight budget, scores nearest the threshold go first."""
        call_budget = max(self.plan.max_calls - self.plan.count_windows(self.scene.shape), 0)
        results, pending = [], proposals
        for can_repeat in (True, False):
            fits_crop = 2 * compute_lengths(pending.polygons) <= self.config.crop_size_range[1]
            margins = np.abs(pending.scores - self.config.score_threshold)
            order = np.lexsort((margins, ~fits_crop))
            crop_count = int(min(call_budget, fits_crop.sum()))
            call_budget -= crop_count
            rescored, is_stable = self._predict_crops(pending[order[:crop_count]])
            is_final = is_stable | (not can_repeat)
            results += [pending[order[crop_count:]], rescored[is_final]]
            pending = self.remove_duplicates(rescored[~is_final])
        return Detections.concatenate(results)

    def remove_duplicates(self, detections: Detections) -> Detections:
        return non_max_suppression(detections, self.config.duplicate_iou)

    def filter_by_size(self, detections: Detections, sizes: SizeRange | None = None) -> Detections:
        sizes = sizes or self.plan.sizes
        assert sizes
        lengths = compute_lengths(detections.polygons, self._pixel_basis)
        return detections[(sizes.min_length <= lengths) & (lengths <= sizes.max_length)]

    @cached_property
    def _pixel_basis(self) -> np.ndarray | None:
        return compute_pixel_basis(self.scene) if self.plan.is_ground_size else None

    @property
    def _max_pixel_stretch(self) -> float:
        return 1.0 if self._pixel_basis is None else float(np.linalg.norm(self._pixel_basis, 2))

    def _get_proposal_sizes(self, window_size: int) -> SizeRange:
        assert self.plan.sizes
        min_length, max_length, _ = self.plan.sizes.widen(self.config.length_tolerance)
        min_fraction, max_fraction = self.config.length_fractions
        is_finest, is_coarsest = (window_size == self.plan.window_sizes[i] for i in (0, -1))
        covers_small_objects = (
            is_coarsest and self.plan.sizes.min_length < self.plan.min_tiled_length
        )
        if not (is_finest or covers_small_objects):
            min_length = max(min_length, min_fraction * window_size)
        if not is_coarsest:
            min_length = max(min_length, self.plan.min_tiled_length / self.config.length_tolerance)
            max_length = min(max_length, max_fraction * window_size)
        return SizeRange(min_length, max_length)

    def _predict_crops(self, proposals: Detections) -> tuple[Detections, np.ndarray]:
        """Return the detections in the proposals' crops, and which kept about their length."""
        # In row order, so that the raster's block cache serves the reads.
        proposals = proposals[np.argsort(shapely.bounds(proposals.polygons)[:, 1], kind="stable")]
        lengths = compute_lengths(proposals.polygons)
        crop_sizes = np.clip(WINDOW_TO_OBJECT_RATIO * lengths, *self.config.crop_size_range)
        windows = [
            center_window(polygon.bounds, size, self.scene.shape)
            for polygon, size in zip(proposals.polygons, crop_sizes.tolist(), strict=True)
        ]
        with self.scene.cache_rows(self.plan.window_sizes[0]):
            maps = self.predict(windows)
            batches = list(
                map(self._polygonize_crop, proposals.polygons, windows, maps, strict=True)
            )
        detections = Detections.concatenate(batches)
        ratios = compute_lengths(detections.polygons) / lengths.repeat(list(map(len, batches)))
        return detections, np.abs(np.log(ratios)) <= math.log(self.config.length_tolerance)

    def _polygonize_crop(
        self, proposal: shapely.Polygon, window: Window, saliency: SaliencyMap
    ) -> Detections:
        """Return the components of a crop's map that replace `proposal`."""
        config = self.config
        is_foreground = saliency > config.mask_threshold
        kernel_size = 2 * round(config.max_gap_fraction * max(saliency.shape) / 2) + 1
        is_enclosed = ndimage.grey_closing(is_foreground, kernel_size)
        is_gap = is_enclosed & (saliency > config.gap_threshold)
        labels, label_count = ndimage.label(is_foreground | is_gap)
        proposal_labels = labels[rasterize_mask(np.array([proposal]), window)]
        coverages = np.bincount(proposal_labels, minlength=label_count + 1) / len(proposal_labels)
        if coverages[1:].sum() < config.min_proposal_coverage:
            return Detections()
        pixel_counts, score_sums = (
            np.bincount(labels[is_foreground], weights, label_count + 1)
            for weights in (None, saliency[is_foreground])
        )
        is_selected = (coverages > config.min_component_coverage) & (pixel_counts > 0)
        components = polygonize_labels(labels * is_selected[labels], window)
        return Detections(
            np.array([polygon for polygon, _ in components], object),
            np.array([score_sums[label] / pixel_counts[label] for _, label in components], float),
        )

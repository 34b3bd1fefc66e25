"""What `adapt` trains: one dense detector per class, and its tensors in a model file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from jaxtyping import Float, Float32
from scipy.special import expit, logit

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.nms import non_max_suppression
from pdfnet_jax.errors import InputError
from pdfnet_jax.few_shot import boxes, features
from pdfnet_jax.few_shot.cross_validation import CrossValidationResult
from pdfnet_jax.few_shot.features import TokenGrid
from pdfnet_jax.few_shot.head import (
    NEIGHBOR_COUNT,
    OUTPUT_WIDTH,
    Head,
    apply_head,
    compute_neighbor_indices,
    find_peaks,
)
from pdfnet_jax.few_shot.training_set import LEVEL_SCALES, Projection
from pdfnet_jax.geo.arrays import RGB
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE
from pdfnet_jax.models.model_file import Tensors

Pyramid = list[tuple[TokenGrid, Float[np.ndarray, " 2"]]]
"""For each level, the tokens and the width and height of one token in the image's pixels."""

SCORE_THRESHOLD, MIN_SCORE = 0.5, 0.1
"""The default threshold of calibrated scores, and the lowest score that a detector returns."""
DUPLICATE_IOS = 0.45
"""The NMS threshold. The oriented boxes of touching objects overlap by less."""

_MAX_FINE_ZOOM, _MIN_LEVEL_RATIO = 0.7, 1.5  # That zoom takes as long as objects of 50 px do.
_HEAD_TENSORS = ("hidden_kernel", "hidden_bias", "output_kernel", "output_bias")


@dataclass(frozen=True, eq=False)
class ClassDetector:
    """The dense detector of one object class.

    Attributes:
        name: The class name, which is empty if the labels had no classes.
        gsd: The GSD in meters at which `zoom` and `sizes` apply, or 0 if it is unknown.
        zoom: The encoder's input pixels per scene pixel.
        sizes: The range of object lengths, in scene pixels.
        projection: Reduces the encoder's tokens.
        head: The members of the ensemble, one per cross-validation fold.
        threshold: The head's score that is calibrated to `SCORE_THRESHOLD`.
        has_outlines: Whether the saliency model's outlines agreed with the labels.
        validation: The result of the cross-validation.
    """

    name: str
    gsd: float
    zoom: float
    sizes: SizeRange
    projection: Projection
    head: Head
    threshold: float
    has_outlines: bool
    validation: CrossValidationResult

    def detect_boxes(self, pyramid: Pyramid) -> Detections:
        """Return the oriented boxes in the image of `pyramid`, with calibrated scores."""
        levels = []
        for grid, token_size in pyramid:
            neighbors = compute_neighbor_indices(grid.shape)
            outputs = apply_head(self.head, self.projection(grid), neighbors).mean(axis=0)
            levels.append((outputs, grid.shape[:2], token_size / PATCH_SIZE))
        offset = logit(self.threshold)
        min_score, level_count = float(expit(logit(MIN_SCORE) + offset)), len(LEVEL_SCALES)
        detections = decode_detections(levels[:level_count], min_score)
        if fine_levels := levels[level_count:]:
            # This level also fires on parts of typical objects, so it yields to their detections.
            fine = decode_detections(fine_levels, min_score)
            accepted = shapely.STRtree(detections.polygons[detections.scores > self.threshold])
            is_part = np.zeros(len(fine), bool)
            is_part[accepted.query(shapely.centroid(fine.polygons), "within")[0]] = True
            merged = Detections.concatenate([detections, fine[~is_part]])
            detections = non_max_suppression(merged, DUPLICATE_IOS, "ios")
        return replace(detections, scores=expit(logit(detections.scores) - offset))

    def to_gsd(self, gsd: float) -> "ClassDetector":
        """Return the detector for scenes of `gsd` meters, or itself if either GSD is unknown."""
        return replace(self.scale_objects(self.gsd / gsd), gsd=gsd) if gsd and self.gsd else self

    def scale_objects(self, factor: float) -> "ClassDetector":
        """Return the detector of objects that are `factor` times as long in pixels."""
        sizes = SizeRange(self.sizes.min_length * factor, self.sizes.max_length * factor)
        return replace(self, zoom=self.zoom / factor, sizes=sizes)

    def to_tensors(self) -> Tensors:
        """Return the tensors that a model file stores."""
        settings = self.gsd, self.zoom, *self.sizes[:2], self.threshold, self.has_outlines
        return {
            "name": np.array(list(self.name.encode()), np.uint8),
            "settings": np.array(settings, np.float64),
            "validation": np.array(self.validation, np.int64),
            "projection_mean": self.projection.mean,
            "projection_matrix": self.projection.matrix,
            **dict(zip(_HEAD_TENSORS, map(np.asarray, self.head), strict=True)),
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, origin: str) -> "ClassDetector":
        """Invert `to_tensors`. In errors, `origin` precedes a tensor's name."""
        member_count, _, hidden_width = (*np.shape(tensors.get("hidden_bias", 0)), 0, 0, 0)[:3]
        component_count = (0, *np.shape(tensors.get("projection_matrix", 0)))[-1]
        shapes = {
            "name": (np.size(tensors.get("name", ())),),
            "settings": (6,),
            "validation": (4,),
            "projection_mean": (1, features.FEATURE_WIDTH),
            "projection_matrix": (features.FEATURE_WIDTH, component_count),
            "hidden_bias": (member_count, 1, hidden_width),
            "hidden_kernel": (member_count, NEIGHBOR_COUNT * component_count, hidden_width),
            "output_kernel": (member_count, hidden_width, OUTPUT_WIDTH),
            "output_bias": (member_count, 1, OUTPUT_WIDTH),
        }
        for name, shape in shapes.items():
            if np.shape(tensors.get(name, 0)) != shape or not np.isfinite(tensors[name]).all():
                raise InputError(f"{origin}{name}: expected finite values of shape {shape}")
        gsd, zoom, min_length, max_length, threshold, has_outlines = tensors["settings"].tolist()
        if not (gsd >= 0 and zoom > 0 and 0 < min_length <= max_length and 0 < threshold < 1):
            raise InputError(
                f"{origin}settings: expected gsd >= 0, zoom > 0, 0 < min_length <= max_length and "
                f"0 < threshold < 1, got {tensors['settings'][:5].tolist()}"
            )
        return cls(
            tensors["name"].tobytes().decode(errors="replace"),
            gsd,
            zoom,
            SizeRange(min_length, max_length),
            Projection(tensors["projection_mean"], tensors["projection_matrix"]),
            Head(*(tensors[name] for name in _HEAD_TENSORS)),
            threshold,
            bool(has_outlines),
            CrossValidationResult(*tensors["validation"].tolist()),
        )


@dataclass(frozen=True)
class FewShotModel:
    """The detectors of an adapted model, one per class."""

    detectors: Sequence[ClassDetector]

    def format_warnings(self) -> list[str]:
        """Return a message for each class whose detector is unusable."""
        return [
            f"the detector{f' of {x.name}' if x.name else ''} is unusable: it found "
            f"{x.validation.true_positive_count} of {x.validation.label_count} held-out labels, "
            "so do not trust its counts; adapt again with more labels, all of one class"
            for x in self.detectors
            if not x.validation.is_usable
        ]

    def to_tensors(self) -> Tensors:
        """Return the tensors that a model file stores, as INDEX/NAME."""
        return {
            f"{index}/{name}": tensor
            for index, detector in enumerate(self.detectors)
            for name, tensor in detector.to_tensors().items()
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, origin: str) -> "FewShotModel":
        """Invert `to_tensors`. `origin` names the file in errors."""
        detectors = []
        for index in range(len({name.partition("/")[0] for name in tensors})):
            prefix = f"{index}/"
            own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            detectors.append(
                ClassDetector.from_tensors(own, f"{origin}: invalid tensor few_shot/{prefix}")
            )
        return cls(detectors)


def encode_pyramid(pixels: RGB, zoom: float, read_scale: float) -> Pyramid:
    """Encode each pyramid level. Large objects get a finer one too, for their small instances.

    Args:
        pixels: A window of a scene.
        zoom: The detector's zoom, relative to the scene.
        read_scale: The scale of `pixels`, relative to the scene.
    """
    zooms = [zoom * scale for scale in LEVEL_SCALES]
    if zoom * _MIN_LEVEL_RATIO <= _MAX_FINE_ZOOM:
        zooms.append(min(2 * zoom, _MAX_FINE_ZOOM))
    return [features.encode_image(pixels, level_zoom / read_scale) for level_zoom in zooms]


def decode_detections(
    levels: Iterable[tuple[Float32[np.ndarray, "_tokens cells 7"], tuple[int, ...], np.ndarray]],
    min_score: float,
) -> Detections:
    """Return the oriented boxes of all levels after NMS, by descending score.

    Args:
        levels: For each, the head's outputs, the shape of the token grid, and the factors from the
            encoder's pixels to the image's.
        min_score: The score that a box must exceed.
    """
    batches = []
    for outputs, shape, factors in levels:
        level_boxes, scores = find_peaks(outputs, shape, min_score)
        polygons = boxes.to_polygons(boxes.scale_boxes(level_boxes, factors))
        batches.append(Detections(polygons, scores.astype(float)))
    return non_max_suppression(Detections.concatenate(batches), DUPLICATE_IOS, "ios")

"""Reads and validates the labels, hard negatives and complete areas of the scenes."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import shapely

from pdfnet_jax.detection.geometry import compute_lengths
from pdfnet_jax.errors import InputError
from pdfnet_jax.few_shot.tiles import SceneLabels
from pdfnet_jax.geo.georeference import Geometries
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.inference.planning import MIN_OBJECT_LENGTH
from pdfnet_jax.io.labels import LabelFiles
from pdfnet_jax.text import format_count

logger = logging.getLogger(__name__)

SceneOpener = Callable[[], AbstractContextManager[Scene]]

MIN_LABEL_COUNT = 5
_MAX_OBJECT_LENGTH = 1500  # Pixels.


class SceneAnnotations(NamedTuple):
    """The annotations of all classes on one scene, in its pixels.

    Attributes:
        shape: The scene's height and width.
        gsd: Its GSD in meters, or 0 if it is unknown.
        labels: The boxes or polygons of instances.
        class_names: Each label's class, which is empty if there are no classes.
        negatives: The hard negatives.
        negative_class_names: The class that each is not, or empty if it is none of them.
        complete_area: The area in which every instance is labeled.
    """

    shape: tuple[int, int]
    gsd: float
    labels: Geometries
    class_names: np.ndarray
    negatives: Geometries
    negative_class_names: np.ndarray
    complete_area: shapely.Geometry

    def select_class(self, name: str, reference_gsd: float) -> SceneLabels:
        """Return the annotations of one class. The labels of other classes are hard negatives."""
        is_selected = self.class_names == name
        labels = self.labels[is_selected]
        is_negative = np.isin(self.negative_class_names, [name, ""])
        negatives = np.concatenate([self.negatives[is_negative], self.labels[~is_selected]])
        # An object may lie within one of another class, as a ship does in a harbor.
        indices = shapely.STRtree(shapely.point_on_surface(labels)).query(negatives, "contains")[0]
        scale = self.gsd / reference_gsd if self.gsd and reference_gsd else 1.0
        return SceneLabels(
            self.shape, scale, labels, np.delete(negatives, indices), self.complete_area
        )


def read_annotations(
    open_scene: SceneOpener,
    scene_name: str,
    label_files: LabelFiles,
    negative_files: LabelFiles | None,
    complete_area: shapely.Geometry,
) -> SceneAnnotations:
    """Read the annotations of one scene."""
    with open_scene() as scene:
        rows = label_files.read_labels(scene, scene_name)
        negatives = np.zeros(0, object)
        if negative_files:
            negatives = negative_files.read_for_scene(scene, scene_name)
        georeference = scene.earth_georeference
        gsd = georeference.compute_gsd(scene.shape) if georeference else 0.0
    labels, rejected = rows[~rows.is_rejected], rows[rows.is_rejected]
    return SceneAnnotations(
        scene.shape,
        gsd,
        labels.polygons,
        labels.class_names,
        np.concatenate([rejected.polygons, negatives]),
        np.concatenate([rejected.class_names, np.full(len(negatives), "", object)]),
        complete_area,
    )


def merge_default_classes(annotations: list[SceneAnnotations]) -> list[SceneAnnotations]:
    """Return the annotations as one unnamed class, unless they have several trainable classes."""
    counts = Counter(name for scene in annotations for name in scene.class_names)
    if len(counts) > 1:
        if "" not in counts and min(counts.values()) >= MIN_LABEL_COUNT:
            return annotations
        logger.warning(
            f"training one class from {dict(counts)}: separate classes need a name and at least "
            f"{MIN_LABEL_COUNT} labels each"
        )
    return [
        scene._replace(
            class_names=np.full(len(scene.labels), "", object),
            negative_class_names=np.full(len(scene.negatives), "", object),
        )
        for scene in annotations
    ]


def get_reference_gsd(annotations: list[SceneAnnotations]) -> float:
    """Return the median GSD of the labeled scenes, or 0 if one of them has none."""
    gsds = [scene.gsd for scene in annotations if len(scene.labels)]
    return float(np.median(gsds)) if all(gsds) else 0.0


def validate_annotations(
    annotations: list[SceneAnnotations], label_files: LabelFiles, negative_files: LabelFiles | None
) -> list[str]:
    """Raise `InputError` unless every class can be trained. Return the sorted class names."""
    class_names = np.concatenate([scene.class_names for scene in annotations])
    path, label_count, file_count = label_files.path, len(class_names), label_files.count_labels()
    skipped = f"; {file_count - label_count:,} more are outside" if file_count > label_count else ""
    if file_count and not label_count:
        raise InputError(
            f"{path}: all of its {format_count(file_count, 'label')} are outside the scenes; check "
            "that they were drawn on these scenes, and that the file has the right CRS"
        )
    gsd, names = get_reference_gsd(annotations), sorted(set(class_names)) or [""]
    if len(names) > 1 and "" in names:
        unnamed_count = list(class_names).count("")
        raise InputError(
            f"{path}: `class_field` is empty in {format_count(unnamed_count, 'label')}"
        )
    for name in names:
        scenes = [scene.select_class(name, gsd) for scene in annotations]
        lengths = np.concatenate([compute_lengths(scene.labels) * scene.scale for scene in scenes])
        subject = f"labels of class {name!r}" if name else "labels"
        if len(lengths) < MIN_LABEL_COUNT:
            raise InputError(
                f"{path}: too few {subject}: expected at least {MIN_LABEL_COUNT} on the scenes, "
                f"got {len(lengths)}{skipped}"
            )
        if not MIN_OBJECT_LENGTH <= (length := np.median(lengths)) <= _MAX_OBJECT_LENGTH:
            raise InputError(
                f"{path}: invalid {subject}: expected a median length of {MIN_OBJECT_LENGTH} to "
                f"{_MAX_OBJECT_LENGTH:,} px, got {length:,.0f} px; draw one box per object"
            )
    if negative_files and not any(len(scene.negatives) for scene in annotations):
        raise InputError(f"{negative_files.path}: invalid `false_finds`: none is on the scenes")
    scene_count = sum(bool(len(scene.labels)) for scene in annotations)
    logger.info(
        f"{format_count(label_count, 'label')} on {format_count(scene_count, 'scene')}{skipped}"
    )
    return names

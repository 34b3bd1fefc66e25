"""Detections from vector files that have no maps, so that the extent of each scene is unknown."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.merge import assign_mosaics
from pdfnet_jax.detection.nms import SAME_OBJECT_IOS
from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.detection_mosaics import Mosaic, SceneObjects, merge_touching
from pdfnet_jax.geo.georeference import CRS, WGS84, Geometries, Georeference, reproject
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.io.files import log_skipped_files
from pdfnet_jax.io.gdal import GDAL_ERRORS
from pdfnet_jax.io.label_formats import CLASS_FIELD, SCENE_FIELD, Units, get_text_column
from pdfnet_jax.io.label_geometry import (
    LabelGroup,
    Labels,
    get_typical_length,
    repair_polygons,
    to_positive_rows,
)
from pdfnet_jax.io.labels import LabelFiles
from pdfnet_jax.io.vectors import OBJECTS_LAYER, Features, list_layers, read_features, validate_crs

_METERS_PER_DEGREE = 111_200


class LayerScene(NamedTuple):
    """One scene's detections, in `crs` if the scene is on Earth, and otherwise with no `crs`."""

    detections: Detections
    crs: CRS | None


def read_prediction_features(path: Path) -> Features:
    """Read a vector file of detections. Of several layers, that of `pdfnet predict` is used."""
    return read_features(path, OBJECTS_LAYER if OBJECTS_LAYER in list_layers(path) else None)


def to_detections(features: Features) -> Detections:
    """Convert `features`. One without a score, such as a manual annotation, scores 1."""
    class_names = get_text_column(features, CLASS_FIELD)
    scores = np.nan_to_num(features.scores, nan=1.0)
    return Detections(features.polygons, scores, class_names if any(class_names) else None)


def read_layer_scenes(files: Mapping[str, Path], *, is_layer: bool) -> dict[str, LayerScene]:
    """Read one scene from each file, or if `is_layer`, one for each value of its `scene` field."""
    scenes: dict[str, LayerScene] = {}
    for name, file in files.items():
        features = read_prediction_features(file)
        if features.fields.keys() >= {"error", "result"} and not is_layer:
            continue  # The output of `evaluate --layer`.
        detections, crs = to_detections(features), _get_earth_crs(file, features)
        names = get_text_column(features, SCENE_FIELD)
        if is_layer and any(names):
            scenes |= {n or name: LayerScene(detections[names == n], crs) for n in np.unique(names)}
        else:
            scenes[name] = LayerScene(detections, crs)
    return scenes


def build_layer_mosaics(
    scenes: Mapping[str, LayerScene], labels: LabelFiles, *, is_layer: bool
) -> Iterator[Mosaic]:
    """Pair each scene with its labels.

    Args:
        scenes: The result of `read_layer_scenes`.
        labels: The labels of those scenes.
        is_layer: Whether they are from one file. It omits the scenes that have no detection, so the
            labels of other scenes are false negatives. Otherwise they are skipped.
    """
    is_on_earth = all(scene.crs for scene in scenes.values())
    has_names = any(map(labels.get_named_groups, scenes))
    if has_names and not is_layer and labels.path.is_dir():
        unlabeled = [name for name in scenes if not labels.get_named_groups(name)]
        log_skipped_files(unlabeled, "as predictions with no labels")
        scenes = {name: scene for name, scene in scenes.items() if labels.get_named_groups(name)}
    groups = {name: labels.select_groups(name, is_on_earth=is_on_earth) for name in scenes}
    if not (has_names or is_on_earth) and len(scenes) == len(labels.groups) == 1:
        groups = dict.fromkeys(scenes, labels.groups)
    selected = {group for scene_groups in groups.values() for group in scene_groups}
    others = [group for group in labels.groups if group not in selected]
    has_detections = any(len(scene.detections) for scene in scenes.values())
    if not is_layer:
        log_skipped_files(
            (g.name for g in others), "as labels with no predictions of the same name"
        )
    elif not selected and has_detections and not is_on_earth:
        raise InputError(f"{labels.path}: no label is for an image named {next(iter(scenes))!r}")

    # The boxes of labels are aligned with the axes of their CRS.
    crs = next((g.crs for g in labels.groups if g.crs), WGS84) if is_on_earth else None
    converted = {
        group: _convert_labels(group, crs, labels.object_size)
        for group in labels.groups
        if is_layer or group in selected
    }
    objects = [
        SceneObjects(
            name,
            replace(scene.detections, polygons=_convert(scene.detections.polygons, scene.crs, crs)),
            Labels.concatenate(converted[g] for g in groups[name] if not crs or g in named),
            crs,
        )
        for name, scene in scenes.items()
        for named in [labels.get_named_groups(name)]
    ]
    for mosaic in _group_by_date(objects) if crs else ([scene] for scene in objects):
        shared = dict.fromkeys(
            group
            for scene in mosaic
            for group in groups[scene.name]
            if crs and group not in labels.get_named_groups(scene.name)
        )
        yield [_pool_scenes(mosaic, [converted[g] for g in shared])] if shared else mosaic
    for group in others if is_layer else ():
        yield [SceneObjects(group.name, Detections(), converted[group], crs)]


def _get_earth_crs(file: Path, features: Features) -> CRS | None:
    if "area_m2" in features.fields:  # These were georeferenced when they were written.
        return validate_crs(file, features)
    try:
        crs = validate_crs(file, features)
    except InputError:  # Pixels, for which GeoJSON cannot say that they are not degrees.
        return None
    return crs if Georeference(crs).is_on_earth else None


def _convert(polygons: Geometries, source_crs: CRS | None, crs: CRS | None) -> Geometries:
    """Convert to `crs`, or without one to (column, minus row), as in the output of `predict`."""
    if not crs:
        return shapely.transform(to_positive_rows(polygons), lambda xy: xy * [[1, -1]])
    return shapely.transform(polygons, lambda xy: reproject(xy, source_crs, crs))


def _convert_labels(group: LabelGroup, crs: CRS | None, object_size: SizeRange | None) -> Labels:
    labels = group.labels[~group.labels.is_rejected]
    if not len(labels):
        return labels
    if group.units == Units.FRACTIONS or (crs and group.units == Units.PIXELS):
        raise InputError(
            f"{group.path}: has image coordinates, which only the maps can locate; "
            "evaluate the output directory of `predict`"
        )
    try:
        polygons = _convert(labels.polygons, crs and group.require_crs(), crs)
    except GDAL_ERRORS as error:
        raise InputError(f"{group.path}: cannot be projected to {crs}: {error}") from error
    if object_size and labels.is_point.any():
        if object_size.is_metric != bool(crs):
            unit = "meters" if crs else "pixels"
            raise InputError(f"invalid `object_size`: expected {unit} here, got {object_size}")
        points = polygons[labels.is_point]
        polygons[labels.is_point] = _to_squares(points, get_typical_length(object_size), crs)
    polygons = repair_polygons(polygons)
    return replace(labels, polygons=polygons)[~shapely.is_empty(polygons)]


def _to_squares(points: Geometries, length: float, crs: CRS | None) -> Geometries:
    """Return squares of `length`: in meters on the ground if there is a `crs`, else in pixels."""
    if not crs:
        return shapely.buffer(points, length / 2, cap_style="square")
    xs, ys = reproject(shapely.get_coordinates(points), crs, WGS84).T
    y_radius = length / 2 / _METERS_PER_DEGREE
    x_radii = y_radius / np.cos(np.radians(ys))
    return _convert(
        shapely.box(xs - x_radii, ys - y_radius, xs + x_radii, ys + y_radius), WGS84, crs
    )


def _group_by_date(scenes: Sequence[SceneObjects]) -> list[Mosaic]:
    """Group into mosaics. Scenes that have the same objects are of different dates."""
    footprints = [
        shapely.union_all(repair_polygons(np.append(s.detections.polygons, s.labels.polygons)))
        for s in scenes
    ]
    names, mosaics = [scene.name for scene in scenes], defaultdict(list)
    indices = assign_mosaics(np.array(footprints, object), names, max_overlap=SAME_OBJECT_IOS)
    for index, scene in zip(indices, scenes, strict=True):
        mosaics[index].append(scene)
    return list(map(merge_touching, mosaics.values()))


def _pool_scenes(scenes: Mosaic, shared_labels: Sequence[Labels]) -> SceneObjects:
    return SceneObjects(
        scenes[0].name if len(scenes) == 1 else "all",
        Detections.concatenate(scene.detections for scene in scenes),
        Labels.concatenate([*(scene.labels for scene in scenes), *shared_labels]),
        scenes[0].crs,
    )

"""Matching of the detections in prediction files against label files, and the error layer."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pdfnet_jax.detection.boxes import compute_pairwise_iou
from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.polygonize import polygonize_blocks
from pdfnet_jax.detection.table import to_map_coordinates
from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.detection_layers import (
    build_layer_mosaics,
    read_layer_scenes,
    read_prediction_features,
    to_detections,
)
from pdfnet_jax.evaluation.detection_matching import MatchedScene, match_mosaic
from pdfnet_jax.evaluation.detection_mosaics import Mosaic, SceneObjects, build_mosaics
from pdfnet_jax.evaluation.layout import NamedPath
from pdfnet_jax.geo.georeference import WGS84, to_wgs84
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.inference.jobs import VISUALIZATION_SUFFIXES
from pdfnet_jax.io.files import (
    LAYER_SUFFIXES,
    is_image_file,
    is_vector_file,
    list_directory,
    log_skipped_files,
    validate_suffix,
)
from pdfnet_jax.io.label_formats import PER_IMAGE_SUFFIXES
from pdfnet_jax.io.label_geometry import from_native_coordinates, is_on_valid_pixels
from pdfnet_jax.io.labels import LabelFiles, find_vector_files
from pdfnet_jax.io.output import open_output
from pdfnet_jax.io.provenance import Provenance, compute_short_hash, has_provenance, read_provenance
from pdfnet_jax.io.saliency_maps import open_map, read_detections_text
from pdfnet_jax.io.scene_names import to_scene_key
from pdfnet_jax.io.vectors import OBJECTS_LAYER, list_layers, validate_crs, write_polygons
from pdfnet_jax.metrics.detection import Matches
from pdfnet_jax.text import escape_unprintable, format_count

logger = logging.getLogger(__name__)

_DUPLICATE_LABEL_IOU = 0.7

# The stored values of the error layer's `error` field.
_FALSE_NEGATIVE = "miss"
_FALSE_POSITIVE = "false find"


_ERRORS_LAYER = "errors"

MatchedScenes = Sequence[MatchedScene]


def infer_method_names(predictions: Sequence[NamedPath]) -> dict[str, Path]:
    """Return the prediction paths by method name, which defaults to the file or directory name."""
    paths = {name or path.resolve().name: path for name, path in predictions}
    if len(paths) < len(predictions):
        raise InputError("two predictions have the same name; name each as NAME=DIR")
    return paths


def validate_not_input(path: Path, prediction_paths: Collection[Path], labels_path: Path) -> None:
    """Reject an output `path` that is an input, or that the next run would read as one."""
    resolved, is_vector = path.resolve(), is_vector_file(path)
    is_label_file = resolved == labels_path.resolve() or (
        is_vector and resolved.is_relative_to(labels_path.resolve())
    )
    scene_names = {name for p in prediction_paths if p.is_dir() for name in _list_maps(p)}
    is_prediction_file = any(
        resolved == prediction
        or (is_vector and resolved.with_suffix("") in map(prediction.joinpath, scene_names))
        for prediction in map(Path.resolve, prediction_paths)
    )
    if is_label_file or is_prediction_file:
        raise InputError(f"{path}: is an input path, of labels or predictions; use another path")


def match_predictions(
    prediction_path: Path, labels_path: Path, iou_threshold: float, **label_options: Any
) -> MatchedScenes:
    """Read one method's detections, and match them to the labels of each scene.

    Args:
        prediction_path: A directory of maps, vector files or both; or one vector file.
        labels_path: A label file, or a directory of them.
        iou_threshold: The minimum box IoU of a match.
        **label_options: The `layer`, `class_field` and `object_size` of `LabelFiles`.

    Raises:
        InputError: If there are no prediction files, or no label is on any of their scenes.
    """
    if not prediction_path.exists():
        raise InputError(f"{prediction_path}: no such file or directory")
    read = _read_directory if prediction_path.is_dir() else _read_layer
    mosaics = _align_classes(list(read(prediction_path, labels_path, label_options)), labels_path)
    matched = [scene for mosaic in mosaics for scene in match_mosaic(mosaic, iou_threshold)]
    scenes = [scene.objects for scene in matched]
    unlabeled = [scene.name for scene in scenes if not len(scene.labels)]
    if len(unlabeled) == len(scenes):
        raise InputError(f"{labels_path}: no label intersects a scene of {prediction_path}")
    if unlabeled:
        logger.warning(
            f"{len(unlabeled)} of {len(scenes)} scenes have no label, so all their detections are "
            f"false positives; the first is {escape_unprintable(unlabeled[0])}"
        )
    for scene in scenes:
        _log_duplicate_labels(scene)
    return matched


def write_error_layer(path: Path, methods: Mapping[str, MatchedScenes], *, overwrite: bool) -> None:
    """Write every method's false negatives and false positives as one vector layer.

    Args:
        path: The destination. The layer is in WGS 84 if every scene has a CRS.
        methods: The result of `match_predictions`, by method name.
        overwrite: Whether a different existing file may be replaced.
    """
    validate_suffix(path, LAYER_SUFFIXES)
    has_crs = all(objects.crs for scenes in methods.values() for objects, *_ in scenes)
    if path.suffix.lower() == ".geojson" and not has_crs:
        raise InputError(f"{path}: GeoJSON requires a CRS, but a scene has none; use .gpkg")
    rows: list[tuple[Any, ...]] = []
    for method, scenes in methods.items():
        for objects, matches, class_names in scenes:
            for error_type, geometries, scores, classes in _select_errors(
                objects, matches, class_names
            ):
                polygons, indices = shapely.get_parts(geometries, return_index=True)
                if objects.grid:
                    polygons = to_map_coordinates(polygons, objects.grid)
                if has_crs:
                    polygons = to_wgs84(polygons, objects.crs)
                texts = error_type, escape_unprintable(objects.name), escape_unprintable(method)
                rows += [
                    (polygon, *texts, scores[index], classes[index])
                    for polygon, index in zip(polygons, indices, strict=True)
                ]
    polygons, error_types, scene_names, method_names, scores, classes = (
        np.array(rows, object).reshape(-1, 6).T
    )
    fields = {
        "error": error_types,
        "scene": scene_names,
        "result": method_names,
        "mean_score": scores.astype(float),
        **({"class": classes} if any(classes) else {}),
    }
    content_hash = compute_short_hash(repr([(row[0].wkb, row[1:]) for row in rows]))
    provenance = Provenance(*[content_hash] * 4)
    with open_output(path, overwrite=overwrite) as temporary_path:
        write_polygons(
            temporary_path,
            polygons,
            fields,
            WGS84 if has_crs else None,
            str(provenance),
            _ERRORS_LAYER,
        )


def _select_errors(
    objects: SceneObjects, matches: Matches, class_names: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the type, geometries, scores and classes of each type of error."""
    labels = objects.labels[~matches.is_label_matched]
    yield _FALSE_NEGATIVE, labels.polygons, np.full(len(labels), np.nan), labels.class_names
    rows = ~matches.is_true_positive
    yield (
        _FALSE_POSITIVE,
        objects.detections.polygons[rows],
        matches.scores[rows],
        class_names[rows],
    )


def _align_classes(mosaics: Sequence[Mosaic], labels_path: Path) -> Sequence[Mosaic]:
    """Give all detections class names if those are comparable with the labels', and else none."""
    scenes = [scene for mosaic in mosaics for scene in mosaic]
    labeled = {name for scene in scenes for name in scene.labels.class_names} - {""}
    columns = [scene.detections.class_names for scene in scenes]
    predicted = {name for names in columns if names is not None for name in names} - {""}
    if labeled and predicted and not labeled & predicted:
        message = (
            f"{labels_path}: has the classes {sorted(labeled)}, "
            f"but the detections have {sorted(predicted)}"
        )
        if len(labeled) + len(predicted) > 2:
            raise InputError(f"{message}; choose the attribute with `class_field`")
        logger.warning(f"{message}; they are scored as one class")

    def align(detections: Detections) -> Detections:
        if not labeled & predicted:
            return replace(detections, class_names=None)
        if detections.class_names is None:
            return replace(detections, class_names=np.full(len(detections), "", object))
        return detections

    return [[scene._replace(detections=align(scene.detections)) for scene in m] for m in mosaics]


def _log_duplicate_labels(objects: SceneObjects) -> None:
    """Warn of duplicates: matching is one-to-one, so each causes a false negative."""
    boxes = shapely.bounds(objects.labels.polygons).reshape(-1, 4)
    (first_indices, second_indices), iou = compute_pairwise_iou(boxes, boxes)
    is_duplicate = (first_indices < second_indices) & (iou > _DUPLICATE_LABEL_IOU)
    if pair_count := int(np.count_nonzero(is_duplicate)):
        logger.warning(
            f"{escape_unprintable(objects.name)}: box IoU exceeds {_DUPLICATE_LABEL_IOU} in "
            f"{format_count(pair_count, 'pair')} of labels; duplicate labels lower the recall"
        )


def _list_maps(directory: Path) -> dict[str, Path]:
    return {
        to_scene_key(path): file
        for path, file in list_directory(directory).items()
        if is_image_file(path) and not path.name.endswith(VISUALIZATION_SUFFIXES)
    }


def _read_layer(path: Path, labels_path: Path, label_options: dict[str, Any]) -> Iterator[Mosaic]:
    """Read one vector file, which may have the detections of many scenes."""
    layers = list_layers(path)
    has_own_layer = len(layers) > 1 and label_options.get("layer") != OBJECTS_LAYER
    if path.resolve() == labels_path.resolve() and not has_own_layer:
        raise InputError(f"{path}: is both the predictions and the labels")
    scenes = read_layer_scenes({path.stem: path}, is_layer=True)
    labels = LabelFiles(labels_path, scenes, excluded_files={path.resolve()}, **label_options)
    if labels_path.is_dir() and any(f.suffix.lower() in PER_IMAGE_SUFFIXES for f in labels.files):
        raise InputError(
            f"{path}: omits the images that have no detection, whose labels in {labels_path} would "
            "not count; evaluate the output directory of `predict`"
        )
    return build_layer_mosaics(scenes, labels, is_layer=True)


def _read_directory(
    directory: Path, labels_path: Path, label_options: dict[str, Any]
) -> Iterator[Mosaic]:
    """Read maps, vector files or both. A file that is in both paths is read as only one."""
    maps, labels_root = _list_maps(directory), labels_path.resolve()
    paths = {file.resolve() for file in list_directory(directory).values() if is_vector_file(file)}
    label_files = {path for path in paths if path.is_relative_to(labels_root)}
    if labels_root == directory.resolve():
        label_files = {path for path in label_files if not read_provenance(path)}
    elif directory.resolve().is_relative_to(labels_root):
        label_files = set()
    vector_files = find_vector_files(directory, label_files)
    label_options = label_options | {"excluded_files": paths - label_files}
    if maps:
        labels = LabelFiles(labels_path, maps, **label_options)
        return build_mosaics(
            [_read_map(name, file, vector_files.get(name), labels) for name, file in maps.items()]
        )
    if not (scenes := read_layer_scenes(vector_files, is_layer=False)):
        raise InputError(f"{directory}: contains no maps and no vector files of detections")
    labels = LabelFiles(labels_path, scenes, **label_options)
    return build_layer_mosaics(scenes, labels, is_layer=False)


def _read_map(name: str, path: Path, vector_file: Path | None, labels: LabelFiles) -> SceneObjects:
    """Read in pixel coordinates. A map's extent selects its labels, and its axes orient boxes."""
    if vector_file and has_provenance(path) and not has_provenance(vector_file):
        log_skipped_files([vector_file], "as it is not the output of `predict`, unlike its map")
        vector_file = None
    with open_map(path) as (scene, blocks):
        if vector_file:
            detections = _read_pixel_detections(vector_file, scene)
        elif read_provenance(path) and (text := read_detections_text(path)):
            detections = Detections.from_text(text)  # In the raster, touching objects are merged.
        else:
            detections = polygonize_blocks(blocks)
        scene_labels = labels.read_unclipped(scene, name)
        visible = shapely.intersection(scene_labels.polygons, shapely.box(0, 0, *scene.shape[::-1]))
        is_kept = is_on_valid_pixels(visible, scene) & ~scene_labels.is_rejected
        crs = scene.georeference and scene.georeference.crs
        return SceneObjects(name, detections, scene_labels[is_kept], crs, scene)


def _read_pixel_detections(path: Path, scene: Scene) -> Detections:
    features, georeference = read_prediction_features(path), scene.earth_georeference
    if georeference and len(features.polygons):
        crs = validate_crs(path, features)
        polygons = shapely.transform(
            features.polygons, lambda xy: georeference.project_to_pixels(xy, crs, scene.shape)
        )
    else:
        polygons = from_native_coordinates(features.polygons, scene)
    return replace(to_detections(features), polygons=polygons)

"""From scenes, label files and an initial model to an adapted model."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import shapely

from pdfnet_jax.adaptation.annotations import (
    get_reference_gsd,
    merge_default_classes,
    read_annotations,
    validate_annotations,
)
from pdfnet_jax.errors import InputError
from pdfnet_jax.few_shot.fitting import (
    FitConfig,
    count_progress_steps,
    evaluate_detector,
    fit_detector,
)
from pdfnet_jax.few_shot.model import ClassDetector, FewShotModel
from pdfnet_jax.few_shot.tiles import TrainingData, compute_zoom, read_training_data
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.inference.dense import predict_saliency
from pdfnet_jax.inference.detector import AreaOfInterest, Detector, parse_aoi
from pdfnet_jax.inference.inputs import find_named_scenes
from pdfnet_jax.inference.loading import FEW_SHOT_PART, build_network_detector
from pdfnet_jax.inference.planning import ObjectSize, parse_object_size
from pdfnet_jax.io.aoi import to_pixel_polygons
from pdfnet_jax.io.band_inference import infer_band_config
from pdfnet_jax.io.files import validate_suffix
from pdfnet_jax.io.labels import LabelFiles
from pdfnet_jax.io.output import open_output, validate_outputs
from pdfnet_jax.io.readers import AOI, open_image, open_scene
from pdfnet_jax.models.backbones.pretrained import load_backbone_params
from pdfnet_jax.models.model_file import read_model_file, write_model_file
from pdfnet_jax.models.serialization import deserialize_network, serialize_network
from pdfnet_jax.models.weights import DEFAULT_MODEL, resolve_model_path
from pdfnet_jax.progress import create_progress_bar

logger = logging.getLogger(__name__)

_MAX_SHARED_ZOOM_RATIO = 1.3  # Classes within this ratio share one encoder pass at prediction.


def adapt(
    scenes: Any,
    labels: str | os.PathLike,
    *,
    out: str | os.PathLike | None = None,
    overwrite: bool = False,
    class_field: str | None = None,
    labels_layer: str | None = None,
    object_size: ObjectSize | None = None,
    complete: bool = False,
    aoi: AreaOfInterest | None = None,
    false_finds: str | os.PathLike | None = None,
    bands: Sequence[int] = (),
    steps: int | None = None,
    model: str | os.PathLike = DEFAULT_MODEL,
    backbone_weights: str | os.PathLike = "pretrained",
) -> Detector:
    """Train a detector of one or more object classes, from about ten labels of each.

    Args:
        scenes: A path or URL of an image or a directory, or a list of these. Or one image in any
            form that a `Detector` takes, or a dict of such images by scene name.
        labels: A label file, or a directory of them.
        out: The `.safetensors` file to write, if any.
        overwrite: Whether `out` may be replaced.
        class_field: The property that names each label's class. By default, the labels' own
            classes are kept apart if each has enough labels.
        labels_layer: The layer to read, in a GeoPackage that has several.
        object_size: The length of the objects that points mark, as in "12m" or 24.
        complete: Whether every instance is labeled, so that all else is background.
        aoi: With `complete`, the only area in which every instance is labeled.
        false_finds: A label file or directory of false positives, to use as hard negatives.
        bands: The 1-based numbers of the red, green and blue bands, which the model stores.
        steps: The training steps of each cross-validation fold. None and 0 select the default.
        model: The saliency model that draws the outlines: a name or a file.
        backbone_weights: As for `load`.

    Returns:
        The adapted model. `kind.detectors[i].validation` has the cross-validation of class i. If
        `model` or `out` is an adapted model that does better on a class, that detector is kept.

    Raises:
        InputError: If the labels cannot train a detector, or `out` may not be written.
    """
    model_path, output_path = resolve_model_path(model), Path(out) if out else None
    if output_path:
        validate_suffix(output_path, [".safetensors"])
        validate_outputs([output_path], inputs=[model_path], overwrite=overwrite)
    if (steps or 0) < 0:
        raise InputError(f"invalid `steps`: expected >= 0, got {steps}")
    if aoi is not None and not complete:
        raise InputError("`aoi` is the area in which the labels are complete; also set `complete`")
    images = _to_named_images(scenes)
    sizes = None if object_size is None else parse_object_size(object_size)
    label_files = LabelFiles(
        Path(labels), images, layer=labels_layer, class_field=class_field, object_size=sizes
    )
    negative_files = (
        LabelFiles(Path(false_finds), images, object_size=sizes) if false_finds else None
    )
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)  # Fail before the training.
    parent, weights = read_model_file(model_path), os.fspath(backbone_weights)
    network, params = deserialize_network(parent, str(model_path), weights)
    # The object size, and not a training window, determines the windows of an adapted model.
    band_config = replace(infer_band_config(list(images.values()), tuple(bands)), window=0)
    saliency_detector = build_network_detector(network, params)

    gsd, datasets = _read_classes(
        images,
        partial(open_scene, bands=tuple(bands), band_config=band_config),
        label_files,
        negative_files,
        _locate_complete_areas(images, parse_aoi(aoi), is_complete=complete),
        has_class_field=class_field is not None,
    )
    config = FitConfig(step_count=steps) if steps else FitConfig()
    previous = _read_previous_detectors([model_path, *([output_path] if output_path else [])])
    predict, detectors = partial(predict_saliency, saliency_detector.predictor), []
    total = sum(count_progress_steps(data, config) for data in datasets.values())
    with create_progress_bar(description="adapt", unit="step", total=total) as progress_bar:
        for name, data in datasets.items():
            detector = fit_detector(data, predict, config, progress_bar.update)
            detector = replace(detector, name=name, gsd=gsd)
            detectors.append(_select_detector(detector, previous.get(name), data))
    few_shot_model = FewShotModel(detectors)

    for warning in few_shot_model.format_warnings():
        logger.warning(warning)
    if output_path:
        parent_hash = hashlib.sha256(model_path.read_bytes()).hexdigest()
        model_file = serialize_network(
            network,
            params,
            band_config=band_config,
            dtype="float16",
            pretrained=load_backbone_params(network, weights) if parent.base else None,
            provenance=_build_provenance(few_shot_model, config, is_complete=complete)
            | {"parent": parent.provenance | {"sha256": parent_hash}},
        )
        parts = model_file.parts | {FEW_SHOT_PART: few_shot_model.to_tensors()}
        with open_output(output_path, overwrite=overwrite) as path:
            write_model_file(path, replace(model_file, parts=parts))
    return replace(saliency_detector, sensor=band_config, kind=few_shot_model)


def _to_named_images(scenes: Any) -> Mapping[str, Any]:
    if isinstance(scenes, Mapping):
        return scenes
    scenes = scenes if isinstance(scenes, list | tuple) else [scenes]
    if all(isinstance(scene, str | os.PathLike) for scene in scenes):
        return find_named_scenes(list(map(os.fspath, scenes)))
    if len(scenes) > 1:
        raise InputError("invalid `scenes`: expected paths, or a dict of images by scene name")
    return {"scene": scenes[0]}


def _locate_complete_areas(
    images: Mapping[str, Any], aoi: AOI | None, *, is_complete: bool
) -> list[shapely.Geometry]:
    areas = [shapely.Polygon()] * len(images)
    for index, image in enumerate(images.values() if is_complete else ()):
        with open_image(image) as raster:
            bounds = shapely.box(0, 0, *raster.shape[::-1])
            polygons = to_pixel_polygons(aoi, raster) if aoi else [bounds]
            areas[index] = shapely.union_all(shapely.make_valid(polygons)) & bounds
    if aoi and all(shapely.is_empty(areas)):
        raise InputError("invalid `aoi`: it intersects none of the scenes")
    return areas


def _read_classes(
    images: Mapping[str, Any],
    open_image_scene: Callable[[Any], AbstractContextManager[Scene]],
    label_files: LabelFiles,
    negative_files: LabelFiles | None,
    complete_areas: Sequence[shapely.Geometry],
    *,
    has_class_field: bool,
) -> tuple[float, dict[str, TrainingData]]:
    """Return the reference GSD, and the training data of each class by name."""
    openers = [partial(open_image_scene, image) for image in images.values()]
    annotations = [
        read_annotations(opener, name, label_files, negative_files, area)
        for opener, name, area in zip(openers, images, complete_areas, strict=True)
    ]
    annotations = annotations if has_class_field else merge_default_classes(annotations)
    names = validate_annotations(annotations, label_files, negative_files)
    gsd, datasets = get_reference_gsd(annotations), dict[str, TrainingData]()
    for name in names:
        class_labels = [scene.select_class(name, gsd) for scene in annotations]
        zoom = compute_zoom(class_labels)
        for other in datasets.values():
            if abs(math.log(other.zoom / zoom)) < math.log(_MAX_SHARED_ZOOM_RATIO):
                zoom = other.zoom
                break
        datasets[name] = read_training_data(class_labels, lambda index: openers[index](), zoom)
    return gsd, datasets


def _read_previous_detectors(paths: Sequence[Path]) -> dict[str, ClassDetector]:
    """Return the detectors of an earlier round by class name. Other files have none."""
    detectors: dict[str, ClassDetector] = {}
    for path in paths:
        with suppress(InputError):
            tensors = read_model_file(path).parts.get(FEW_SHOT_PART, {})
            detectors |= {
                x.name: x for x in FewShotModel.from_tensors(tensors, str(path)).detectors
            }
    return detectors


def _select_detector(
    detector: ClassDetector, previous: ClassDetector | None, data: TrainingData
) -> ClassDetector:
    """Return `previous` if it is better by its own cross-validation and on the present labels.

    Neither suffices alone: the present labels may be harder, or include its training labels.
    """
    if previous is None or previous.validation.recall <= detector.validation.recall:
        return detector
    previous_f1 = evaluate_detector(previous.to_gsd(detector.gsd), data).f1
    if previous_f1 <= detector.validation.f1:
        return detector
    logger.warning(
        f"kept the previous detector{f' of {detector.name}' if detector.name else ''}, since the "
        f"new one is worse: F1 {detector.validation.f1:.2f} against {previous_f1:.2f} on these "
        "labels; to get the new one anyway, write to a new `out` with the default `model`"
    )
    return previous


def _build_provenance(
    model: FewShotModel, config: FitConfig, *, is_complete: bool
) -> dict[str, Any]:
    results = [detector.validation for detector in model.detectors]
    return {
        "versions": {package: version(package) for package in ("pdfnet-jax", "jax")},
        "adapt": {
            "complete": is_complete,
            "steps": config.step_count,
            "held_out_labels": sum(result.label_count for result in results),
            "held_out_found": sum(result.true_positive_count for result in results),
        },
    }

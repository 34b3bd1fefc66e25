"""Parsers of label files: vector files, COCO, YOLO, Pascal VOC and DOTA."""

import enum
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
import yaml
from rasterio.crs import CRS

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.scene_names import remove_image_suffix
from pdfnet_jax.io.vectors import Features, LayerError, read_features

CLASS_FIELD, SCENE_FIELD, REJECTED_FIELD = "class", "scene", "rejected"
PER_IMAGE_SUFFIXES = (".xml", ".txt")

_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("", "0", "false", "f", "no", "n"), False
)
_YOLO_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml")
_YOLO_NAME_DEPTH = 3  # As from ROOT/labels/train to ROOT.
_MAX_YOLO_COORDINATE = 1.5  # The corner of an oriented box may be outside the image.
_DOTA_HEADERS = ("imagesource", "gsd", "acquisition")


class Units(enum.Enum):
    """What the coordinates of a label file are."""

    MAP = enum.auto()  # In the file's CRS, or in the coordinates of a scene that is not on Earth.
    PIXELS = enum.auto()
    FRACTIONS = enum.auto()  # Of the image's width and height.


class Annotation(NamedTuple):
    """One label as its file has it. An empty `class_name` or `scene_name` is unspecified."""

    geometry: shapely.Geometry
    class_name: str = ""
    scene_name: str = ""
    is_rejected: bool = False
    is_difficult: bool = False
    is_crowd: bool = False


@dataclass(frozen=True)
class LabelFile:
    """The content of a label file.

    Attributes:
        annotations: The labels.
        units: What their coordinates are.
        crs: The coordinate reference system of a vector file, if any.
        image_shapes: The (height, width) that the file states, by `Annotation.scene_name`.
    """

    annotations: list[Annotation]
    units: Units
    crs: CRS | None = None
    image_shapes: dict[str, tuple[int, int]] = field(default_factory=dict)


def read_label_file(path: Path, layer: str | None, class_field: str | None) -> LabelFile:
    """Read a label file of any format.

    Args:
        path: The file. Its suffix and its content select the format.
        layer: The layer of a GeoPackage that has several.
        class_field: The attribute of a vector file that has the class. By default `class`, if any.

    Raises:
        InputError: If the file is unreadable or malformed.
    """
    suffix = path.suffix.lower()
    format_name = {".xml": "Pascal VOC", ".txt": "YOLO or DOTA"}.get(suffix, "COCO")
    try:
        if suffix in PER_IMAGE_SUFFIXES:
            return _read_voc(path) if suffix == ".xml" else _read_text_labels(path)
        if suffix == ".json" and _is_coco(content := path.read_bytes()):
            return _parse_coco(json.loads(content))
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ElementTree.ParseError) as error:
        cause = f"missing {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: invalid {format_name} labels: {cause}") from error
    try:
        return _from_features(path, read_features(path, layer, allow_points=True), class_field)
    except LayerError as error:
        raise InputError(f"{error}; choose one with `labels_layer`") from error


def is_json_label_file(path: Path) -> bool:
    """Return whether a .json file is COCO or GeoJSON, and not one of the many other kinds."""
    content = path.read_bytes()
    return _is_coco(content) or b'"coordinates"' in content or b'"FeatureCollection"' in content


def get_text_column(features: Features, name: str) -> np.ndarray:
    """Return an attribute as text, with "" for a missing value or column. Case is ignored."""
    columns = {key.lower(): values for key, values in features.fields.items()}
    values = features.fields.get(name, columns.get(name.lower(), [None] * len(features.polygons)))
    return np.array([_to_text(value) for value in values], object)


def _to_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # An integer column with missing values.
        value = int(value)
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def _to_boolean(value: object, name: str) -> bool:
    if (text := _to_text(value).lower()) not in _BOOLEANS:
        raise ValueError(f"invalid {name!r}: expected true or false, got {value!r}")
    return _BOOLEANS[text]


def _from_features(path: Path, features: Features, class_field: str | None) -> LabelFile:
    field_names = [name.lower() for name in features.fields]
    if class_field and len(features.polygons) and class_field.lower() not in field_names:
        raise InputError(
            f"{path}: invalid `class_field`: expected one of {list(features.fields)}, "
            f"got {class_field!r}"
        )
    class_names, scene_names, rejections = (
        get_text_column(features, name)
        for name in (class_field or CLASS_FIELD, SCENE_FIELD, REJECTED_FIELD)
    )
    try:
        is_rejected = [_to_boolean(text, REJECTED_FIELD) for text in rejections]
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    scene_names = np.array([remove_image_suffix(name) for name in scene_names], object)
    annotations = map(
        Annotation, features.polygons, class_names, scene_names, is_rejected, strict=True
    )
    return LabelFile(list(annotations), Units.MAP, features.crs)


def _is_coco(content: bytes) -> bool:
    return all(re.search(key + rb"\s*:\s*\[", content) for key in (b'"images"', b'"annotations"'))


def _parse_coco(document: dict[str, Any]) -> LabelFile:
    images = {image["id"]: image for image in document["images"]}
    names = {key: remove_image_suffix(image["file_name"]) for key, image in images.items()}
    classes = {category["id"]: category["name"] for category in document.get("categories", [])}
    annotations = []
    for item in document["annotations"]:
        if item["image_id"] not in names:
            raise ValueError(f"no image has the image_id {item['image_id']!r}")
        rings = item.get("segmentation")  # A dict is run-length encoded, and its box is used.
        if isinstance(rings, list) and (rings := [ring for ring in rings if len(ring) >= 6]):
            parts = list(map(_to_polygon, rings))
            geometry = parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)
        else:
            left, top, width, height = _to_numbers(item["bbox"])
            geometry = shapely.box(left, top, left + width, top + height)
        class_name = _to_text(classes.get(item.get("category_id"), item.get("category_id")))
        is_crowd = _to_boolean(item.get("iscrowd"), "iscrowd")
        annotations.append(
            Annotation(geometry, class_name, names[item["image_id"]], is_crowd=is_crowd)
        )
    shapes = {
        names[key]: (int(image.get("height") or 0), int(image.get("width") or 0))
        for key, image in images.items()
    }
    return LabelFile(annotations, Units.PIXELS, image_shapes=shapes)


def _read_voc(path: Path) -> LabelFile:
    root = ElementTree.parse(path).getroot()
    if root.tag != "annotation":
        raise ValueError(f"expected the root element <annotation>, got <{root.tag}>")
    annotations = []
    for item in root.iterfind("object"):
        bounds = [item.findtext(f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        if None in bounds:
            raise ValueError("expected a <bndbox> with xmin, ymin, xmax and ymax in each <object>")
        is_difficult = _to_boolean(item.findtext("difficult"), "difficult")
        box, class_name = shapely.box(*_to_numbers(bounds)), _to_text(item.findtext("name"))
        annotations.append(Annotation(box, class_name, is_difficult=is_difficult))
    height, width = (int(float(root.findtext(f"size/{tag}") or 0)) for tag in ("height", "width"))
    return LabelFile(annotations, Units.PIXELS, image_shapes={"": (height, width)})


def _read_text_labels(path: Path) -> LabelFile:
    """Read YOLO or DOTA. Only in DOTA is the ninth value a class name."""
    rows = {
        number: line.replace(",", " ").split()
        for number, line in enumerate(_read_lines(path), start=1)
        if line and not line.lower().startswith(("#", *_DOTA_HEADERS))
    }
    is_dota = any(len(row) > 8 and not re.fullmatch(r"[-+\d.eE]+", row[8]) for row in rows.values())
    class_names = {} if is_dota else _find_yolo_names(path.absolute().parent)
    annotations = []
    for number, row in rows.items():
        try:
            annotations.append(
                _parse_dota_row(row) if is_dota else _parse_yolo_row(row, class_names)
            )
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from error
    return LabelFile(annotations, Units.PIXELS if is_dota else Units.FRACTIONS)


def _parse_dota_row(row: list[str]) -> Annotation:
    if len(row) < 9:
        raise ValueError(f"expected 8 coordinates and a class, got {len(row)} values")
    words, difficulty = (row[8:-1], row[-1]) if row[9:] and row[-1].isdigit() else (row[8:], "0")
    class_name = _to_text(" ".join(words))
    return Annotation(_to_polygon(row[:8]), class_name, is_difficult=int(difficulty) > 0)


def _parse_yolo_row(row: list[str], names: dict[int, str]) -> Annotation:
    """Parse a class index and a box or a polygon. A score may follow."""
    class_index, *values = _to_numbers(row)
    values = values[: len(values) // 2 * 2]
    if len(values) < 4 or not class_index.is_integer() or class_index < 0:
        raise ValueError(f"expected a class index and 4 or more numbers, got {' '.join(row)!r}")
    if (max_value := max(map(abs, values))) > _MAX_YOLO_COORDINATE:
        raise ValueError(f"expected fractions of the image size, in [0, 1], got {max_value:g}")
    index = int(class_index)
    if names and index not in names:
        raise ValueError(f"class index {index} is not among the {len(names)} named classes")
    if len(values) > 4:
        return Annotation(_to_polygon(values), names.get(index, str(index)))
    x, y, width, height = values
    box = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return Annotation(box, names.get(index, str(index)))


def _find_yolo_names(directory: Path) -> dict[int, str]:
    """Return the class names by index, from the nearest file that lists them."""
    for parent in (directory, *directory.parents)[:_YOLO_NAME_DEPTH]:
        for path in filter(Path.is_file, map(parent.joinpath, _YOLO_NAME_FILES)):
            return _read_yolo_names(path, path.stat().st_mtime_ns)
    return {}


@functools.lru_cache(maxsize=8)
def _read_yolo_names(path: Path, _mtime_ns: int) -> dict[int, str]:
    names: Any = list(filter(None, _read_lines(path)))
    if path.suffix in (".yaml", ".yml"):
        try:  # This loader leaves a name such as "no" as text.
            names = yaml.load(path.read_bytes(), yaml.BaseLoader).get("names", [])
        except (yaml.YAMLError, AttributeError) as error:
            raise ValueError(f"{path} has no valid list of class names") from error
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(index): _to_text(name) for index, name in items}


def _read_lines(path: Path) -> Iterator[str]:
    return map(str.strip, path.read_text("utf-8-sig").splitlines())


def _to_numbers(values: Sequence[Any]) -> list[float]:
    numbers = list(map(float, values))
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"expected finite numbers, got {numbers}")
    return numbers


def _to_polygon(coordinates: Sequence[Any]) -> shapely.Polygon:
    return shapely.Polygon(np.reshape(_to_numbers(coordinates), (-1, 2)))

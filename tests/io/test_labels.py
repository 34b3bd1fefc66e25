"""Label files of every format, read onto scenes."""

import json
from dataclasses import replace

import geopandas
import numpy as np
import pytest
import shapely

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.georeference import WGS84, Georeference
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.io.labels import LabelFiles
from pdfnet_jax.io.scene_names import match_scene_names
from tests.helpers import GRID

PLAIN = Scene("a", (100, 200), lambda _: (np.zeros((1, 1, 3), np.uint8), np.ones((1, 1), bool)))
ON_EARTH = replace(PLAIN, georeference=Georeference(WGS84.from_epsg(32633), GRID))
BOXES = [[20, 10, 60, 30], [100, 50, 150, 90]]
CLASSES = ["ship", "oil tank"]

COCO = {
    "images": [
        {"id": 7, "file_name": "C:\\data\\images\\a.jpg", "width": 200, "height": 100},
        {"id": 8, "file_name": "b.jpg"},
    ],
    "categories": [{"id": 1, "name": "ship"}, {"id": 5, "name": "oil tank"}],
    "annotations": [
        {"image_id": 7, "category_id": 1, "bbox": [20, 10, 40, 20], "segmentation": []},
        {"image_id": 7, "category_id": 5, "segmentation": [[100, 50, 150, 50, 150, 90]]},
        {"image_id": 7, "category_id": 1, "bbox": [0, 60, 30, 30], "iscrowd": 1},
        {"image_id": 8, "category_id": 1, "bbox": [1, 1, 9, 9]},
    ],
}
VOC_OBJECT = (
    "<object><name>{}</name>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)
VOC_OBJECTS = "".join(VOC_OBJECT.format(n, *box) for n, box in zip(CLASSES, BOXES, strict=True))
FORMATS = {
    "coco": {"annotations/train.json": json.dumps(COCO), "notes.json": "{}"},
    "voc": {
        "Annotations/a.xml": f"<annotation>{VOC_OBJECTS}</annotation>",
        "a.jpg.aux.xml": "<a/>",
    },
    "yolo": {"a.txt": "0 .2 .2 .2 .2\n1 .625 .7 .25 .4 .9\n", "classes.txt": "ship\noil tank\n"},
    "yolo_polygons": {
        "labels/a.txt": "0 .1 .1 .3 .1 .3 .3 .1 .3\n\n1 .5 .5 .75 .5 .75 .9",
        "data.yaml": "names:\n  0: ship\n  1: oil tank\n",
        "README.txt": "Not labels.",
    },
    "dota": {
        "labelTxt/a.txt": "imagesource:GoogleEarth\ngsd:0.5\n20 10 60 10 60 30 20 30 ship 0\n"
        "100 70 125 50 150 70 125 90 oil tank 1\n"
    },
}


def write_files(directory, files, encoding="utf-8", newline="\n"):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text, encoding, newline=newline)
    return directory


def write_features(path, geometries, scene=PLAIN, /, layer=None, **fields):
    """Write pixel geometries as a GIS displays them on `scene`."""
    series = geopandas.GeoSeries(geometries)
    if scene.georeference:
        series = series.transform(scene.georeference.to_map).set_crs(32633).to_crs(4326)
    else:
        series = series.scale(1, -1, origin=(0, 0)).set_crs(4326)
    geopandas.GeoDataFrame(fields, geometry=series).to_file(path, layer=layer)
    return path


def to_polygons(boxes):
    return shapely.box(*np.transpose(boxes))


def read_bounds(files, scene, name):
    return shapely.bounds(files.read_for_scene(scene, name)).round(2).tolist()


@pytest.mark.parametrize("scene", [PLAIN, ON_EARTH], ids=["plain", "on_earth"])
@pytest.mark.parametrize("saved_as", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("format_name", FORMATS)
def test_format_gives_boxes_and_classes(tmp_path, format_name, saved_as, scene):
    files = LabelFiles(write_files(tmp_path, FORMATS[format_name], *saved_as), ["a", "c"])
    assert read_bounds(files, scene, "a") == BOXES
    assert files.read_labels(scene, "a").class_names.tolist() == CLASSES
    assert files.class_names == sorted(CLASSES)
    assert read_bounds(files, scene, "c") == []


@pytest.mark.parametrize("format_name", FORMATS)
def test_format_is_read_from_single_file(tmp_path, format_name):
    path = write_files(tmp_path, FORMATS[format_name]) / next(iter(FORMATS[format_name]))
    assert read_bounds(LabelFiles(path, ["a"]), PLAIN, "a") == BOXES


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "0 .2 .2 .2 .2\n0 40 20 40 20", "line 2.*fractions"),
        ("a.txt", "0 .2 .2", "line 1"),
        ("a.txt", "0 .2 nan .2 .2", "finite"),
        ("a.xml", "<annotation><object/></annotation>", "bndbox"),
        ("a.xml", "<annotation>", "Pascal VOC"),
        ("a.json", json.dumps(COCO | {"images": []}), "image_id"),
        ("a.json", json.dumps(COCO).replace("200", "400"), "400 x 100"),
    ],
)
def test_invalid_file_names_cause(tmp_path, name, text, expected):
    with pytest.raises(InputError, match=f"{name}.*{expected}"):
        LabelFiles(write_files(tmp_path, {name: text}), ["a"]).read_labels(PLAIN, "a")


@pytest.mark.parametrize("scene", [PLAIN, ON_EARTH], ids=["plain", "on_earth"])
def test_scene_attribute_selects_labels(tmp_path, scene):
    fields = {"scene": ["x/a", "b", "b"], "rejected": [False, False, True]}
    path = write_features(tmp_path / "a.geojson", to_polygons([*BOXES, BOXES[0]]), scene, **fields)
    files = LabelFiles(path, ["a", "b", "c"])
    assert [read_bounds(files, scene, name) for name in "abc"] == [BOXES[:1], BOXES[1:], []]
    assert files.read_labels(scene, "b").is_rejected.tolist() == [False, True]
    assert files.count_labels() == 2


def test_unknown_scene_attribute_falls_back_to_location(tmp_path):
    path = write_features(tmp_path / "l.geojson", to_polygons(BOXES), ON_EARTH, scene=["a", "b"])
    files = LabelFiles(path, ["a", "mosaic"])
    assert [read_bounds(files, ON_EARTH, name) for name in ("a", "mosaic")] == [
        BOXES[:1],
        BOXES[1:],
    ]


def test_plain_images_reject_file_without_scene_names(tmp_path):
    files = LabelFiles(write_features(tmp_path / "l.geojson", to_polygons(BOXES)), ["a", "b"])
    with pytest.raises(InputError, match="one label file per image"):
        files.read_labels(PLAIN, "a")


@pytest.mark.parametrize(("scene", "sizes"), [(PLAIN, (5.0, 20.0)), (ON_EARTH, (20.0, 20.0, True))])
def test_point_becomes_square_of_object_size(tmp_path, scene, sizes):
    path = write_features(tmp_path / "l.gpkg", [shapely.MultiPoint([(50, 40), (80, 20)])], scene)
    files = LabelFiles(path, ["a"], object_size=SizeRange(*sizes))
    assert read_bounds(files, scene, "a") == [[45, 35, 55, 45], [75, 15, 85, 25]]
    with pytest.raises(InputError, match="`object_size`"):
        LabelFiles(path, ["a"])


def test_layer_selects_geopackage_layer(tmp_path):
    for layer, box in zip(("ships", "tanks"), BOXES, strict=True):
        path = write_features(tmp_path / "l.gpkg", to_polygons([box]), layer=layer)
    assert read_bounds(LabelFiles(path, ["a"], layer="tanks"), PLAIN, "a") == BOXES[1:]
    with pytest.raises(InputError, match=r"ships.*`labels_layer`"):
        LabelFiles(path, ["a"])


def test_class_field_selects_attribute(tmp_path):
    path = write_features(tmp_path / "l.shp", to_polygons(BOXES), CODE=[3.0, 12.0])
    assert LabelFiles(path, ["a"], class_field="code").class_names == ["12", "3"]
    with pytest.raises(InputError, match=r"`class_field`.*CODE"):
        LabelFiles(path, ["a"], class_field="type")


def test_missing_class_is_rejected_among_several(tmp_path):
    polygons = to_polygons([*BOXES, BOXES[0]])
    path = write_features(tmp_path / "l.gpkg", polygons, **{"class": [*CLASSES, None]})
    with pytest.raises(InputError, match="no class"):
        LabelFiles(path, ["a"])


def test_pixel_labels_are_shifted_to_aoi(tmp_path):
    scene = replace(PLAIN, aoi_window=(slice(5, 105), slice(10, 210)))
    vector_path = write_features(tmp_path / "l.gpkg", to_polygons(BOXES))
    for path in (vector_path, write_files(tmp_path, FORMATS["dota"]) / "labelTxt"):
        assert read_bounds(LabelFiles(path, ["a"]), scene, "a")[0] == [10, 5, 50, 25]


@pytest.mark.parametrize(
    ("scene_names", "label_names", "expected"),
    [
        (["2023/a", "2024/a"], ["2023/a"], {"2023/a": "2023/a"}),
        (["2024/a"], ["2023/a"], {}),
        (["a", "x/a"], ["a"], {"a": "a"}),
        (["x/a", "b"], ["a", "y/b"], {"x/a": "a", "b": "y/b"}),
        (["images/val/a"], ["labels/train/a", "labels/val/a"], {"images/val/a": "labels/val/a"}),
        (["cafe\u0301"], ["caf\xe9"], {"cafe\u0301": "caf\xe9"}),
    ],
)
def test_match_scene_names_respects_directories(scene_names, label_names, expected):
    assert match_scene_names(scene_names, label_names, "labels") == expected


@pytest.mark.parametrize("order", [1, -1])
def test_match_scene_names_rejects_ambiguity(order):
    with pytest.raises(InputError, match=r"2023/a.*2024/a"):
        match_scene_names(*[["a"], ["2023/a", "2024/a"]][::order], "labels")

import json

import numpy as np
import pytest
import shapely

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.table import build_object_table
from pdfnet_jax.io.readers import open_scene
from tests.detection.helpers import BARS, draw_shapes


def test_polygons_are_simplified_within_one_pixel(brightness_detector):
    objects = brightness_detector.objects(draw_shapes(*BARS), window=64)
    assert (shapely.get_num_coordinates(objects.in_pixels) < shapely.length(BARS) / 5).all()
    assert shapely.hausdorff_distance(objects.in_pixels, BARS).max() < 1.5


def test_geo_interface_is_json(brightness_detector):
    objects = brightness_detector.objects(draw_shapes(*BARS), window=64)
    assert json.loads(json.dumps(objects.__geo_interface__))["type"] == "FeatureCollection"


def test_touching_detections_keep_their_polygons_and_scores():
    boxes = np.array([shapely.box(10, 10, 50, 30), shapely.box(50, 10, 80, 30)])
    with open_scene(draw_shapes(*boxes)) as scene:
        objects = build_object_table(Detections(boxes, np.array([0.9123, 0.9124])), scene, "a")
    assert objects["pixels"].tolist() == [800, 600]
    assert objects["mean_score"].tolist() == [0.9123, 0.9124]


def test_aoi_keeps_plain_image_coordinates(brightness_detector):
    objects = brightness_detector.objects(draw_shapes(*BARS), window=64, aoi=(150, 20, 260, 110))
    assert (*objects["centre_x"], *objects["centre_y"]) == pytest.approx((200, -60), abs=0.5)

import numpy as np
import pytest
import shapely
from shapely.affinity import rotate

from pdfnet_jax.few_shot.shapes import estimate_shapes
from pdfnet_jax.geo.polygons import rasterize_mask


@pytest.mark.parametrize("shape", [shapely.box(15, 32, 65, 48), shapely.Point(40, 40).buffer(20)])
def test_estimate_shapes_recovers_object_from_bounding_box(shape):
    objects, window = [rotate(shape, angle) for angle in (30, 135)], (slice(0, 80), slice(0, 80))
    masks = (rasterize_mask(np.array([polygon]), window) for polygon in objects)
    images = [np.dstack([mask * np.uint8(150) + 40] * 3) for mask in masks]
    shapes = estimate_shapes(images, [polygon.envelope for polygon in objects])
    for actual, expected in zip(shapes, objects, strict=True):
        assert (actual & expected).area > 0.8 * (actual | expected).area

from functools import partial

import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.polygonize import polygonize_blocks, rasterize_detections
from pdfnet_jax.geo.windows import MapBlock, assemble_blocks, get_full_window, iterate_tiles
from pdfnet_jax.inference.sliding_window import blend_windows
from pdfnet_jax.io.readers import open_scene


@given(st.tuples(st.integers(1, 70), st.integers(1, 70)), st.integers(8, 40), st.floats(0.2, 0.9))
def test_polygonize_blocks_matches_connected_components(shape, window_size, threshold):
    values = np.random.default_rng(1).integers(0, 256, shape)
    saliency = (values / 255).astype(np.float32)
    blocks = blend_windows(partial(map, saliency.__getitem__), shape, window_size)
    detections = polygonize_blocks(blocks, threshold)
    labels, count = ndimage.label(values > 255 * threshold)
    expected = [
        (np.sum(labels == n), values[labels == n].mean() / 255) for n in range(1, count + 1)
    ]
    actual = zip(shapely.area(detections.polygons), detections.scores, strict=True)
    np.testing.assert_allclose(sorted(actual), sorted(expected))
    assert shapely.is_valid(detections.polygons).all()


def test_min_length_keeps_long_components_across_blocks():
    saliency = np.zeros((64, 96), np.float32)
    saliency[10:12, 20:70] = saliency[np.arange(34, 60), np.arange(3, 29)] = 1
    saliency[np.arange(34, 60), np.arange(4, 30)] = saliency[40:44, 70:74] = 1
    blocks = [MapBlock(window, saliency[window]) for window in iterate_tiles(saliency.shape, 32)]
    unfiltered, filtered = (polygonize_blocks(blocks, min_length=n).polygons for n in (0.0, 35.0))
    assert len(unfiltered) == 3
    assert list(filtered) == [polygon for polygon in unfiltered if polygon.area > 16]


def test_rasterize_detections_draws_smaller_polygon_on_top():
    boat, lake = shapely.box(10, 20, 14, 22), shapely.box(2, 4, 30, 36)
    detections = Detections(np.array([boat, lake]), np.array([0.75, 0.5]))
    with open_scene(np.full((40, 40, 3), 90, np.uint8)) as scene:
        blocks = rasterize_detections(detections, scene, get_full_window(scene.shape))
        saliency = assemble_blocks(blocks, scene.shape)
    expected = np.zeros((40, 40))
    expected[4:36, 2:30], expected[20:22, 10:14] = 0.5, 0.75
    np.testing.assert_array_equal(saliency, expected)

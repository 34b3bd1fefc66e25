import base64
import io

import numpy as np
import pytest
from PIL import Image

from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.reporting.detection_report_scenes import compute_scales, encode_tiles


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([4000] * 6, [1] * 6), ([20_000, 6000], [0.4, 1]), ([10_000] * 4, [0.5] * 4)],
)
def test_scales_shrink_only_largest_scenes_to_budget(sizes, expected):
    assert compute_scales([size**2 for size in sizes]) == pytest.approx(expected)


def test_tiles_keep_small_object_at_full_resolution():
    pixels = np.full((100, 3000, 3), 20, np.uint8)
    pixels[40:55, 2040:2055] = 250  # It crosses a tile border.
    with open_scene(pixels) as scene:
        tiles = encode_tiles(scene, 1.0, 1e8)
    mosaic = np.zeros_like(pixels)
    for tile in tiles:
        left, top, right, bottom = tile["bounds"]
        content = base64.b64decode(tile["url"].partition(",")[2])
        mosaic[top:bottom, left:right] = Image.open(io.BytesIO(content))
    np.testing.assert_array_equal(mosaic > 128, pixels > 128)

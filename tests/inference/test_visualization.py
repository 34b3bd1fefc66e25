import numpy as np
import pytest
from rasterio import Affine

from pdfnet_jax.inference.visualization import draw_scene_overlay
from pdfnet_jax.io.readers import open_scene
from tests.helpers import write_raster


@pytest.mark.parametrize(
    ("profile", "max_size", "expected_width"),
    [
        ({}, 4096, 100),  # 200 m at 2 m per pixel.
        ({}, 300, 50),
        # A column at 60 degrees north is 0.558 m wide, half of its height. The bar is 50 m.
        ({"crs": "EPSG:4326", "transform": Affine(1e-5, 0, 10, 0, -1e-5, 60)}, 4096, 90),
    ],
)
def test_overlay_scale_bar_has_round_ground_length(tmp_path, profile, max_size, expected_width):
    path = write_raster(tmp_path / "a.tif", np.full((200, 600, 3), 20, np.uint8), **profile)
    with open_scene(path) as scene:
        overlay = np.asarray(draw_scene_overlay(scene, [], [], max_size))
    assert (overlay == 255).all(axis=-1).sum(axis=1).max() == expected_width

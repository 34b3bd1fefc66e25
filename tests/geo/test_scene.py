import numpy as np
import pytest
from rasterio import Affine

from pdfnet_jax import InputError
from tests.geo.helpers import (
    BOX_MASK,
    GEOREFERENCES,
    SMALL_IMAGE,
    SMALL_MASK,
    read_ground_truth,
    read_pixels,
    write_box_raster,
)
from tests.helpers import write_raster


def test_scene_applies_palette(tmp_path):
    palette = {0: (1, 2, 3, 255), 1: (200, 100, 50, 255)}
    indices = SMALL_MASK.astype(np.uint8)
    path = write_raster(
        tmp_path / "a.tif", indices, edit=lambda dataset: dataset.write_colormap(1, palette)
    )
    np.testing.assert_array_equal(
        read_pixels(path), np.array([palette[0], palette[1]])[indices, :3]
    )


@pytest.mark.parametrize(
    "mask_profile", [{"transform": Affine(2, 0, 500_001, 0, -2, 6e6)}, {"crs": "EPSG:32634"}]
)
def test_validate_same_grid_rejects_misaligned_mask(tmp_path, mask_profile):
    image_path = write_raster(tmp_path / "a.tif", SMALL_IMAGE)
    mask_path = write_raster(tmp_path / "mask.tif", SMALL_MASK.astype(np.uint8), **mask_profile)
    with pytest.raises(InputError, match=r"mask\.tif: .*grid.*a\.tif"):
        read_ground_truth(image_path, mask_path)


def test_validate_same_grid_accepts_longitude_offset_of_360(tmp_path):
    image_path = write_box_raster(tmp_path / "a.tif", "longitude_200")
    crs, transform = GEOREFERENCES["longitude_200"]
    transform = Affine.translation(-360, 0) @ transform
    mask_path = write_raster(tmp_path / "m.tif", np.uint8(BOX_MASK), crs=crs, transform=transform)
    np.testing.assert_array_equal(read_ground_truth(image_path, mask_path), BOX_MASK)

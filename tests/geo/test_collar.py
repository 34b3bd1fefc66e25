import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from tests.geo.helpers import LARGE_IMAGE, read_valid_mask
from tests.helpers import save_image, write_raster

JPEG_PROFILE = {"compress": "jpeg", "photometric": "ycbcr", "tiled": True}
COLLAR_WRITERS = {
    "untagged": lambda path, pixels, _: write_raster(path, pixels),
    "compressed": lambda path, pixels, _: write_raster(path, pixels, **JPEG_PROFILE),
    "tagged_and_compressed": lambda path, pixels, fill_value: write_raster(
        path, pixels, nodata=fill_value, **JPEG_PROFILE
    ),
    "uint16": lambda path, pixels, _: write_raster(path, pixels * np.uint16(257)),
    "plain_jpeg": lambda path, pixels, _: save_image(path.with_suffix(".jpg"), pixels),
}

ROWS, COLUMNS = np.indices(LARGE_IMAGE.shape[:2])
BORDER_OBJECTS = {
    "corner_rectangle": (ROWS < 70) & (COLUMNS < 90),
    "quarter_disk": np.hypot(ROWS, COLUMNS) < 100,
    "sinusoidal_edge": COLUMNS + 15 * np.sin(ROWS / 9) < 60,
    "edge_rectangle": (abs(ROWS - 100) < 40) & (COLUMNS < 60),
}


def create_rotated_scene(fill_value, angle=17, scale=2):
    """Return the pixels of a rotated image with a collar, and its footprint mask."""
    image = Image.fromarray(LARGE_IMAGE).resize((240 * scale, 200 * scale))
    footprint = Image.new("1", image.size, 1).rotate(angle, expand=True)
    rotated = image.rotate(angle, expand=True, fillcolor=(fill_value,) * 3)
    return np.asarray(rotated), np.asarray(footprint)


def assert_collar_masked(pixels, footprint):
    valid = read_valid_mask(pixels)
    assert not valid[~footprint].any()
    assert valid[footprint].mean() > 0.97


@pytest.mark.parametrize("fill_value", [0, 255])
@pytest.mark.parametrize("encoding", COLLAR_WRITERS)
def test_collar_mask_matches_footprint_within_8_pixels(tmp_path, encoding, fill_value):
    pixels, footprint = create_rotated_scene(fill_value)
    valid = read_valid_mask(COLLAR_WRITERS[encoding](tmp_path / "a.tif", pixels, fill_value))
    distance_to_collar = ndimage.distance_transform_edt(np.pad(footprint, 1))[1:-1, 1:-1]
    assert not valid[~footprint].any()
    assert valid[distance_to_collar > 8].all()


@pytest.mark.parametrize("fill_value", [0, 255])
def test_collar_is_detected_in_crop(fill_value):
    pixels, footprint = create_rotated_scene(fill_value)
    assert_collar_masked(pixels[:250, :250], footprint[:250, :250])


@pytest.mark.parametrize("fill_value", [0, 255])
def test_collar_is_detected_in_subsampled_scene(fill_value):
    assert_collar_masked(*create_rotated_scene(fill_value, angle=40, scale=8))


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("shape_name", BORDER_OBJECTS)
def test_collar_excludes_constant_object_at_border(shape_name, value):
    pixels = np.where(BORDER_OBJECTS[shape_name][..., None], np.uint8(value), LARGE_IMAGE)
    assert read_valid_mask(pixels).all()


def test_collar_excludes_textured_area_with_straight_edge():
    noise = np.random.default_rng(0).integers(0, 6, LARGE_IMAGE.shape, np.uint8)
    assert read_valid_mask(np.where((ROWS + COLUMNS < 150)[..., None], noise, LARGE_IMAGE)).all()


def test_collar_excludes_bright_area_with_one_short_edge():
    pixels = np.where((ROWS + COLUMNS < 50)[..., None], np.uint8(255), LARGE_IMAGE)
    assert read_valid_mask(pixels).all()

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.geo.helpers import LARGE_IMAGE, read_pixels
from tests.helpers import save_image


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_apply_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif, gray = Image.Exif(), LARGE_IMAGE[..., 0]
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(save_image(tmp_path / "a.png", gray, exif=exif)) as uint8_image:
        expected = ImageOps.exif_transpose(uint8_image)
    uint16_path = save_image(tmp_path / f"b.{suffix}", gray * np.uint16(257), exif=exif)
    np.testing.assert_array_equal(read_pixels(uint16_path)[..., 0], expected)

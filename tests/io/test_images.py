import numpy as np
import pytest
from PIL import ExifTags, Image

from pdfnet_jax import InputError
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.io import images
from pdfnet_jax.io.saliency_maps import read_map
from tests.geo.helpers import read_pixels
from tests.helpers import save_image

IMAGE = draw_scene(2, (96, 128))[0]


@pytest.fixture(params=[np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def grayscale_path(tmp_path, request):
    return save_image(tmp_path / "gray.tif", IMAGE[..., 0] * request.param)


@pytest.mark.parametrize(
    ("filename", "mode"),
    [("a.PNG", "RGB"), ("a.png", "RGBA"), ("a.bmp", "RGB"), ("a.tif", "CMYK"), ("a.webp", "RGB")],
)
def test_load_image_decodes_common_formats(tmp_path, filename, mode):
    path = save_image(tmp_path / filename, Image.fromarray(IMAGE).convert(mode), lossless=True)
    np.testing.assert_array_equal(read_pixels(path), IMAGE)


def test_grayscale_image_decodes_at_any_bit_depth(grayscale_path):
    np.testing.assert_array_equal(read_pixels(grayscale_path), IMAGE[..., [0, 0, 0]])


def test_grayscale_map_decodes_at_any_bit_depth(grayscale_path):
    np.testing.assert_array_equal(read_map(grayscale_path).values, IMAGE[..., 0])


@pytest.mark.parametrize("filename", ["a.png", "a.tif"])
def test_load_image_applies_exif_orientation(tmp_path, filename):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = save_image(tmp_path / filename, np.rot90(IMAGE), exif=exif)
    np.testing.assert_array_equal(read_pixels(path), IMAGE)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
@pytest.mark.parametrize("length_fraction", [0, 0.02, 0.6])
def test_load_image_rejects_truncated_file(tmp_path, suffix, length_fraction):
    path = save_image(tmp_path / f"truncated.{suffix}", IMAGE)
    content = path.read_bytes()
    path.write_bytes(content[: int(length_fraction * len(content))])
    with pytest.raises(InputError, match=path.name):
        read_pixels(path)


def test_load_image_rejects_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match=r"large\.png.*1,000"):
        read_pixels(save_image(tmp_path / "large.png", IMAGE))

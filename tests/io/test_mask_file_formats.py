"""Decoding of ground-truth masks in the file formats and pixel encodings that users have."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from pdfnet_jax import InputError
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.io.masks import read_mask
from tests.geo.helpers import NODATA_MASK, SMALL_MASK
from tests.helpers import save_image, write_raster

MASK = draw_scene(2, (96, 128))[1]
LABELS = MASK.astype(np.uint8)


def create_paletted_image(indices, *colors):
    image = Image.fromarray(indices).convert("P")
    image.putpalette(np.ravel(colors).tolist())
    return image


def colorize_mask(background_color, foreground_color):
    return np.array([background_color, foreground_color], np.uint8)[LABELS]


ENCODED_MASKS = {
    "255.png": LABELS * 255,
    "ones.png": LABELS,
    "100.png": LABELS * 100,
    "bilevel.png": Image.fromarray(MASK),
    "bilevel.tif": Image.fromarray(MASK),
    "voc.png": create_paletted_image(LABELS, (0, 0, 0), (128, 0, 0)),
    "white_first.png": create_paletted_image(1 - LABELS, (255, 255, 255), (0, 0, 0)),
    "red_first.png": create_paletted_image(1 - LABELS, (255, 0, 0), (0, 0, 0)),
    "viridis.png": create_paletted_image(LABELS, (68, 1, 84), (253, 231, 37)),
    "unset_palette.png": create_paletted_image(LABELS, (0, 0, 0), (0, 0, 0)),
    "white.png": colorize_mask((0, 0, 0), (255, 255, 255)),
    "blue.png": colorize_mask((0, 0, 0), (0, 0, 255)),
    "rgb_ones.png": colorize_mask((0, 0, 0), (1, 1, 1)),
    "opaque.png": colorize_mask((0, 0, 0, 255), (255, 255, 255, 255)),
    "white_alpha.png": colorize_mask((255, 255, 255, 0), (255, 255, 255, 255)),
    "black_alpha.png": colorize_mask((0, 0, 0, 0), (0, 0, 0, 255)),
    "translucent.png": colorize_mask((0, 0, 0, 0), (255, 0, 0, 100)),
    "uint16.png": LABELS * np.uint16(65535),
    "uint16_ones.png": LABELS * np.uint16(1),
    "uint16_255.tif": LABELS * np.uint16(255),
    "float.tif": LABELS * np.float32(1),
    "lossy.jpg": LABELS * 255,
    "mask.bmp": LABELS * 255,
    "mask.gif": LABELS * 255,
}


@pytest.mark.parametrize("filename", ENCODED_MASKS)
def test_read_mask_decodes_common_encodings(tmp_path, filename):
    mask = read_mask(save_image(tmp_path / filename, ENCODED_MASKS[filename]))
    np.testing.assert_array_equal(mask.values, MASK)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_read_mask_thresholds_soft_edges_at_128(tmp_path, mode):
    blurred = Image.fromarray(LABELS * 255).filter(ImageFilter.GaussianBlur(2))
    mask = read_mask(save_image(tmp_path / "soft.png", blurred.convert(mode)))
    np.testing.assert_array_equal(mask.values, np.asarray(blurred) > 128)


@pytest.mark.parametrize("value", [0, 1, 255])
def test_read_mask_decodes_constant_mask(tmp_path, value):
    mask = read_mask(save_image(tmp_path / "constant.png", np.full((9, 9), value, np.uint8)))
    assert mask.values.mean() == bool(value)


@pytest.mark.parametrize(
    "class_values", [(0, 1, 2), (0, 128, 255), (1, 2, 3), [(0, 0, 0), (255, 0, 0), (0, 255, 0)]]
)
def test_read_mask_rejects_multiclass_mask(tmp_path, class_values):
    labels = LABELS * (1 + (np.arange(128) > 64))
    path = save_image(tmp_path / "labels.png", np.array(class_values, np.uint8)[labels])
    with pytest.raises(InputError, match=r"labels\.png: .*class"):
        read_mask(path)


def test_read_mask_treats_nodata_0_as_background(tmp_path):
    mask = read_mask(write_raster(tmp_path / "a.tif", SMALL_MASK.astype(np.uint8), nodata=0))
    np.testing.assert_array_equal(mask.values, SMALL_MASK)
    assert mask.valid.all()


def test_read_mask_treats_nonzero_nodata_as_unlabeled(tmp_path):
    values = np.where(NODATA_MASK, 255, SMALL_MASK).astype(np.uint8)
    mask = read_mask(write_raster(tmp_path / "a.tif", values, nodata=255))
    np.testing.assert_array_equal(mask.values, SMALL_MASK & ~NODATA_MASK)
    np.testing.assert_array_equal(mask.valid, ~NODATA_MASK)

"""Mask files whose encoding depends on the whole dataset."""

import numpy as np
import pytest
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.io.masks import infer_mask_encoding, read_mask
from tests.helpers import save_image, write_raster
from tests.io.mask_helpers import BOUNDARY, EMPTY, MASK, encode_mask


def to_voc_image(indices):
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, *[128, 0, 0] * 254, 224, 224, 192])
    return image


def read_masks(files, **options):
    encoding = infer_mask_encoding(files, **options)
    return [(mask.values, mask.valid) for mask in (read_mask(file, encoding) for file in files)]


@pytest.mark.parametrize(
    ("codes", "dtype", "write"),
    [
        ((0, 1, 255), "u1", save_image),
        ((1, 2, 255), "u1", save_image),
        ((0, 15, 255), "u1", lambda path, x: save_image(path, to_voc_image(x))),
        ((0, 1, 255), "u1", lambda path, x: save_image(path, to_voc_image(x).convert("RGB"))),
        ((0, 1, 255), "u1", lambda path, x: write_raster(path, x, nodata=255)),
        ((0, 255, 128), "u1", lambda path, x: write_raster(path, x, nodata=128)),
        ((0, 1, -1), "i2", write_raster),
        ((0, 1, np.nan), "f4", write_raster),
    ],
    ids=["gray", "1-and-2", "palette", "rgb", "nodata-255", "nodata-128", "negative", "nan"],
)
def test_read_mask_applies_ignore_value_to_empty_mask_too(tmp_path, codes, dtype, write):
    files = [
        write(tmp_path / f"{index}.png", encode_mask(codes, mask, BOUNDARY, dtype))
        for index, mask in enumerate((MASK, EMPTY))
    ]
    np.testing.assert_array_equal(read_masks(files), [(MASK, ~BOUNDARY), (EMPTY, ~BOUNDARY)])


@pytest.mark.parametrize(
    ("codes", "dtype", "nodata"),
    [((255, 1), "u1", 255), ((0, 255), "u1", 255), ((0, 1), "u1", 1),
     ((-9999, 1), "f4", -9999), ((np.nan, 1), "f4", None), ((255, 1), "u1", None),
     ((-1, 1), "i2", None), ((1, 2), "u1", None), ((1, 2), "u1", 1), ((1, 2), "u1", 2)],
)  # fmt: skip
def test_read_mask_keeps_class_tagged_as_nodata(tmp_path, codes, dtype, nodata):
    files = [
        write_raster(
            tmp_path / f"{index}.tif", encode_mask(codes, mask, dtype=dtype), nodata=nodata
        )
        for index, mask in enumerate((MASK, EMPTY))
    ]
    np.testing.assert_array_equal(read_masks(files), [(MASK, ~EMPTY), (EMPTY, ~EMPTY)])


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(
    "colors",
    [[(0, 0, 0), (128, 0, 0)], [(0, 0, 0), (0, 90, 0)], [(0, 0, 0), (128,) * 3],
     [(68, 1, 84), (253, 231, 37)], [(255,) * 3, (255, 0, 0)], [(0, 0, 255), (255,) * 3]],
)  # fmt: skip
def test_read_mask_accepts_any_two_colors(tmp_path, colors, suffix):
    files = [
        save_image(tmp_path / f"{index}.{suffix}", encode_mask(colors, mask))
        for index, mask in enumerate((MASK, EMPTY))
    ]
    (actual, _), (actual_empty, _) = read_masks(files)
    assert (actual & MASK).sum() / (actual | MASK).sum() > (0.93 if suffix == "jpg" else 0.999)
    assert not actual_empty.any()


@pytest.fixture
def ambiguous_files(tmp_path):
    return [save_image(tmp_path / f"{code}.png", encode_mask((0, code))) for code in (1, 255)]


def test_infer_mask_encoding_rejects_ambiguous_masks(ambiguous_files):
    with pytest.raises(InputError, match=r"255.png: .*`mask_objects`.*`mask_void`"):
        infer_mask_encoding(ambiguous_files)


def test_object_values_resolve_ambiguous_masks(ambiguous_files):
    masks = read_masks(ambiguous_files, object_values=[1, 255])
    np.testing.assert_array_equal([values for values, _ in masks], [MASK, MASK])


def test_ignore_values_resolve_ambiguous_masks(ambiguous_files):
    _, mask = read_masks(ambiguous_files, ignore_values=[255])
    np.testing.assert_array_equal(mask, (EMPTY, ~MASK))


@pytest.mark.parametrize(
    ("name", "codes", "third_class", "object_value"),
    [
        ("classes.png", (0, 7, 3), BOUNDARY, 7),
        ("colors.png", [(0, 0, 0), (0, 0, 255), (255, 0, 0)], BOUNDARY, 0x0000FF),
        ("white.png", [(0, 0, 0), (255,) * 3, (255, 0, 0)], BOUNDARY, 0xFFFFFF),
        ("inverted.jpg", (255, 0), EMPTY, 0),
    ],
)
def test_object_values_select_class(tmp_path, name, codes, third_class, object_value):
    file = save_image(tmp_path / name, encode_mask(codes, MASK, third_class))
    ((actual, _),) = read_masks([file], object_values=[object_value])
    np.testing.assert_array_equal(actual, MASK)


def test_infer_mask_encoding_rejects_absent_object_value(tmp_path):
    file = save_image(tmp_path / "classes.png", encode_mask((0, 7, 3), MASK, BOUNDARY))
    with pytest.raises(InputError, match=r"classes.png: .*`mask_objects`.*9"):
        infer_mask_encoding([file], object_values=[9])

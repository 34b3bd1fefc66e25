"""`score` on class masks and on masked arrays."""

import numpy as np
import pytest
from scipy import ndimage

from pdfnet_jax import InputError, score
from tests.helpers import write_raster
from tests.io.mask_helpers import BOUNDARY, EMPTY, MASK, encode_mask

SALIENCY = np.float32(0.6 * MASK + 0.3 * np.random.default_rng(0).random(MASK.shape))
UNLABELED = np.indices(MASK.shape)[1] < 56  # Covers a part of the object.


@pytest.mark.parametrize(
    ("codes", "options"),
    [
        ((0, 1, 2), {"mask_objects": [1]}),
        ((0, 1, 2), {"mask_objects": [1, 2]}),
        ((0, 1, 2), {"mask_objects": [2]}),
        ((0, 1, 255), {"mask_objects": [1], "mask_void": [255]}),
        ((0, 1, 255), {"mask_void": [255]}),
        ((0, 1, 255), {}),
    ],
)
@pytest.mark.parametrize("divisor", [1, 255])
def test_score_reads_float_class_masks_like_integers(codes, options, divisor):
    masks = [encode_mask(codes), encode_mask(codes, MASK, BOUNDARY)]
    actual = score([SALIENCY] * 2, [np.float32(mask) / divisor for mask in masks], **options)
    assert actual == score([SALIENCY] * 2, masks, **options)


@pytest.mark.parametrize("object_value", [1, 255])
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_score_accepts_1_or_255_for_binary_mask(dtype, object_value):
    actual = score([SALIENCY], [MASK.astype(dtype)], mask_objects=[object_value])
    assert actual == score([SALIENCY], [MASK])


def test_score_thresholds_soft_float_mask_with_object_value_1():
    mask = ndimage.uniform_filter(np.float32(MASK)).clip(0, 1)
    assert score([SALIENCY], [mask], mask_objects=[1]) == score([SALIENCY], [mask > 0.5])


@pytest.mark.parametrize(
    ("mask", "fill_value", "options"),
    [
        (MASK, True, {}),
        (np.float32(MASK), np.nan, {}),
        (np.int16(MASK), -9999, {}),
        (encode_mask((1, 2)), 0, {}),
        (encode_mask((255, 0)), 7, {"mask_objects": [0]}),
    ],
)
def test_score_ignores_masked_mask_pixels(mask, fill_value, options):
    masked = np.ma.masked_array(np.where(UNLABELED, fill_value, mask), UNLABELED)
    expected = score([SALIENCY], [np.where(UNLABELED, 255, MASK)], mask_void=[255])
    assert expected != score([SALIENCY], [MASK])
    assert score([SALIENCY], [masked], **options) == expected


def test_score_does_not_treat_masked_pixels_as_background():
    assert score([np.float32(MASK | BOUNDARY)], [np.ma.masked_array(MASK, ~MASK)])["mae"] == 0


@pytest.mark.parametrize("fill_value", [1, -9999, np.nan])
def test_score_ignores_masked_map_pixels(tmp_path, fill_value):
    masked = np.ma.masked_array(np.where(UNLABELED, fill_value, SALIENCY), UNLABELED)
    file = write_raster(tmp_path / "map.tif", masked.filled(np.nan))
    assert score([masked], [MASK]) == score([file], [MASK])


def test_score_rejects_fully_masked_mask():
    with pytest.raises(InputError, match="map 0"):
        score([SALIENCY], [np.ma.masked_array(MASK, ~EMPTY)])

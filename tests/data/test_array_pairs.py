import numpy as np
import pytest
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.data.array_pairs import build_splits
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.sources import DataConfig
from tests.helpers import save_image, write_raster
from tests.io.mask_helpers import BOUNDARY, EMPTY, IMAGE, MASK, encode_mask


def prepare_pairs(pairs, size=32, **config):
    splits = build_splits(DataConfig(**config), train=pairs)
    return prepare_training_data(splits, size=size, validation_fraction=0.0)


def test_training_data_hash_matches_stored_runs():
    pair = np.arange(192, dtype=np.uint8).reshape(8, 8, 3), np.tri(8, k=-2, dtype=bool)
    expected = "9f9d4da837fd3d00618c60fada8988cda14df62ebca298e28bdadb5a5d04544a"
    assert prepare_pairs([pair], size=8).sha256 == expected


def test_array_with_nodata_loads_like_its_file(tmp_path):
    image = Image.fromarray(np.dstack([IMAGE, encode_mask((255, 0), BOUNDARY)]))
    actual = prepare_pairs([(image, MASK)])
    expected = prepare_pairs([(save_image(tmp_path / "a.png", image), MASK)])
    assert actual.sha256 == expected.sha256
    np.testing.assert_array_equal(actual.train[0].image, expected.train[0].image)
    np.testing.assert_array_equal(actual.train[0].unpack_ground_truth(), (MASK, ~BOUNDARY))


def test_arrays_are_not_encoded(monkeypatch):
    monkeypatch.delattr(Image.Image, "save")
    (example,) = prepare_pairs([(IMAGE, MASK)]).train
    np.testing.assert_array_equal(example.unpack_ground_truth(), (MASK, ~EMPTY))


def test_masked_mask_pixels_are_invalid():
    (example,) = prepare_pairs([(IMAGE, np.ma.masked_array(MASK | BOUNDARY, BOUNDARY))]).train
    np.testing.assert_array_equal(example.unpack_ground_truth(), (MASK, ~BOUNDARY))


def test_mask_objects_applies_to_float_masks():
    pairs = [(IMAGE, encode_mask((0, 1, 2), MASK, other, "f4")) for other in (EMPTY, BOUNDARY)]
    examples = prepare_pairs(pairs, mask_objects=(1,)).train
    np.testing.assert_array_equal(
        [example.unpack_ground_truth()[0] for example in examples], [MASK, MASK]
    )


def test_band_config_has_no_window_if_any_image_is_an_array(tmp_path):
    raster_pair = write_raster(tmp_path / "a.tif", IMAGE), MASK
    assert prepare_pairs([raster_pair]).band_config.window > 0
    assert prepare_pairs([raster_pair, (IMAGE, MASK)]).band_config.window == 0


def test_build_splits_rejects_bands_for_arrays():
    with pytest.raises(InputError, match=r"train image 0: data\.bands"):
        build_splits(DataConfig(bands=(3, 2, 1)), train=[(IMAGE, MASK)])

import shutil

import numpy as np
import pytest

from pdfnet_jax import InputError
from pdfnet_jax.data.batches import Example
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.examples import prepare_training_data, select_validation_examples
from pdfnet_jax.data.packed_mask import pack_mask
from pdfnet_jax.data.synthetic import generate_pairs
from tests.helpers import save_image, write_pairs

FOREGROUND_FRACTIONS = [0.0] * 10 + [0.001] * 20 + [0.03] * 40 + [0.5] * 30


def get_names(examples):
    return [example.name for example in examples]


def load_training_data(root, validation_fraction=0.2):
    return prepare_training_data(find_pairs(root), size=16, validation_fraction=validation_fraction)


@pytest.fixture
def examples():
    image, mask = np.zeros((1, 1, 3), np.uint8), np.zeros((1, 1), np.uint8)
    return [
        Example(str(index), image, mask, None, pack_mask(mask > 0, mask == 0), fraction, b"")
        for index, fraction in enumerate(FOREGROUND_FRACTIONS)
    ]


def test_select_validation_examples_is_stratified(examples):
    selected = select_validation_examples(examples, 0.1)
    assert sorted(example.foreground_fraction for example in selected) == FOREGROUND_FRACTIONS[::10]


def test_select_validation_examples_ignores_order(examples):
    expected = get_names(select_validation_examples(examples, 0.1))
    assert get_names(select_validation_examples(examples[::-1], 0.1)) == expected


def test_training_data_excludes_test_images_and_their_duplicates(tmp_path):
    write_pairs(tmp_path / "train", seeds=range(6))
    write_pairs(tmp_path / "test", seeds=[6, 7])
    shutil.copy(tmp_path / "test/images/0006.jpg", tmp_path / "train/images/0002.jpg")
    data = load_training_data(tmp_path)
    expected = ["0000", "0001", "0003", "0004", "0005"]
    assert sorted(get_names(data.train + data.validation)) == expected


def test_training_data_uses_validation_split(tmp_path):
    write_pairs(tmp_path / "train", seeds=range(4))
    write_pairs(tmp_path / "val", seeds=[3, 4])
    data = load_training_data(tmp_path)
    assert get_names(data.validation) == ["0003", "0004"]
    assert get_names(data.train) == ["0000", "0001", "0002"]


def test_zero_validation_share_trains_on_all_pairs(tmp_path):
    data = load_training_data(write_pairs(tmp_path), validation_fraction=0.0)
    assert (len(data.train), data.validation) == (6, [])


def test_training_data_requires_training_pairs(tmp_path):
    with pytest.raises(InputError, match="training pairs"):
        load_training_data(write_pairs(tmp_path, "test/images", "test/masks"))


def test_training_data_rejects_mask_of_other_size(tmp_path):
    save_image(write_pairs(tmp_path) / "masks/0001.png", np.ones((64, 48), bool))
    with pytest.raises(InputError, match=r"0001.png: .*48 x 64.*64 x 48"):
        load_training_data(tmp_path)


def test_batches_form_new_permutation_each_epoch():
    data = prepare_training_data({"train": generate_pairs(6)}, size=8, validation_fraction=0.0)
    index_by_image = {example.image.tobytes(): index for index, example in enumerate(data.train)}
    batches = [data.get_batch(step, size=4, seed=0) for step in range(3)]
    indices = [index_by_image[image.tobytes()] for batch in batches for image in batch.images]
    assert sorted(indices[:6]) == sorted(indices[6:]) == list(range(6))
    assert indices[:6] != indices[6:]

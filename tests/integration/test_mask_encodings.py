"""Training, evaluation and the TFDS builder share one interpretation of masks."""

import numpy as np
import pytest

from pdfnet_jax import InputError
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.sources import DataConfig, open_source
from pdfnet_jax.data.tfds import build_dataset
from pdfnet_jax.io.masks import read_mask
from tests.helpers import build_tiny_arguments, evaluate_maps, run_cli, save_image, write_pairs
from tests.io.mask_helpers import BOUNDARY, EMPTY, IMAGE, MASK, encode_mask


@pytest.fixture
def dataset(tmp_path):
    """Two pairs with the ignore value 255. Their perfect maps are in `tmp_path / "maps"`."""
    for name, mask in (("a", MASK), ("b", EMPTY)):
        save_image(tmp_path / f"set/images/{name}.png", IMAGE)
        save_image(tmp_path / f"set/masks/{name}.png", encode_mask((0, 1, 255), mask, BOUNDARY))
        save_image(tmp_path / f"maps/{name}.png", mask)
    return tmp_path / "set"


def test_training_data_excludes_ignored_pixels(dataset):
    with open_source(DataConfig(str(dataset))) as splits:
        examples = prepare_training_data(splits, size=32, validation_fraction=0.0).train
    np.testing.assert_array_equal(
        [example.unpack_ground_truth() for example in examples],
        [(MASK, ~BOUNDARY), (EMPTY, ~BOUNDARY)],
    )


def test_evaluate_excludes_ignored_pixels(dataset, tmp_path):
    metrics = evaluate_maps([tmp_path / "maps"], dataset / "masks")["maps"]
    assert (metrics["mae"], metrics["empty_masks"]) == (0, 1)


def test_tfds_build_rejects_ignored_pixels(dataset, tmp_path):
    with pytest.raises(InputError, match=r"a.png: .*TFDS"):
        build_dataset("orssd", source=dataset, data_dir=tmp_path / "tfds")


def test_train_warns_about_inverted_masks(tmp_path, capsys):
    for file in write_pairs(tmp_path / "set").glob("masks/*"):
        save_image(file, ~read_mask(file).values)
    arguments = build_tiny_arguments(tmp_path / "run", "train.steps=0")
    assert run_cli(*arguments, "--data", tmp_path / "set") == 0
    assert "data.mask_objects=[0]" in capsys.readouterr().err

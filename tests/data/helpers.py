from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.sources import open_source
from tests.helpers import write_pairs

SPLIT_STEMS = {"train": ["0000", "0001", "0002"], "test": ["0003", "0004"]}


def write_train_test_pairs(directory):
    write_pairs(directory / "train", seeds=range(6))
    write_pairs(directory / "test", seeds=range(6, 8))
    return directory


def read_source(config):
    with open_source(config) as splits:
        return splits


def hash_training_data(splits):
    return prepare_training_data(splits, size=32, validation_fraction=0.2).sha256

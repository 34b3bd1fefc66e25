import chex
import jax
import numpy as np
import pytest

from pdfnet_jax.data import array_store
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.synthetic import generate_pairs
from pdfnet_jax.train import input_pipeline
from pdfnet_jax.train.recipe import load_config
from tests.helpers import build_tiny_arguments, run_cli
from tests.train.helpers import assert_same_run

CONFIG = load_config("smoke", ["train.steps=5", "augment.copy_paste_probability=0.5"])


@pytest.fixture(scope="module")
def data():
    return prepare_training_data({"train": generate_pairs(12)}, size=32, validation_fraction=0.0)


@pytest.fixture
def accelerator_memory(monkeypatch):
    monkeypatch.setattr(input_pipeline, "get_memory_limit", lambda _: 2**30)


@pytest.mark.usefixtures("accelerator_memory")
def test_device_batches_match_host_batches(data):
    actual = list(input_pipeline.iterate_batches(data, CONFIG, 2))
    expected = [data.get_batch(step, size=8, seed=0, with_donors=True) for step in (2, 3, 4)]
    assert len(actual[0].images.sharding.device_set) == 4
    chex.assert_trees_all_equal(jax.device_get(actual), expected)


def test_large_dataset_is_streamed(data, monkeypatch):
    monkeypatch.setattr(input_pipeline, "get_memory_limit", lambda _: 4 * 11 * 32 * 32 * 4)
    batch, *_ = input_pipeline.iterate_batches(data, CONFIG, 0)
    assert isinstance(batch.images, np.ndarray)


@pytest.mark.usefixtures("accelerator_memory")
def test_run_from_device_matches_streamed_run(tiny_run, tmp_path):
    assert run_cli(*build_tiny_arguments(tmp_path)) == 0
    assert_same_run(tmp_path, tiny_run)


def test_examples_beyond_memory_limit_are_mapped_from_disk(data, monkeypatch):
    monkeypatch.setattr(array_store, "MAX_MEMORY_BYTES", 10_000)
    monkeypatch.setattr(array_store, "_SEGMENT_BYTES", 10_000)
    mapped = prepare_training_data({"train": generate_pairs(12)}, size=32, validation_fraction=0.0)
    assert not mapped.train[-1].image.flags.writeable
    chex.assert_trees_all_equal(*(each.get_batch(0, size=12, seed=0) for each in (mapped, data)))
    chex.assert_trees_all_equal(*(each.train[-1].unpack_ground_truth() for each in (mapped, data)))


def test_shards_partition_batch_and_donors(data):
    whole, *shards = (
        data.get_batch(1, size=8, seed=0, shard=shard, with_donors=True)
        for shard in ((0, 1), (0, 2), (1, 2))
    )
    chex.assert_trees_all_equal(jax.tree.map(lambda *x: np.concatenate(x), *shards), whole)


def test_source_size_applies_only_to_training_examples():
    splits = {"train": generate_pairs(4)}
    actual, small, large = (
        prepare_training_data(splits, size=size, source_size=source_size, validation_fraction=0.25)
        for size, source_size in ((16, 40), (16, None), (40, None))
    )
    np.testing.assert_array_equal(actual.validation[0].image, small.validation[0].image)
    chex.assert_trees_all_equal(*(each.get_batch(0, size=3, seed=0) for each in (actual, large)))

"""The selection of ORSSD's pairs from EORSSD with `data.pairs`."""

import pytest

from pdfnet_jax.data.sources import DataConfig, open_source
from tests.helpers import write_pairs


@pytest.mark.parametrize(
    ("numbers", "expected_count"),
    [([3, 800, 801, 2000], 2), ([0, 800, 801], 3), ([3, 801, 2001], 3)],
)
def test_orssd_subset_filters_only_eorssd_training_pairs(tmp_path, numbers, expected_count):
    write_pairs(tmp_path / "train", seeds=numbers)
    write_pairs(tmp_path / "test", seeds=[900])
    with open_source(DataConfig(str(tmp_path), pairs="orssd")) as splits:
        assert [int(pair.name) for pair in splits["train"]] == numbers[:expected_count]
        assert len(splits["test"]) == 1  # It is needed to exclude its duplicates from training.

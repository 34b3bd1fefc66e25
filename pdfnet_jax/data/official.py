"""The official data sets: their split sizes, and fingerprints of their test splits."""

import hashlib
import re
from collections.abc import Collection, Iterable

from pdfnet_jax.data.pairs import Splits

SPLIT_SIZES = {
    "orssd": {"train": 600, "test": 200},
    "eorssd": {"train": 1400, "test": 600},
    "orsi4199": {"train": 2000, "test": 2199},
}

TEST_ID_DIGESTS = {"orssd": "c0ca577389cf65ad", "eorssd": "d5b237f3d9b68f1d"}
"""`compute_digest` of the sorted test IDs. EORSSD's are 1 to 2000, less its training IDs."""


def has_official_test_ids(dataset: str, names: Collection[str]) -> bool:
    """Return whether `names` are the test images of `dataset`. Without known IDs, count them."""
    digest = compute_digest(sorted(map(parse_image_id, names)))
    return len(names) == SPLIT_SIZES[dataset]["test"] and (
        digest == TEST_ID_DIGESTS.get(dataset, digest)
    )


def identify_dataset(splits: Splits) -> str | None:
    """Return the official data set that has the split sizes and test IDs of `splits`, if any."""
    sizes = {split: len(pairs) for split, pairs in splits.items()}
    for dataset, official_sizes in SPLIT_SIZES.items():
        if sizes == official_sizes and has_official_test_ids(
            dataset, [pair.name for pair in splits["test"]]
        ):
            return dataset
    return None


def compute_digest(values: Iterable[object]) -> str:
    """Return a short hash of the `repr` of `values` as a list."""
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:16]


def parse_image_id(name: str) -> int:
    """Return the last number in `name`, or -1. Copies of ORSSD also write 0004 as 4 or 0004_gt."""
    return int(numbers[-1]) if (numbers := re.findall(r"\d+", name)) else -1

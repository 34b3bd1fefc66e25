"""Several data sets in one run, and the directory layouts of their maps."""

import json
import shutil
from pathlib import Path

import pytest

from tests.evaluation.helpers import (
    BLUR_SIGMAS,
    DATASET_SEEDS,
    MAP_DIRECTORIES,
    MASK_OPTIONS,
    run_evaluate,
    write_two_datasets,
)
from tests.helpers import evaluate_maps


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_two_datasets(tmp_path))


@pytest.mark.parametrize(
    "pattern",
    ["{method}/{dataset}", "{dataset}/{method}", "{method}_{dataset}", "{dataset}-{method}"],
)
def test_layout_gives_same_metrics_as_single_dataset(pattern):
    directories = [
        shutil.copytree(
            f"maps/{method}/{dataset}",
            "x/" + pattern.format(method=method, dataset=dataset.lower()),
        )
        for method in BLUR_SIGMAS
        for dataset in DATASET_SEEDS
    ]
    records = json.loads(run_evaluate("json", *directories, *MASK_OPTIONS))
    for dataset in DATASET_SEEDS:
        named_paths = [f"{method}=maps/{method}/{dataset}" for method in BLUR_SIGMAS]
        expected = evaluate_maps(named_paths, f"{dataset}/test-labels")
        for record in (*records[dataset].values(), *expected.values()):
            del record["provenance"]["content"]  # The checksum of the whole file.
        assert records[dataset] == expected


def test_flat_directory_rejects_common_image_names(assert_cli_error):
    directory = shutil.copytree("maps/sharp/ORSSD", "flat")
    assert_cli_error(["evaluate", directory, *MASK_OPTIONS], "flat", "ORSSD, EORSSD")


def test_flat_directory_accepts_distinct_image_names():
    directory = shutil.copytree("maps/sharp/ORSSD", "flat")
    for path in sorted(Path("EORSSD/test-labels").iterdir()):
        shutil.copy(path.rename(path.with_stem(f"e{path.stem}")), directory)
    records = json.loads(run_evaluate("json", directory, *MASK_OPTIONS))
    assert records["EORSSD"]["flat"]["mae"] == 0 < records["ORSSD"]["flat"]["mae"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([*MAP_DIRECTORIES, "--masks", "ORSSD/test-labels"], ["--masks", "NAME=DIR"]),
        ([*MAP_DIRECTORIES, "--masks", "Other=ORSSD/test-labels"], ["METHOD/Other"]),
        (["maps/sharp", "sharp=maps/soft"], ["maps/sharp", "maps/soft"]),
        ([*MAP_DIRECTORIES, "--average-seeds"], ["--average-seeds"]),
    ],
    ids=["duplicate_dataset", "dataset_without_maps", "duplicate_method", "no_seeds"],
)
def test_layout_rejects_invalid_names(assert_cli_error, arguments, expected):
    assert_cli_error(["evaluate", *arguments, *MASK_OPTIONS], *expected)

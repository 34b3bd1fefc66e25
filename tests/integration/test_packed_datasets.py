"""`pdfnet predict` and `pdfnet evaluate` on the test split of a zip archive or a TFDS build."""

import pytest

from pdfnet_jax.data.tfds import build_dataset
from pdfnet_jax.evaluation.datasets import open_datasets
from pdfnet_jax.evaluation.layout import NamedPath
from tests.data.helpers import write_train_test_pairs
from tests.helpers import evaluate_maps, run_cli, write_pairs, zip_directory

pytestmark = pytest.mark.usefixtures("brightness_detector")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_train_test_pairs(tmp_path / "source")


@pytest.fixture(params=["zip", "test-zip", "tfds"])
def packed(request, source, tmp_path):
    if request.param == "tfds":
        build_dataset("eorssd", source=source, data_dir=tmp_path / "tfds")
        return tmp_path / "tfds"
    if request.param == "zip":
        return zip_directory(source, tmp_path / "eorssd.zip")
    return zip_directory(source / "test", tmp_path / "eorssd/test.zip")


def test_packed_test_split_scores_as_directories_do(source, packed):
    assert run_cli("predict", source / "test/images", "--out", "expected") == 0
    assert run_cli("predict", packed, "--out", "actual") == 0
    expected = evaluate_maps(["a=expected"], source / "test/masks")
    assert evaluate_maps(["a=actual"], packed) == expected


def test_open_datasets_names_packed_dataset_and_reads_its_images(source, packed):
    (dataset,), _ = open_datasets([NamedPath("", source / "test/masks")], [NamedPath("", packed)])
    assert dataset.name == "eorssd"
    assert dataset.read_thumbnails("0006", 32).image.shape == (24, 32, 3)


def test_predict_rejects_stale_map_of_changed_member(source, tmp_path, assert_cli_error):
    arguments = ["predict", zip_directory(source, tmp_path / "a.zip"), "--out", "maps"]
    assert run_cli(*arguments) == run_cli(*arguments) == 0
    (source / "test/images/0006.jpg").write_bytes((source / "test/images/0007.jpg").read_bytes())
    zip_directory(source, tmp_path / "a.zip")
    assert_cli_error(arguments, "0006.png", "--overwrite")


def test_predict_rejects_zip_without_test_split(tmp_path, assert_cli_error):
    path = zip_directory(write_pairs(tmp_path / "pairs"), tmp_path / "a.zip")
    assert_cli_error(["predict", path, "--out", tmp_path / "maps"], "a.zip", "test split")

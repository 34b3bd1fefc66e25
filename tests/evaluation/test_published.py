from pathlib import Path

import numpy as np
import pytest

from pdfnet_jax.data import official
from pdfnet_jax.evaluation import published
from tests.evaluation.helpers import (
    MAP_DIRECTORIES,
    MASK_OPTIONS,
    parse_latex_rows,
    run_evaluate,
    write_two_datasets,
)
from tests.helpers import save_image

ARGUMENTS = [*MAP_DIRECTORIES, *MASK_OPTIONS, "--published"]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(write_two_datasets(tmp_path))


@pytest.fixture
def mock_orssd(datasets, monkeypatch):
    """Make the four synthetic ORSSD masks count as the real test set."""
    monkeypatch.setitem(official.SPLIT_SIZES, "orssd", {"test": 4})
    monkeypatch.setitem(official.TEST_ID_DIGESTS, "orssd", official.compute_digest(range(4)))
    monkeypatch.setitem(published.SHAPE_DIGESTS, "orssd", official.compute_digest([(48, 64)] * 4))


@pytest.mark.usefixtures("mock_orssd")
def test_published_latex_rows_cover_only_orssd():
    rows = parse_latex_rows(run_evaluate("latex", *ARGUMENTS, "--columns", "mae"))
    assert rows[r"RBD$^\dagger$"] == ["0.0626", "--"]


@pytest.mark.usefixtures("mock_orssd")
def test_published_csv_rows_are_marked_as_quoted():
    assert "\nORSSD,RBD (quoted),0.7662," in run_evaluate("csv", *ARGUMENTS)


@pytest.mark.usefixtures("datasets")
def test_published_rejects_other_mask_count(assert_cli_error):
    assert_cli_error(["evaluate", *ARGUMENTS], "--published", "ORSSD/test-labels", "200", "got 4")


@pytest.mark.usefixtures("mock_orssd")
def test_published_rejects_other_mask_sizes(assert_cli_error):
    save_image(Path("ORSSD/test-labels/0003.png"), np.tri(32, dtype=bool))
    assert_cli_error(["evaluate", *ARGUMENTS], "--published", "sizes")


@pytest.mark.usefixtures("mock_orssd")
def test_published_rejects_other_mask_names(assert_cli_error):
    for path in list(Path().glob("**/0003.png")):
        path.rename(path.with_stem("0009"))
    assert_cli_error(["evaluate", *ARGUMENTS], "--published", "names")


def test_signature_matches_real_orssd(orssd):
    masks = {f"{int(path.stem)}_gt": path for path in (orssd / "test-labels").iterdir()}
    assert published.describe_mismatch(masks) is None


def test_published_table_1_rows_satisfy_f_measure_definition():
    metrics = published.get_published_metrics({str(index): Path() for index in range(200)})
    rows = [row for row in metrics.values() if "dataset_f" in row]
    assert len(rows) == 14
    for row in rows:
        precision, recall = row["precision"], row["recall"]
        expected = 1.3 * precision * recall / (0.3 * precision + recall)
        assert row["dataset_f"] == pytest.approx(expected, abs=1.5e-4)


@pytest.mark.usefixtures("mock_orssd")
def test_published_eorssd_rows_fill_its_columns(monkeypatch):
    monkeypatch.setitem(official.SPLIT_SIZES, "eorssd", {"test": 3})
    monkeypatch.setitem(official.TEST_ID_DIGESTS, "eorssd", official.compute_digest(range(3)))
    rows = parse_latex_rows(run_evaluate("latex", *ARGUMENTS, "--columns", "mae"))
    assert rows[r"FreMaNet$^\dagger$"] == ["0.0067", "0.0048"]


def test_published_rejects_orssd_training_masks_as_eorssd(orssd):
    masks = {path.stem: path for path in (orssd / "train-labels").iterdir()}
    assert "names" in published.describe_mismatch(masks)

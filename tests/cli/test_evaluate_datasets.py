"""`pdfnet evaluate --masks` on several data sets."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest

from pdfnet_jax.reporting.columns import METRIC_COLUMNS
from tests.evaluation.helpers import (
    MAP_DIRECTORIES,
    MASK_OPTIONS,
    parse_csv,
    parse_latex_rows,
    run_evaluate,
    write_two_datasets,
)
from tests.helpers import run_cli

COMMAND = ["evaluate", *MAP_DIRECTORIES, *MASK_OPTIONS]
OUTPUT_OPTIONS = [
    *(f"--{name}=out.{name}" for name in "json csv markdown latex per-image report".split()),
    "--curves=curves.pdf",
    "--grid=grid.pdf",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_two_datasets(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="module")
def incomplete_run(tmp_path_factory):
    """The directory of a run with every output, in which `sharp` has no maps for EORSSD."""
    directory = write_two_datasets(tmp_path_factory.mktemp("incomplete"))
    shutil.rmtree(directory / "maps/sharp/EORSSD")
    with contextlib.chdir(directory), contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert run_cli(*COMMAND, *OUTPUT_OPTIONS) == 0
    (directory / "stderr.txt").write_text(stderr.getvalue())
    return directory


def test_missing_maps_log_warning(incomplete_run):
    assert "No maps for EORSSD from sharp" in (incomplete_run / "stderr.txt").read_text()


def test_csv_omits_row_of_missing_maps(incomplete_run):
    rows = parse_csv((incomplete_run / "out.csv").read_text())
    labels = [(row["data_set"], row["method"]) for row in rows[2:4]]
    assert labels == [("ORSSD", "blurry"), ("EORSSD", "soft")]


def test_latex_has_placeholders_for_missing_maps(incomplete_run):
    assert parse_latex_rows((incomplete_run / "out.latex").read_text())["sharp"][5:] == ["--"] * 5


def test_markdown_columns_name_dataset(incomplete_run):
    assert "| EORSSD mae |" in (incomplete_run / "out.markdown").read_text()


def test_report_shows_images_of_all_datasets(incomplete_run):
    assert (incomplete_run / "out.report").read_text().count("<figure ") == 7


def test_rerun_replaces_results_without_overwrite(incomplete_run, monkeypatch):
    monkeypatch.chdir(incomplete_run)
    assert run_cli(*COMMAND, *OUTPUT_OPTIONS) == 0


def test_terminal_output_fits_all_metrics_in_100_columns(root, monkeypatch, capsys):
    monkeypatch.chdir(root)
    methods = [*MAP_DIRECTORIES, f"{'a-long-name-' * 12}=maps/soft", "b=maps/blurry"]
    by_dataset = json.loads(run_evaluate("json", *methods, *MASK_OPTIONS))
    stdout = capsys.readouterr().out
    assert max(map(len, stdout.splitlines())) <= 100
    for records in by_dataset.values():
        for record in records.values():
            assert [key for key in METRIC_COLUMNS if f"{record[key]:.4f} [" not in stdout] == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--columns maxf", ["--columns", "maxf", "max_f"]),
        ("--columns flops", ["--model"]),
        ("--model light", ["--model", "METHOD=FILE", "sharp, soft, blurry"]),
        ("--grid g.pdf --grid-images 0001", ["--grid-images", "ORSSD/0001"]),
        ("--grid g.pdf --grid-images 0099", ["--grid-images", "0099"]),
        ("--grid g.pdf --worst 0", ["--worst", "1 to 50"]),
        ("--grid g.pdf --images ORSSD/test-images", ["--images", "--masks"]),
    ],
)
def test_evaluate_rejects_invalid_option(root, monkeypatch, assert_cli_error, options, expected):
    monkeypatch.chdir(root)
    assert_cli_error([*COMMAND, *options.split()], *expected)


def test_grid_requires_images(tmp_path, monkeypatch, assert_cli_error):
    monkeypatch.chdir(write_two_datasets(tmp_path))
    shutil.rmtree(Path("EORSSD/test-images"))
    assert_cli_error([*COMMAND, "--grid", "g.pdf"], "EORSSD", "--images")

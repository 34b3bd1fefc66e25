"""Backward compatibility with the run directories and TFDS builds of a released version."""

import shutil

import chex
import pytest

from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.tfds import read_dataset
from pdfnet_jax.io.masks import read_mask
from tests.helpers import REFERENCES, read_directory, read_run_model, run_cli
from tests.train.helpers import read_metric


@pytest.fixture
def archive_root(tmp_path, monkeypatch):
    shutil.unpack_archive(REFERENCES / "stored-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_stored_tfds_build_matches_source_pairs(archive_root):
    stored_splits = read_dataset(archive_root / "tfds/orssd/orssd/1.0.0")
    source_splits = find_pairs(archive_root / "pairs")
    for actual, expected in zip(stored_splits["train"], source_splits["train"], strict=True):
        assert actual.name == expected.name
        chex.assert_trees_all_equal(read_mask(actual.mask).values, read_mask(expected.mask).values)


def test_stored_run_resumes_to_released_result(archive_root):
    """The run uses warmup, cosine decay and gradient accumulation."""
    assert run_cli("train", "--config=stopped/config.toml", "--workdir=stopped", "--data=tfds") == 0
    resumed_run, reference_run = archive_root / "stopped", archive_root / "finished"
    for key in ("step", "loss", "learning_rate"):
        expected = pytest.approx(read_metric(reference_run, key), rel=1e-4)
        assert read_metric(resumed_run, key) == expected
    chex.assert_trees_all_close(
        read_run_model(resumed_run).parts, read_run_model(reference_run).parts, atol=2e-4
    )


@pytest.mark.parametrize("preset", ["smoke", "large", "light-eorssd"])
def test_changed_or_removed_preset_error_shows_resume_command(
    archive_root, assert_cli_error, preset
):
    original_files = read_directory(archive_root / "stopped")
    resume_command = "python -m pdfnet_jax.train --config stopped/config.toml --workdir stopped"
    assert_cli_error(["train", "--config", preset, "--workdir", "stopped"], resume_command)
    assert read_directory(archive_root / "stopped") == original_files

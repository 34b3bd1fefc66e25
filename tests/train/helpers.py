"""Helpers for tests of training runs."""

import time

import chex

from tests.helpers import read_metrics_log, read_run_model


def read_metric(workdir, key):
    return [record[key] for record in read_metrics_log(workdir) if key in record]


def assert_same_weights(actual_workdir, expected_workdir):
    chex.assert_trees_all_equal(
        read_run_model(actual_workdir).parts, read_run_model(expected_workdir).parts
    )


def assert_same_run(actual_workdir, expected_workdir):
    assert_same_weights(actual_workdir, expected_workdir)
    assert read_metric(actual_workdir, "loss") == read_metric(expected_workdir, "loss")


def build_start_override(workdir):
    return f"train.start_from={workdir / 'model.safetensors'}"


def write_config(directory, text):
    (path := directory / "custom.toml").write_text(text)
    return str(path)


def count_logged_steps(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def wait_until(condition, process):
    """Poll `condition` until it is true or `process` exits."""
    deadline = time.monotonic() + 200
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.002)

"""The checkpoint format, and recovery after an interruption."""

import json
import os
import random
import signal
import time
from contextlib import closing

import chex
import numpy as np
import pytest

from pdfnet_jax.train.checkpoints import BestModel, Checkpoint, CheckpointStore
from pdfnet_jax.train.step import TrainState
from pdfnet_jax.train.workdir import Workdir
from tests.helpers import (
    build_smoke_arguments,
    build_tiny_arguments,
    read_directory,
    read_metrics_log,
    read_run_model,
    run_cli,
)
from tests.train.components import ALL_OPTIONS
from tests.train.helpers import assert_same_run, count_logged_steps, wait_until


def build_checkpoint(step):
    """Return a checkpoint whose leaves all differ, and all depend on `step`."""
    trainable, frozen, moment, best = (np.float32([step, index]) for index in range(4))
    state = TrainState(np.array(step, np.int32), {"a": trainable}, {"b": frozen}, (moment,))
    return Checkpoint(state, BestModel(step - 1, step / 8, {"a": best}), 10.0 * step)


@pytest.fixture
def store(tmp_path):
    with closing(CheckpointStore(tmp_path)) as checkpoint_store:
        checkpoint_store.save_checkpoint(build_checkpoint(5))
        yield checkpoint_store


@pytest.mark.usefixtures("store")
def test_checkpoint_keys_match_stored_format(tmp_path):
    metadata = json.loads((tmp_path / "5/default/_METADATA").read_text())["tree_metadata"]
    assert set(metadata) == {
        "('state', 'step')",
        "('state', 'trainable', 'a')",
        "('state', 'frozen', 'b')",
        "('state', 'optimizer_state', '0')",
        "('best', 'step')",
        "('best', 's_measure')",
        "('best', 'trainable', 'a')",
        "('seconds',)",
    }


def test_checkpoint_round_trip(store):
    chex.assert_trees_all_equal(store.restore_checkpoint(build_checkpoint(1)), build_checkpoint(5))


def test_resume_after_interrupt_matches_uninterrupted_run(smoke_run, tmp_path, monkeypatch):
    append_metrics = Workdir.append_metrics

    def interrupt_at_step_50(self, record):
        append_metrics(self, record)
        if record["step"] == 50:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Workdir, "append_metrics", interrupt_at_step_50)
        assert run_cli(*build_smoke_arguments(tmp_path)) == 130
    assert read_run_model(tmp_path).provenance["step"] == 30
    assert run_cli(*build_smoke_arguments(tmp_path)) == 0
    assert_same_run(tmp_path, smoke_run)


def test_resume_restores_muon_state(tmp_path):
    command = build_tiny_arguments(tmp_path, "train.optimizer=muon")
    assert run_cli(*command, "train.steps=5") == 0
    assert run_cli(*command, "train.steps=20", "--extend") == 0
    losses = {record["step"]: record["loss"] for record in read_metrics_log(tmp_path)}
    assert losses[20] < losses[5]


def test_resume_after_sigkill_matches_uninterrupted_run(tmp_path, launch_cli):
    """The run has all options on. Set PDFNET_TEST_KILLS=20 for a stress test."""
    kill_count, rng = int(os.environ.get("PDFNET_TEST_KILLS", 2)), random.Random(0)
    overrides = [f"train.epochs={4 * kill_count}", "train.checkpoint_every=4", "train.log_every=1"]
    overrides += [*ALL_OPTIONS, "--import", "tests.train.components"]
    killed_run, reference_run = tmp_path / "killed", tmp_path / "reference"
    assert run_cli(*build_tiny_arguments(reference_run, *overrides)) == 0
    for index in range(kill_count):
        min_steps = count_logged_steps(killed_run) + 2
        process = launch_cli(build_tiny_arguments(killed_run, *overrides))
        wait_until(lambda steps=min_steps: count_logged_steps(killed_run) >= steps, process)
        if is_during_save := index % 2:
            wait_until(lambda: any(killed_run.glob("checkpoints/*tmp*")), process)
        time.sleep(rng.uniform(0, 0.03 if is_during_save else 0.5))
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.stderr.read()
    assert run_cli(*build_tiny_arguments(killed_run, *overrides)) == 0
    assert_same_run(killed_run, reference_run)


def test_failed_save_preserves_previous_checkpoint(tmp_path, launch_cli):
    command = [*build_tiny_arguments(tmp_path), "--time-limit", 0]
    assert run_cli(*command) == 0
    original_files = read_directory(tmp_path / "checkpoints")
    process = launch_cli(command, command_prefix=["sh", "-c", 'ulimit -f 8 && exec "$0" "$@"'])
    _, stderr = process.communicate(timeout=200)
    assert process.returncode == 1
    assert stderr.splitlines()[-1].startswith(f"error: {tmp_path / 'checkpoints'}: ")
    assert "Traceback" not in stderr
    assert original_files.items() <= read_directory(tmp_path / "checkpoints").items()
    assert run_cli(*command) == 0
    assert read_run_model(tmp_path).provenance["step"] == 2

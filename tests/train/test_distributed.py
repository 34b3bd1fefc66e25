"""Multi-host training, with two processes on loopback."""

import re
import socket
import subprocess

import chex
import jax
import numpy as np
import pytest

from tests.helpers import build_tiny_arguments, read_metrics_log, read_run_model, run_cli
from tests.tiny import TINY
from tests.train.helpers import count_logged_steps, read_metric, wait_until, write_config


@pytest.fixture
def launch_two_hosts(launch_cli):
    def launch_hosts(*commands, variables=({}, {})):
        with socket.create_server(("127.0.0.1", 0)) as server:
            options = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--hosts", 2]
        return [
            launch_cli(
                [*command, *options, "--host-index", index],
                device_count=2,
                variables=variables[index],
            )
            for index, command in enumerate(commands)
        ]

    return launch_hosts


def test_preempted_two_host_run_matches_single_host_run(tiny_run, tmp_path, launch_two_hosts):
    """Host 0 streams its batches, and host 1 gathers them on its devices."""
    command = build_tiny_arguments(tmp_path, "train.log_every=1")
    hosts = launch_two_hosts(command, [*command, "--import", "tests.train.accelerator_memory"])
    wait_until(lambda: count_logged_steps(tmp_path) >= 31, hosts[1])
    hosts[1].terminate()
    assert [host.wait(60) for host in hosts] == [143, 143], [host.stderr.read() for host in hosts]
    actual, expected = read_metrics_log(tmp_path), read_metrics_log(tiny_run)
    last_step = actual[-1]["step"]
    assert last_step < 60
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(last_step)]
    mean_loss = np.mean(read_metric(tmp_path, "loss")[:10])
    assert mean_loss == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert actual[29]["validation_mae"] == pytest.approx(expected[2]["validation_mae"], rel=0.02)

    assert run_cli(*build_tiny_arguments(tmp_path)) == 0  # Resume on one host.
    chex.assert_trees_all_close(
        read_run_model(tmp_path).parts, read_run_model(tiny_run).parts, atol=0.02
    )


def test_hosts_reject_unshared_workdir(tmp_path, launch_two_hosts):
    for host in launch_two_hosts(*(build_tiny_arguments(tmp_path / name) for name in "ab")):
        assert host.wait(100) == 1
        assert f"{tmp_path / 'b'}: is not shared" in host.stderr.read()


def test_hosts_reject_unshared_compilation_cache(tmp_path, launch_two_hosts):
    variables = [{"JAX_COMPILATION_CACHE_DIR": str(tmp_path / name)} for name in "ab"]
    command = build_tiny_arguments(tmp_path / "run", "train.steps=0")
    for host in launch_two_hosts(command, command, variables=variables):
        assert host.wait(100) == 1
        assert "set JAX_COMPILATION_CACHE_DIR" in host.stderr.read()


def test_hosts_run_recipe_stages(tmp_path, launch_two_hosts):
    config_path = write_config(tmp_path, 'extends = "smoke"\n[stages.a]\n[stages.b]')
    overrides = [*TINY, "train.steps=0", "stages.b.data.validation_share=0"]
    command = ["train", "--config", config_path, "--workdir", tmp_path / "run", "--set", *overrides]
    hosts = launch_two_hosts(command, command)
    assert [host.wait(100) for host in hosts] == [0, 0], [host.stderr.read() for host in hosts]
    assert read_run_model(tmp_path / "run").provenance["parent"]["stage"] == "a"


@pytest.fixture
def forbid_cluster_detection(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("initialized"))
    monkeypatch.setenv("SLURM_JOB_ID", "1")


@pytest.mark.usefixtures("forbid_cluster_detection")
def test_single_host_run_skips_cluster_detection(tmp_path):
    assert run_cli(*build_tiny_arguments(tmp_path, "train.steps=0")) == 0


@pytest.mark.usefixtures("forbid_cluster_detection")
def test_cluster_options_must_be_complete(tmp_path, assert_cli_error):
    command = [*build_tiny_arguments(tmp_path), "--hosts", 2]
    assert_cli_error(command, "--coordinator", "--host-index")


@pytest.mark.parametrize(("status", "expected_output"), [(0, ""), (1, ""), (143, "requeue 7\n")])
def test_documented_slurm_script_requeues_after_sigterm(
    pytestconfig, tmp_path, status, expected_output
):
    (page_path,) = (pytestconfig.rootpath / "docs").rglob("cloud.md")
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", page_path.read_text(), re.DOTALL)
    assert re.search(r"(?m)^#SBATCH .*--time=", script)
    stubs = {"srun": f"#!/bin/sh\nexit {status}", "scontrol": '#!/bin/sh\necho "$@"'}
    for name, text in (stubs | {"job": script}).items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7"}
    job = subprocess.run(tmp_path / "job", env=environment, capture_output=True, text=True)
    assert (job.stdout, job.returncode) == (expected_output, status)

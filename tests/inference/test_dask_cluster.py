import os
import time
from dataclasses import replace
from pathlib import Path

import distributed
import pytest

import pdfnet_jax
from pdfnet_jax.inference import dask_cluster
from pdfnet_jax.inference.dask_cluster import run_jobs_on_cluster
from pdfnet_jax.inference.jobs import PredictOptions, plan_jobs
from tests.helpers import read_directory, run_cli, save_image, write_raster
from tests.inference.helpers import LOOPBACK_CLUSTER_OPTIONS, draw_bar_grid


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(n_workers=2, **LOOPBACK_CLUSTER_OPTIONS) as cluster:
        yield cluster


def run_predict(output_directory, *options):
    outputs = "--out", output_directory, "--polygons", "--layer", f"{output_directory}/all.csv"
    status = run_cli("predict", "in", *outputs, *options)
    contents = read_directory(Path(output_directory))
    return status, {path.name: content for path, content in contents.items()}


@pytest.mark.parametrize(("options", "kills_worker"), [([], True), (["--window=300"], False)])
def test_cluster_matches_local_run(
    context_detector, cluster, tmp_path, monkeypatch, capsys, options, kills_worker
):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "in/large.tif", draw_bar_grid(900, 1500))
    write_raster(tmp_path / "in/small.tif", draw_bar_grid(200, 300))
    (tmp_path / "in/broken.png").write_text("not an image")
    expected, expected_output = run_predict("local", *options), capsys.readouterr().out
    client_pid, kill_marker, logits = os.getpid(), tmp_path / "killed", context_detector.logits

    def compute_logits_or_exit(images):
        assert os.getpid() != client_pid
        if images.any() and kills_worker and not kill_marker.exists():
            kill_marker.touch()
            os._exit(1)
        return logits(images)

    detector = replace(context_detector, logits=compute_logits_or_exit)
    monkeypatch.setattr(pdfnet_jax, "load", lambda *_, **__: detector)
    options = [*options, "--scheduler", cluster.scheduler_address]
    assert run_predict("cluster", *options) == expected
    assert (expected[0], len(expected[1]), kill_marker.exists()) == (1, 5, kills_worker)
    assert capsys.readouterr().out.splitlines()[:3] == expected_output.splitlines()[:3]
    (tmp_path / "cluster/small.tif").unlink()
    assert run_predict("cluster", *options) == expected
    assert "Wrote 1 of 3 maps" in capsys.readouterr().out


@pytest.mark.usefixtures("context_detector")
def test_invalid_scheduler_address_fails(tmp_path, assert_cli_error):
    image = save_image(tmp_path / "a.png", draw_bar_grid(50, 50))
    assert_cli_error(
        ["predict", image, "--out", tmp_path / "o", "--scheduler=nothing://a"], "--scheduler"
    )


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def jobs(tmp_path):
    image = save_image(tmp_path / "a.png", draw_bar_grid(50, 50))
    return plan_jobs([image], tmp_path / "out", PredictOptions())


@pytest.fixture
def threaded_cluster():
    with distributed.LocalCluster(
        n_workers=0, processes=False, **LOOPBACK_CLUSTER_OPTIONS
    ) as cluster:
        yield cluster


def test_disconnected_client_leaves_no_model_on_cluster(context_detector, threaded_cluster, jobs):
    threaded_cluster.scale(1)
    results = run_jobs_on_cluster(threaded_cluster.scheduler_address, context_detector, jobs)
    next(results)
    scheduler, (worker,) = threaded_cluster.scheduler, threaded_cluster.workers.values()

    def count_plugins():
        names = [*scheduler.plugins, *scheduler.worker_plugins, *worker.plugins]
        return sum(name.startswith("pdfnet") for name in names)

    assert count_plugins() == 3
    (connection,) = scheduler.client_comms.values()
    scheduler.loop.add_callback(connection.comm.abort)  # The scheduler's view of a killed client.
    wait_until(lambda: count_plugins() == 0)
    results.close()


def test_scheduler_without_workers_logs_warning(
    context_detector, threaded_cluster, jobs, monkeypatch
):
    messages = []

    def add_worker(message):
        messages.append(message)
        threaded_cluster.scale(1)

    monkeypatch.setattr(dask_cluster.logger, "warning", add_worker)
    address = threaded_cluster.scheduler_address
    (result,) = run_jobs_on_cluster(address, context_detector, jobs)
    assert result.error is None
    assert [address in message and "no workers" in message for message in messages] == [True]

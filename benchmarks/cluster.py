"""Benchmark of two single-core Dask workers against one."""

import os
from functools import partial

from benchmarks.benchmark import Benchmark
from benchmarks.commands import set_up_predict
from pdfnet_jax.allocator import tune_memory


def build_workers_benchmark(config):
    """Benchmark prediction of the test images on a local Dask cluster."""
    paths = sorted((config.data_directory / "test-images").absolute().iterdir())
    implementations = {
        label: partial(_set_up_cluster, worker_count, paths, config.scratch_directory / label)
        for label, worker_count in (("two workers", 2), ("one worker", 1))
    }
    title = "Prediction on a local cluster of single-core workers, per test image"
    return Benchmark(title, implementations, item_count=len(paths), warm_up=False)


def _set_up_cluster(worker_count, paths, output_directory):
    from distributed import Client, LocalCluster

    from pdfnet_jax.inference.dask_cluster import run_jobs_on_cluster

    loopback_options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    cluster = LocalCluster(n_workers=worker_count, threads_per_worker=1, **loopback_options)
    with Client(cluster) as client:
        for address, core in zip(client.nthreads(), os.sched_getaffinity(0), strict=False):
            client.run(_pin_to_core, core, workers=[address])

    def run_jobs(detector, jobs):
        return run_jobs_on_cluster(cluster.scheduler_address, detector, jobs)

    # Warm up, so that each worker compiles the model.
    set_up_predict("light", paths[:8], output_directory, run_jobs)()
    return set_up_predict("light", paths, output_directory, run_jobs)


def _pin_to_core(core):
    tune_memory()
    for thread_id in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread_id), {core})

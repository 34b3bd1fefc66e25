"""Runs a batch on a Dask cluster, whose scheduler places the tasks and retries lost ones.

A task is normally one whole image. A scene that would leave workers idle is split: the workers
predict its windows, and this process blends them exactly as it would its own.
"""

import asyncio
import functools
import logging
import math
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import SaliencyMap
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import Window, get_window_shape
from pdfnet_jax.inference.batch import (
    JobResult,
    JobStatus,
    create_log_once,
    open_job_scene,
    run_job,
)
from pdfnet_jax.inference.detector import Detector
from pdfnet_jax.inference.jobs import Job, resolve_job_paths
from pdfnet_jax.inference.pipeline import bind_predictor
from pdfnet_jax.inference.planning import TilingPlan
from pdfnet_jax.inference.sliding_window import PredictWindows

try:
    import distributed
except ImportError as error:
    raise InputError('`scheduler` requires Dask; run pip install ".[dask]"') from error

logger = logging.getLogger(__name__)

_MAX_WINDOWS_PER_TASK, _MAX_PIXELS_PER_TASK = 8, 4_000_000
_MAX_UNSPLIT_PIXELS = 100_000_000
_PENDING_TASKS_PER_THREAD = 3
_CONNECT_TIMEOUT_SECONDS = 15
_WORKER_POLL_SECONDS = 10


def run_jobs_on_cluster(
    address: str, detector: Detector, jobs: Sequence[Job]
) -> Iterator[JobResult]:
    """Run `jobs` as `run_jobs` does, on the cluster whose scheduler is at `address`.

    The workers must see the inputs and the outputs under the same paths as this process.
    """
    protected_paths, log = resolve_job_paths(jobs), create_log_once()
    with _connect_client(address) as client, _warn_without_workers(client, address):
        plugin_name = f"pdfnet-{uuid.uuid4()}"
        client.register_plugin(_CleanupPlugin(client.id, plugin_name), plugin_name)
        client.register_plugin(_DetectorPlugin(detector, protected_paths), plugin_name)
        try:
            has_few_jobs = len(jobs) < 2 * max(len(client.nthreads()), 1)
            max_pixels = 0 if has_few_jobs else _MAX_UNSPLIT_PIXELS
            is_split = {j: j.is_large and math.prod(j.header.shape) > max_pixels for j in jobs}
            jobs_by_future = {
                client.submit(_run_job_task, plugin_name, _Opaque(job), pure=False): job
                for job in jobs
                if not is_split[job]
            }
            for job in filter(is_split.get, jobs):
                create_predictor = partial(_bind_cluster, client, plugin_name, job)
                try:
                    yield run_job(detector, job, protected_paths, log, create_predictor)
                except distributed.KilledWorker as error:
                    yield _build_killed_result(job, error)
            for future in distributed.as_completed(jobs_by_future, loop=client.loop):
                try:
                    result, messages = future.result()
                except distributed.KilledWorker as error:
                    result, messages = _build_killed_result(jobs_by_future[future], error), []
                for key, message in messages:
                    log(key, message)
                yield result
                future.release()
        finally:
            if client.status == "running":
                with suppress(ValueError):  # After a lost connection, `_CleanupPlugin` has run.
                    client.unregister_worker_plugin(plugin_name)


@contextmanager
def _connect_client(address: str) -> Iterator[distributed.Client]:
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"`scheduler` {address}: cannot connect: {error}") from error
    with client:
        try:
            yield client
        except distributed.client.FutureCancelledError as error:
            raise InputError(f"`scheduler` {address}: stopped; rerun to resume") from error


@contextmanager
def _warn_without_workers(client: distributed.Client, address: str) -> Iterator[None]:
    """Log a warning each time the cluster is left without workers. They may be in a job queue."""
    had_workers, is_finished = True, threading.Event()

    def check_workers() -> None:
        nonlocal had_workers
        has_workers = bool(client.nthreads())
        if had_workers and not has_workers:
            logger.warning(f"The scheduler at {address} has no workers; waiting for one to join")
        had_workers = has_workers

    def poll_workers() -> None:
        with suppress(OSError):  # The main thread reports a lost scheduler.
            while not is_finished.wait(_WORKER_POLL_SECONDS) and client.status == "running":
                check_workers()

    check_workers()
    threading.Thread(target=poll_workers, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()


def _build_killed_result(job: Job, error: distributed.KilledWorker) -> JobResult:
    message = f"{job.image}: {error.allowed_failures + 1} workers died on it; give each 2 GB"
    return JobResult(job, JobStatus.FAILED, error=InputError(message))


def _bind_cluster(
    client: distributed.Client, plugin_name: str, job: Job, plan: TilingPlan
) -> PredictWindows:
    def predict_windows(windows: Iterable[Window]) -> Iterator[SaliencyMap]:
        pending: deque[distributed.Future] = deque()
        for group in _group_windows(windows):
            arguments = _Opaque((job, plan, group))
            pending.append(client.submit(_predict_windows_task, plugin_name, arguments, pure=False))
            # The limit is read each time, because workers may join or leave.
            while len(pending) > _PENDING_TASKS_PER_THREAD * max(
                sum(client.nthreads().values()), 1
            ):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    return predict_windows


def _group_windows(windows: Iterable[Window]) -> Iterator[list[Window]]:
    group, pixel_count = [], 0
    for window in windows:
        group.append(window)
        pixel_count += math.prod(get_window_shape(window))
        if len(group) == _MAX_WINDOWS_PER_TASK or pixel_count > _MAX_PIXELS_PER_TASK:
            yield group
            group, pixel_count = [], 0
    if group:
        yield group


class _Opaque:
    """Hides a task argument from Dask, which would traverse and rebuild dataclasses and tuples."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _DetectorPlugin(distributed.WorkerPlugin):
    """Sends the client's detector once to each worker, including workers that join later."""

    def __init__(self, detector: Detector, protected_paths: set[Path]) -> None:
        self.detector, self.protected_paths = detector, protected_paths

    async def setup(self, worker: distributed.Worker) -> None:
        self.open_cached_scene = functools.lru_cache(maxsize=2)(self._open_scene)
        blank = np.zeros((self.detector.size, self.detector.size, 3), np.uint8)
        # Compile here, or else each of the worker's threads would.
        await asyncio.to_thread(self.detector.predictor, [blank], is_window=True)

    def _open_scene(self, job: Job) -> tuple[Scene, AbstractContextManager]:
        """Opening samples the whole scene, so it stays open until the cache drops the context."""
        context = open_job_scene(self.detector, job)
        return context.__enter__(), context


class _CleanupPlugin(distributed.SchedulerPlugin):
    """Removes a client's `_DetectorPlugin` when that client disconnects, even if it was killed."""

    def __init__(self, client_id: str, plugin_name: str) -> None:
        self.client_id, self.plugin_name = client_id, plugin_name

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        if client != self.client_id:
            return
        scheduler.remove_plugin(self.plugin_name)
        if self.plugin_name in scheduler.worker_plugins:
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.plugin_name)


def _run_job_task(plugin_name: str, job: _Opaque) -> tuple[JobResult, list[tuple]]:
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    messages: list[tuple] = []
    result = run_job(
        plugin.detector, job.value, plugin.protected_paths, lambda *entry: messages.append(entry)
    )
    return result, messages


def _predict_windows_task(plugin_name: str, arguments: _Opaque) -> list[SaliencyMap]:
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    job, plan, windows = arguments.value
    scene, _context = plugin.open_cached_scene(job)
    with scene.cache_rows(get_window_shape(windows[0])[0]):
        return list(bind_predictor(plugin.detector.predictor, scene, plan)(windows))

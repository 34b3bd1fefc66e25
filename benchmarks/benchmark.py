"""The benchmark harness: times implementations in separate processes and compares their outputs."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdfnet_jax.allocator import tune_memory

TABLE_HEADER = ["", "ms", "ratio", "peak MB", "difference"]
# The implementations alternate in short rounds, so that system noise affects all of them equally.
_MIN_TOTAL_SECONDS = 5
_MIN_ROUND_SECONDS = 0.5

# The state of a worker process.
_workload = None
_subprocess_peak_rss = []


@dataclass(frozen=True)
class BenchmarkConfig:
    """The inputs and options that all benchmarks receive.

    Attributes:
        data_directory: The ORSSD data set.
        scratch_directory: A temporary directory for generated inputs and outputs.
        precision: The matmul precision of the networks, "float32" or "bfloat16".
        use_gpu: Whether the networks run on a GPU.
    """

    data_directory: Path
    scratch_directory: Path
    precision: str
    use_gpu: bool


@dataclass(frozen=True)
class Benchmark:
    """One task, with the implementation under test first and its baselines after it.

    Attributes:
        title: The title of the result table.
        implementations: Picklable setup functions, by label. Each runs untimed in its own process
            and returns the workload: a function without arguments, which is timed. A workload
            returns the numbers to compare, or None.
        tolerance: The maximum difference of a baseline's output from the first output, relative to
            the largest magnitude in the first output.
        item_count: The number of items, such as images, per workload call. Times are per item.
        warm_up: Whether to call each workload once before timing it.
    """

    title: str
    implementations: dict[str, Callable]
    tolerance: float = 1e-4
    item_count: int = 1
    warm_up: bool = True

    def run(self):
        """Return the rows of the result table, and whether all outputs are within `tolerance`.

        A row's time is that of the fastest call, and its ratio is relative to the first row's.
        """
        rounds_by_label = self._measure_rounds()
        first_rounds = next(iter(rounds_by_label.values()))
        first_seconds, expected = _get_min_seconds(first_rounds), first_rounds[0].output
        rows, outputs_match = [], True
        for label, rounds in rounds_by_label.items():
            seconds, actual, difference = _get_min_seconds(rounds), rounds[0].output, None
            if rounds is not first_rounds and actual is not None and expected is not None:
                error = np.abs(np.subtract(actual, expected)).max() / np.abs(expected).max()
                difference = f"{error:.0e}"
                outputs_match = outputs_match and error <= self.tolerance
            milliseconds, ratio = 1000 * seconds / self.item_count, seconds / first_seconds
            peak_memory = f"{rounds[-1].peak_memory_mb:,.0f}"
            rows.append([label, f"{milliseconds:,.2f}", f"{ratio:.2f}", peak_memory, difference])
        return rows, outputs_match

    def _measure_rounds(self):
        with ExitStack() as stack:
            workers = {
                label: stack.enter_context(_create_worker()) for label in self.implementations
            }
            for label, set_up in self.implementations.items():
                workers[label].submit(_set_up_workload, set_up, self.warm_up).result()
            rounds_by_label = {label: [] for label in workers}
            while pending_labels := [
                label
                for label, rounds in rounds_by_label.items()
                if sum(result.total_seconds for result in rounds) < _MIN_TOTAL_SECONDS
            ]:
                for label in pending_labels:
                    rounds_by_label[label].append(workers[label].submit(_run_round).result())
        return rounds_by_label


class _RoundResult(NamedTuple):
    total_seconds: float
    min_seconds: float
    peak_memory_mb: float  # Since the start of the process.
    output: Any  # Of the round's first call.


def defer_call(function, *arguments):
    """Return a setup function that prepares nothing, and whose workload is the given call."""
    return partial(partial, function, *arguments)


def call_in_subprocess(function, *arguments):
    """Return `function(*arguments)`, computed in a new process.

    A child inherits its parent's peak memory, so the main process must not allocate much.
    """
    with _create_worker() as worker:
        return worker.submit(function, *arguments).result()


def run_python(*arguments):
    """Run the Python interpreter. Its peak memory is reported in place of the calling worker's."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    _subprocess_peak_rss.append(usage.ru_maxrss)


def run_pdfnet(*arguments):
    """Run the `pdfnet` command with `run_python`."""
    run_python("-m", "pdfnet_jax", *arguments)


def _create_worker():
    """Create a process pool of size 1. Baselines get the CLI's allocator settings too."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), tune_memory)


def _set_up_workload(set_up, warm_up):
    global _workload
    _workload = set_up()
    if warm_up:
        _workload()


def _run_round():
    durations, outputs = [], []
    while sum(durations) < _MIN_ROUND_SECONDS:
        start = time.perf_counter()
        outputs[1:] = [_workload()]  # Retain only the first and the latest output.
        durations.append(time.perf_counter() - start)
    peak_rss = max(_subprocess_peak_rss or [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss])
    return _RoundResult(sum(durations), min(durations), peak_rss / 1000, outputs[0])


def _get_min_seconds(rounds):
    return min(result.min_seconds for result in rounds)

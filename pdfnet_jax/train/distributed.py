"""Collective operations for multi-host training. They also work in a single process.

Except for `is_primary`, every process must call these functions, in the same order.
"""

import functools
import hashlib
import ipaddress
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import jax
import numpy as np
from jax.experimental import multihost_utils

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.buckets import to_location, translate_bucket_errors, write_file

_MAX_MESSAGE_BYTES = 1024


def initialize_cluster(
    coordinator: str | None = None,
    process_count: int | None = None,
    process_index: int | None = None,
) -> None:
    """Connect to the other hosts. Without arguments, JAX detects a TPU slice or Slurm job.

    Args:
        coordinator: The address of process 0, as `HOST:PORT`.
        process_count: Number of processes, one per host.
        process_index: Index of this process.
    """
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if _is_loopback(coordinator) else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot connect to the other hosts ({error}); "
            "check `coordinator`, `process_count` and `process_index`"
        ) from error
    multihost_utils.sync_global_devices("initialized")


def is_primary() -> bool:
    """Return whether this is the primary process, the only one that writes files."""
    return jax.process_index() == 0


def run_on_all[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in every process. An input or I/O error is raised in all, so none hangs."""
    if jax.process_count() == 1:
        return function()
    local_error: Exception | None = None
    try:
        result = function()
    except (InputError, OSError) as error:
        local_error = error
    messages = _all_gather_text(str(local_error or ""))
    if local_error:
        raise local_error
    for process_index, message in enumerate(messages):
        if message:
            raise InputError(f"host {process_index}: {message}")
    return result


def run_on_primary[Result](function: Callable[[], Result]) -> Result | None:
    """Call `function` in the primary process. The others wait for it, and return None."""
    return run_on_all(lambda: function() if is_primary() else None)


def primary_only[**Parameters](function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Decorate a function that every process calls, so that only the primary executes it."""

    @functools.wraps(function)
    def call_on_primary(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        run_on_primary(lambda: function(*args, **kwargs))

    return call_on_primary


def run_primary_first[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the primary process, then in the others, which may share its cache."""
    primary_result = run_on_primary(function)
    return run_on_all(lambda: function() if primary_result is None else primary_result)


def broadcast_from_primary[Tree](tree: Tree) -> Tree:
    """Return the primary process's `tree`. Every process passes arrays of the same shapes."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def all_reduce_max(value: int) -> int:
    """Return the maximum of `value` over all processes."""
    return max(map(int, _all_gather_text(f"{value:d}")))


def require_equal_across_hosts(text: str, description: str) -> None:
    """Raise an `InputError` that names `description` unless all processes pass the same `text`."""
    if len(set(_all_gather_text(hashlib.sha256(text.encode()).hexdigest()))) > 1:
        raise InputError(f"the hosts differ in {description}; expected the same on all hosts")


def require_shared_directory(directory: str | os.PathLike, hint: str) -> None:
    """Raise an `InputError` with `hint` unless all processes see the primary's writes."""
    if jax.process_count() == 1:
        return
    token = broadcast_from_primary(np.frombuffer(uuid.uuid4().bytes, np.uint8))
    probe_path = to_location(directory) / f".probe-{token.tobytes().hex()}"

    def require_probe_file() -> None:
        with translate_bucket_errors(directory):
            if not probe_path.exists():
                raise InputError(f"{directory}: is not shared between the hosts; {hint}")

    run_on_primary(lambda: write_file(probe_path, b""))
    try:
        run_on_all(require_probe_file)
    finally:
        run_on_primary(probe_path.unlink)


def map_across_hosts[Item](
    function: Callable[[Sequence[Item]], Sequence[Sequence[float]]],
    items: Sequence[Item],
    column_count: int,
) -> np.ndarray:
    """Shard `items` over the processes, and gather the rows of `function(shard)` on all.

    Returns:
        A float32 array of shape (len(items), column_count).
    """
    rows = np.zeros((len(items), column_count), np.float32)
    shard = slice(jax.process_index(), None, jax.process_count())
    rows[shard] = np.reshape(function(items[shard]), (-1, column_count))
    return rows if jax.process_count() == 1 else multihost_utils.process_allgather(rows).sum(axis=0)


def _is_loopback(address: str | None) -> bool:
    host = (address or "").rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _all_gather_text(text: str) -> list[str]:
    if jax.process_count() == 1:
        return [text]
    padded = text.encode(errors="replace")[:_MAX_MESSAGE_BYTES].ljust(_MAX_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row.tobytes().decode(errors="replace").strip() for row in rows]

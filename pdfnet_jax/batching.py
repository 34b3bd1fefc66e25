"""Dynamic batching: examples from many threads are grouped into batches for all local devices."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

_BATCHES_IN_FLIGHT = 3  # Per device: one uploads while one computes and one downloads.
_PARTIAL_BATCH_SIZES = (1, 8)
_MAX_BATCH_BYTES = 40 * 2**20


class _Request(NamedTuple):
    arrays: tuple[np.ndarray, ...]
    future: Future


def get_accelerators() -> list[Any]:
    """Return the local devices that are not CPUs."""
    return [device for device in jax.local_devices() if device.platform != "cpu"]


class DeviceBatcher:
    """Calls `function(params, *arrays)` in batches, with a replica of `params` on each device.

    A caller that finds a free slot runs whatever is queued, so no example waits for a batch to
    fill. A batch is padded to one of three sizes, so each shape compiles at most three times. It
    costs one upload, one dispatch and one download.

    Args:
        function: The jitted model. It must treat the examples of a batch independently.
        params: Its parameters.
        devices: The default is all local accelerators. With none, calls go directly to `function`,
            because a CPU gains nothing from batches and runs several calls at once.
        max_batch_size: The size of a full batch, unless its examples are too large for that.
    """

    def __init__(
        self,
        function: Callable[..., jax.Array],
        params: Any,
        devices: Sequence[Any] | None = None,
        max_batch_size: int = 32,
    ) -> None:
        self._function, self._params, self._max_batch_size = function, params, max_batch_size
        devices = get_accelerators() if devices is None else devices
        replicas = [(device, jax.device_put(params, device)) for device in devices]
        self._free_slots = deque(replicas * _BATCHES_IN_FLIGHT)
        self._queues: dict[tuple, deque[_Request]] = {}  # By the shapes of the arrays.
        self._condition = threading.Condition()
        self._compile_locks: dict[tuple, threading.Lock] = {}
        self.capacity = 2 * max_batch_size * len(devices)  # One batch fills while one runs.

    def __reduce__(self) -> tuple:
        """Pickle without the devices, so that another process uses its own."""
        return DeviceBatcher, (self._function, self._params, None, self._max_batch_size)

    def __call__(self, *arrays: np.ndarray) -> Any:
        """Return the model's output for `arrays`, which share a batch axis. It is thread-safe."""
        if not self.capacity:
            return self._function(self._params, *arrays)
        requests = [_Request(example, Future()) for example in zip(*arrays, strict=True)]
        with self._condition:
            queue = self._queues.setdefault(tuple(array.shape[1:] for array in arrays), deque())
            queue += requests
        full_size = self._get_full_batch_size(requests[0])
        # Batches leave the queue in order, so the last request is the last to start.
        while slot_and_batch := self._acquire_batch(queue, requests[-1].future, full_size):
            self._run_batch(*slot_and_batch, full_size)
        return np.stack([request.future.result() for request in requests])

    def _get_full_batch_size(self, request: _Request) -> int:
        example_bytes = sum(array.nbytes for array in request.arrays)
        return min(self._max_batch_size, max(_MAX_BATCH_BYTES // example_bytes, 1))

    def _acquire_batch(
        self, queue: deque[_Request], future: Future, full_size: int
    ) -> tuple[tuple, list[_Request]] | None:
        """Wait for a free slot and take a batch, or return None once `future` has started."""
        with self._condition:
            self._condition.wait_for(lambda: future.running() or future.done() or self._free_slots)
            if future.running() or future.done():
                return None
            batch = [queue.popleft() for _ in range(min(len(queue), full_size))]
            for request in batch:
                request.future.set_running_or_notify_cancel()
            return self._free_slots.popleft(), batch

    def _run_batch(self, slot: tuple, batch: list[_Request], full_size: int) -> None:
        device, replica = slot
        try:
            batch_size = min(
                size for size in (*_PARTIAL_BATCH_SIZES, full_size) if size >= len(batch)
            )
            columns = zip(*(request.arrays for request in batch), strict=True)
            inputs = jax.device_put([_pad_batch(column, batch_size) for column in columns], device)
            # Dispatch is asynchronous and brief, but only one thread should compile.
            key = device, *(array.shape for array in inputs)
            with self._compile_locks.setdefault(key, threading.Lock()):
                outputs = self._function(replica, *inputs)
            for request, output in zip(batch, jax.device_get(outputs), strict=False):
                request.future.set_result(output)
        except BaseException as error:  # Each caller with an example in this batch raises it.
            for request in batch:
                request.future.set_exception(error)
        finally:
            with self._condition:
                self._free_slots.append(slot)
                self._condition.notify_all()


def _pad_batch(examples: Sequence[np.ndarray], batch_size: int) -> np.ndarray:
    """Stack `examples`, followed by zeros. The kernel maps zero pages lazily, at no copy."""
    batch = np.zeros((batch_size, *examples[0].shape), examples[0].dtype)
    np.stack(examples, out=batch[: len(examples)])
    return batch

"""The batches of a run: gathered on the devices if the data set fits there, or else streamed.

Both ways give the same batches. Augmentation is part of the training step.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.data.batches import Batch, TrainingData, stack_examples
from pdfnet_jax.train.forward import DEVICE_AXIS
from pdfnet_jax.train.run_config import Config

_PREFETCH_THREADS = 2


def iterate_batches(data: TrainingData, config: Config, first_step: int) -> Generator[Batch]:
    """Yield this process's shard of each step's batch, from `first_step` to the last step."""
    options: dict[str, Any] = {
        "size": config.train.batch_size,
        "seed": config.train.seed,
        "shard": (jax.process_index(), jax.process_count()),
        "with_donors": config.augment.copy_paste_probability > 0,
    }
    steps, devices = range(first_step, config.train.steps), jax.local_devices()
    example_bytes = sum(array.nbytes for array in jax.tree.leaves(stack_examples(data.train[:1])))
    max_bytes = config.train.data_memory_fraction * get_memory_limit(devices[0])
    if example_bytes * len(data.train) <= max_bytes:
        gather_batch = _place_on_devices(data, devices)
        yield from (gather_batch(*data.get_batch_indices(step, **options)) for step in steps)
    else:
        get_batch = partial(data.get_batch, **options)
        yield from map_in_threads(get_batch, steps, thread_count=_PREFETCH_THREADS)


def get_memory_limit(device: Any) -> int:
    """Return the memory of an accelerator in bytes. A CPU has none of its own."""
    return (device.memory_stats() or {}).get("bytes_limit", 0)


def _place_on_devices(data: TrainingData, devices: Sequence[Any]) -> Callable[..., Batch]:
    """Copy all examples to each device, and return a function from indices to their batch."""
    mesh = Mesh(devices, (DEVICE_AXIS,))
    replicated, sharded = (
        NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec(DEVICE_AXIS))
    )
    dataset = jax.device_put(stack_examples(data.train), replicated)
    gather = jax.jit(_gather_batch, out_shardings=sharded)

    def gather_batch(indices: np.ndarray, donor_indices: np.ndarray | None) -> Batch:
        return gather(dataset, *jax.device_put((indices, donor_indices), sharded))

    return gather_batch


def _gather_batch(dataset: Batch, indices: jax.Array, donor_indices: jax.Array | None) -> Batch:
    batch = jax.tree.map(lambda array: array[indices], dataset)
    if donor_indices is None:
        return batch
    return batch._replace(
        donor_images=dataset.images[donor_indices], donor_masks=dataset.masks[donor_indices]
    )

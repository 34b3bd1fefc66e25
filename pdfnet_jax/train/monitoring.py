"""Training progress: TensorBoard events, sample predictions, curves and the progress bar."""

import io
import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tqdm import tqdm

from pdfnet_jax.data.batches import Example
from pdfnet_jax.geo.arrays import RGB, to_uint8
from pdfnet_jax.inference.predictor import Predictor
from pdfnet_jax.io.images import encode_png
from pdfnet_jax.train import distributed

logger = logging.getLogger(__name__)

METRIC_LABELS = {"validation_s_measure": "S", "validation_mae": "MAE"}


class EventWriter:
    """A synchronous writer of TensorBoard event files.

    `SummaryWriter` uses a background thread, which dies on a full disk and then blocks the run.
    """

    def __init__(self, directory: Path, *, first_step: int) -> None:
        directory.mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        filename = f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        self._writer = RecordWriter(str(directory / filename))
        self._write_event(0, file_version="brain.Event:2")
        # This makes TensorBoard discard what a killed run logged after its last checkpoint.
        self._write_event(first_step, session_log={"status": "START"})

    def write_scalars(self, record: Mapping[str, Any]) -> None:
        """Write the values of a metrics record at its `step`."""
        values = [{"tag": name, "simple_value": record[name]} for name in record if name != "step"]
        self._write_event(record["step"], summary={"value": values})

    def write_image(self, tag: str, pixels: RGB, step: int) -> None:
        """Write an image summary."""
        height, width, _ = pixels.shape
        image = {"height": height, "width": width, "encoded_image_string": encode_png(pixels)}
        self._write_event(step, summary={"value": [{"tag": tag, "image": image}]})

    def close(self) -> None:
        """Close the event file."""
        self._writer.close()

    def _write_event(self, step: int, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())
        self._writer.flush()


def draw_sample_sheet(examples: Sequence[Example], predictor: Predictor) -> RGB:
    """Draw one row per example: the image, the ground truth and the prediction."""

    def add_border(panel: np.ndarray) -> RGB:
        rgb = np.broadcast_to(np.atleast_3d(panel), (*panel.shape[:2], 3))
        return np.pad(rgb, ((2, 2), (2, 2), (0, 0)), constant_values=128)

    rows = (
        (example.image, example.mask, to_uint8(predictor([example.image])[0]))
        for example in examples
    )
    return np.vstack([np.hstack([add_border(panel) for panel in row]) for row in rows])


def draw_curves(records: Sequence[Mapping[str, Any]]) -> bytes:
    """Plot the loss and the validation metrics against the step, and return a PNG."""
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end of a run.

    titles = {"loss": "Loss"} | {key: f"Validation {label}" for key, label in METRIC_LABELS.items()}
    logged_keys = [key for key in titles if any(key in record for record in records)]
    figure = Figure(figsize=(4 * len(logged_keys), 3), layout="constrained")
    for index, key in enumerate(logged_keys, 1):
        axes = figure.add_subplot(1, len(logged_keys), index, title=titles[key], xlabel="Step")
        points = [(record["step"], record[key]) for record in records if key in record]
        axes.plot(*zip(*points, strict=True), marker=".")
        axes.grid(alpha=0.3)
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def create_progress_bar(completed_steps: int, total_steps: int) -> tqdm:
    """Return a progress bar over the remaining step numbers, shown by the primary process."""
    return tqdm(
        range(completed_steps + 1, total_steps + 1),
        initial=completed_steps,
        total=total_steps,
        unit="step",
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # Each update is a new line in a log file.
        maxinterval=60,
        disable=not distributed.is_primary(),
    )


def log_message(message: str) -> None:
    """Log `message` in the primary process without corrupting the progress bar."""
    if distributed.is_primary():
        with tqdm.external_write_mode(sys.stderr):
            logger.info(message)


@contextmanager
def log_compilation(description: str) -> Iterator[None]:
    """Log the start and the duration of the compilation that `description` names."""
    log_message(f"Compiling {description}; the first time, this can take minutes")
    start_time = time.monotonic()
    yield
    log_message(f"Compiled in {time.monotonic() - start_time:.0f} s")

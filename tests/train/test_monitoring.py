import inspect
import io
import itertools
import re
import struct

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from pdfnet_jax.train import monitoring
from tests.helpers import build_tiny_arguments, read_metrics_log, run_cli


@pytest.fixture
def summary_values(tiny_run):
    """The TensorBoard summary values of `tiny_run`, by tag and step."""
    (path,) = (tiny_run / "tensorboard").iterdir()
    content, values = path.read_bytes(), {}
    while content:  # Each TFRecord is a length, a checksum, the event and a checksum.
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        values |= {(value.tag, event.step): value for value in event.summary.value}
    return values


def test_event_scalars_match_metrics_log(tiny_run, summary_values):
    tags = ("loss", "loss/cross_entropy", "loss/iou", "images_per_second")
    for record, tag in itertools.product(read_metrics_log(tiny_run), tags):
        assert summary_values[tag, record["step"]].simple_value == pytest.approx(record[tag])


def test_sample_sheet_shows_masks_and_predictions(summary_values):
    png = summary_values["predictions", 60].image.encoded_image_string
    with Image.open(io.BytesIO(png)) as sheet:
        panels = np.asarray(sheet).reshape(-1, 68, 3, 68, 3)[:, 2:-2, :, 2:-2]
    _, masks, predictions = np.moveaxis(panels, 2, 0) / 255
    assert np.isin(masks, (0, 1)).mean() > 0.9 > masks.mean() > 0
    assert 0 < abs(masks - predictions).mean() < 0.3


def test_curves_have_three_panels(tiny_run):
    with Image.open(tiny_run / "curves.png") as curves:
        assert curves.size == (1200, 300)


def test_monitoring_imports_only_public_tensorboardx_names():
    imports = re.findall(r"(?m)^from (tensorboardX\S*) import (.*)", inspect.getsource(monitoring))
    # `Event` is the protobuf message of the file format.
    assert imports == [("tensorboardX", "RecordWriter"), ("tensorboardX.proto.event_pb2", "Event")]


def test_console_reports_progress(tmp_path, capsys):
    overrides = ["train.steps=2", "train.checkpoint_every=1"]
    assert run_cli(*build_tiny_arguments(tmp_path, *overrides)) == 0
    stderr = capsys.readouterr().err
    assert "Compiling the training step" in stderr
    for step, record in enumerate(read_metrics_log(tmp_path), 1):
        assert f"Validation at step {step}: S {record['validation_s_measure']:.4f}" in stderr

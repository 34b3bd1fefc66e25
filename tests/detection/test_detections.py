import numpy as np
import pytest

from pdfnet_jax.detection.detections import Detections
from tests.detection.helpers import BARS


@pytest.mark.parametrize("count", [0, 1, 3])
def test_text_round_trip_is_lossless(count):
    detections = Detections(np.array(BARS), np.array([0.1, 1 / 3, 0.999999]))[:count]
    restored = Detections.from_text(detections.to_text())
    assert list(restored.polygons) == list(detections.polygons)
    assert restored.scores.tolist() == detections.scores.tolist()

import numpy as np
import pytest

import pdfnet_jax
from pdfnet_jax.inference.detector import Detector


@pytest.fixture
def context_detector(monkeypatch):
    """Replaces every model by one that depends on the whole window, so a wrong window shows."""
    detector = Detector(lambda x: (x[..., 0] - np.float32(100 + x.mean())) / 16, 64)
    monkeypatch.setattr(pdfnet_jax, "load", lambda *_, **__: detector)
    return detector

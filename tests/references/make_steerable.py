# /// script
# dependencies = ["pyrtools"]
# ///
"""Generate steerable.npz: an image and its steerable pyramid from pyrtools. Use `uv run`."""

from pathlib import Path

import numpy as np
from pyrtools.pyramids import SteerablePyramidFreq

image = np.random.default_rng(0).random((32, 32)).astype(np.float16)
coefficients = SteerablePyramidFreq(image.astype(float), height=3, order=3).pyr_coeffs
bands = {
    f"scale{scale}": np.float32([coefficients[scale, orientation] for orientation in range(4)])
    for scale in range(3)
}
np.savez_compressed(Path(__file__).with_name("steerable.npz"), image=image, **bands)

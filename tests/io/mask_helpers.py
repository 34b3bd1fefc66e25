"""One synthetic ground truth, and a function that encodes it with any values."""

import numpy as np
from scipy import ndimage

from pdfnet_jax.data.synthetic import draw_scene

IMAGE, MASK = draw_scene(2, (96, 128))
BOUNDARY = ndimage.binary_dilation(MASK) & ~MASK
EMPTY = np.zeros_like(MASK)


def encode_mask(codes, mask=MASK, ignored=EMPTY, dtype=np.uint8):
    """Encode with `codes`: the values of the background, the objects and any ignored pixels."""
    return np.array(codes, dtype)[mask + 2 * ignored]

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pdfnet_jax.geo.windows import assemble_blocks, get_window_shape
from pdfnet_jax.inference.sliding_window import blend_windows


@given(st.tuples(st.integers(1, 70), st.integers(1, 70)), st.integers(2, 80))
def test_blend_windows_is_exact_for_pixelwise_model(shape, window_size):
    values = np.random.default_rng(0).random(shape, np.float32)
    values[values > 0.9] = np.nan
    blocks = list(blend_windows(partial(map, values.__getitem__), shape, window_size))
    assert sum(block.saliency.size for block in blocks) == values.size
    np.testing.assert_array_equal(assemble_blocks(blocks, shape), values)


@given(st.tuples(st.integers(65, 300), st.integers(65, 300)))
def test_blend_windows_leaves_no_seam(shape):
    def predict_window(window):
        assert get_window_shape(window) == (64, 64)
        return np.full((64, 64), hash((window[0].start, window[1].start)) % 2, np.float32)

    saliency = assemble_blocks(blend_windows(partial(map, predict_window), shape, 64), shape)
    assert max(np.abs(np.diff(saliency, axis=axis)).max() for axis in (0, 1)) < 0.1

from contextlib import nullcontext

import numpy as np
import shapely

from pdfnet_jax.few_shot.tiles import SceneLabels, read_resized, read_training_data
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import get_window_shape


def test_read_training_data_reads_bounded_area():
    shapes = []

    def read(window):
        shapes.append(shape := get_window_shape(window))
        return np.zeros((*shape, 3), np.uint8), np.ones(shape, bool)

    scene = Scene("large", (30_000, 30_000), read)
    labels = np.array([shapely.box(x, x, x + 35, x + 35) for x in range(100, 29_000, 100)])
    annotations = SceneLabels(scene.shape, 1.0, labels, np.zeros(0, object), shapely.Polygon())
    data = read_training_data([annotations], lambda _: nullcontext(scene), 1.0)
    assert np.prod(shapes, axis=1).sum() < 15e6
    assert sum(bool(len(tile.labels)) for tile in data.tiles) >= 32


def test_read_resized_joins_blocks():
    pixels = np.dstack([np.tile(np.arange(5000) // 20, (40, 1)).astype(np.uint8)] * 3)
    scene = Scene("wide", (40, 5000), lambda w: (pixels[w], np.ones(get_window_shape(w), bool)))
    resized, _ = read_resized(scene, (slice(0, 40), slice(0, 5000)), 1 / 20)
    np.testing.assert_allclose(resized[0, :, 0], np.arange(250), atol=1)

import numpy as np
import shapely
import shapely.affinity

from pdfnet_jax.geo.polygons import rasterize_mask
from pdfnet_jax.geo.windows import get_full_window


def make_bar(column, row, length, width, bearing):
    upright = shapely.box(
        column - width / 2, row - length / 2, column + width / 2, row + length / 2
    )
    return shapely.affinity.rotate(upright, bearing)  # Rows run down, so this is clockwise.


def draw_shapes(*polygons, shape=(200, 400)):
    mask = rasterize_mask(np.array(polygons), get_full_window(shape))
    return np.dstack([np.where(mask, 250, 20).astype(np.uint8)] * 3)


BARS = [
    make_bar(60, 100, 90, 24, 30),
    make_bar(200, 60, 60, 20, 115),
    make_bar(340, 120, 40, 12, 0),
]

import numpy as np
import pytest
import shapely
from shapely.affinity import rotate

from pdfnet_jax.few_shot import boxes


@pytest.mark.parametrize("angle", [0, 20, 45, 90, 135, 170])
def test_to_polygons_inverts_from_polygons(angle):
    expected = rotate(shapely.box(10, 20, 70, 35), angle)
    (actual,) = boxes.to_polygons(boxes.from_polygons(np.array([expected])))
    assert (actual ^ expected).area < 1e-6


def test_to_polygons_keeps_disc_axis_aligned():
    disc = shapely.Point(30, 40).buffer(10)
    (actual,) = boxes.to_polygons(boxes.from_polygons(np.array([disc])))
    np.testing.assert_allclose(actual.bounds, disc.bounds)

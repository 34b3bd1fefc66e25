import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.nms import non_max_suppression, remove_fragments


@pytest.mark.parametrize("metric", ["iou", "ios"])
@given(seed=st.integers(0, 1000), count=st.integers(0, 30))
def test_non_max_suppression_matches_naive_loop(metric, seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (count, 2))
    boxes = shapely.box(*corners.T, *(corners + rng.uniform(5, 30, (count, 2))).T)
    scores = rng.random(count)

    def compute_overlap(a, b):
        return (a & b).area / ((a | b).area if metric == "iou" else min(a.area, b.area))

    expected = []
    for box in boxes[np.argsort(-scores)]:
        if all(compute_overlap(box, kept) <= 0.3 for kept in expected):
            expected.append(box)
    assert list(non_max_suppression(Detections(boxes, scores), 0.3, metric).polygons) == expected


def select_kept_polygons(*polygons):
    return set(remove_fragments(Detections(np.array(polygons), np.ones(len(polygons)))).polygons)


def test_remove_fragments_drops_part_of_object():
    ship, deck = shapely.box(0, 0, 400, 80), shapely.box(20, 20, 70, 60)
    assert select_kept_polygons(deck, ship) == {ship}


def test_remove_fragments_replaces_group_by_members():
    boats = [shapely.box(x, 200, x + 28, 240) for x in (0, 36, 72)]
    assert select_kept_polygons(shapely.box(0, 200, 100, 240), *boats) == set(boats)


def test_remove_fragments_keeps_small_object_inside_large_one():
    lake, boat = shapely.box(1000, 0, 3000, 2000), shapely.box(1500, 500, 1540, 510)
    assert select_kept_polygons(lake, boat) == {lake, boat}

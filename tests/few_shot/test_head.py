import numpy as np
import shapely
from shapely.affinity import rotate

from pdfnet_jax.few_shot import boxes, head
from pdfnet_jax.few_shot.model import decode_detections


def test_decode_detections_separates_touching_oblique_objects(monkeypatch):
    monkeypatch.setattr(head, "_SIZE_GAIN", 0)  # These outputs are exact.
    row = [shapely.box(30, y, 80, y + 12) for y in (38, 50, 62)]
    expected = np.array([rotate(box, 45, (56, 56)) for box in row])
    centers, label_boxes = head.compute_cell_centers((8, 8)), boxes.from_polygons(expected)
    distances = boxes.compute_distances(centers, label_boxes, 1.0)
    offsets = head.encode_boxes(label_boxes[distances.argmin(axis=1)], centers)
    outputs = np.float32(np.column_stack([2 - 4 * distances.min(axis=1), offsets]))
    detections = decode_detections([(outputs.reshape(64, 4, 7), (8, 8), np.ones(2))], 0.1)
    assert len(detections) == 3
    assert (shapely.union_all(detections.polygons) ^ shapely.union_all(expected)).area < 0.1

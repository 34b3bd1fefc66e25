import numpy as np
import pytest

from tests.geo.helpers import (
    BOX_MASK,
    GEOREFERENCES,
    read_ground_truth,
    to_wgs84_points,
    write_box_raster,
    write_geojson,
)


@pytest.mark.parametrize("georeference_name", GEOREFERENCES)
def test_polygon_index_projects_global_labels_to_each_raster(tmp_path, georeference_name):
    labels_path = write_geojson(tmp_path / "labels.geojson", *map(to_wgs84_points, GEOREFERENCES))
    image_path = write_box_raster(tmp_path / "a.tif", georeference_name)
    np.testing.assert_array_equal(read_ground_truth(image_path, labels_path), BOX_MASK)

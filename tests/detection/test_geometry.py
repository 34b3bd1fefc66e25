import numpy as np
import pyproj
import pytest
import shapely
import shapely.affinity
from rasterio import Affine

from pdfnet_jax.detection.geometry import compute_lengths, measure_polygons
from tests.detection.helpers import BARS, draw_shapes, make_bar
from tests.helpers import GRID, write_raster

CROSS = shapely.affinity.rotate(make_bar(0, 0, 100, 10, 0) | make_bar(0, 0, 90, 10, 90), -25)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32633", GRID),
        ("EPSG:4326", Affine(2e-5, 0, 179.997, 0, -1e-5, 60)),
        ("EPSG:3857", Affine(4, 0, 0, 0, -4, 8_399_738) @ Affine.rotation(20)),
    ],
)
def test_measurements_match_geodesics(brightness_detector, tmp_path, crs, transform):
    scene = write_raster(tmp_path / "a.tif", draw_shapes(*BARS), crs=crs, transform=transform)
    objects = brightness_detector.objects(scene, window=64)
    to_wgs84 = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform
    for bar, feature in zip(BARS, objects, strict=True):
        a, b, c, *_ = (to_wgs84(*transform @ point) for point in bar.exterior.coords)
        bearing, _, length = pyproj.Geod(ellps="WGS84").inv(*a, *b)
        width, actual = pyproj.Geod(ellps="WGS84").inv(*b, *c)[2], feature["properties"]
        assert (actual["length_m"], actual["width_m"]) == pytest.approx((length, width), abs=3)
        assert abs((actual["orientation"] - bearing + 90) % 180 - 90) < 2
        longitude, latitude = to_wgs84(*transform @ bar.centroid.coords[0])
        assert (actual["centre_lon"] % 360, actual["centre_lat"]) == pytest.approx(
            (longitude % 360, latitude), abs=1e-5
        )


def test_measure_polygons_uses_principal_axes_of_cross():
    fields = measure_polygons(np.array([CROSS]), in_degrees=False)
    assert [fields[name][0] for name in ("length", "width", "orientation")] == [100, 90, 25]


def test_compute_lengths_equals_reported_length():
    split_bar = shapely.box(0, 0, 70, 10) - shapely.box(30, -1, 34, 11)
    polygons = np.array([CROSS, shapely.box(0, 0, 40, 40), BARS[0], split_bar])
    assert compute_lengths(polygons) == pytest.approx([100, 40, 90, 70])
    assert measure_polygons(polygons, in_degrees=False)["length"].tolist() == [100, 40, 90, 70]

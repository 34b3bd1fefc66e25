import pytest
from rasterio import Affine

from pdfnet_jax.detection.merge import merge_scenes
from tests.detection.helpers import draw_shapes, make_bar
from tests.helpers import GRID, write_raster

IMAGE = draw_shapes(make_bar(200, 100, 160, 30, 70))


@pytest.fixture
def detect_tile(brightness_detector, tmp_path):
    def detect(name, rows=slice(0, 200), columns=slice(0, 400), image=IMAGE):
        transform = GRID @ Affine.translation(columns.start, rows.start)
        path = write_raster(tmp_path / f"{name}.tif", image[rows, columns], transform=transform)
        return brightness_detector.objects(path, window=64)

    return detect


def test_merge_scenes_joins_object_across_abutting_tiles(detect_tile):
    halves = [(slice(0, 100), slice(100, 200)), (slice(0, 200), slice(200, 400))]
    tiles = [detect_tile("a", rows, columns) for rows in halves[0] for columns in halves[1]]
    merged, expected = merge_scenes(tiles), detect_tile("whole")
    assert sum(map(len, tiles)) == 4
    assert merged["length_m"] == pytest.approx(expected["length_m"], rel=0.02)
    assert merged["area_m2"] == pytest.approx(expected["area_m2"], rel=0.03)


def test_merge_scenes_keeps_separate_objects_at_one_seam(detect_tile):
    image = draw_shapes(make_bar(170, 50, 60, 20, 90), make_bar(230, 80, 60, 20, 90))
    tiles = [detect_tile("a", columns=s, image=image) for s in (slice(0, 200), slice(200, 400))]
    assert len(merge_scenes(tiles)) == 2


def test_merge_scenes_keeps_each_date_of_time_series(detect_tile):
    dates = [detect_tile("may"), detect_tile("june", slice(3, 200), slice(5, 400))]
    assert merge_scenes(dates)["scene"].tolist() == ["may", "june"]


def test_merge_scenes_joins_tiles_within_each_date(detect_tile):
    tiles = [
        detect_tile(date, columns=columns)
        for date in ("may", "june")
        for columns in (slice(0, 200), slice(200, 400))
    ]
    merged = merge_scenes(tiles)
    assert merged["scene"].tolist() == ["may", "june"]
    assert merged["length_m"] == pytest.approx([320, 320], rel=0.02)


def test_merge_scenes_keeps_neighbors_that_one_seam_cuts(detect_tile):
    image = draw_shapes(make_bar(200, 50, 80, 20, 90), make_bar(205, 71, 80, 20, 90))
    tiles = [detect_tile("a", columns=s, image=image) for s in (slice(0, 200), slice(200, 400))]
    assert merge_scenes(tiles)["length_m"] == pytest.approx([160, 160], rel=0.03)


def test_merge_scenes_keeps_dates_that_overlap_partly(detect_tile):
    first = detect_tile("S2_20240501T1030", columns=slice(0, 300))
    second = detect_tile("2024-06-01", columns=slice(100, 400))
    assert len(merge_scenes([first, second])) == 2

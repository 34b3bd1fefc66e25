"""Synthetic scenes and georeferences that the tests of `geo` and of the raster readers share."""

import json

import numpy as np
import rasterio
import rasterio.warp
import shapely
from rasterio import Affine

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.io.masks import read_scene_mask
from pdfnet_jax.io.readers import open_scene
from tests.helpers import GRID, read_scene, set_attributes, write_raster

SMALL_IMAGE, SMALL_MASK = draw_scene(0, (48, 64))
NODATA_MASK = np.pad(np.ones((10, 20), bool), ((0, 38), (5, 39)))

SQUARE_IMAGE = draw_scene(0, (64, 64))[0]
SQUARE_UINT16 = SQUARE_IMAGE * np.uint16(13) + np.uint16(200)

LARGE_IMAGE, LARGE_MASK = draw_scene(0, (200, 240))
REFLECTANCE = np.float32((LARGE_IMAGE + np.random.default_rng(0).random(LARGE_IMAGE.shape)) / 256)

# One bright rectangle on a dark background.
BOX_IMAGE = np.full((100, 120, 3), 20, np.uint8)
BOX_IMAGE[20:60, 30:90] = 250
BOX_MASK = BOX_IMAGE[..., 0] > 128
BOX_CORNERS = [(30, 20), (90, 20), (90, 60), (30, 60)]

GEOREFERENCES = {
    "utm_33": ("EPSG:32633", GRID),
    "utm_48": ("EPSG:32648", Affine(2, 0, 5e5, 0, -2, 150_000)),
    "longitude_200": ("EPSG:4326", Affine(1e-4, 0, 200, 0, -1e-4, 20)),
    "wgs84_antimeridian": ("EPSG:4326", Affine(1e-4, 0, 179.994, 0, -1e-4, -17)),
    "utm_60_antimeridian": ("EPSG:32660", Affine(10, 0, 818_900, 0, -10, -1_800_000)),
    "mercator_antimeridian": ("EPSG:3857", Affine(10, 0, 20_036_900, 0, -10, 1e6)),
    "pole": ("EPSG:3031", Affine(10, 0, -100, 0, -10, 100)),
}

LOSSLESS_JP2 = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}


def read_pixels(image, **options):
    return read_scene(image, **options)[0]


def read_valid_mask(image, **options):
    return read_scene(image, **options)[1]


def read_first_band(path):
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def read_ground_truth(image_path, labels_path):
    with open_scene(image_path) as scene:
        return read_scene_mask(labels_path, scene).values


def assert_images_close(actual, expected):
    assert np.abs(actual - np.float32(expected)).mean() < 1.5


def write_calibrated_raster(path, values, scales, offsets):
    raw = np.rint((values - np.array([[offsets]])) / np.array([[scales]])).astype(np.uint16)
    return write_raster(path, raw, edit=set_attributes(scales=scales, offsets=offsets))


def write_box_raster(path, georeference_name):
    crs, transform = GEOREFERENCES[georeference_name]
    return write_raster(path, BOX_IMAGE, crs=crs, transform=transform)


def to_wgs84_points(georeference_name, pixels=BOX_CORNERS):
    """Convert (column, row) points to (longitude, latitude), with longitudes in [-180, 180)."""
    crs, transform = GEOREFERENCES[georeference_name]
    map_points = (transform @ pixel for pixel in pixels)
    xs, ys = rasterio.warp.transform(crs, "EPSG:4326", *zip(*map_points, strict=True))
    return [((x + 180) % 360 - 180, y) for x, y in zip(xs, ys, strict=True)]


def write_geojson(path, *rings):
    features = [
        {"type": "Feature", "properties": {}, "geometry": shapely.Polygon(ring).__geo_interface__}
        for ring in rings
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path

"""Benchmark inputs of any size, which are synthetic or derived from ORSSD's training split."""

import itertools
import json

import numpy as np
from PIL import Image

TILE_SIZE = 600
_CROP_SIZE = 256


def build_mosaic(data_directory, row_count, column_count):
    """Return a grid of training images, each resized to `TILE_SIZE`, as one RGB array."""
    paths = sorted((data_directory / "train-images").iterdir())[: row_count * column_count]
    tiles = [Image.open(path).convert("RGB").resize((TILE_SIZE, TILE_SIZE)) for path in paths]
    return _concatenate_tiles(tiles, column_count)


def write_scene(config, tiles_per_axis):
    """Write a square mosaic as a GeoTIFF in the scratch directory, and return its path."""
    import rasterio

    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
    profile = {"count": 3, "dtype": "uint8", "tiled": True, "compress": "deflate"}
    profile |= {"crs": "EPSG:32633", "transform": transform}
    path, size = config.scratch_directory / "scene.tif", TILE_SIZE * tiles_per_axis
    mosaic = build_mosaic(config.data_directory, tiles_per_axis, tiles_per_axis)
    with rasterio.open(path, "w", "GTiff", size, size, **profile) as dataset:
        dataset.write(mosaic.transpose(2, 0, 1))
    return path


def write_pairs(data_directory, output_directory, pair_count):
    """Write random crops of the training images and their masks, to images/ and masks/."""
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (output_directory / name).mkdir(parents=True)
    paths = sorted((data_directory / "train-images").iterdir())
    for image_index, path in enumerate(paths):
        image = Image.open(path).convert("RGB")
        mask = Image.open(data_directory / "train-labels" / f"{path.stem}.png").convert("L")
        for pair_index in range(image_index, pair_count, len(paths)):
            left, top = (int(rng.integers(max(size - _CROP_SIZE, 1))) for size in image.size)
            box = left, top, left + _CROP_SIZE, top + _CROP_SIZE
            image.crop(box).save(output_directory / f"images/{pair_index}.jpg")
            mask.crop(box).save(output_directory / f"masks/{pair_index}.png", compress_level=1)


def write_gray_maps(directory):
    """Write the gray levels of each image from `write_pairs` to maps/."""
    (directory / "maps").mkdir()
    for path in (directory / "images").iterdir():
        Image.open(path).convert("L").save(directory / f"maps/{path.stem}.png", compress_level=1)


def write_airfields(output_directory, scene_count):
    """Write synthetic scenes of aircraft and ships, each with the boxes of ten aircraft."""
    from scipy import ndimage

    from pdfnet_jax.data.synthetic import SCENE_TYPES, draw_scene

    for name in ("scenes", "labels"):
        (output_directory / name).mkdir(parents=True)
    # A seed modulo the number of scene types selects the type.
    base_seeds = itertools.count(step=len(SCENE_TYPES))
    aircraft_index = SCENE_TYPES.index("aircraft")
    type_indices = np.resize([aircraft_index, SCENE_TYPES.index("ships")], 20)
    for scene_index in range(scene_count):
        tiles, aircraft_masks = [], []
        for type_index in type_indices:
            tile, mask = draw_scene(next(base_seeds) + type_index)
            tiles.append(tile)
            aircraft_masks.append(mask & (type_index == aircraft_index))
        scene = Image.fromarray(_concatenate_tiles(tiles, 4))
        scene.save(output_directory / f"scenes/{scene_index}.png")
        labels, _ = ndimage.label(_concatenate_tiles(aircraft_masks, 4), np.ones((3, 3)))
        boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)[:10]]
        _write_boxes(output_directory / f"labels/{scene_index}.geojson", boxes)


def write_detections(output_directory, scene_count):
    """Write 100 detections per scene to results/, and jittered copies to labels.geojson."""
    (output_directory / "results").mkdir(parents=True)
    indices = np.indices((scene_count, 10, 10)).reshape(3, scene_count, 100).T
    corners = indices @ [[20, 0], [1, 0], [0, 1]]
    boxes = np.dstack([corners, corners + 0.5]).swapaxes(0, 1) / 1000
    for scene_index, scene_boxes in enumerate(boxes):
        _write_boxes(output_directory / f"results/{scene_index}.geojson", scene_boxes.tolist())
    label_boxes = boxes + np.random.default_rng(0).normal(0, 5e-5, boxes.shape)
    _write_boxes(output_directory / "labels.geojson", label_boxes.reshape(-1, 4).tolist())


def _write_boxes(path, boxes):
    import shapely

    features = [
        {"type": "Feature", "properties": {}, "geometry": shapely.box(*box).__geo_interface__}
        for box in boxes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _concatenate_tiles(tiles, column_count):
    rows = itertools.batched(tiles, column_count, strict=True)
    return np.vstack([np.hstack(row) for row in rows])

"""The data that the report's viewer has of each scene: image tiles, detections and georeference."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import shapely
from PIL import Image

from pdfnet_jax.detection.table import ObjectTable, to_map_coordinates
from pdfnet_jax.geo.georeference import to_wgs84
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import get_window_shape, iterate_tiles
from pdfnet_jax.inference.visualization import compute_horizontal_gsd, read_resized_window
from pdfnet_jax.io.images import encode_webp, to_data_url

MAX_TOTAL_PIXELS = 100_000_000
"""The pixel budget of all scenes in a page. Up to it, every scene has its full resolution."""

_MAX_TOTAL_BYTES, _MIN_TILE_BYTES = 30_000_000, 1000
_TILE_SIZE, _MAX_READ_SIZE = 1024, 4096
_WEBP_QUALITY = 85
_GRID_CELL_SIZE, _MAX_GRID_CELL_COUNT = 512, 32


def compute_scales(pixel_counts: Sequence[int]) -> list[float]:
    """Return a scale for each scene that fits `MAX_TOTAL_PIXELS`. The largest scenes shrink."""
    remaining, max_pixels = float(MAX_TOTAL_PIXELS), math.inf
    for index, pixel_count in enumerate(sorted(pixel_counts)):
        max_pixels = remaining / (len(pixel_counts) - index)
        if pixel_count > max_pixels:
            break
        remaining -= pixel_count
    return [min(math.sqrt(max_pixels / pixel_count), 1.0) for pixel_count in pixel_counts]


def encode_tiles(scene: Scene, scale: float, total_pixels: float) -> list[dict[str, Any]]:
    """Return the scene's WebP tiles at `scale`, each with its bounds in the scene's pixels.

    Args:
        scene: The scene.
        scale: The tiles' resolution, as a fraction of the scene's.
        total_pixels: The pixel count of all tiles in the page, which share one byte budget.
    """
    tiles, tile_size = [], min(round(_TILE_SIZE / scale), _MAX_READ_SIZE)
    with scene.cache_rows(tile_size):
        for window in iterate_tiles(scene.shape, tile_size):
            height, width = (math.ceil(size * scale) for size in get_window_shape(window))
            image = Image.fromarray(read_resized_window(scene, window, (height, width)))
            max_bytes = max(int(_MAX_TOTAL_BYTES * height * width / total_pixels), _MIN_TILE_BYTES)
            rows, columns = window
            bounds = columns.start, rows.start, columns.stop, rows.stop
            url = to_data_url(encode_webp(image, max_bytes, _WEBP_QUALITY), "image/webp")
            tiles.append({"bounds": bounds, "url": url})
    return tiles


def serialize_scene(
    scene: Scene, objects: ObjectTable, counted_ids: Collection[str]
) -> dict[str, Any]:
    """Return a scene's geometry and detections, in the form that the page's scripts read.

    Args:
        scene: The scene.
        objects: Its objects.
        counted_ids: The objects that remain after merging. An overlapping scene counts the others.
    """
    detections = [
        {
            "id": object_id,
            "score": score,
            "ring": shapely.get_coordinates(polygon.exterior)[:-1].round(1).tolist(),
        }
        | ({"className": objects["class"][row]} if "class" in objects.fields else {})
        | ({} if object_id in counted_ids else {"isDuplicate": True})
        for row, (object_id, score, polygon) in enumerate(
            zip(objects["id"], objects["mean_score"].tolist(), objects.in_pixels, strict=True)
        )
    ]
    return {
        "height": scene.shape[0],
        "width": scene.shape[1],
        "gsd": compute_horizontal_gsd(scene),
        "grid": _build_coordinate_grid(scene).round(9).tolist(),
        "detections": detections,
    }


def _build_coordinate_grid(scene: Scene) -> np.ndarray:
    """Return the GeoJSON coordinates of a regular grid of pixels, with shape (rows, columns, 2).

    The page interpolates in it, and so needs no projection library for any CRS, GCPs or RPCs.
    """
    earth = scene.earth_georeference
    cell_count = min(math.ceil(max(scene.shape) / _GRID_CELL_SIZE), _MAX_GRID_CELL_COUNT)
    ys, xs = (np.linspace(0, size, cell_count + 1) for size in scene.shape)
    pixels = np.stack(np.meshgrid(xs, ys), axis=-1)
    points = to_map_coordinates(np.array([shapely.multipoints(pixels.reshape(-1, 2))]), scene)
    points = to_wgs84(points, earth.crs) if earth else points
    return shapely.get_coordinates(points).reshape(pixels.shape)

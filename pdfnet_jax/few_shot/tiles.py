"""The training data of one object class, in memory: tiles of the scenes, and patches of labels.

Only a bounded number of each is read, so the time to adapt does not depend on the scenes' size.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float, Int

from pdfnet_jax.geo.arrays import RGB, Mask, resize_image
from pdfnet_jax.geo.georeference import Geometries
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import Window, center_window, get_window_shape, iterate_tiles
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE

OBJECT_SIZE = 2.5 * PATCH_SIZE
"""The size of the median label in the encoder's input, in pixels, unless `MAX_ZOOM` limits it."""
MAX_ZOOM = 1.3

_MAX_LENGTH_TO_SIZE = 1.8
_DETAIL_RATIO = 2.0  # Pixels are read at up to this multiple of the zoom, for the second stage.
_MAX_READ_SIZE = 2048
_TILE_CORE_TOKENS, _TILE_MARGIN_TOKENS = 24, 2
_MAX_LABELED_TILES, _MIN_TILES, _MIN_UNLABELED_TILES = 32, 20, 4
_MAX_LABEL_PATCHES, _MAX_NEGATIVE_PATCHES = 64, 32
_PATCH_TO_OBJECT_RATIO = 9


class SceneLabels(NamedTuple):
    """The annotations of one class on one scene, in its pixels.

    Attributes:
        shape: The scene's height and width.
        scale: Its GSD over the reference GSD, or 1 if either is unknown.
        labels: The boxes or polygons of instances.
        negatives: The boxes or polygons of hard negatives.
        complete_area: The area in which every instance is labeled. It may be empty.
    """

    shape: tuple[int, int]
    scale: float
    labels: Geometries
    negatives: Geometries
    complete_area: shapely.Geometry


@dataclass(frozen=True)
class Tile:
    """A window of a scene, resized. All geometries are in its own pixels.

    Attributes:
        pixels: The image.
        valid: False at nodata pixels.
        core: The tile without its margin. It owns the objects whose centers are in it.
        labels: The labels that intersect the tile.
        label_indices: Each label's index among the labels of all scenes.
        negatives: The hard negatives that intersect the tile.
        negative_indices: Each one's index among those of all scenes, plus the number of labels.
        complete_area: The area in which every instance is labeled.
    """

    pixels: RGB
    valid: Mask
    core: shapely.Geometry
    labels: Geometries
    label_indices: Int[np.ndarray, " _count"]
    negatives: Geometries
    negative_indices: Int[np.ndarray, " _negative_count"]
    complete_area: shapely.Geometry


class TrainingData(NamedTuple):
    """Everything that one class is trained on.

    Attributes:
        zoom: The encoder's input pixels per pixel at the reference GSD.
        tiles: Tiles of a grid, at `get_read_scale(zoom)`.
        patches: Tiles at that scale, whose core is a point at the center of one annotation.
    """

    zoom: float
    tiles: list[Tile]
    patches: list[Tile]


def compute_sizes(polygons: Geometries) -> Float[np.ndarray, " n"]:
    """Return the square root of each oriented box's area, or more for a long, thin box."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(polygons)).reshape(-1, 5, 2)
    sides = np.linalg.norm(np.diff(corners[:, :3], axis=1), axis=2)
    return np.maximum(np.sqrt(sides.prod(axis=1)), sides.max(axis=1) / _MAX_LENGTH_TO_SIZE)


def compute_centers(polygons: Geometries) -> Float[np.ndarray, "n 2"]:
    """Return the (x, y) center of each polygon's bounding box."""
    return shapely.bounds(polygons).reshape(-1, 2, 2).mean(axis=1)


def is_in_core(core: shapely.Geometry, points: Float[np.ndarray, "n 2"]) -> np.ndarray:
    """Return which `points` are in a half-open box, so that adjacent cores share no point."""
    lower, upper = np.reshape(core.bounds, (2, 1, 2))
    return ((lower <= points) & (points < upper)).all(axis=1)


def get_read_scale(zoom: float) -> float:
    """Return the scale at which to read a scene that is encoded at `zoom`."""
    return min(_DETAIL_RATIO * zoom, 1.0)


def read_resized(scene: Scene, window: Window, scale: float) -> tuple[RGB, Mask]:
    """Read `window` at `scale`, in blocks of bounded size. Nodata gets the mean color.

    Returns:
        The pixels, and which of them have data and are in any AOI.
    """
    source_shape = get_window_shape(window)
    shape = [max(round(length * scale), 1) for length in source_shape]
    pixels, (valid, is_requested) = np.zeros((*shape, 3), np.uint8), np.zeros((2, *shape), bool)
    for block in iterate_tiles(valid.shape, max(round(_MAX_READ_SIZE * scale), 1)):
        rows, columns = (
            slice(axis.start + part.start * old // new, axis.start - -part.stop * old // new)
            for axis, part, old, new in zip(window, block, source_shape, shape, strict=True)
        )
        block_pixels, *masks = scene.read_in_aoi((rows, columns))
        pixels[block] = resize_image(block_pixels, get_window_shape(block))
        valid[block], is_requested[block] = (
            resize_image(mask * np.uint8(255), get_window_shape(block)) > 250 for mask in masks
        )
    if valid.any() and not valid.all():
        pixels[~valid] = pixels[valid].mean(axis=0)
    return pixels, is_requested


def split_into_cores(shape: tuple[int, int], max_size: int | float) -> list[Window]:
    """Partition an image into the fewest equal windows of at most `max_size`, by rows."""
    edges = (np.linspace(0, n, math.ceil(n / max_size) + 1).round().astype(int) for n in shape)
    rows, columns = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in edges)
    return list(itertools.product(rows, columns))


def expand_window(window: Window, margin: int, shape: tuple[int, int]) -> Window:
    """Add `margin` on each side of `window`, within an image of `shape`."""
    rows, columns = (
        slice(max(axis.start - margin, 0), min(axis.stop + margin, length))
        for axis, length in zip(window, shape, strict=True)
    )
    return rows, columns


def to_box(window: Window) -> shapely.Polygon:
    """Return `window` as a polygon in (column, row) coordinates."""
    rows, columns = window
    return shapely.box(columns.start, rows.start, columns.stop, rows.stop)


def compute_zoom(annotations: Sequence[SceneLabels]) -> float:
    """Return the zoom that gives the median label `OBJECT_SIZE`, up to `MAX_ZOOM`."""
    sizes = np.concatenate([compute_sizes(scene.labels) * scene.scale for scene in annotations])
    return min(OBJECT_SIZE / float(np.median(sizes)), MAX_ZOOM)


def read_training_data(
    annotations: Sequence[SceneLabels],
    open_scene: Callable[[int], AbstractContextManager[Scene]],
    zoom: float,
) -> TrainingData:
    """Select and read the tiles and patches of one class.

    Args:
        annotations: Those of each scene.
        open_scene: Maps an index into `annotations` to a context manager that gives the `Scene`.
        zoom: The encoder's input pixels per pixel at the reference GSD.
    """
    rng = np.random.default_rng(0)
    cores = _select_cores(annotations, zoom, rng)
    centered = [
        *_select_polygons([x.labels for x in annotations], _MAX_LABEL_PATCHES, rng),
        *_select_polygons([x.negatives for x in annotations], _MAX_NEGATIVE_PATCHES, rng),
    ]
    counts = [len(x.labels) for x in annotations] + [len(x.negatives) for x in annotations]
    first_indices = np.cumsum([0, *counts[:-1]]).reshape(2, -1).T.tolist()
    tiles, patches = [], []
    for index in sorted({index for index, _ in (*cores, *centered)}):
        labels = annotations[index]
        margin = round(_TILE_MARGIN_TOKENS * PATCH_SIZE / zoom / labels.scale)
        arguments = labels, first_indices[index], get_read_scale(zoom) * labels.scale
        with open_scene(index) as scene:
            for core in (core for owner, core in cores if owner == index):
                window = expand_window(core, margin, scene.shape)
                tiles.append(_read_tile(scene, window, to_box(core), *arguments))
            for polygon in (polygon for owner, polygon in centered if owner == index):
                size = max(compute_sizes(np.array([polygon]))[0], OBJECT_SIZE / zoom / labels.scale)
                window = center_window(polygon.bounds, _PATCH_TO_OBJECT_RATIO * size, scene.shape)
                patches.append(_read_tile(scene, window, polygon.envelope.centroid, *arguments))
    return TrainingData(zoom, [tile for tile in tiles if tile.valid.any()], patches)


def _select_polygons(
    polygons_by_scene: Sequence[Geometries], max_count: int, rng: np.random.Generator
) -> list[tuple[int, shapely.Geometry]]:
    pairs = [(index, x) for index, polygons in enumerate(polygons_by_scene) for x in polygons]
    return [pairs[index] for index in sorted(rng.permutation(len(pairs))[:max_count])]


def _select_cores(
    annotations: Sequence[SceneLabels], zoom: float, rng: np.random.Generator
) -> list[tuple[int, Window]]:
    """Return (scene index, core) of the annotated tiles, then of others, complete areas first."""
    cores, priorities = [], []
    for index, scene in enumerate(annotations):
        windows = split_into_cores(scene.shape, _TILE_CORE_TOKENS * PATCH_SIZE / zoom / scene.scale)
        boxes = np.array([to_box(window) for window in windows])
        priority = np.where(shapely.intersects(boxes, scene.complete_area), 2, 3)
        for level, polygons in ((1, scene.negatives), (0, scene.labels)):
            centers = shapely.points(compute_centers(polygons))
            priority[shapely.STRtree(boxes).query(centers)[1]] = level
        cores += [(index, window) for window in windows]
        priorities += priority.tolist()
    order = np.argsort(priorities + rng.random(len(cores)))
    annotated, others = np.split(order, [np.count_nonzero(np.less(priorities, 2))])
    annotated = annotated[:_MAX_LABELED_TILES]
    others = others[: max(_MIN_TILES - len(annotated), _MIN_UNLABELED_TILES)]
    return [cores[index] for index in sorted([*annotated, *others])]


def _read_tile(
    scene: Scene,
    window: Window,
    core: shapely.Geometry,
    annotations: SceneLabels,
    first_indices: Sequence[int],
    scale: float,
) -> Tile:
    pixels, valid = read_resized(scene, window, scale)
    bounds = to_box(window)
    factors = np.divide(valid.shape, get_window_shape(window))[None, ::-1]

    def to_tile[T](geometry: T) -> T:
        return shapely.transform(geometry, lambda xy: (xy - [bounds.bounds[:2]]) * factors)

    label_indices, negative_indices = (
        np.flatnonzero(shapely.intersects(polygons, bounds))
        for polygons in (annotations.labels, annotations.negatives)
    )
    return Tile(
        pixels,
        valid,
        to_tile(core),
        to_tile(annotations.labels[label_indices]),
        first_indices[0] + label_indices,
        to_tile(annotations.negatives[negative_indices]),
        first_indices[1] + negative_indices,
        to_tile(annotations.complete_area & bounds),
    )

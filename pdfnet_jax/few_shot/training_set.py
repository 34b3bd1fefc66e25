"""The tokens that the head trains on, with their targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Bool, Float, Float32, Int

from pdfnet_jax.few_shot import augmentation, boxes, features, head
from pdfnet_jax.few_shot.augmentation import CROP_TOKENS, MOSAIC_GRID_SIZE, Crop
from pdfnet_jax.few_shot.features import TokenGrid
from pdfnet_jax.few_shot.shapes import estimate_shapes
from pdfnet_jax.few_shot.tiles import OBJECT_SIZE, Tile, TrainingData, get_read_scale
from pdfnet_jax.geo.georeference import Geometries
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE

LEVEL_SCALES = (1.0, 0.5)
"""The levels of the image pyramid, relative to the zoom."""
NO_LABEL = -1

_LABEL_CROP_COUNT, _NEGATIVE_CROP_COUNT, _BACKGROUND_CROP_COUNT = 256, 64, 128
_COMPONENT_COUNT = 160
_CENTER_DEVIATION, _MIN_RADIUS = 0.5, 7.0  # In radii of an object, and in pixels.
_KNOWN_DISTANCE = 1.25  # Radii. No other instance has its center this close to a label's.
_OBLIQUE_BOX_WEIGHT = 0.5  # The box of an obliquely rotated label is an estimate.
_SIZE_RANGE = (0.5 * OBJECT_SIZE, 1.8 * OBJECT_SIZE)  # What one pyramid level detects.


class Projection(NamedTuple):
    """An affine map from tokens to their half-whitened principal components."""

    mean: Float32[np.ndarray, "1 channels"]
    matrix: Float32[np.ndarray, "channels components"]

    def __call__(self, tokens: np.ndarray) -> Float32[np.ndarray, "n components"]:
        """Project `tokens`, whose leading axes are flattened."""
        return (tokens.reshape(-1, tokens.shape[-1]) - self.mean) @ self.matrix


class Cells(NamedTuple):
    """What the annotations say about each cell of each token.

    Attributes:
        scores: The target score, which falls from 1 at a label's center to 0.
        offsets: The target box offsets.
        offset_weights: The weight of the box loss.
        label_indices: The label or hard negative from which the targets derive, or `NO_LABEL`.
        is_known: Whether the score is certain. Elsewhere there may be an unlabeled instance.
        is_usable: False on nodata, and on labels that belong to another pyramid level.
    """

    scores: Float[np.ndarray, "tokens cells"]
    offsets: Float[np.ndarray, "tokens cells 6"]
    offset_weights: Float[np.ndarray, "tokens cells"]
    label_indices: Int[np.ndarray, "tokens cells"]
    is_known: Bool[np.ndarray, "tokens cells"]
    is_usable: Bool[np.ndarray, "tokens cells"]


class Grid(NamedTuple):
    """Where one crop, or one level of one tile, is in a `TrainingSet`.

    Attributes:
        span: Its tokens' indices.
        shape: Its rows and columns of tokens.
        factors: The width and height of one of the encoder's pixels, in the tile's pixels.
    """

    span: slice
    shape: tuple[int, ...]
    factors: Float[np.ndarray, " 2"]


@dataclass(frozen=True)
class TrainingSet:
    """The projected tokens of all crops and tiles, concatenated.

    Attributes:
        projection: What made `tokens`.
        tokens: One row per token.
        neighbors: The indices of each token's 3 x 3 neighborhood.
        cells: The targets.
        crop_token_count: The number of tokens of crops, which precede those of tiles.
        tile_grids: The pyramid levels of each tile.
        shapes: The estimated shape of each patch's annotation, in the patch's pixels.
    """

    projection: Projection
    tokens: Float32[np.ndarray, "tokens components"]
    neighbors: Int[np.ndarray, "tokens 9"]
    cells: Cells
    crop_token_count: int
    tile_grids: list[list[Grid]]
    shapes: list[shapely.Geometry]


def count_encoder_calls(data: TrainingData) -> int:
    """Return how often `build_training_set` calls its `on_progress`."""
    has_negatives = any(get_label_index(patch) == NO_LABEL for patch in data.patches)
    crop_count = _LABEL_CROP_COUNT + _BACKGROUND_CROP_COUNT + has_negatives * _NEGATIVE_CROP_COUNT
    return crop_count // MOSAIC_GRID_SIZE**2 + len(data.tiles)


def build_training_set(data: TrainingData, on_progress: Callable[[], object]) -> TrainingSet:
    """Encode augmented crops of the annotations, and the tiles at each pyramid level."""
    zoom, rng = data.zoom / get_read_scale(data.zoom), np.random.default_rng(0)
    positives = [patch for patch in data.patches if get_label_index(patch) != NO_LABEL]
    negatives = [patch for patch in data.patches if get_label_index(patch) == NO_LABEL]
    shapes = estimate_shapes(
        [patch.pixels for patch in positives], list(map(augmentation.get_patch_polygon, positives))
    )
    unit_shapes = {
        get_label_index(patch): _move_to_box(shape, shapely.box(0, 0, 1, 1))
        for patch, shape in zip(positives, shapes, strict=True)
    }
    crops = list(augmentation.generate_crops(positives, zoom, _LABEL_CROP_COUNT, rng))
    crops += augmentation.generate_background_crops(data.tiles, zoom, _BACKGROUND_CROP_COUNT, rng)
    if negatives:
        crops += augmentation.generate_crops(negatives, zoom, _NEGATIVE_CROP_COUNT, rng)
    crops = [crops[index] for index in rng.permutation(len(crops))]

    grids: list[TokenGrid] = []
    for mosaic_grid in features.encode_tiles(augmentation.build_mosaics(crops)):
        rows = np.split(mosaic_grid, MOSAIC_GRID_SIZE)
        grids += [grid for row in rows for grid in np.split(row, MOSAIC_GRID_SIZE, axis=1)]
        on_progress()
    cells = [_assign_crop(crop, unit_shapes) for crop in crops]
    tile_grids, token_count = [], len(crops) * CROP_TOKENS**2
    for tile in data.tiles:
        levels = []
        for level, scale in enumerate(LEVEL_SCALES):
            grid, token_size = features.encode_image(tile.pixels, zoom * scale)
            span = slice(token_count, token_count := token_count + grid[..., 0].size)
            levels.append(Grid(span, grid.shape[:2], token_size / PATCH_SIZE))
            cells.append(_assign_tile(tile, levels[-1], unit_shapes, level))
            grids.append(grid)
        tile_grids.append(levels)
        on_progress()

    starts = np.cumsum([0, *(grid[..., 0].size for grid in grids[:-1])])
    neighbors = [
        head.compute_neighbor_indices(x.shape) + i for x, i in zip(grids, starts, strict=True)
    ]
    tokens = np.concatenate([grid.reshape(-1, grid.shape[-1]) for grid in grids])
    projection = fit_projection(tokens[:: max(len(tokens) // 6000, 1)], _COMPONENT_COUNT)
    return TrainingSet(
        projection,
        projection(tokens),
        np.concatenate(neighbors),
        Cells(*map(np.concatenate, zip(*cells, strict=True))),
        len(crops) * CROP_TOKENS**2,
        tile_grids,
        shapes,
    )


def fit_projection(tokens: Float32[np.ndarray, "n channels"], component_count: int) -> Projection:
    """Fit a PCA of the standardized tokens, whose outputs have a mean variance of 1."""
    mean, deviation = tokens.mean(axis=0, keepdims=True), tokens.std(axis=0, keepdims=True) + 1e-3
    standardized = (tokens - mean) / deviation
    variances, vectors = np.linalg.eigh(standardized.T @ standardized / len(tokens))
    variances, vectors = variances[-component_count:].clip(1e-3), vectors[:, -component_count:]
    matrix = vectors / variances[None] ** 0.25 / np.sqrt(variances).mean() ** 0.5
    return Projection(mean, matrix / deviation.T)


def get_label_index(patch: Tile) -> int:
    """Return the index of the label on which `patch` is centered, or `NO_LABEL`."""
    is_center = shapely.equals_exact(patch.labels, augmentation.get_patch_polygon(patch))
    return int(patch.label_indices[is_center][0]) if is_center.any() else NO_LABEL


def _move_to_box(shape: shapely.Geometry, box: shapely.Geometry) -> shapely.Geometry:
    """Scale and translate `shape` to the bounds of `box`."""
    (lower, upper), (new_lower, new_upper) = (np.reshape(x.bounds, (2, 1, 2)) for x in (shape, box))
    factors = (new_upper - new_lower) / (upper - lower)
    return shapely.transform(shape, lambda xy: new_lower + (xy - lower) * factors)


def _get_shapes(tile: Tile, unit_shapes: dict[int, shapely.Geometry]) -> Geometries:
    pairs = zip(tile.label_indices.tolist(), tile.labels, strict=True)
    return np.array([_move_to_box(unit_shapes.get(i, x), x) for i, x in pairs], object)


def _assign_crop(crop: Crop, unit_shapes: dict[int, shapely.Geometry]) -> Cells:
    patch, shape = crop.patch, (CROP_TOKENS, CROP_TOKENS)
    points = (head.compute_cell_centers(shape) - crop.center[None]) @ np.linalg.inv(crop.matrix).T
    points += shapely.get_coordinates(patch.core)
    cells = _assign_cells(patch, shape, points, crop.transform(_get_shapes(patch, unit_shapes)))
    weight = _OBLIQUE_BOX_WEIGHT if crop.is_oblique else 1.0
    return cells._replace(offset_weights=weight * cells.offset_weights)


def _assign_tile(
    tile: Tile, grid: Grid, unit_shapes: dict[int, shapely.Geometry], level: int
) -> Cells:
    shapes = shapely.transform(_get_shapes(tile, unit_shapes), lambda xy: xy / grid.factors[None])
    points = head.compute_cell_centers(grid.shape) * grid.factors[None]
    cells = _assign_cells(tile, grid.shape, points, shapes)
    sizes = OBJECT_SIZE * np.exp(cells.offsets[..., 2:4].mean(axis=-1) / 2)
    is_off_scale = (sizes < _SIZE_RANGE[0] * bool(level)) | (sizes > _SIZE_RANGE[1])
    is_usable = cells.is_usable & ~(is_off_scale & np.isin(cells.label_indices, tile.label_indices))
    return cells._replace(is_usable=is_usable)


def _assign_cells(
    tile: Tile, shape: Sequence[int], points: Float[np.ndarray, "n 2"], shapes: Geometries
) -> Cells:
    """Assign each cell to its nearest label.

    Args:
        tile: The source of the pixels.
        shape: The rows and columns of the token grid.
        points: The cells' centers in the tile's pixels.
        shapes: The tile's labels in the encoder's pixels.
    """
    centers = head.compute_cell_centers(tuple(shape))
    distances, label_indices = np.full(len(centers), np.inf), np.full(len(centers), NO_LABEL)
    offsets = np.zeros((len(centers), boxes.BOX_SIZE))
    if len(shapes):
        label_boxes = boxes.from_polygons(shapes)
        all_distances = boxes.compute_distances(centers, label_boxes, _MIN_RADIUS)
        nearest, distances = all_distances.argmin(axis=1), all_distances.min(axis=1)
        label_indices = np.where(distances < _KNOWN_DISTANCE, tile.label_indices[nearest], NO_LABEL)
        offsets = head.encode_boxes(label_boxes[nearest], centers)
    scores = np.minimum(1.3 * np.exp(-((distances / _CENTER_DEVIATION) ** 2) / 2), 1)
    columns, rows = points.astype(int).T
    height, width = tile.valid.shape
    is_inside = (points >= 0).all(axis=1) & (rows < height) & (columns < width)
    is_valid = tile.valid[rows.clip(0, height - 1), columns.clip(0, width - 1)]
    is_labeled = label_indices != NO_LABEL
    for index, negative in zip(tile.negative_indices, tile.negatives, strict=True):
        label_indices[shapely.contains_xy(negative, *points.T) & ~is_labeled] = index
    is_known = (label_indices != NO_LABEL) | (
        shapely.contains_xy(tile.complete_area, *points.T) & is_inside
    )
    values = (
        scores,
        offsets,
        scores * (scores > 0.15),
        label_indices,
        is_known,
        is_valid | is_labeled,
    )
    return Cells(*(x.reshape(-1, head.CELLS_PER_TOKEN, *x.shape[1:]) for x in values))

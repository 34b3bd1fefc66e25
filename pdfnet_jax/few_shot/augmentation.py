"""Augmented crops of the labels, packed into mosaics so that one encoder call serves many."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float
from PIL import Image

from pdfnet_jax.few_shot.tiles import OBJECT_SIZE, Tile, compute_centers, compute_sizes
from pdfnet_jax.geo.arrays import RGB
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE

Matrix = Float[np.ndarray, "2 2"]
Point = Float[np.ndarray, " 2"]

CROP_TOKENS, MOSAIC_GRID_SIZE = 6, 4
_CROP_SIZE = CROP_TOKENS * PATCH_SIZE
_MIN_SIZE_RATIO, _MAX_SIZE_RATIO = 0.58, 1.55
_BACKGROUND_CANDIDATE_COUNT = 4
_MAX_ENLARGEMENT = 2.0  # Relative to the zoom. More would only teach blur.


class Crop(NamedTuple):
    """An augmented crop: `matrix` maps offsets from the patch's core to offsets from `center`."""

    patch: Tile
    pixels: RGB
    matrix: Matrix
    center: Point
    is_oblique: bool

    def transform(self, geometry: np.ndarray) -> np.ndarray:
        """Map geometries from the patch's pixels to the crop's."""
        origin = shapely.get_coordinates(self.patch.core)
        return shapely.transform(geometry, lambda xy: (xy - origin) @ self.matrix.T + [self.center])


def generate_crops(
    patches: Sequence[Tile], zoom: float, count: int, rng: np.random.Generator
) -> Iterator[Crop]:
    """Yield `count` crops of `patches` in turn, with random rotation, scale, shift and color."""
    sizes = [compute_sizes(np.array([get_patch_polygon(patch)]))[0] for patch in patches]
    size_range = _MIN_SIZE_RATIO * zoom * np.median(sizes), _MAX_SIZE_RATIO * OBJECT_SIZE
    for index in range(count):
        repetition, patch_index = divmod(index, len(patches))
        size = np.exp(rng.uniform(*np.log(np.sort(size_range))))
        is_oblique = repetition % 2 == 1
        matrix = draw_rotation(repetition // 2 + patch_index, rng, is_oblique=is_oblique)
        matrix *= min(size / sizes[patch_index], _MAX_ENLARGEMENT * zoom)
        yield _render_crop(patches[patch_index], matrix, rng, is_oblique=is_oblique)


def generate_background_crops(
    tiles: Sequence[Tile], zoom: float, count: int, rng: np.random.Generator
) -> Iterator[Crop]:
    """Yield `count` crops of textured points in `tiles`, with the augmentation of the labels.

    Without them, unusual colors and scales would occur only around instances.
    """
    for index in range(count):
        tile = tiles[index % len(tiles)]
        rows, columns = np.divmod(
            rng.choice(np.flatnonzero(tile.valid), _BACKGROUND_CANDIDATE_COUNT), tile.valid.shape[1]
        )
        radius, points = math.ceil(PATCH_SIZE / zoom), np.column_stack([columns, rows])
        contrasts = [
            tile.pixels[max(y - radius, 0) : y + radius, max(x - radius, 0) : x + radius].std()
            for x, y in points
        ]
        patch = replace(tile, core=shapely.Point(points[np.argmax(contrasts)]))
        matrix = zoom * np.exp(rng.uniform(-1.0, 0.7)) * draw_rotation(0, rng, is_oblique=True)
        yield _render_crop(patch, matrix, rng, is_oblique=True)


def get_patch_polygon(patch: Tile) -> shapely.Geometry:
    """Return the label or hard negative on which `patch` is centered."""
    polygons = np.concatenate([patch.labels, patch.negatives])
    return polygons[
        shapely.distance(shapely.points(compute_centers(polygons)), patch.core).argmin()
    ]


def draw_rotation(symmetry: int, rng: np.random.Generator, *, is_oblique: bool) -> Matrix:
    """Return one of the 8 flips and right-angle rotations, or any rotation, slightly stretched."""
    angle = rng.uniform(0, 2 * np.pi) if is_oblique else symmetry % 4 * np.pi / 2
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    stretch = np.exp(rng.uniform(-0.12, 0.12))
    return rotation @ np.diag([stretch * (-1) ** (symmetry // 4), 1 / stretch])


def warp_crop(pixels: RGB, matrix: Matrix, source: Point, target: Point, size: int) -> RGB:
    """Return a square of `size` in which `source` lands on `target`, mirrored past the border."""
    inverse = np.linalg.inv(matrix)
    radius = int(np.abs(inverse).sum(axis=1).max() * np.maximum(target, size - target).max()) + 4
    corner = source.astype(int) - radius
    columns, rows = (
        _reflect_indices(np.arange(start, start + 2 * radius), length)
        for start, length in zip(corner, pixels.shape[1::-1], strict=True)
    )
    image = Image.fromarray(pixels.take(rows, axis=0).take(columns, axis=1))
    coefficients = np.column_stack([inverse, source - corner - inverse @ target])
    if (scale := abs(np.linalg.det(matrix)) ** 0.5) < 1:  # An affine warp does not antialias.
        reduced_size = max(round(2 * radius * scale), 1)
        image = image.resize((reduced_size, reduced_size), Image.Resampling.BICUBIC)
        coefficients *= reduced_size / (2 * radius)
    arguments = Image.Transform.AFFINE, coefficients.ravel().tolist(), Image.Resampling.BICUBIC
    return np.asarray(image.transform((size, size), *arguments))


def jitter_colors(pixels: RGB, rng: np.random.Generator) -> RGB:
    """Randomize the saturation, contrast, brightness and white balance, and sometimes the hue."""
    gray = pixels.mean(axis=2, keepdims=True)
    values = gray + (pixels - gray) * rng.uniform(0.3, 1.4)
    if rng.random() < 0.25:
        values = values[..., rng.permutation(3)]
    values = values.mean() + (values - values.mean()) * np.exp(rng.uniform(-0.35, 0.35))
    values *= np.exp(rng.uniform(-0.3, 0.3) + rng.uniform(-0.06, 0.06, (1, 1, 3)))
    return values.clip(0, 255).astype(np.uint8)


def build_mosaics(crops: Sequence[Crop]) -> Iterator[RGB]:
    """Yield square grids of `crops` in row-major order. Their number must fill whole grids."""
    for batch in itertools.batched(crops, MOSAIC_GRID_SIZE**2, strict=True):
        rows = itertools.batched((crop.pixels for crop in batch), MOSAIC_GRID_SIZE, strict=True)
        yield np.vstack([np.hstack(row) for row in rows])


def _render_crop(
    patch: Tile, matrix: Matrix, rng: np.random.Generator, *, is_oblique: bool
) -> Crop:
    center = _CROP_SIZE / 2 + rng.uniform(-PATCH_SIZE / 2, PATCH_SIZE / 2, 2)
    origin = shapely.get_coordinates(patch.core)[0]
    pixels = warp_crop(patch.pixels, matrix, origin, center, _CROP_SIZE)
    return Crop(patch, jitter_colors(pixels, rng), matrix, center, is_oblique)


def _reflect_indices(indices: np.ndarray, length: int) -> np.ndarray:
    indices = indices % (2 * length)
    return np.minimum(indices, 2 * length - 1 - indices)

"""The objects of adjacent scenes, merged and matched to their labels as if they were one scene."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import shapely

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.merge import SEAM_TOLERANCE, assign_mosaics, merge_duplicates
from pdfnet_jax.detection.table import to_map_coordinates
from pdfnet_jax.geo.georeference import Geometries, to_wgs84
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.io.label_geometry import Labels, clip_polygons, repair_polygons

_RELATIVE_TOLERANCE = 0.02  # Of an object's size, where the pixel size is unknown.


class SceneObjects(NamedTuple):
    """One scene's detections and labels: in the pixels of `grid` if it is set, else in `crs`."""

    name: str
    detections: Detections
    labels: Labels
    crs: Any
    grid: Scene | None = None


Mosaic = Sequence[SceneObjects]
"""Scenes in common coordinates. A detection in one may match a label in another."""


def build_mosaics(scenes: Sequence[SceneObjects]) -> Iterator[Mosaic]:
    """Group adjacent scenes of one date, so that each object is in exactly one of them.

    Args:
        scenes: Each in its own pixels, with labels that are not yet clipped to it.
    """
    tiles = [scene for scene in scenes if _is_tile(scene)]
    for group in (*_group_adjacent(tiles), *([scene] for scene in scenes if not _is_tile(scene))):
        frames = np.array([_get_frame(scene) for scene in group], object)
        mosaic, frames = _merge_tiles(group, frames) if len(group) > 1 else (group, frames)
        coverage = shapely.union_all(frames, grid_size=0.01)
        yield [scene._replace(labels=_clip_labels(scene.labels, coverage)) for scene in mosaic]


def merge_touching(scenes: Mosaic) -> Mosaic:
    """Merge objects of different scenes that touch. Without the scenes' extents, any may be cut."""

    def merge_polygons(batches: list[Geometries]) -> list[Geometries]:
        sizes = np.sqrt(shapely.area(np.concatenate(batches)))
        return _merge_batches(batches, _RELATIVE_TOLERANCE * sizes)

    return _select_merged(
        scenes,
        merge_polygons([scene.detections.polygons for scene in scenes]),
        merge_polygons([scene.labels.polygons for scene in scenes]),
    )


def _is_tile(scene: SceneObjects) -> bool:
    """Return whether its grid extends to its neighbors, which GCPs and RPCs do not."""
    georeference = scene.grid and scene.grid.earth_georeference
    return bool(georeference and georeference.transform is not None)


def _get_frame(scene: SceneObjects) -> shapely.Polygon:
    assert scene.grid
    height, width = scene.grid.shape
    return shapely.segmentize(shapely.box(0, 0, width, height), max(height, width) / 8)


def _group_adjacent(tiles: Sequence[SceneObjects]) -> list[list[SceneObjects]]:
    if len(tiles) < 2:
        return [[tile] for tile in tiles]
    frames = [np.array([_get_frame(tile)]) for tile in tiles]
    footprints = np.concatenate(
        [
            to_wgs84(to_map_coordinates(frame, tile.grid), tile.crs)
            for tile, frame in zip(tiles, frames, strict=True)
            if tile.grid
        ]
    )
    mosaic_indices = assign_mosaics(footprints, [tile.name for tile in tiles])
    pixel_sizes = np.sqrt(shapely.area(footprints) / shapely.area(np.concatenate(frames)))
    pairs = shapely.STRtree(footprints).query(footprints, "dwithin", SEAM_TOLERANCE * pixel_sizes)
    first, second = pairs[:, mosaic_indices[pairs[0]] == mosaic_indices[pairs[1]]]
    graph = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), (len(tiles),) * 2)
    count, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return [
        [tiles[i] for i in np.flatnonzero(components == index).tolist()] for index in range(count)
    ]


def _merge_tiles(
    tiles: Sequence[SceneObjects], frames: Geometries
) -> tuple[list[SceneObjects], Geometries]:
    """Return the tiles without duplicates, and their frames, in the pixels of the first tile."""
    reference = tiles[0]
    merged = _select_merged(
        [reference._replace(name=t.name, detections=t.detections, labels=t.labels) for t in tiles],
        _merge_polygons([tile.detections.polygons for tile in tiles], tiles, frames),
        _merge_polygons([tile.labels.polygons for tile in tiles], tiles, frames),
    )
    moved_frames = [_to_grid(frames[[i]], tile, reference) for i, tile in enumerate(tiles)]
    return merged, np.concatenate(moved_frames)


def _merge_polygons(
    batches: Sequence[Geometries], tiles: Sequence[SceneObjects], frames: Geometries
) -> list[Geometries]:
    """Apply `_merge_batches` in the pixels of the first tile."""
    moved, tolerances = [], []
    for batch, tile, frame in zip(batches, tiles, frames, strict=True):
        # A label that continues beyond its tile is whole.
        is_cut = shapely.covers(frame.buffer(SEAM_TOLERANCE), batch)
        is_cut &= ~shapely.contains(frame.buffer(-0.5), batch)
        polygons = _to_grid(np.append(batch, frame), tile, tiles[0])
        moved.append(polygons[:-1])
        tolerances.append(is_cut * SEAM_TOLERANCE * (polygons[-1].area / frame.area) ** 0.5)
    return _merge_batches(moved, np.concatenate(tolerances))


def _merge_batches(batches: Sequence[Geometries], tolerances: np.ndarray) -> list[Geometries]:
    """Merge the polygons of several scenes. One that is merged into another becomes None."""
    counts = list(map(len, batches))
    polygons = repair_polygons(np.concatenate(batches))
    scene_indices = np.repeat(np.arange(len(batches)), counts)
    is_kept, unions = merge_duplicates(polygons, tolerances, scene_indices, 0 * scene_indices)
    polygons[list(unions)] = list(unions.values())
    polygons[~is_kept] = None
    return np.split(polygons, np.cumsum(counts)[:-1])


def _select_merged(
    scenes: Mosaic, detections: Sequence[Geometries], labels: Sequence[Geometries]
) -> list[SceneObjects]:
    """Replace the polygons of `scenes` by the results of `_merge_batches`."""
    return [
        scene._replace(
            detections=replace(scene.detections, polygons=polygons)[shapely.is_geometry(polygons)],
            labels=replace(scene.labels, polygons=truths)[shapely.is_geometry(truths)],
        )
        for scene, polygons, truths in zip(scenes, detections, labels, strict=True)
    ]


def _to_grid(polygons: Geometries, source: SceneObjects, target: SceneObjects) -> Geometries:
    assert source.grid
    assert target.grid
    georeference, shape = target.grid.georeference, target.grid.shape
    assert georeference
    return shapely.transform(
        to_map_coordinates(polygons, source.grid),
        lambda xy: georeference.project_to_pixels(xy, source.crs, shape),
    )


def _clip_labels(labels: Labels, coverage: shapely.Geometry) -> Labels:
    shapely.prepare(coverage)
    polygons = labels.polygons.copy()
    is_crossing = ~shapely.covers(coverage, polygons) & ~labels.is_crowd
    polygons[is_crossing] = clip_polygons(polygons[is_crossing], coverage)
    return replace(labels, polygons=polygons)[shapely.area(polygons) > 0]

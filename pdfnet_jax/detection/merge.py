"""Merges the object tables of many scenes, so that a mosaic has each object once."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from pdfnet_jax.detection.geometry import center_polygons, measure_polygons
from pdfnet_jax.detection.nms import SAME_OBJECT_IOS
from pdfnet_jax.detection.table import ObjectTable, concatenate_tables
from pdfnet_jax.geo.georeference import WGS84, Geometries, reproject

_SAME_GROUND_IOS = 0.9  # Footprints that overlap more are two dates, and not two tiles.
_DATE_PATTERN = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_./]?)(0[1-9]|1[0-2])\2([0-3]\d)")
SEAM_TOLERANCE = 1.0  # Pixels by which each piece of an object may fall short of a seam.


def merge_scenes(tables: Sequence[ObjectTable]) -> ObjectTable:
    """Concatenate one table per scene, and merge the duplicates within each mosaic.

    The largest uncut detection represents an object. If scene borders cut all of its detections,
    their union does. Scenes that cover the same ground are a time series, and are not merged.
    """
    objects = concatenate_tables(tables)
    if not objects.is_on_earth or len(tables) == 1:
        return objects
    polygons = shapely.make_valid(objects.to_wgs84().outlines)
    scene_indices = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    names = [table["scene"][0] if len(table) else "" for table in tables]
    mosaic_indices = assign_mosaics(np.array(objects.footprints, object), names)[scene_indices]
    pixel_sizes = np.sqrt(shapely.area(polygons) / objects["pixels"])  # In degrees.
    tolerances = SEAM_TOLERANCE * pixel_sizes * objects.is_cut
    is_kept, unions = merge_duplicates(polygons, tolerances, scene_indices, mosaic_indices)
    return _replace_polygons(objects, unions).select_rows(is_kept)


def assign_mosaics(
    footprints: Geometries, scene_names: Sequence[str], max_overlap: float = _SAME_GROUND_IOS
) -> np.ndarray:
    """Return each scene's mosaic index.

    Scenes are in different mosaics if their names have different dates, or if they cover the same
    ground. A scene joins the mosaic of the first one from its directory if it can, else the first.

    Args:
        footprints: The ground that each scene covers.
        scene_names: The relative paths of the scenes.
        max_overlap: The largest intersection within a mosaic, as a fraction of the smaller scene.
    """
    footprints = shapely.make_valid(footprints)
    tree, areas = shapely.STRtree(footprints), shapely.area(footprints)
    _, date_indices = np.unique(list(map(_find_date, scene_names)), return_inverse=True)
    ranks = np.full(len(footprints), -1)
    directory_ranks: dict[str, int] = {}
    for index, (footprint, name) in enumerate(zip(footprints, scene_names, strict=True)):
        others = tree.query(footprint)
        others = others[(others < index) & (date_indices[others] == date_indices[index])]
        overlaps = shapely.area(shapely.intersection(footprint, footprints[others]))
        occupied = ranks[others[overlaps > max_overlap * np.minimum(areas[index], areas[others])]]
        directory = name.rpartition("/")[0]
        choices = directory_ranks.get(directory, 0), *range(len(occupied) + 1)
        ranks[index] = next(rank for rank in choices if rank not in occupied)
        directory_ranks.setdefault(directory, ranks[index])
    return date_indices * len(footprints) + ranks


def merge_duplicates(
    polygons: Geometries,
    tolerances: np.ndarray,
    scene_indices: np.ndarray,
    mosaic_indices: np.ndarray,
) -> tuple[np.ndarray, dict[int, shapely.Polygon]]:
    """Choose one polygon for each object that several scenes of a mosaic show.

    Args:
        polygons: Valid polygons, in common coordinates.
        tolerances: How far each may fall short of the scene border that cuts it, or 0 if none does.
        scene_indices: Each polygon's scene.
        mosaic_indices: Each polygon's mosaic.

    Returns:
        Whether each row is kept, and by row, the union that replaces a kept piece.
    """
    duplicates = _find_duplicates(polygons, tolerances, scene_indices, mosaic_indices)
    is_cut, is_kept, unions = tolerances > 0, np.ones(len(polygons), bool), {}
    for index in np.lexsort((-shapely.area(polygons), is_cut)).tolist():
        pieces, pending = [index], list(duplicates[index]) if is_kept[index] else []
        while pending:
            if (other := pending.pop()) == index or not is_kept[other]:
                continue
            is_kept[other] = False
            if is_cut[index]:
                pieces.append(other)
                pending += duplicates[other]
        if len(pieces) > 1:
            unions[index] = _merge_pieces(polygons[pieces], tolerances[pieces].max())
    return is_kept, unions


def _find_date(scene_name: str) -> str:
    match = _DATE_PATTERN.search(scene_name)
    return "".join(match.group(1, 3, 4)) if match else ""


def _find_duplicates(
    polygons: Geometries,
    tolerances: np.ndarray,
    scene_indices: np.ndarray,
    mosaic_indices: np.ndarray,
) -> dict[int, list[int]]:
    """Return, by row, the rows from other scenes of its mosaic that show the same object."""
    first, second = shapely.STRtree(polygons).query(polygons, "dwithin", 2 * tolerances)
    is_candidate = (scene_indices[first] != scene_indices[second]) & (
        mosaic_indices[first] == mosaic_indices[second]
    )
    first, second = first[is_candidate], second[is_candidate]
    intersections = shapely.area(shapely.intersection(polygons[first], polygons[second]))
    smaller_areas = np.minimum(shapely.area(polygons[first]), shapely.area(polygons[second]))
    are_both_cut = (tolerances[first] > 0) & (tolerances[second] > 0)
    is_duplicate = are_both_cut | (intersections > SAME_OBJECT_IOS * smaller_areas)
    first, second, intersections = (x[is_duplicate] for x in (first, second, intersections))
    # Objects may touch, so a row only pairs with its best candidate in each other scene: by IoU,
    # or for a piece, by the area that it shares across the seam.
    similarities = intersections / shapely.area(shapely.union(polygons[first], polygons[second]))
    is_cut = tolerances[first] > 0
    dilated = shapely.buffer(polygons[first[is_cut]], 3 * tolerances[first[is_cut]])
    similarities[is_cut] = shapely.area(shapely.intersection(dilated, polygons[second[is_cut]]))
    pairs = np.c_[first, second][np.argsort(similarities)].tolist()
    best_rows = {(index, scene_indices[other]): other for index, other in pairs}
    duplicates = defaultdict(list)
    for (index, _), other in best_rows.items():
        duplicates[index].append(other)
        duplicates[other].append(index)
    return duplicates


def _merge_pieces(pieces: Geometries, tolerance: float) -> shapely.Polygon:
    """Return the union of `pieces`, with the gaps between them closed morphologically."""
    dilated = shapely.union_all(shapely.buffer(pieces, tolerance, join_style="mitre"))
    closed = shapely.buffer(dilated, -tolerance, join_style="mitre")
    return max(shapely.get_parts(shapely.union_all([closed, *pieces])), key=shapely.area)


def _replace_polygons(objects: ObjectTable, polygons: dict[int, shapely.Polygon]) -> ObjectTable:
    """Replace the polygons of some rows by ones in WGS 84, and measure those rows again."""
    if not (rows := list(polygons)):
        return objects
    in_degrees = np.array(list(polygons.values()), object)
    areas = shapely.area(center_polygons(in_degrees, in_degrees=True))
    pixel_counts = np.rint(objects["pixels"][rows] * areas / objects["area_m2"][rows])
    measurements = measure_polygons(in_degrees, in_degrees=True)
    fields = {name: values.copy() for name, values in objects.fields.items()}
    for name, values in (measurements | {"area_m2": areas, "pixels": pixel_counts}).items():
        fields[name][rows] = values
    outlines = objects.outlines.copy()
    outlines[rows] = shapely.transform(in_degrees, lambda xy: reproject(xy, WGS84, objects.crs))
    return replace(objects, outlines=outlines, fields=fields)

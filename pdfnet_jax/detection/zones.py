"""Assigns objects to zones, and counts them by zone, class and scene."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import shapely

from pdfnet_jax.detection.table import ObjectTable
from pdfnet_jax.geo.georeference import Geometries
from pdfnet_jax.io.zones import Zones

_LONGITUDE_OFFSETS = (0, 360, -360)  # Geometries that cross the antimeridian extend beyond ±180.


def assign_zones(objects: ObjectTable, zones: Zones) -> ObjectTable:
    """Add the field `zone`: the smallest zone that covers each object's centroid, or "" if none."""
    if objects.is_on_earth:
        polygons = zones.in_wgs84
        centroids = shapely.points(objects["centre_lon"], objects["centre_lat"])
        rows, zone_indices = _query_on_earth(centroids, polygons)
    else:
        polygons = zones.polygons
        # The objects of a plain image have y = -row, and its zones may have y = row.
        is_plain = objects.crs is None and (objects["centre_y"] <= 0).all()
        if is_plain and shapely.get_coordinates(polygons)[:, 1].sum() > 0:
            polygons = shapely.transform(polygons, lambda xy: xy * [[1, -1]])
        centroids = shapely.points(objects["centre_x"], objects["centre_y"])
        rows, zone_indices = shapely.STRtree(polygons).query(centroids, "intersects")
    order = np.lexsort((zone_indices, shapely.area(polygons)[zone_indices]))
    rows, first_matches = np.unique(rows[order], return_index=True)
    names = np.full(len(objects), "", object)
    names[rows] = zones.names[zone_indices[order][first_matches]]
    return replace(objects, fields=objects.fields | {"zone": names})


def count_by_zone(
    objects: ObjectTable, scene_tables: Mapping[str, ObjectTable], zones: Zones
) -> list[tuple[str, str, str, int]]:
    """Return rows of (zone, class, scene, count), with zeros for the zones that a scene intersects.

    Args:
        objects: The merged objects of all scenes, with the field `zone`.
        scene_tables: Each scene's own table, by the value of its field `scene`.
        zones: The zones, whose order the rows have. Objects outside all zones come last.
    """
    classes = objects.fields.get("class", np.full(len(objects), "", object))
    counts = Counter(zip(objects["zone"], classes, objects["scene"], strict=True))
    class_names = set(classes) or {""}
    for scene_name, table in scene_tables.items():
        zone_names = zones.names
        if table.is_on_earth:
            zone_names = zone_names[_query_on_earth(np.array(table.footprints), zones.in_wgs84)[1]]
        counts.update({(zone, name, scene_name): 0 for zone in zone_names for name in class_names})
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys([*zones.names, ""]))}
    keys = sorted(counts, key=lambda key: (ranks[key[0]], *key[1:]))
    return [(*key, counts[key]) for key in keys]


def _query_on_earth(geometries: Geometries, polygons: Geometries | None) -> np.ndarray:
    """Return the index pairs of the `geometries` and `polygons` that intersect, as two rows."""
    tree = shapely.STRtree(polygons)
    shifted = (
        shapely.transform(geometries, partial(np.add, [[offset, 0]]))
        for offset in _LONGITUDE_OFFSETS
    )
    return np.hstack([tree.query(candidates, "intersects") for candidates in shifted])

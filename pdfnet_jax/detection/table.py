"""The output table of objects: georeferenced polygons with their measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pdfnet_jax.detection.detections import Detections
from pdfnet_jax.detection.geometry import measure_polygons
from pdfnet_jax.geo.georeference import WGS84, Geometries, Georeference, to_wgs84
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.io.provenance import Provenance
from pdfnet_jax.io.vectors import write_polygons
from pdfnet_jax.text import escape_unprintable, format_count

_PROJECTION_BATCH_SIZE = 2000  # Reprojection needs several times the memory of the vertices.
_MAX_SEGMENT_LENGTH = 64  # Pixels. A longer edge would not stay straight in another projection.


@dataclass(frozen=True, repr=False)
class ObjectTable:
    """A table with one row per object. `objects["length_m"]` is a column.

    Iteration yields GeoJSON features, so `geopandas.GeoDataFrame.from_features(objects,
    crs=objects.crs)` builds a data frame.

    Attributes:
        outlines: Shapely polygons, in `crs`.
        fields: One array per column, by name.
        crs: The coordinate reference system. For a plain image it is None, and y is minus the row.
        in_pixels: The polygons in the (column, row) coordinates of their own scenes.
        is_cut: Whether each object touches the border of its scene.
        footprints: In WGS 84, the footprint of each scene on Earth that the table covers.
    """

    outlines: Geometries
    fields: dict[str, np.ndarray]
    crs: Any
    in_pixels: Geometries
    is_cut: np.ndarray
    footprints: tuple[shapely.Polygon, ...] = ()

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.fields[name]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns = (values.tolist() for values in self.fields.values())
        for polygon, *row in zip(shapely.orient_polygons(self.outlines), *columns, strict=True):
            yield {
                "type": "Feature",
                "properties": dict(zip(self.fields, row, strict=True)),
                "geometry": polygon.__geo_interface__,
            }

    def __repr__(self) -> str:
        return f"<{format_count(len(self), 'object')}: {', '.join(self.fields)}>"

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        return {"type": "FeatureCollection", "features": list(self)}

    @property
    def is_on_earth(self) -> bool:
        """Whether the measurements are in meters."""
        return "area_m2" in self.fields

    def select_rows(self, rows: np.ndarray) -> "ObjectTable":
        """Return the rows that a mask or an index array selects."""
        return replace(
            self,
            outlines=self.outlines[rows],
            fields={name: values[rows] for name, values in self.fields.items()},
            in_pixels=self.in_pixels[rows],
            is_cut=self.is_cut[rows],
        )

    def to_wgs84(self) -> "ObjectTable":
        """Return the table in WGS 84, or unchanged if it is not on Earth."""
        if not self.is_on_earth:
            return self
        return replace(self, outlines=to_wgs84(self.outlines, self.crs), crs=WGS84)


def build_object_table(
    detections: Detections, scene: Scene, scene_name: str, *, min_area: float = 0.0
) -> ObjectTable:
    """Georeference and measure the detections of one scene.

    Args:
        detections: Polygons in the scene's pixels.
        scene: The scene.
        scene_name: The value of the `scene` field, and the prefix of each `id`.
        min_area: Smaller objects are dropped: in square meters on Earth, and otherwise in pixels.

    Returns:
        The objects by descending area, with simplified polygons.
    """
    earth, pixel_counts = scene.earth_georeference, shapely.area(detections.polygons)
    areas = _compute_ground_areas(earth, detections.polygons) if earth else pixel_counts
    rows = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas >= min_area)]
    detections = detections[rows]
    in_pixels = _simplify_polygons(shapely.normalize(detections.polygons))
    densified = shapely.segmentize(in_pixels, _MAX_SEGMENT_LENGTH) if earth else in_pixels
    polygons = to_map_coordinates(densified, scene)
    measured = to_wgs84(polygons, earth.crs) if earth else polygons

    scene_name = escape_unprintable(scene_name)
    fields = {
        "id": np.array([f"{scene_name}-{index + 1}" for index in range(len(rows))], object),
        "scene": np.full(len(rows), scene_name, object),
        **({} if detections.class_names is None else {"class": detections.class_names}),
        **measure_polygons(measured, in_degrees=bool(earth)),
        **({"area_m2": areas[rows]} if earth else {}),
        "mean_score": detections.scores.round(4),
        "pixels": pixel_counts[rows].astype(np.int64),
    }
    height, width = scene.shape
    is_cut = ~shapely.contains(
        shapely.box(0.5, 0.5, width - 0.5, height - 0.5), detections.polygons
    )
    frame = np.array([shapely.segmentize(shapely.box(0, 0, width, height), max(scene.shape) / 8)])
    footprints = tuple(to_wgs84(to_map_coordinates(frame, scene), earth.crs)) if earth else ()
    crs = scene.georeference.crs if scene.georeference else None
    return ObjectTable(polygons, fields, crs, in_pixels, is_cut, footprints)


def to_map_coordinates(polygons: Geometries, scene: Scene) -> Geometries:
    """Convert from a scene's pixels to its CRS.

    For a plain image, x is the column and y minus the row, as in a GIS. They count from the corner
    of the whole image, also with an AOI.
    """
    if not len(polygons):
        return polygons
    if scene.georeference:
        return shapely.transform(polygons, scene.georeference.to_map)
    top, left = (span.start or 0 for span in scene.aoi_window)
    return shapely.transform(polygons, lambda xy: (xy + np.array([[left, top]])) * [[1, -1]])


def concatenate_tables(tables: Sequence[ObjectTable]) -> ObjectTable:
    """Concatenate tables with equal fields, in their common CRS or otherwise in WGS 84."""
    if any(table.crs != tables[0].crs for table in tables):
        tables = [table.to_wgs84() for table in tables]
    return ObjectTable(
        np.concatenate([table.outlines for table in tables]),
        {name: np.concatenate([table[name] for table in tables]) for name in tables[0].fields},
        tables[0].crs,
        np.concatenate([table.in_pixels for table in tables]),
        np.concatenate([table.is_cut for table in tables]),
        tuple(footprint for table in tables for footprint in table.footprints),
    )


def write_object_table(path: Path, objects: ObjectTable, provenance: Provenance) -> None:
    """Write the format that the suffix of `path` names. CSV has no CRS, so it is in WGS 84."""
    objects = objects.to_wgs84() if path.suffix.lower() == ".csv" else objects
    write_polygons(path, objects.outlines, objects.fields, objects.crs, str(provenance))


def _simplify_polygons(polygons: Geometries) -> Geometries:
    """Remove pixel staircases, with a tolerance under one pixel that is lower on thin shapes."""
    half_widths = shapely.area(polygons) / shapely.length(polygons)
    return shapely.simplify(polygons, np.minimum(half_widths, 0.99))


def _compute_ground_areas(georeference: Georeference, polygons: Geometries) -> np.ndarray:
    batches = np.array_split(polygons, len(polygons) // _PROJECTION_BATCH_SIZE + 1)
    return np.concatenate(
        [georeference.compute_areas(shapely.segmentize(b, _MAX_SEGMENT_LENGTH)) for b in batches]
    )

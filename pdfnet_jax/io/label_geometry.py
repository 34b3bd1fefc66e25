"""The label containers, and the conversion of labels to the pixel coordinates of a scene."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.georeference import Geometries, guard_gdal, to_wgs84
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.sizes import SizeRange
from pdfnet_jax.io.gdal import GDAL_ERRORS
from pdfnet_jax.io.label_formats import (
    Annotation,
    Units,
)
from pdfnet_jax.io.vectors import Features, validate_crs

MIN_VISIBLE_FRACTION = 0.25
"""A label with less of its area on the imagery is dropped."""


@dataclass(frozen=True, eq=False)
class Labels:
    """Labels, one per row. Indexing by a mask or by indices selects rows.

    Attributes:
        polygons: Polygons or multipolygons. A point is a square of the object size.
        class_names: Each label's class, or "".
        is_rejected: Whether it is a hard negative, and not an object.
        is_point: Whether it was a point.
        is_difficult: Whether Pascal VOC or DOTA marks it as optional to detect.
        is_crowd: Whether COCO marks it as a region of many objects.
    """

    polygons: Geometries
    class_names: np.ndarray
    is_rejected: np.ndarray
    is_point: np.ndarray
    is_difficult: np.ndarray
    is_crowd: np.ndarray

    def __len__(self) -> int:
        return len(self.polygons)

    def __getitem__(self, index: np.ndarray) -> "Labels":
        return Labels(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def from_annotations(cls, annotations: Sequence[Annotation]) -> "Labels":
        """Collect `annotations` in their own coordinates. Points stay points."""
        geometries = np.array([item.geometry for item in annotations], object)
        return cls(
            geometries,
            np.array([item.class_name for item in annotations], object),
            np.array([item.is_rejected for item in annotations], bool),
            shapely.get_dimensions(geometries) == 0,
            np.array([item.is_difficult for item in annotations], bool),
            np.array([item.is_crowd for item in annotations], bool),
        )

    @classmethod
    def concatenate(cls, batches: Iterable["Labels"]) -> "Labels":
        """Return the rows of all `batches`, in order."""
        batches = [cls.from_annotations([]), *batches]
        return cls(*(np.concatenate([getattr(b, f.name) for b in batches]) for f in fields(cls)))


@dataclass(frozen=True, eq=False)
class LabelGroup:
    """The labels that one file has for one scene, or for no particular scene.

    Attributes:
        path: The file.
        name: The name by which they refer to their scene, or "".
        labels: The labels, in the file's coordinates.
        units: What those coordinates are.
        crs: The file's coordinate reference system, if any.
        image_shape: The (height, width) that the file states for the image, or zeros.
    """

    path: Path
    name: str
    labels: Labels
    units: Units
    crs: CRS | None
    image_shape: tuple[int, int]

    def require_crs(self) -> CRS:
        """Return the CRS. Raise `InputError` if it is missing or cannot be that of the labels."""
        return validate_crs(self.path, Features(self.labels.polygons, self.crs, {}))

    def to_pixels(self, scene: Scene) -> Labels:
        """Return the labels that may be on `scene`, in its (column, row), and not clipped."""
        labels, georeference = self.labels, scene.earth_georeference
        if not len(labels):
            return labels
        if self.units != Units.MAP:
            return replace(labels, polygons=self._scale_to_pixels(scene))
        if not georeference:
            return replace(labels, polygons=from_native_coordinates(labels.polygons, scene))
        try:
            with guard_gdal():
                # Labels far from the scene may be outside the domain of its CRS.
                bounds = georeference.compute_wgs84_bounds(scene.shape)[None]
                boxes = shapely.box(*(bounds + np.outer([-360, 0, 360], [1, 0, 1, 0])).T)
                labels = labels[np.unique(self._wgs84_tree.query(boxes)[1])]
                if not len(labels):
                    return labels
                polygons = shapely.transform(
                    labels.polygons,
                    lambda xy: georeference.project_to_pixels(xy, self.crs, scene.shape),
                )
        except GDAL_ERRORS as error:
            message = f"{self.path}: cannot be projected onto {scene.name}: {error}"
            raise InputError(message) from error
        return replace(labels, polygons=polygons)

    @cached_property
    def _wgs84_tree(self) -> shapely.STRtree:
        return shapely.STRtree(to_wgs84(self.labels.polygons, self.require_crs()))

    def _scale_to_pixels(self, scene: Scene) -> Geometries:
        height, width = scene.shape
        if scene.aoi_window[0].stop is not None:
            if self.units == Units.FRACTIONS:
                raise InputError(f"{self.path}: YOLO labels cannot be combined with `aoi`")
            return _shift_to_aoi(self.labels.polygons, scene)
        if all(self.image_shape) and self.image_shape != scene.shape:
            raise InputError(
                f"{self.path}: is for an image of {self.image_shape[1]} x {self.image_shape[0]} "
                f"px, but {scene.name} has {width} x {height} px"
            )
        scale = [[width, height]] if self.units == Units.FRACTIONS else 1
        return shapely.transform(self.labels.polygons, lambda xy: xy * scale)


def get_typical_length(sizes: SizeRange) -> float:
    """Return the geometric mean of a size range, which is the side of a point's square."""
    return math.sqrt(sizes.min_length * sizes.max_length)


def from_native_coordinates(polygons: Geometries, scene: Scene) -> Geometries:
    """Convert polygons to the pixel coordinates of a scene that has no CRS on Earth."""
    if scene.georeference:
        return shapely.transform(polygons, scene.georeference.to_pixels)
    return _shift_to_aoi(to_positive_rows(polygons), scene)


def to_positive_rows(polygons: Geometries) -> Geometries:
    """Flip y if it is minus the row, as a GIS displays an image without a georeference."""
    y_sign = -1 if shapely.get_coordinates(polygons)[:, 1].sum() < 0 else 1
    return shapely.transform(polygons, lambda xy: xy * [[1, y_sign]])


def is_on_valid_pixels(polygons: Geometries, scene: Scene) -> np.ndarray:
    """Return whether each polygon is nonempty and has a valid pixel at its interior point."""

    def has_data(polygon: shapely.Geometry) -> bool:
        column, row = map(int, polygon.point_on_surface().coords[0])
        _, valid = scene.read((slice(row, row + 1), slice(column, column + 1)))
        return bool(valid.all())

    return np.array([polygon.area > 0 and has_data(polygon) for polygon in polygons], bool)


def repair_polygons(polygons: Geometries) -> Geometries:
    """Resolve self-intersections. A polygon without area becomes empty."""
    return shapely.make_valid(polygons, method="structure", keep_collapsed=False)


def clip_polygons(polygons: Geometries, bounds: shapely.Geometry) -> Geometries:
    """Clip to `bounds`. A polygon with under `MIN_VISIBLE_FRACTION` inside becomes empty."""
    clipped = shapely.intersection(polygons, bounds)
    is_visible = shapely.area(clipped) >= MIN_VISIBLE_FRACTION * shapely.area(polygons)
    return np.where(is_visible, clipped, shapely.Polygon())


def _shift_to_aoi(polygons: Geometries, scene: Scene) -> Geometries:
    top, left = (span.start or 0 for span in scene.aoi_window)
    return shapely.transform(polygons, lambda xy: xy - [[left, top]])

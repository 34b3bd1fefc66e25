"""Polygon I/O: reads GeoJSON, GeoPackage and Shapefile, and also writes GeoParquet and CSV."""

import functools
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyogrio
import pyogrio.errors
import pyogrio.raw
import pyogrio.util
import shapely
import shapely.geometry
from rasterio.crs import CRS

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.georeference import WGS84, Geometries, Georeference, guard_gdal
from pdfnet_jax.geo.polygons import PolygonIndex
from pdfnet_jax.io.files import File, InMemoryFile, read_signature
from pdfnet_jax.io.gdal import GDAL_ERRORS
from pdfnet_jax.io.geopackage import SQLITE_SIGNATURE
from pdfnet_jax.io.provenance import write_checksum
from pdfnet_jax.text import escape_formula

Fields = Mapping[str, np.ndarray]

_OGR_ERRORS = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError)
_BINARY_SIGNATURES = (SQLITE_SIGNATURE, b"\0\0\x27\x0a")  # GeoPackage and Shapefile.
_DRIVERS: dict[str, tuple[str, dict[str, str]]] = {
    ".gpkg": ("GPKG", {}),
    ".geojson": ("GeoJSON", {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}),
    # A fixed date makes the output reproducible byte for byte.
    ".shp": ("ESRI Shapefile", {"DBF_DATE_LAST_UPDATE": "2000-01-01", "RESIZE": "YES"}),
    ".csv": ("CSV", {"GEOMETRY": "AS_WKT"}),
}
_MAX_SHAPEFILE_FIELD_NAME_LENGTH = 10
_SCORE_FIELD = "mean_score"
_STAGED_STEM = "layer"
_SIDECAR_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg", ".gpkg-wal")

OBJECTS_LAYER = "objects"


class LayerError(InputError):
    """A GeoPackage lacks the requested layer, or has several and none is requested."""


class Features(NamedTuple):
    """The nonempty features of a vector file.

    Attributes:
        polygons: One geometry per feature, which may have several parts.
        crs: The coordinate reference system, if any.
        fields: The attribute columns by name, as object arrays with None for a missing value.
    """

    polygons: Geometries
    crs: CRS | None
    fields: dict[str, np.ndarray]

    @property
    def scores(self) -> np.ndarray:
        """Each feature's `mean_score`, or NaN if that is not a number."""
        values = self.fields.get(_SCORE_FIELD, [None] * len(self.polygons))
        return np.array([v if isinstance(v, int | float) else np.nan for v in values], float)


def write_polygons(
    path: Path,
    polygons: Geometries,
    fields: Fields,
    crs: CRS | None,
    provenance: str,
    layer: str = OBJECTS_LAYER,
) -> None:
    """Write a polygon layer. The write is not atomic, so call this within `open_output`.

    Args:
        path: The destination. Its suffix selects the format.
        polygons: The geometries, in `crs`. GeoJSON is reprojected to WGS 84, as RFC 7946 requires.
        fields: The attribute columns by name, each with one value per polygon.
        crs: The coordinate reference system, if any.
        provenance: The provenance line. Only GeoJSON and GeoPackage store it.
        layer: The name of the layer.

    Raises:
        OSError: If the write fails or is incomplete.
    """
    if (suffix := path.suffix.lower()) == ".parquet":
        _write_geoparquet(path, polygons, fields, crs)
        return
    driver, options = _DRIVERS[suffix]
    if has_provenance := suffix in (".gpkg", ".geojson"):
        options = options | {"DESCRIPTION": provenance}
    if suffix == ".shp":
        fields = {
            name[:_MAX_SHAPEFILE_FIELD_NAME_LENGTH]: values for name, values in fields.items()
        }
    if suffix == ".csv":
        escape_formulas = np.frompyfunc(escape_formula, 1, 1)
        fields = {
            name: escape_formulas(values) if values.dtype == object else values
            for name, values in fields.items()
        }
    # pyogrio parses a path as a URI, and GDAL lowercases suffixes, so neither gets the real path.
    with tempfile.TemporaryDirectory() as directory:
        staged_path = Path(directory, _STAGED_STEM + suffix)
        _write_with_gdal(
            staged_path,
            shapely.to_wkb(polygons),
            fields,
            layer=layer,
            driver=driver,
            crs=crs.to_wkt() if crs else None,
            layer_options=options,
        )
        for file in Path(directory).iterdir():
            target = path.with_suffix(file.suffix.upper() if path.suffix.isupper() else file.suffix)
            shutil.move(file, path if file == staged_path else target)
    if has_provenance:
        write_checksum(path)


def copy_layer(source_path: Path, target_path: Path) -> None:
    """Copy the only layer of one GeoPackage into another, where it replaces one of that name."""
    with guard_gdal(), _stage_for_reading(source_path) as source:
        ((layer, _),) = pyogrio.list_layers(source)
        metadata, _, geometries, columns = pyogrio.raw.read(source)
    fields = dict(zip(metadata["fields"], columns, strict=True))
    _write_with_gdal(target_path, geometries, fields, layer=layer, crs=metadata["crs"])


def _write_with_gdal(path: Path, wkb: np.ndarray, fields: Fields, **options: Any) -> None:
    layer = options["layer"] if path.suffix == ".gpkg" else None
    try:
        with guard_gdal():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            pyogrio.raw.write(
                path, wkb, list(fields.values()), list(fields), geometry_type="Polygon", **options
            )
        written_count = pyogrio.read_info(path, layer=layer, force_feature_count=True)["features"]
    except _OGR_ERRORS as error:
        raise OSError(0, str(error)) from error
    if written_count != len(wkb):  # GDAL only logs a write error that occurs on close.
        raise OSError(0, f"wrote {written_count} of {len(wkb)} features; the disk may be full")


def _write_geoparquet(path: Path, polygons: Geometries, fields: Fields, crs: CRS | None) -> None:
    """Write GeoParquet 1.1, for which the GDAL in pyogrio's wheels has no driver."""
    import pyarrow as pa  # Slow to import, and only this format needs it.
    import pyarrow.parquet

    geometry_metadata = {
        "encoding": "WKB",
        "geometry_types": ["Polygon"],
        "crs": crs.to_dict(projjson=True) if crs else None,
    }
    metadata = {
        "version": "1.1.0",
        "primary_column": "geometry",
        "columns": {"geometry": geometry_metadata},
    }
    columns = {
        name: pa.array(values, pa.string() if values.dtype == object else None)
        for name, values in fields.items()
    }
    columns["geometry"] = pa.array(shapely.to_wkb(polygons), pa.binary())
    with path.open("wb") as file:  # Arrow, too, may parse a path as a URI.
        pyarrow.parquet.write_table(pa.table(columns, metadata={"geo": json.dumps(metadata)}), file)


def read_polygons(
    file: File, raster_name: str, georeference: Georeference | None, shape: tuple[int, int]
) -> Geometries:
    """Read the polygons that may intersect a raster, in its (column, row) coordinates.

    Args:
        file: A vector file that has a CRS.
        raster_name: The raster's name, for error messages.
        georeference: The raster's georeference.
        shape: The raster's (height, width).

    Raises:
        InputError: If the file is unreadable, or either of the two lacks a CRS on Earth.
    """
    if not (georeference and georeference.is_on_earth):
        raise InputError(
            f"{raster_name}: has no georeference with a CRS on Earth, "
            f"so {file} cannot be projected onto it"
        )
    with guard_gdal():
        read_signature(file)  # Raises an error that names the file, if it is unreadable.
        mtime_ns = None if isinstance(file, InMemoryFile) else file.stat().st_mtime_ns
        index = _load_polygon_index(file, mtime_ns)
        try:
            return index.query_pixel_polygons(georeference, shape)
        except GDAL_ERRORS as error:
            raise InputError(f"{file}: cannot be projected onto {raster_name}: {error}") from error


def read_features(file: File, layer: str | None = None, *, allow_points: bool = False) -> Features:
    """Read a vector file in its own coordinates.

    Args:
        file: A GeoJSON file, a GeoPackage or a Shapefile.
        layer: The layer of a GeoPackage. It is required if there are several.
        allow_points: Whether points are read too. Each point of a multipoint is one feature.

    Raises:
        InputError: If the file is unreadable, lacks the layer, or has another geometry type.
    """
    is_binary = read_signature(file).startswith(_BINARY_SIGNATURES)
    with _translate_read_errors(file):
        geometries, crs, fields = _read_with_gdal(file, layer) if is_binary else _read_geojson(file)
    rows = []
    for index, geometry in enumerate(geometries):
        if geometry is None or geometry.is_empty:
            continue
        parts = list(shapely.get_parts(shapely.get_parts(geometry)))
        types = {part.geom_type for part in parts}
        if types == {"Polygon"}:
            rows.append((index, parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)))
        elif types == {"Point"} and allow_points:
            rows += [(index, point) for point in parts]
        else:
            raise InputError(f"{file}: expected polygons, got a {min(types - {'Polygon'})}")
    indices = [index for index, _ in rows]
    geometries = np.array([geometry for _, geometry in rows], object)
    return Features(geometries, crs, {name: values[indices] for name, values in fields.items()})


def list_layers(file: File) -> list[str]:
    """Return the names of the geometry layers of a GeoPackage. Other formats have no names."""
    if not read_signature(file).startswith(SQLITE_SIGNATURE):
        return []
    with _translate_read_errors(file), _stage_for_reading(file) as source:
        return [name for name, geometry_type in pyogrio.list_layers(source) if geometry_type]


def validate_crs(file: File, features: Features) -> CRS:
    """Return the CRS of `features`. Raise `InputError` if it is missing or contradicts them."""
    polygons, crs, _ = features
    if not crs:
        raise InputError(f"{file}: has no CRS; a Shapefile stores it in a .prj file")
    if crs.is_geographic and (np.abs(shapely.get_coordinates(polygons)[:, 1]) > 90).any():
        raise InputError(f"{file}: its CRS is in degrees, but it has latitudes outside [-90, 90]")
    return crs


@functools.lru_cache(maxsize=64)  # One file often has the labels of every tile.
def _load_polygon_index(file: File, _mtime_ns: int | None) -> PolygonIndex:
    """Build a file's spatial index. `_mtime_ns` only invalidates the cache."""
    features = read_features(file)
    crs = validate_crs(file, features)
    with _translate_read_errors(file):
        return PolygonIndex(shapely.get_parts(features.polygons), crs)


@contextmanager
def _translate_read_errors(file: File) -> Iterator[None]:
    try:
        with guard_gdal():
            yield
    except (*_OGR_ERRORS, *GDAL_ERRORS, shapely.errors.ShapelyError) as error:
        raise InputError(f"{file}: cannot be read: {error}") from error


@contextmanager
def _stage_for_reading(file: File) -> Iterator[Path | bytes]:
    """Yield what pyogrio can open: a copy, if it would misparse the path as it does "a!b.gpkg"."""
    if isinstance(file, InMemoryFile):
        yield file.content
        return
    text = str(file.absolute())
    if pyogrio.util.vsi_path(text) == text and text.isprintable() and file.suffix.islower():
        yield Path(text)
        return
    with tempfile.TemporaryDirectory() as directory:
        for sibling in file.parent.iterdir():
            is_sidecar = sibling.suffix.lower() in _SIDECAR_SUFFIXES and sibling.stem == file.stem
            if is_sidecar or sibling == file:
                shutil.copyfile(sibling, Path(directory, _STAGED_STEM + sibling.suffix.lower()))
        yield Path(directory, _STAGED_STEM + file.suffix.lower())


def _read_with_gdal(file: File, layer: str | None) -> Features:
    if layers := list_layers(file):
        if layer not in layers and (layer or len(layers) > 1):
            cause = f"has no layer {layer!r}" if layer else "expected one geometry layer"
            raise LayerError(f"{file}: {cause}; it has {', '.join(layers)}")
        layer = layer or layers[0]
    with _stage_for_reading(file) as source:
        metadata, _, geometries, columns = pyogrio.raw.read(
            source, layer=layer if layers else None, force_2d=True, datetime_as_string=True
        )
    if geometries is None:
        raise InputError(f"{file}: has no geometry layer")
    crs = CRS.from_user_input(metadata["crs"]) if metadata["crs"] else None
    fields: dict[str, Any] = {  # pyogrio gives NaN for a missing number.
        name: np.where(values == values, values.astype(object), None)
        for name, values in zip(metadata["fields"], columns, strict=True)
    }
    return Features(shapely.from_wkb(geometries), crs, fields)


def _read_geojson(file: File) -> Features:
    """Parse GeoJSON without GDAL, which would fetch a CRS that the file gives as a URL."""
    try:
        document = json.loads(file.read_bytes())
        items = [
            item for item in document.get("features", [document]) if item.get("geometry", item)
        ]
        geometries = [shapely.geometry.shape(item.get("geometry", item)) for item in items]
        properties = [item.get("properties") or {} for item in items]
        fields = {
            name: np.fromiter((row.get(name) for row in properties), object)
            for name in dict.fromkeys(name for row in properties for name in row)
        }
        crs_text = json.dumps(document.get("crs") or "CRS84")
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(f"{file}: not GeoJSON, a GeoPackage or a Shapefile: {error}") from error
    epsg_match = re.search(r"EPSG[:/][\d.]*[:/]?(?<!\d)(\d+)\"", crs_text)
    if not epsg_match and "CRS84" not in crs_text:
        raise InputError(f"{file}: unsupported CRS: expected an EPSG code; save the file in WGS 84")
    crs = CRS.from_epsg(int(epsg_match[1])) if epsg_match else WGS84
    return Features(np.array(geometries, object), crs, fields)

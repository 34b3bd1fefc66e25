"""Rasters from xarray objects, and saliency maps as `xarray.DataArray`."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from rasterio import Affine

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import Mask
from pdfnet_jax.geo.bands import Band, Bands
from pdfnet_jax.geo.georeference import Georeference
from pdfnet_jax.geo.raster import BandValues, Raster, find_alpha_candidate
from pdfnet_jax.geo.windows import Window
from pdfnet_jax.io.in_memory import IN_MEMORY_NAME, infer_band_axis

try:
    import rioxarray  # noqa: F401  It registers the `rio` accessor.
    import xarray
except ImportError as error:
    raise InputError('an xarray input requires rioxarray; run pip install ".[dask]"') from error

WindowReader = Callable[[Bands, Window], tuple[BandValues, Mask]]

_SPATIAL_DIMS = (("y", "x"), ("lat", "lon"), ("latitude", "longitude"), ("height", "width"))
_TILE_SIZE_RANGE = (1024, 2048)
_TILE_CACHE_BYTES = 2**28


def to_bands_first(image: Any) -> Any:
    """Convert a `DataArray` or a `Dataset` to a `DataArray` of shape (bands, height, width).

    Raises:
        InputError: If it is not numeric, or has another dimension whose size exceeds 1.
    """
    if isinstance(image, xarray.Dataset):
        image = _stack_variables(image)
    spatial_dims = _find_spatial_dims(image)
    image = image.squeeze(
        [dim for dim, size in image.sizes.items() if size == 1 and dim not in spatial_dims]
    )
    band_axis = infer_band_axis(image)
    y_dim, x_dim = spatial_dims or (dim for i, dim in enumerate(image.dims) if i != band_axis)
    image = (image if image.ndim == 3 else image.expand_dims("_band")).transpose(..., y_dim, x_dim)
    if image.rio.grid_mapping not in image.coords:  # Arithmetic drops this name, but not the CRS.
        names = (name for name, coordinate in image.coords.items() if "crs_wkt" in coordinate.attrs)
        image = image.copy(deep=False)
        image.attrs.pop("grid_mapping", None)
        image.encoding["grid_mapping"] = next(names, "spatial_ref")
    return image.rio.set_spatial_dims(x_dim, y_dim)


def from_xarray(image: Any) -> Raster:
    """Wrap a `DataArray` or a `Dataset` as a raster. A lazy one is computed as it is read."""
    image = to_bands_first(image)

    def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        values = image.variable[np.subtract(bands, 1), *window].values
        return values, np.ones(values.shape[1:], bool)

    band_metadata = _get_band_metadata(image)
    return Raster(
        IN_MEMORY_NAME,
        image.shape[1:],
        image.dtype.name,
        band_metadata,
        create_chunk_reader(image.data) if image.chunks else read_window,
        _get_georeference(image),
        alpha_candidate=find_alpha_candidate(band_metadata),
    )


def create_chunk_reader(array: Any, scheduler: Any = None) -> WindowReader:
    """Return a `Raster.read` for a Dask array, which computes it in tiles and caches the latest.

    Args:
        array: A Dask array of shape (bands, height, width).
        scheduler: The Dask scheduler, or None for the default.
    """
    tile_shape = np.clip(array.chunksize[1:], *_TILE_SIZE_RANGE).tolist()
    tile_bytes = 3 * tile_shape[0] * tile_shape[1] * array.dtype.itemsize
    lock = threading.Lock()  # Threads that read adjacent windows would each compute the same tile.

    @functools.lru_cache(_TILE_CACHE_BYTES // tile_bytes)
    def compute_tile(bands: Bands, top: int, left: int) -> BandValues:
        tile = array[:, top : top + tile_shape[0], left : left + tile_shape[1]]
        return np.asarray(tile[np.subtract(bands, 1)].compute(scheduler=scheduler))

    def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        row_spans, column_spans = map(_split_at_tiles, window, tile_shape, strict=True)
        with lock:
            pieces = [
                [compute_tile(bands, top, left)[:, rows, columns] for left, columns in column_spans]
                for top, rows in row_spans
            ]
        values = np.block(pieces)
        return values, np.ones(values.shape[1:], bool)

    return read_window


def build_map_array(image: Any, saliency: Any, window: Window) -> Any:
    """Wrap `saliency` as a `DataArray` with the coordinates and the georeference of `image`.

    Args:
        image: A `DataArray` or a `Dataset`.
        saliency: The map of `window`, as a NumPy or Dask array.
        window: A window of `image`.
    """
    image = to_bands_first(image)
    template = image[0, *window].drop_vars(image.dims[0], errors="ignore")
    # The encoding of a coordinate has the chunks of the input's store, which `to_zarr` would check.
    coords = template.drop_encoding().coords
    result = xarray.DataArray(saliency, coords, template.dims, "saliency").copy(deep=False)
    if georeference := _get_georeference(image):
        georeference = georeference.shift_origin(window[0].start or 0, window[1].start or 0)
        _write_georeference(result, georeference, image.rio.grid_mapping)
    if "crs" in image.attrs:
        result.attrs["crs"] = image.attrs["crs"]
    return result.chunk(result.variable.chunksizes) if result.variable.chunks else result


def _find_spatial_dims(image: Any) -> tuple[str, ...]:
    return next((dims for dims in _SPATIAL_DIMS if set(dims) <= set(image.dims)), ())


def _stack_variables(dataset: Any) -> Any:
    """Stack a `Dataset` with one variable per band, or return its only variable."""
    crs_names = [name for name, variable in dataset.items() if "crs_wkt" in variable.attrs]
    dataset = dataset.set_coords([name for name in crs_names if not dataset[name].ndim])
    spatial_dims = set(_find_spatial_dims(dataset))
    variables = [v for v in dataset.values() if v.ndim > 1 and spatial_dims <= set(v.dims)]
    if len(variables) == 1:
        return variables[0]
    if len({frozenset(variable.dims) for variable in variables}) != 1:
        raise InputError(
            "invalid xarray.Dataset: expected one image variable, or one variable per band with "
            f"the same dimensions, got {[variable.name for variable in variables]}; select them"
        )
    descriptions = [
        # rioxarray's `band_as_variable` numbers the variables.
        v.attrs.get("long_name", "") if re.fullmatch(r"band_\d+", str(v.name)) else str(v.name)
        for v in variables
    ]
    stacked = dataset[[variable.name for variable in variables]].to_dataarray("_band")
    stacked.encoding = {"grid_mapping": variables[0].rio.grid_mapping}
    return stacked.assign_coords(_band=descriptions).assign_attrs(
        variables[0].attrs,
        scales=[variable.attrs.get("scale_factor", 1.0) for variable in variables],
        offsets=[variable.attrs.get("add_offset", 0.0) for variable in variables],
    )


def _split_at_tiles(span: slice, tile_size: int) -> list[tuple[int, slice]]:
    """Return the start of each tile that `span` intersects, and the slice within that tile."""
    starts = range(span.start - span.start % tile_size, span.stop, tile_size)
    return [(start, slice(max(span.start - start, 0), span.stop - start)) for start in starts]


def _get_band_metadata(image: Any) -> tuple[Band, ...]:
    attrs = image.attrs
    descriptions = image[image.dims[0]].values
    if descriptions.dtype.kind not in "UOT":  # The band coordinate is not a string.
        descriptions = _select_per_band(image, attrs.get("long_name", ""))
    scales = _select_per_band(image, attrs.get("scales", attrs.get("scale_factor", 1.0)))
    offsets = _select_per_band(image, attrs.get("offsets", attrs.get("add_offset", 0.0)))
    nodata = None if image.rio.nodata is None else float(image.rio.nodata)
    return tuple(
        Band("alpha" if text.lower() == "alpha" else "undefined", text, nodata, *map(float, pair))
        for text, *pair in zip(map(str, descriptions), scales, offsets, strict=True)
    )


def _select_per_band(image: Any, attribute: Any) -> np.ndarray:
    """Return an attribute's value for each band. Selecting bands does not update attributes."""
    values, numbers = np.atleast_1d(attribute), image[image.dims[0]].values
    is_numbered = numbers.dtype.kind in "iu" and 1 <= numbers.min() <= numbers.max() <= len(values)
    return values[numbers - 1] if is_numbered else np.resize(values, len(image))


def _get_georeference(image: Any) -> Georeference | None:
    crs, gcps, rpcs = image.rio.crs, image.rio.get_gcps(), image.rio.get_rpcs()
    if not crs:
        return None
    transform = _get_transform(image)
    is_in_pixels = transform.is_rectilinear and (transform.a, transform.e) == (1, 1)
    if is_in_pixels and (gcps or rpcs):  # The coordinates are pixel indices of the source file.
        georeference = Georeference(crs, gcps=tuple(gcps or ()), rpcs=rpcs)
        return georeference.shift_origin(round(transform.f), round(transform.c))
    return None if transform.is_identity else Georeference(crs, transform)


def _get_transform(image: Any) -> Affine:
    """Return rioxarray's transform, corrected for what it does not derive from the coordinates."""
    stored, dims = image.rio._cached_transform(), image.dims[:0:-1]
    if stored and (stored.b or stored.d):
        return _fit_rotated_transform(image) or stored
    if not all(dim in image.coords for dim in dims) or (not stored and min(image.shape[1:]) == 1):
        return stored or Affine.identity()
    transform = image.rio.transform(recalc=True)
    for dim, step in zip(dims, (transform.a, transform.e), strict=True):
        coordinates = image[dim].values
        if np.ptp(coordinates - step * np.arange(len(coordinates))) > abs(step):
            raise InputError(f"{IN_MEMORY_NAME}: its {dim} coordinates are not evenly spaced")
    if stored and _has_corner_coordinates(transform, stored):
        return Affine.translation(stored.a / 2, stored.e / 2) @ transform
    return transform


def _has_corner_coordinates(transform: Affine, stored: Affine) -> bool:
    """Return whether the coordinates are upper-left corners of the `stored` grid, as in stackstac.

    Args:
        transform: The transform that treats the coordinates as pixel centers.
        stored: The transform in the attributes, which may be that of a larger array.
    """
    relative = ~stored @ transform
    first_center = np.array(relative @ (0.5, 0.5))
    has_same_resolution = np.allclose(np.abs([relative.a, relative.e]), 1, atol=1e-4)
    return has_same_resolution and np.allclose(first_center, first_center.round(), 0, 1e-3)


def _fit_rotated_transform(image: Any) -> Affine | None:
    """Derive the transform from rioxarray's 2D coordinates, which stay correct after slicing."""
    if not {"xc", "yc"} <= set(image.coords) or min(image.shape[1:]) == 1:
        return None
    (x, a, b), (y, d, e) = (
        _get_origin_and_steps(image[name].transpose(*image.dims[1:])) for name in ("xc", "yc")
    )
    return Affine(a, b, x, d, e, y) @ Affine.translation(-0.5, -0.5)


def _get_origin_and_steps(coordinate: Any) -> tuple[float, float, float]:
    """Return a linear 2D coordinate's first value, and its steps per column and per row."""
    height, width = coordinate.shape
    (first, right), (bottom, _) = coordinate[[0, -1], [0, -1]].values.tolist()
    return first, (right - first) / (width - 1), (bottom - first) / (height - 1)


def _write_georeference(array: Any, georeference: Georeference, grid_mapping: str) -> None:
    array.coords[grid_mapping] = xarray.Variable((), 0)
    array.encoding["grid_mapping"] = grid_mapping
    array.rio.set_spatial_dims(*array.dims[::-1]).rio.write_crs(georeference.crs, inplace=True)
    if georeference.transform:
        array.rio.write_transform(georeference.transform, inplace=True)
    elif georeference.gcps:
        array.rio.write_gcps(georeference.gcps, georeference.crs, inplace=True)
    else:
        array.rio.write_rpcs(georeference.rpcs, inplace=True)
    # As an attribute, it is still a coordinate when a store is opened with the default decoding.
    array.attrs["grid_mapping"] = array.encoding.pop("grid_mapping")

"""Windowed reading of local, remote and virtual rasters with GDAL."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import MaskFlags
from rasterio.errors import CRSError, RasterioError

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import MAX_PIXELS, Mask
from pdfnet_jax.geo.bands import Band, Bands
from pdfnet_jax.geo.georeference import WGS84, Georeference, guard_gdal
from pdfnet_jax.geo.raster import BandValues, Raster
from pdfnet_jax.geo.windows import Window
from pdfnet_jax.io.files import (
    PLAIN_IMAGE_DRIVERS,
    URL,
    File,
    InMemoryFile,
    detect_driver,
    find_mask_file,
    find_sidecars,
    link_as_utf8,
)
from pdfnet_jax.io.remote import (
    build_gdal_options,
    clear_cached_responses,
    compute_remote_signature,
    raise_logged_failures,
    to_gdal_path,
)
from pdfnet_jax.io.vrt import sanitize_vrt

GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError)
MAX_DIMENSION = 500_000
MAX_BLOCK_BYTES = 2**29

_BASE_CACHE_BYTES, _MAX_ROW_CACHE_BYTES = 2**26, 2**30
_REMOTE_READ_ATTEMPTS = 3
_URL_CREDENTIALS = re.compile(r"\?\S*|(?<=://)[^/\s]*@")


@contextmanager
def open_raster(file: File | URL) -> Iterator[Raster]:
    """Open a raster so that neither it nor a sidecar file makes GDAL open an unvalidated file.

    Raises:
        InputError: If the file is unreadable, exceeds a size limit or has a disallowed reference.
    """
    with ExitStack() as stack:
        with _translate_gdal_errors(file):
            if isinstance(file, URL):
                raster = _open_remote(stack, file)
            elif isinstance(file, Path) and detect_driver(file) == "VRT":
                raster = _open_vrt(stack, file)
            else:
                raster = _open_local(stack, file)
        yield raster


def from_dataset(dataset: Any) -> Raster:
    """Wrap an open rasterio data set. The caller remains responsible for closing it."""
    name = str(URL(dataset.name))
    with _translate_gdal_errors(name):
        return _build_raster(name, dataset)


def read_tags(path: Path, domain: str) -> dict[str, str]:
    """Read one metadata domain of a local raster. Raise `InputError` if it is unreadable."""
    with ExitStack() as stack, _translate_gdal_errors(path):
        return _open_isolated(stack, path).tags(ns=domain)


def to_rasterio_window(window: Window) -> tuple[tuple[int, int], ...]:
    """Convert slices to the ((row start, row stop), (column start, column stop)) of rasterio."""
    return tuple((axis.start, axis.stop) for axis in window)


def _open_local(stack: ExitStack, file: File) -> Raster:
    with guard_gdal():
        # Metadata may come from sidecar files. Pixels are read without them, because an overview
        # or mask sidecar file can reference any file or URL.
        metadata_dataset, dataset = _open_dataset(stack, file), _open_isolated(stack, file)
        mask_path = find_mask_file(file)
        mask_dataset = _open_isolated(stack, mask_path) if mask_path else None
        raster = _build_raster(str(file), dataset, metadata_dataset, mask_dataset)
    georeference = raster.georeference
    is_missing_crs = georeference and georeference.transform and not georeference.crs
    if georeference and is_missing_crs and (prj_paths := find_sidecars(file, ".prj")):
        crs = CRS.from_wkt(prj_paths[0].read_text("utf-8-sig", "replace"))
        georeference = replace(georeference, crs=crs)
    return replace(
        raster,
        georeference=georeference,
        is_plain_image=not mask_path and _is_plain_image(raster, dataset),
        files=(file, *find_sidecars(file)) if isinstance(file, Path) else (),
    )


def _is_plain_image(raster: Raster, dataset: Any) -> bool:
    """Return whether Pillow can decode the file with no loss of pixels or metadata."""
    colors = [band.color_interpretation for band in raster.bands]
    is_pillow_format = dataset.driver in PLAIN_IMAGE_DRIVERS or (
        dataset.driver == "GTiff" and "undefined" not in colors
    )
    has_band_metadata = any(band != Band(band.color_interpretation) for band in raster.bands)
    return (
        is_pillow_format
        and raster.dtype == "uint8"
        and colors[0] != "blue"
        and dataset.width * dataset.height <= MAX_PIXELS
        and not (raster.georeference or has_band_metadata or _has_mask_band(dataset))
    )


def _open_vrt(stack: ExitStack, path: Path) -> Raster:
    @contextmanager
    def open_source(source_path: Path) -> Iterator[Any]:
        utf8_path = stack.enter_context(link_as_utf8(source_path))  # It must outlive the reads.
        with ExitStack() as source_stack, guard_gdal():
            yield _open_isolated(source_stack, utf8_path)

    xml, source_paths = sanitize_vrt(path, open_source)
    with _disable_sidecars():
        dataset = rasterio.open(xml, driver="VRT")
        stack.callback(dataset.close)
        # GDAL opens the sources lazily, so sidecar files stay disabled during reads.
        raster = _build_raster(str(path), dataset, read_context=_disable_sidecars)
    return replace(raster, files=(path, *source_paths))


def _open_remote(stack: ExitStack, url: URL) -> Raster:
    create_environment = partial(rasterio.Env, **build_gdal_options())
    with create_environment(), guard_gdal(), raise_logged_failures(url):
        clear_cached_responses(url)
        dataset = _open_isolated(stack, url)
        raster = _build_raster(str(url), dataset, read_context=create_environment)
        signature = compute_remote_signature(url, dataset)

    def read_with_retries(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        for _ in range(_REMOTE_READ_ATTEMPTS - 1):  # GDAL does not retry a truncated response.
            with suppress(InputError):
                return raster.read(bands, window)
        return raster.read(bands, window)

    return replace(raster, read=read_with_retries, remote_signature=signature)


def _build_raster(
    name: str,
    dataset: Any,
    metadata_dataset: Any = None,
    mask_dataset: Any = None,
    read_context: Callable[[], AbstractContextManager] = nullcontext,
) -> Raster:
    """Wrap rasterio data sets as one `Raster`.

    Args:
        name: The raster's name in messages.
        dataset: The source of the pixels.
        metadata_dataset: The source of the band metadata and georeference, if not `dataset`.
        mask_dataset: An external mask band.
        read_context: Creates the context in which each read runs.
    """
    _validate_limits(name, dataset)
    metadata_dataset = metadata_dataset or dataset
    dtype, lock = dataset.dtypes[0], threading.Lock()
    band_metadata = _read_band_metadata(metadata_dataset)
    alpha_bands = [number for number, band in enumerate(band_metadata, 1) if band.is_alpha]
    has_mask_band = _has_mask_band(dataset)
    # Cache full rows: a VRT's sources may be striped, and JPEG 2000 is too slow to decode twice.
    needs_full_rows = dataset.driver in ("VRT", "JP2OpenJPEG")
    cached_width = dataset.width if needs_full_rows else dataset.block_shapes[0][1]
    row_bytes = cached_width * dataset.count * np.dtype(dtype).itemsize

    def read_window(bands: Bands, window: Window) -> tuple[BandValues, Mask]:
        ranges = to_rasterio_window(window)
        with lock, _translate_gdal_errors(name), read_context():
            values = dataset.read(bands, window=ranges)
            masks = [dataset.read(n, window=ranges) for n in alpha_bands if n not in bands]
            if has_mask_band:
                masks.append(dataset.read_masks(1, window=ranges))
            if mask_dataset:
                masks.append(mask_dataset.read(1, window=ranges))
        return values, np.all(masks, axis=0) if masks else np.ones(values.shape[1:], bool)

    def cache_rows(row_count: int) -> AbstractContextManager:
        """Size GDAL's block cache so that a strip of `row_count` rows is decoded only once."""
        row_cache_bytes = min(3 * row_count * row_bytes // 2, _MAX_ROW_CACHE_BYTES)
        return rasterio.Env(GDAL_CACHEMAX=_BASE_CACHE_BYTES + row_cache_bytes)

    is_paletted = band_metadata[0].color_interpretation == "palette"
    palette = np.array(list(dataset.colormap(1).values()), np.uint8) if is_paletted else None
    georeference = _read_georeference(metadata_dataset)
    return Raster(
        name, dataset.shape, dtype, band_metadata, read_window, georeference, palette, cache_rows
    )


def _open_dataset(stack: ExitStack, file: File | URL) -> Any:
    """Open `file` with an explicit driver, and close it when `stack` exits."""
    if isinstance(file, URL):
        dataset = rasterio.open(to_gdal_path(file), driver="GTiff")
    elif isinstance(file, InMemoryFile):
        memory_file = rasterio.MemoryFile(file.content)
        stack.callback(memory_file.close)
        dataset = memory_file.open(driver=detect_driver(file))
    elif (driver := detect_driver(file)) == "VRT":
        raise InputError(f"{file}: expected a raster that contains its pixels, got a VRT")
    else:
        dataset = rasterio.open(stack.enter_context(link_as_utf8(file)), driver=driver)
    stack.callback(dataset.close)
    return dataset


@contextmanager
def _disable_sidecars() -> Iterator[None]:
    with (
        guard_gdal(),
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_PAM_ENABLED=False),
    ):
        yield


def _open_isolated(stack: ExitStack, file: File | URL) -> Any:
    """Open `file` without its sidecar files, and reject a reference to external overviews."""
    with _disable_sidecars():
        dataset = _open_dataset(stack, file)
        if dataset.tags(ns="OVERVIEWS"):
            raise InputError(
                f"{file}: references an external overview file; remove its OVERVIEWS metadata"
            )
        _ = dataset.mask_flag_enums  # Trigger GDAL's lazy sidecar lookup while it is disabled.
    return dataset


def _validate_limits(name: str, dataset: Any) -> None:
    size = f"{dataset.width} x {dataset.height}"
    if dataset.driver in PLAIN_IMAGE_DRIVERS and dataset.width * dataset.height > MAX_PIXELS:
        raise InputError(
            f"{name}: {size} exceeds the limit of {MAX_PIXELS:,} pixels; convert it to TIFF"
        )
    if max(dataset.shape) > MAX_DIMENSION:
        raise InputError(f"{name}: {size} exceeds the limit of {MAX_DIMENSION:,} pixels per axis")
    if dataset.dtypes[0].startswith("complex") or len(set(dataset.dtypes)) > 1:
        dtypes = ", ".join(dict.fromkeys(dataset.dtypes))
        raise InputError(f"{name}: expected one real dtype for all bands, got {dtypes}")
    block_height, block_width = dataset.block_shapes[0]
    pixel_bytes = dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    if block_height * block_width * pixel_bytes > MAX_BLOCK_BYTES:
        raise InputError(
            f"{name}: a block of {block_width} x {block_height} exceeds the limit of "
            f"{MAX_BLOCK_BYTES >> 20} MiB; convert it to a tiled TIFF"
        )


def _has_mask_band(dataset: Any) -> bool:
    return dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]


def _read_band_metadata(dataset: Any) -> tuple[Band, ...]:
    return tuple(
        Band(color.name, description or "", nodata, scale, offset)
        for color, description, nodata, scale, offset in zip(
            dataset.colorinterp,
            dataset.descriptions,
            dataset.nodatavals,
            dataset.scales,
            dataset.offsets,
            strict=True,
        )
    )


def _read_georeference(dataset: Any) -> Georeference | None:
    (gcps, gcp_crs), rpcs = dataset.gcps, dataset.rpcs
    if not dataset.transform.is_identity or (dataset.crs and not gcps and not rpcs):
        return Georeference(dataset.crs, dataset.transform, rpcs=rpcs)
    if gcps:
        return Georeference(gcp_crs, gcps=tuple(gcps), rpcs=rpcs)
    return Georeference(WGS84, rpcs=rpcs) if rpcs else None


@contextmanager
def _translate_gdal_errors(file: object) -> Iterator[None]:
    """Reraise GDAL's errors as `InputError`, with credentials removed from URLs."""
    try:
        yield
    except GDAL_ERRORS as error:
        cause = _URL_CREDENTIALS.sub("", str(error.__cause__ or error))
        raise InputError(f"{file}: cannot be read: {cause}") from error

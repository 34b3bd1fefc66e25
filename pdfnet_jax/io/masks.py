"""Reading of ground-truth masks from images, rasters, polygon files and arrays."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.raster import Raster
from pdfnet_jax.geo.scene import RasterLayer, Scene, validate_same_grid
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.io.files import File, is_vector_file
from pdfnet_jax.io.images import HIGH_BIT_DEPTH_MODES, load_image
from pdfnet_jax.io.mask_decoding import (
    MAX_MASK_VALUE,
    RawMask,
    apply_alpha,
    compute_mask_statistics,
    decode_mask,
    reduce_channels,
)
from pdfnet_jax.io.mask_encoding import MaskEncoding, MaskStatistics, resolve_encoding
from pdfnet_jax.io.named_array import Channels, LayerSource, NamedArray
from pdfnet_jax.io.readers import open_if_raster


def infer_mask_encoding(
    sources: Sequence[LayerSource],
    *,
    object_values: Sequence[int] = (),
    ignore_values: Sequence[int] = (),
) -> MaskEncoding:
    """Infer the meaning of the values in one dataset's masks.

    Args:
        sources: The masks. Polygon files are skipped. So are unreadable files, for which
            `read_mask` raises.
        object_values: The values, palette indices or colors (0xRRGGBB) of objects, if known.
        ignore_values: The same for unlabeled pixels.

    Raises:
        InputError: If the masks are ambiguous, or none contains any of `object_values`.
    """
    statistics = list(filter(None, map_in_threads(_read_statistics, sources)))
    return resolve_encoding(statistics, object_values=object_values, ignore_values=ignore_values)


def read_mask(source: LayerSource, encoding: MaskEncoding | None = None) -> RasterLayer:
    """Read a binary mask. Without the dataset's `encoding`, infer one from this mask alone."""
    return decode_mask(_read_raw_mask(source), encoding)


def read_scene_mask(
    source: LayerSource, scene: Scene, encoding: MaskEncoding | None = None
) -> RasterLayer:
    """Read the binary mask of `scene` from a mask on its grid, or from polygons in any CRS.

    Raises:
        InputError: If the mask is unreadable, or its size or grid differs from the scene's.
    """
    if not isinstance(source, NamedArray) and is_vector_file(source):
        return _rasterize_polygon_file(source, scene)
    mask = read_mask(source, encoding)
    if mask.shape != scene.shape:
        raise InputError(
            f"{source}: the mask is {mask.shape[1]} x {mask.shape[0]}, "
            f"expected the image size {scene.shape[1]} x {scene.shape[0]}"
        )
    validate_same_grid(mask, scene)
    return mask


def _rasterize_polygon_file(file: File, scene: Scene) -> RasterLayer:
    # These modules load GDAL, which plain images do not need.
    from pdfnet_jax.geo.polygons import rasterize_mask
    from pdfnet_jax.io.vectors import read_polygons

    polygons = read_polygons(file, scene.name, scene.georeference, scene.shape)
    foreground = rasterize_mask(polygons, get_full_window(scene.shape))
    return RasterLayer(str(file), foreground, np.ones(scene.shape, bool))


def _read_statistics(source: LayerSource) -> MaskStatistics | None:
    if isinstance(source, NamedArray):
        if source.valid is not None and not source.valid.any():
            return None
    elif is_vector_file(source):
        return None
    try:
        return compute_mask_statistics(_read_raw_mask(source))
    except InputError:
        return None


def _read_raw_mask(source: LayerSource) -> RawMask:
    name = str(source)
    if isinstance(source, NamedArray):
        channels = reduce_channels(apply_alpha(source.pixels), name)
        is_normalized = source.is_normalized and channels.shape[-1] == 1
        return RawMask(name, channels, valid=source.valid, is_normalized=is_normalized)
    with open_if_raster(source) as raster:
        if raster:
            return _read_raster_mask(raster, name)
    return RawMask(name, reduce_channels(apply_alpha(_to_channels(load_image(source))), name))


def _read_raster_mask(raster: Raster, name: str) -> RawMask:
    values, valid = raster.read_all(raster.get_band_numbers(alpha=False))
    if not valid.all():  # GIS tools hide the background with a mask band or an alpha band.
        values = np.where(valid[None], values, 0)
        if not values.any() and raster.get_band_numbers(alpha=True):
            values = valid[None] * np.uint8(255)
    channels = reduce_channels(np.moveaxis(values, 0, -1), name)
    nodata = raster.bands[0].nodata
    if not (nodata and 0 < nodata < MAX_MASK_VALUE):
        nodata = None  # Such pixels are already 0 or `INVALID_CODE`.
    return RawMask(name, channels, nodata, raster.georeference)


def _to_channels(image: Image.Image) -> Channels:
    """Return one channel of gray values or palette indices, or else RGBA."""
    if image.mode == "1":
        image = image.convert("L")
    is_gray = image.mode == "L" or image.mode.startswith(HIGH_BIT_DEPTH_MODES)
    if is_gray or (image.mode == "P" and _has_index_labels(image)):
        return np.asarray(image)[..., None]
    return np.asarray(image.convert("RGBA"))


def _has_index_labels(image: Image.Image) -> bool:
    """Return whether the palette indices are the labels, and the colors are unset or arbitrary."""
    palette = np.resize(np.uint8(image.getpalette() or 0), (256, 3))
    used_indices = np.flatnonzero(image.histogram())
    black_indices = used_indices[~palette[used_indices].any(axis=1)]
    if len(black_indices) > 1:
        return True
    if not np.ptp(palette[used_indices], axis=1).any():  # A grayscale palette.
        return False
    # A labeling tool puts the background at index 0. An image editor puts any color there.
    return not len(black_indices) or (
        bool(black_indices[0] == 0) and not image.has_transparency_data
    )

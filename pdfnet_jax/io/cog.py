"""Block-wise writing of a saliency map as a Cloud Optimized GeoTIFF (COG)."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import MaskFlags

from pdfnet_jax.geo.arrays import to_uint8
from pdfnet_jax.geo.georeference import guard_gdal
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import MapBlock
from pdfnet_jax.io.files import link_as_utf8
from pdfnet_jax.io.gdal import GDAL_ERRORS, read_tags, to_rasterio_window

_CREATION_OPTIONS = {"compress": "deflate", "bigtiff": "if_safer"}
_COG_OPTIONS = _CREATION_OPTIONS | {
    "driver": "COG",
    "resampling": "average",
    "level": 3,
    "copy_src_mdd": "yes",
    "num_threads": "all_cpus",
}
# Not the default domain, which a GIS displays and GDAL copies to derived files.
_METADATA_DOMAIN = "PDFNET_JAX"


def write_cog(
    path: Path, blocks: Iterable[MapBlock], scene: Scene, provenance: str, tags: Mapping[str, str]
) -> None:
    """Write a uint8 COG. Nodata goes in a mask band, so all 256 values are available for scores.

    Args:
        path: A temporary path from `open_output`. Intermediate files remain in its directory.
        blocks: The blocks of the map.
        scene: The scene whose shape and georeference the map has.
        provenance: The value of the SOURCE metadata tag.
        tags: Further metadata, for `read_cog_tags`.

    Raises:
        OSError: If writing fails, or the file does not read back as it was written.
    """
    try:
        with link_as_utf8(path.parent) as directory:
            intermediate_path, cog_path = directory / ".intermediate", directory / ".cog"
            expected_checksum = _write_tiled_geotiff(
                intermediate_path, blocks, scene, provenance, tags
            )
            with guard_gdal(), scene.cache_rows(0):
                rasterio.shutil.copy(intermediate_path, cog_path, **_COG_OPTIONS)
                # GDAL logs a write error that occurs while it closes a file, and does not raise it.
                if _compute_file_checksum(cog_path) != expected_checksum:
                    raise OSError(0, "incomplete write; the disk may be full")
            cog_path.replace(path)
    except GDAL_ERRORS as error:
        raise OSError(0, f"cannot be written: {error.__cause__ or error}") from error


def read_cog_tags(path: Path) -> dict[str, str]:
    """Return the `tags` of `write_cog`."""
    return read_tags(path, _METADATA_DOMAIN)


def _write_tiled_geotiff(
    path: Path, blocks: Iterable[MapBlock], scene: Scene, provenance: str, tags: Mapping[str, str]
) -> list[int]:
    """Write the input of the COG driver, which can only copy a data set. Return its checksum."""
    profile = {"driver": "GTiff", "count": 1, "dtype": "uint8", "tiled": True, "zlevel": 1}
    profile |= {"height": scene.shape[0], "width": scene.shape[1]} | _CREATION_OPTIONS
    georeference_profile = scene.georeference.profile if scene.georeference else {}
    checksum = np.zeros(2, np.int64)
    with ExitStack() as stack:
        with guard_gdal():
            dataset = rasterio.open(path, "w", **profile, **georeference_profile)
            stack.callback(dataset.close)
            # Write the .msk sidecar file directly, because `write_mask` crashes on a full disk.
            mask_dataset = rasterio.open(f"{path}.msk", "w", **profile)
            stack.callback(mask_dataset.close)
        dataset.set_band_description(1, "saliency")
        dataset.update_tags(SOURCE=provenance)
        dataset.update_tags(ns=_METADATA_DOMAIN, **tags)
        mask_dataset.update_tags(INTERNAL_MASK_FLAGS_1=MaskFlags.per_dataset.value)
        for window, saliency in blocks:
            values, valid = to_uint8(saliency), ~np.isnan(saliency)
            dataset.write(values, 1, window=to_rasterio_window(window))
            mask_dataset.write(valid * np.uint8(255), 1, window=to_rasterio_window(window))
            checksum += _compute_block_checksum(values, valid)
    return checksum.tolist()


def _compute_file_checksum(path: Path) -> list[int]:
    checksum = np.zeros(2, np.int64)
    with rasterio.open(path) as dataset:
        for _, window in dataset.block_windows():
            values, valid = dataset.read(1, window=window), dataset.read_masks(1, window=window)
            checksum += _compute_block_checksum(values, valid)
    return checksum.tolist()


def _compute_block_checksum(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return (sum of values, valid pixel count), which is additive over any block layout."""
    return np.array([values.sum(), np.count_nonzero(valid)], np.int64)

"""Writing of saliency maps, and reading of any method's maps from files or arrays."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import Gray, Mask, to_uint8
from pdfnet_jax.geo.raster import BandValues, Raster
from pdfnet_jax.geo.scene import RasterLayer, Scene
from pdfnet_jax.geo.windows import MapBlock, iterate_tiles
from pdfnet_jax.io.images import HIGH_BIT_DEPTH_MODES, encode_png, load_image, read_png_text
from pdfnet_jax.io.named_array import Channels, LayerSource, NamedArray
from pdfnet_jax.io.provenance import has_provenance
from pdfnet_jax.io.readers import open_if_raster, open_scene

Plane = Shaped[np.ndarray, "_height _width"]

_BLOCK_SIZE = 1024
_PNG_KEYWORD_PREFIX = "pdfnet-jax "
_DETECTIONS_TAG, _AOI_WINDOW_TAG = "DETECTIONS", "AOI_WINDOW"
_MAX_DETECTIONS_BYTES = 7_000_000  # libpng's default limit for a chunk is 8 MB.
_INTEGER_SCALES = (1, 255, 65535)
_RANGE_TOLERANCE = 1e-2  # Resizing or float16 can move a probability this far outside [0, 1].
_HUE_TOLERANCE = 48  # Lossy compression can move a uint8 color this far from a single-hue ramp.


def write_map(
    path: Path, blocks: Iterable[MapBlock], scene: Scene, provenance: str, detections_text: str = ""
) -> None:
    """Write a saliency map as a GeoTIFF or a PNG, according to the suffix of `path`.

    Args:
        path: A temporary path from `open_output`. Intermediate files are written next to it.
        blocks: The probabilities, with NaN for nodata.
        scene: The scene that the map belongs to.
        provenance: The provenance line to store in the file's metadata.
        detections_text: The serialized detections that the map was rasterized from, in ASCII, for
            `read_detections_text`. A text of over 7 MB is not stored.
    """
    tags = {}
    if 0 < len(detections_text) <= _MAX_DETECTIONS_BYTES:
        tags[_DETECTIONS_TAG] = detections_text
    if scene.aoi_window[0].stop is not None:
        bounds = [[int(span.start), int(span.stop)] for span in scene.aoi_window]
        tags[_AOI_WINDOW_TAG] = json.dumps(bounds)
    if path.suffix == ".tif":
        from pdfnet_jax.io.cog import write_cog  # Loads GDAL, which a PNG does not need.

        write_cog(path, blocks, scene, provenance, tags)
        return
    values, is_nodata = np.empty(scene.shape, np.uint8), np.empty(scene.shape, bool)
    for window, saliency in blocks:
        values[window], is_nodata[window] = to_uint8(saliency), np.isnan(saliency)
    # An opaque image gets an opaque map, so that all methods are scored on the same pixels.
    has_alpha = is_nodata.any() and not scene.has_collar
    pixels = np.dstack([values, ~is_nodata * np.uint8(255)]) if has_alpha else values
    texts = {_PNG_KEYWORD_PREFIX + name: text for name, text in tags.items()}
    path.write_bytes(encode_png(pixels, provenance, texts))


def read_detections_text(path: Path) -> str | None:
    """Return the `detections_text` that `write_map` stored in a map, or None if there is none.

    Raises:
        InputError: If the file is unreadable.
    """
    return _read_tag(path, _DETECTIONS_TAG)


@contextmanager
def open_map(path: Path) -> Iterator[tuple[Scene, Iterator[MapBlock]]]:
    """Open a map from `write_map`. Yield its scene, for its grid and AOI, and its blocks."""
    with open_scene(path, has_mask=True) as scene:
        if has_provenance(path) and (bounds := _read_tag(path, _AOI_WINDOW_TAG)):
            rows, columns = json.loads(bounds)
            scene = replace(scene, aoi_window=(slice(*rows), slice(*columns)))
        yield scene, _iterate_blocks(scene)


def infer_map_scale(sources: Iterable[LayerSource]) -> int:
    """Infer the integer value of probability 1 in one method's maps: 1, 255 or 65535.

    This takes all the maps, because a single map with low values is ambiguous.
    """
    scale = 1
    for source in sources:
        values = _read_raw_map(source).values
        if values.dtype.kind == "f":
            break
        scale = max(scale, _infer_scale(values, str(source)))
        if scale == (255 if values.itemsize == 1 else 65535):
            break
    return scale


def read_map(source: LayerSource, scale: int = 1) -> RasterLayer:
    """Read a saliency map as uint8 values.

    Args:
        source: The map.
        scale: The integer value of probability 1, from `infer_map_scale`. A map with larger values
            uses its own scale, as does a floating-point map.

    Raises:
        InputError: If `source` is not a saliency map, such as logits or a colored heat map.
    """
    layer = _read_raw_map(source)
    return replace(layer, values=_rescale_to_uint8(layer.values, scale, str(source)))


def _read_tag(path: Path, name: str) -> str | None:
    if path.suffix == ".tif":
        from pdfnet_jax.io.cog import read_cog_tags  # Loads GDAL, which a PNG does not need.

        return read_cog_tags(path).get(name)
    return read_png_text(path, _PNG_KEYWORD_PREFIX + name)


def _iterate_blocks(scene: Scene) -> Iterator[MapBlock]:
    for window in iterate_tiles(scene.shape, _BLOCK_SIZE):
        pixels, valid = scene.read(window)
        yield MapBlock(window, np.where(valid, pixels[..., 0] / np.float32(255), np.nan))


def _read_raw_map(source: LayerSource) -> RasterLayer:
    """Read one band of scores, in the dtype and scale of `source`."""
    name = str(source)
    if isinstance(source, NamedArray):
        values, valid = _decode_pixels(source.pixels, name)
        if source.valid is not None:
            values, valid = values * source.valid, valid & source.valid
        return RasterLayer(name, values, valid)
    with open_if_raster(source) as raster:
        if raster:
            return RasterLayer(name, *_read_raster_map(raster, name), raster.georeference)
    image = load_image(source)
    if not (image.mode in ("L", "LA") or image.mode.startswith(HIGH_BIT_DEPTH_MODES)):
        image = image.convert("RGBA")
    return RasterLayer(name, *_decode_pixels(np.atleast_3d(np.asarray(image)), name))


def _read_raster_map(raster: Raster, name: str) -> tuple[Plane, Mask]:
    values, unmasked = raster.read_all(raster.get_band_numbers(alpha=False))
    if alpha_bands := raster.get_band_numbers(alpha=True):
        alpha = raster.read_all(alpha_bands)[0][0]
        if _is_alpha_matte(values, alpha):
            return alpha, np.ones(raster.shape, bool)
    return _decode_bands(values, unmasked, raster.bands[0].nodata, name)


def _decode_pixels(pixels: Channels, name: str) -> tuple[Plane, Mask]:
    """Return the scores and valid pixels of a grayscale or RGB array, with or without alpha."""
    bands, all_valid = np.moveaxis(pixels, -1, 0), np.ones(pixels.shape[:2], bool)
    if len(bands) == 1:
        return bands[0], all_valid
    if len(bands) == 3:
        return _reduce_bands(bands, all_valid, name), all_valid
    values, alpha = bands[:-1], bands[-1]
    if _is_alpha_matte(values, alpha):
        return alpha, all_valid
    valid = alpha > 0
    return _reduce_bands(values * valid[None], valid, name), valid


def _decode_bands(
    values: BandValues, unmasked: Mask, nodata: float | None, name: str
) -> tuple[Plane, Mask]:
    """Return the scores and valid pixels of raster bands, given their mask band and nodata tag."""
    valid = unmasked & _find_data_pixels(values, unmasked, nodata)
    scores = _reduce_bands(np.where(valid[None], values, 0), valid, name)
    if not valid.all() and _is_all_foreground(scores[valid]):
        return scores, unmasked  # Objects were rasterized onto nodata, which is the background.
    return scores, valid


def _rescale_to_uint8(values: Plane, scale: int, name: str) -> Gray:
    if values.dtype == np.uint8 and scale == 255:
        return values
    min_scale = _infer_scale(values, name)
    scale = min_scale if values.dtype.kind == "f" else max(scale, min_scale)
    return np.rint(values.astype(np.float32).clip(0, scale) * (255 / scale)).astype(np.uint8)


def _infer_scale(values: Plane, name: str) -> int:
    """Return the smallest scale that covers `values`."""
    min_value, max_value = float(values.min()), float(values.max())
    is_integer = values.dtype.kind != "f" or (max_value > 2 and (values == np.rint(values)).all())
    scales = _INTEGER_SCALES if is_integer else (1, 255) if max_value > 128 else (1,)
    if min_value < -_RANGE_TOLERANCE or max_value > scales[-1] + _RANGE_TOLERANCE:
        raise InputError(
            f"{name}: expected probabilities in [0, 1], "
            f"got values from {min_value:.4g} to {max_value:.4g}"
        )
    return next(scale for scale in scales if max_value <= scale + _RANGE_TOLERANCE)


def _is_alpha_matte(values: BandValues, alpha: Plane) -> bool:
    """Return whether `alpha` is the map. That of `write_map` is binary, and only marks nodata."""
    if alpha.min() == alpha.max():
        return len(values) > 1 and not alpha.any()
    visible = values[:, alpha > 0]
    is_soft = ((alpha > 0) & (alpha < alpha.max())).any()
    is_uniform = visible.min() == visible.max() and (len(values) > 1 or visible.max() > 0)
    return bool(is_soft or is_uniform or (visible != visible[:1]).any())


def _find_data_pixels(values: BandValues, unmasked: Mask, nodata: float | None) -> Mask:
    """Exclude non-finite values and `nodata`, unless `nodata` stands for probability 0 or 1."""
    is_finite = np.isfinite(values).all(axis=0)
    if not nodata:
        return is_finite
    with np.errstate(over="ignore"):  # The tag of a float32 file can be the minimum of float64.
        has_data = is_finite & (values != nodata).all(axis=0)
    max_value = values[:, has_data & unmasked].max(initial=0)
    is_scale = nodata in _INTEGER_SCALES and (max_value == 0 or 0.4 * nodata < max_value < nodata)
    return is_finite if is_scale else has_data


def _is_all_foreground(scores: np.ndarray) -> bool:
    return bool(len(scores) and scores.min() == scores.max() and scores[0] in _INTEGER_SCALES)


def _reduce_bands(values: BandValues, valid: Mask, name: str) -> Plane:
    if (values == values[:1]).all():
        return values[0]
    if len(values) == 2:
        total = values[:, valid].sum(axis=0, dtype=np.float32)
        if np.ptp(total) <= 0.02 * total.max():  # A softmax output, with the background first.
            return values[1]
    elif len(values) == 3 and values.dtype == np.uint8:
        return _reduce_single_hue(values, name)
    raise InputError(
        f"{name}: expected one band of foreground scores, got {len(values)} different bands"
    )


def _reduce_single_hue(colors: BandValues, name: str) -> Gray:
    intensity = colors.max(axis=0)
    hue = colors.sum(axis=(1, 2)) / intensity.sum()
    deviation = np.abs(colors - hue[:, None, None] * intensity[None]).max(axis=0)
    outlier_count = np.count_nonzero(deviation > _HUE_TOLERANCE)
    if (
        outlier_count > 0.2 * np.count_nonzero(intensity > _HUE_TOLERANCE)
        or intensity.min() > _HUE_TOLERANCE
    ):
        raise InputError(f"{name}: expected a grayscale map, got a color image such as a heat map")
    return intensity

"""Conversion of raw mask arrays to binary masks. `io.masks` reads files into these arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Shaped

from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import Mask
from pdfnet_jax.geo.scene import RasterLayer
from pdfnet_jax.io.mask_encoding import (
    AMBIGUITY_HINT,
    CLASS_INDICES,
    COLOR_OFFSET,
    INVALID_CODE,
    WHITE_CODES,
    Code,
    MaskEncoding,
    MaskStatistics,
    resolve_encoding,
)
from pdfnet_jax.io.named_array import Channels

if TYPE_CHECKING:
    from pdfnet_jax.geo.georeference import Georeference

MAX_MASK_VALUE = 1e30  # Larger values are floating-point fill values.

_MAX_DISTINCT_CODES = 6  # More indicate soft edges, lossy compression or too many classes.
_COMPRESSION_TOLERANCE = 32  # The shift of a uint8 value that lossy compression can cause.
_THRESHOLD = 128  # The standard threshold of saliency benchmarks, for white objects.


@dataclass(frozen=True)
class RawMask:
    """A mask's values, before an encoding is applied.

    Attributes:
        name: Identifies the mask in error messages.
        channels: The output of `reduce_channels`: one channel of codes, or three of uint8 colors.
        nodata: The nodata tag, if it is positive.
        georeference: The georeference of a raster file.
        valid: False where pixels are ignored under any encoding. None if there are no such pixels.
        is_normalized: Whether `channels` is one channel that was scaled from [0, 1] to [0, 255].
    """

    name: str
    channels: Channels
    nodata: float | None = None
    georeference: "Georeference | None" = None
    valid: Mask | None = None
    is_normalized: bool = False

    @cached_property
    def codes(self) -> Shaped[np.ndarray, "_height _width"]:
        """The code of each pixel."""
        if self.channels.shape[-1] == 1:
            return self.channels[..., 0]
        red, green, blue = np.moveaxis(self.channels, -1, 0).astype(np.int32)
        return np.where(
            (red == green) & (green == blue), red, COLOR_OFFSET + (red << 16 | green << 8 | blue)
        )

    @cached_property
    def distinct_codes(self) -> frozenset[Code]:
        """The distinct codes, or the empty set if there are more than `_MAX_DISTINCT_CODES`."""
        remaining, codes = self.codes.ravel(), set[Code]()
        while len(remaining) and len(codes) < _MAX_DISTINCT_CODES:
            codes.add(remaining[0].item())
            remaining = remaining[remaining != remaining[0]]
        return frozenset(() if len(remaining) else codes)


def apply_alpha(pixels: Channels) -> Channels:
    """Set the transparent pixels of an RGBA mask to 0. Return other masks unchanged."""
    if pixels.shape[-1] != 4:
        return pixels
    colors, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() == alpha.max():
        return colors * (alpha > 0)
    opaque_colors = colors * (alpha > alpha.max() // 2)
    # If the opaque pixels are black, only the alpha channel separates them from the background.
    return opaque_colors if opaque_colors.any() else alpha


def reduce_channels(channels: Channels, name: str) -> Channels:
    """Reduce all but uint8 colors to one channel, and replace invalid values by `INVALID_CODE`.

    Raises:
        InputError: If there are more than two distinct invalid values, as in logits.
    """
    is_rgb = channels.dtype == np.uint8 and channels.shape[-1] == 3
    if channels.shape[-1] == 2 and (channels.astype(float).sum(axis=-1) == channels.max()).all():
        channels = channels[..., 1:]  # One-hot, with the background first.
    elif channels.shape[-1] > 1 and not (is_rgb and (channels != channels[..., :1]).any()):
        channels = channels.max(axis=-1, keepdims=True)
    if channels.dtype.kind == "u":
        return channels
    is_invalid = ~((channels >= 0) & (channels < MAX_MASK_VALUE))
    if (invalid_count := len(np.unique(channels[is_invalid]))) > 2:
        raise InputError(
            f"{name}: invalid mask: expected at most 2 distinct negative or non-finite values, "
            f"got {invalid_count}"
        )
    return np.where(is_invalid, INVALID_CODE, channels)


def extract_border(values: Shaped[np.ndarray, "h w"]) -> Shaped[np.ndarray, " n"]:
    """Concatenate the first and last rows and columns."""
    return np.concatenate([*values[[0, -1]], *values.T[[0, -1]]])


def compute_mask_statistics(mask: RawMask) -> MaskStatistics:
    """Summarize a mask for `resolve_encoding`."""
    border = extract_border(mask.codes)
    if mask.valid is not None and (valid_border := extract_border(mask.valid)).any():
        border = border[valid_border]
    border_codes, counts = np.unique(border, return_counts=True)
    has_color = mask.channels.shape[-1] > 1
    brightness = mask.channels.max(axis=-1) if has_color else mask.codes
    return MaskStatistics(
        name=mask.name,
        codes=mask.distinct_codes,
        nodata=mask.nodata,
        border_code=border_codes[counts.argmax()].item(),
        has_black=bool(brightness.min() < _COMPRESSION_TOLERANCE),
        has_color=has_color,
        has_class_and_white=_has_class_and_white(mask),
        is_normalized=mask.is_normalized,
        has_scaled_indices=mask.is_normalized and _has_class_indices(mask),
    )


def decode_mask(mask: RawMask, encoding: MaskEncoding | None = None) -> RasterLayer:
    """Convert a raw mask to a binary mask and its valid pixels.

    Args:
        mask: The raw values.
        encoding: The dataset's encoding. By default, it is inferred from `mask` alone.

    Raises:
        InputError: If `mask` has several classes and `encoding` has no object codes.
    """
    encoding = encoding or resolve_encoding([compute_mask_statistics(mask)])
    if mask.is_normalized and encoding.is_true_class_one:
        mask = replace(mask, channels=(mask.channels > _THRESHOLD).astype(np.uint8))
    distinct_codes, ignore_codes = mask.distinct_codes, encoding.ignore_codes
    valid = ~_match_codes(mask, ignore_codes & distinct_codes if distinct_codes else ignore_codes)
    if mask.valid is not None:
        valid &= mask.valid
    foreground_codes = distinct_codes - ignore_codes - encoding.background_codes
    background_code, *_ = encoding.background_codes
    is_exact = (
        bool(distinct_codes)
        and len(foreground_codes) <= 1
        and not (background_code and encoding.is_soft)
    )
    if encoding.object_codes:
        foreground, is_exact = _match_object_codes(mask, encoding.object_codes)
    elif is_exact:
        foreground = _match_codes(mask, foreground_codes)
    else:
        foreground = _threshold_mask(mask, valid, background_code)
    return RasterLayer(
        mask.name, foreground & valid, valid, mask.georeference, is_soft=not is_exact
    )


def _has_class_indices(mask: RawMask) -> bool:
    """Return whether the values between 0 and 255 are class indices, and not soft edges."""
    codes = mask.codes[(mask.codes > 0) & (mask.codes < 255)]
    return 1 in mask.distinct_codes or bool(len(codes) and codes.max() < CLASS_INDICES.stop)


def _has_class_and_white(mask: RawMask) -> bool:
    class_codes = mask.distinct_codes - WHITE_CODES - {0, INVALID_CODE}
    if not (class_codes and class_codes <= set(CLASS_INDICES)):
        return False
    if not mask.distinct_codes & WHITE_CODES:
        return False
    # Require a 2 x 2 block, because isolated pixels are the residue of a soft edge.
    in_class = mask.codes == max(class_codes)
    return bool(
        (in_class[1:, 1:] & in_class[1:, :-1] & in_class[:-1, 1:] & in_class[:-1, :-1]).any()
    )


def _match_codes(mask: RawMask, codes: frozenset[Code]) -> Mask:
    matches = np.zeros(mask.codes.shape, bool)
    for code in codes:
        matches |= mask.codes == code
    return matches


def _compute_channel_distances(mask: RawMask, code: Code) -> Channels:
    if code >= COLOR_OFFSET:
        color: list[Code] = list(int(code - COLOR_OFFSET).to_bytes(3))
    else:
        color = [code] * mask.channels.shape[-1]
    return np.abs(mask.channels - np.array([[color]], np.float32))


def _match_object_codes(mask: RawMask, object_codes: frozenset[Code]) -> tuple[Mask, bool]:
    """Return the pixels that match `object_codes`, and whether the match is exact."""
    if (
        mask.distinct_codes
        or len(np.unique(mask.codes)) <= _COMPRESSION_TOLERANCE
        or mask.channels.dtype != np.uint8
    ):
        return _match_codes(mask, object_codes), True
    is_gray = mask.channels.shape[-1] == 1
    tolerance = _THRESHOLD if is_gray else 2 * _COMPRESSION_TOLERANCE
    matches = np.zeros(mask.codes.shape, bool)
    for code in object_codes:
        if code < 256 or (COLOR_OFFSET + 256 <= code < 2 * COLOR_OFFSET and not is_gray):
            matches |= _compute_channel_distances(mask, code).max(axis=-1) < tolerance
    return matches, False


def _threshold_mask(mask: RawMask, valid: Mask, background_code: Code) -> Mask:
    """Threshold at `_THRESHOLD` if objects are white, and otherwise at half of their value."""
    channels = (
        _compute_channel_distances(mask, background_code) if background_code else mask.channels
    )
    channels = channels if valid.all() else np.where(valid[..., None], channels, 0)
    intensity = channels.max(axis=-1) if channels.shape[-1] > 1 else channels[..., 0]
    peak = float(intensity.max())
    if peak < _COMPRESSION_TOLERANCE and background_code:
        return np.zeros(intensity.shape, bool)
    if _has_several_classes(channels, intensity):
        raise InputError(
            f"{mask.name}: expected a binary mask, got several classes; {AMBIGUITY_HINT}"
        )
    if 255 - _COMPRESSION_TOLERANCE <= peak <= 255:
        return intensity > _THRESHOLD
    # Lossy compression overshoots at edges, so the peak exceeds the value of the objects.
    object_value = np.median(intensity[intensity >= peak / 2]) if 1 < peak < 255 else peak
    return intensity > object_value * _THRESHOLD / 255


def _has_several_classes(
    channels: Shaped[np.ndarray, "h w c"], intensity: Shaped[np.ndarray, "h w"]
) -> bool:
    """Return whether uniform regions have a third value. Soft edges and ringing are not uniform."""
    brightest_pixel = channels[np.unravel_index(intensity.argmax(), intensity.shape)]
    if not ((intensity > 0) & (channels != brightest_pixel).any(axis=-1)).any():
        return False
    peak = float(intensity.max())
    if 1 < peak < CLASS_INDICES.stop:
        return True
    center = channels[1:-1, 1:-1]
    neighbors = (channels[:-2, 1:-1], channels[2:, 1:-1], channels[1:-1, :-2], channels[1:-1, 2:])
    is_uniform = np.all([(center == neighbor).all(axis=-1) for neighbor in neighbors], axis=0)
    uniform_pixels = center[is_uniform]
    # Many distinct values indicate lossy compression, which also shifts uniform regions slightly.
    tolerance = 0.25 * peak if len(np.unique(intensity)) > 8 else 0
    object_pixels = uniform_pixels[uniform_pixels.max(axis=-1) > tolerance].astype(np.float32)
    if not len(object_pixels):
        return False
    median = np.median(object_pixels, axis=0)
    outlier_count = np.count_nonzero(np.abs(object_pixels - median).max(axis=-1) > tolerance)
    return bool(outlier_count > max(8, len(object_pixels) // 500) or median.max() < peak / 2)

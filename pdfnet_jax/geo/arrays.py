"""Array types for images, masks and saliency maps, and host-side operations on them.

Images are resized on the host, so that a new image size never triggers an XLA compilation.
"""

import hashlib

import numpy as np
from jaxtyping import Bool, Float32, Shaped, UInt8
from PIL import Image

RGB = UInt8[np.ndarray, "_height _width 3"]
Gray = UInt8[np.ndarray, "_height _width"]
Mask = Bool[np.ndarray, "_height _width"]
SaliencyMap = Float32[np.ndarray, "_height _width"]

MAX_PIXELS = 80_000_000
"""The pixel count of the largest image that is loaded into memory in full."""

_UNIFORM_POOL_SIZE = 4  # Average pooling of this size suppresses pixel noise.
_UNIFORM_MAX_RANGE = 6  # Maximum range of a uniform image's pooled uint8 values.


def resize_image(
    pixels: Shaped[np.ndarray, "h w *c"], shape: tuple[int, ...]
) -> Shaped[np.ndarray, "H W *d"]:
    """Resize uint8 or float32 `pixels` to `shape` = (height, width), bilinear and antialiased."""
    size = shape[1], shape[0]
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def resize_to_square(pixels: RGB, valid: Mask, size: int) -> RGB:
    """Resize an image to a model's input size, and fill its nodata pixels by reflection.

    A constant fill would create an edge, which a model could detect as an object boundary.

    Args:
        pixels: The image.
        valid: False at nodata pixels.
        size: Height and width of the result.
    """
    if valid.all():
        return resize_image(pixels, (size, size))
    from scipy.ndimage import distance_transform_edt  # Slow to import, and rarely needed.

    # Pillow premultiplies by alpha, so nodata values do not bleed into valid pixels.
    rgba = resize_image(np.dstack([pixels, valid * np.uint8(255)]), (size, size))
    is_nodata = rgba[..., 3] < rgba[..., 3].max() / 2
    nearest = distance_transform_edt(is_nodata, return_distances=False, return_indices=True)
    reflected = np.abs(2 * nearest - np.indices(is_nodata.shape))
    reflected = np.minimum(reflected, 2 * (size - 1) - reflected)
    source_indices = np.ravel_multi_index(tuple(reflected), is_nodata.shape).ravel()
    for _ in range(size.bit_length()):  # Pointer jumping: a reflected pixel may be nodata too.
        source_indices = source_indices[source_indices]
    source_indices = np.ravel_multi_index(tuple(nearest), is_nodata.shape).ravel()[source_indices]
    return rgba.reshape(-1, 4)[source_indices, :3].reshape(size, size, 3)


def is_uniform(pixels: RGB, valid: Mask) -> bool:
    """Return whether the valid pixels are constant up to noise. At least one must be valid."""
    if not valid.all():
        pixels = np.where(valid[..., None], pixels, pixels[valid].mean(axis=0).astype(np.uint8))
    extrema = Image.fromarray(pixels).reduce(_UNIFORM_POOL_SIZE).getextrema()
    return bool(np.ptp(extrema, axis=1).max() <= _UNIFORM_MAX_RANGE)


def to_uint8(saliency: SaliencyMap) -> Gray:
    """Quantize probabilities to uint8, without min-max normalization. NaN (nodata) becomes 0."""
    levels = np.fmax(saliency, 0)
    levels *= 255
    return np.rint(levels, out=levels).astype(np.uint8)


def hash_pixels(image: RGB) -> bytes:
    """Return the SHA-256 digest of the pixel values, in row-major order."""
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()

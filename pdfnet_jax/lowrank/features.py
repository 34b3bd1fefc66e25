"""Image conversions, and the 53 handcrafted features: 5 color, 12 steerable and 36 log-Gabor."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.lowrank.regions import Regions, ScalarMap, normalize_min_max

RGBImage = Float[Array, "s s 3"]
"""sRGB in [0, 1]."""
LabImage = Float[Array, "s s 3"]
"""CIELAB, with L in [0, 100]."""
PixelFeatures = Float[Array, "s s 53"]

FEATURE_COUNT = 53

_RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_D65_WHITE_POINT = np.array([[0.95047], [1.0], [1.08883]])


def to_lab(image: RGBImage) -> LabImage:
    """Convert sRGB to CIELAB, under the D65 illuminant."""
    linear = jnp.where(image > 0.04045, ((image + 0.055) / 1.055) ** 2.4, image / 12.92)
    xyz = jnp.einsum("xc,hwc->xhw", _RGB_TO_XYZ / _D65_WHITE_POINT, linear, precision="highest")
    x, y, z = jnp.where(xyz > 0.008856, jnp.exp(jnp.log(xyz) / 3), 7.787 * xyz + 16 / 116)
    return jnp.dstack([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def to_gray(image: RGBImage) -> ScalarMap:
    """Convert RGB to luma, with the BT.601 weights."""
    return 0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2]


def resize_square(image: Float[Array, "t t c"], size: int) -> Float[Array, "s s c"]:
    """Resize one square image bilinearly to `size` x `size` pixels."""
    return ops.resize(image[None], (size, size))[0]


def compute_pixel_features(image: RGBImage) -> PixelFeatures:
    """Return the color channels, then the steerable and the log-Gabor filter magnitudes."""
    gray = to_gray(image)
    spectrum = jnp.fft.fft2(gray - gray.mean())[None]
    # Steerable responses are real, so one inverse FFT gives two, as its real and imaginary parts.
    filters = build_steerable_filters(len(gray))
    steerable = jnp.fft.ifft2(spectrum * (filters[:6] + 1j * filters[6:]).astype(np.complex64))
    gabor = jnp.fft.ifft2(spectrum * build_log_gabor_filters(len(gray)).astype(np.float32))
    channels = [
        compute_color_features(image),
        0.25 * _normalize_by_max(jnp.abs(jnp.concatenate([steerable.real, steerable.imag]))),
        _normalize_by_max(jnp.sqrt(gabor.real**2 + gabor.imag**2)),
    ]
    return jnp.moveaxis(jnp.concatenate(channels), 0, -1)


def pool_pixel_features(pixel_features: PixelFeatures, regions: Regions) -> Float[Array, "n 53"]:
    """Average the features over each region. The result is the transposed feature matrix F.

    Red, green and blue become 1.5 * (mean - 1.2 * median of the means), as in SMD (Peng et al.).
    """
    means, valid = regions.compute_means(pixel_features), regions.valid[:, None]
    median = jnp.nanmedian(jnp.where(valid, means[:, :3], jnp.nan), axis=0, keepdims=True)
    return valid * means.at[:, :3].set(1.5 * (means[:, :3] - 1.2 * median))


def compute_color_features(image: RGBImage) -> Float[Array, "5 s s"]:
    """Return min-max normalized red, green and blue, then hue - 0.5, then saturation."""
    red, green, blue = channels = jnp.moveaxis(image, -1, 0)
    value, chroma = channels.max(axis=0), jnp.ptp(channels, axis=0)
    hue_sector = jnp.select(
        [chroma == 0, blue == value, green == value],
        [0.0, 4 + (red - green) / chroma, 2 + (blue - red) / chroma],
        (green - blue) / chroma,
    )
    saturation = chroma / jnp.maximum(value, 1e-6)
    return jnp.stack([*jax.vmap(normalize_min_max)(channels), hue_sector / 6 % 1 - 0.5, saturation])


def build_steerable_filters(size: int) -> np.ndarray:
    """Return the frequency responses (12, size, size) of an undecimated steerable pyramid.

    It has 3 octaves of 4 orientations (Simoncelli and Freeman, ICIP 1995).
    """
    radius, angle = _compute_polar_frequencies(size)

    def compute_high_pass(frequency: np.ndarray) -> np.ndarray:
        return np.cos(np.pi / 2 * np.clip(-np.log2(frequency), 0, 1))

    return np.stack(
        [
            (1j * 0.8**0.5 * np.cos(angle - orientation * np.pi / 4) ** 3)
            * compute_high_pass(2 ** (octave + 2) * radius)
            * np.sqrt(1 - compute_high_pass(2 ** (octave + 1) * radius) ** 2)
            for octave in range(3)
            for orientation in range(4)
        ]
    )


def build_log_gabor_filters(size: int) -> np.ndarray:
    """Return the frequency responses (36, size, size) of a log-Gabor filter bank.

    It has wavelengths of 6, 12 and 24 pixels, each at 12 orientations.
    """
    radius, angle = _compute_polar_frequencies(size)
    low_pass = 1 / (1 + (radius / 0.45) ** 30)
    radial_filters = [
        np.exp(-0.5 * (np.log(radius * wavelength) / np.log(0.65)) ** 2) * low_pass
        for wavelength in (6, 12, 24)
    ]
    angle_offsets = [
        np.abs((angle - orientation * np.pi / 12 + np.pi) % (2 * np.pi) - np.pi)
        for orientation in range(12)
    ]
    angular_filters = [(1 + np.cos(np.minimum(6 * offset, np.pi))) / 2 for offset in angle_offsets]
    return np.stack([radial * angular for radial in radial_filters for angular in angular_filters])


def _compute_polar_frequencies(size: int) -> tuple[np.ndarray, np.ndarray]:
    x_frequency, y_frequency = np.meshgrid(*[np.fft.fftfreq(size)] * 2)
    return np.hypot(x_frequency, y_frequency).clip(1e-9), np.arctan2(y_frequency, x_frequency)


def _normalize_by_max(channels: Float[Array, "c s s"]) -> Float[Array, "c s s"]:
    maxima = channels.max(axis=(1, 2), keepdims=True)
    return channels * jnp.where(maxima >= 1e-6, 1 / maxima, 0)

"""Data augmentation of one example, as pure functions for `jit` and `vmap`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from pdfnet_jax.config import Count, Fraction, NonNegative
from pdfnet_jax.data.batches import Batch, dequantize_logits
from pdfnet_jax.data.warp import Affine, warp_image

_MAX_STRETCH = 1.125
_PASTE_ZOOM_RANGE = 1.0, 3.0
_MAX_PASTED_FRACTION = 0.04  # Of the sample's area, for each copy of the donor's objects.

_Factor = Annotated[float, msgspec.Meta(ge=1, le=8)]


@dataclass(frozen=True)
class AugmentConfig:
    """The `augment` config section, with the paper's defaults. The manual describes each key."""

    flips_and_turns: bool = True
    warp_probability: Fraction = 0.0
    max_zoom: _Factor = 1.4
    max_shift: Fraction = 0.1
    colour_jitter: Fraction = 0.0
    draft_shift: NonNegative = 0.0
    source_size: Count = 0
    antialias: bool = False
    mask_sharpness: _Factor = 1.0
    zoom_out_probability: Fraction = 0.0
    zoom_out_range: tuple[_Factor, _Factor] = (1.6, 3.5)
    crop_probability: Fraction = 0.0
    crop_range: tuple[_Factor, _Factor] = (1.5, 3.5)
    crop_max_foreground: Fraction = 0.05
    copy_paste_probability: Fraction = 0.0
    colour_jitter_probability: Fraction = 1.0
    blur_probability: Fraction = 0.0
    max_blur: Annotated[float, msgspec.Meta(ge=0.1, le=8)] = 1.2
    noise_probability: Fraction = 0.0
    max_noise: NonNegative = 6.0
    function: str = ""

    def __post_init__(self) -> None:
        if (total := self.zoom_out_probability + self.crop_probability) > 1:
            raise ValueError(
                "invalid augment.zoom_out_probability + augment.crop_probability: "
                f"expected <= 1, got {total:g}"
            )
        if self.source_size % 8:  # The mipmap halves it three times.
            raise ValueError(
                f"invalid augment.source_size: expected a multiple of 8, got {self.source_size}"
            )


class AugmentedSample(NamedTuple):
    """An augmented example, or a batch of them.

    Attributes:
        pixels: The image, in [0, 255].
        target: The ground truth, in [0, 1].
        hints: The teacher's quantized features, for distillation.
        weights: Per-pixel loss weights: 1 for valid pixels, and 0 for the others.
        coarse_logits: The coarse logits, for training a refiner.
    """

    pixels: Float[Array, "*b s s 3"]
    target: Float[Array, "*b s s"]
    hints: Float[Array, "*b g g k"] | None
    weights: Float[Array, "*b s s"] | None
    coarse_logits: Float[Array, "*b s s"] | None


def augment_example(
    key: PRNGKeyArray, example: Batch, config: AugmentConfig, size: int | None = None
) -> AugmentedSample:
    """Apply one random transform to all arrays of `example`, which has no batch axis.

    Args:
        key: The PRNG key.
        example: The source arrays.
        config: The augmentation settings.
        size: The size of the result. The default is that of `example`.
    """
    # Stored runs depend on this split, so further keys derive from the next index.
    flip_key, apply_warp_key, warp_key, color_key, shift_key = jax.random.split(key, 5)
    zoom_key, paste_key, choice_key, noise_key = jax.random.split(jax.random.fold_in(key, 5), 4)
    affine = _sample_affine((flip_key, apply_warp_key, warp_key, zoom_key), example.masks, config)
    is_shrunk = config.zoom_out_probability > 0 or 0 < (size or 0) < len(example.masks)
    warp = functools.partial(warp_image, output_size=size, antialias=config.antialias or is_shrunk)

    def warp_gray(image: Array | np.ndarray, affine: Affine) -> Array:
        return warp(jnp.dstack([image] * 4), affine)[..., 0]

    channels = warp(jnp.dstack([example.images, example.masks]), affine)
    hints = None if example.hints is None else warp_image(jnp.asarray(example.hints), affine)
    weights = coarse_logits = None
    if example.valid is not None:
        weights = (warp_gray(example.valid, affine) > 254).astype(jnp.float32)
    if example.coarse_logits is not None:
        # Coarse logits are more accurate on training images than on new ones, so misalign them.
        shift = jax.random.normal(shift_key, (2,)) * config.draft_shift
        shifted_affine = affine.at[:, 2].add(shift / len(channels))
        coarse_logits = dequantize_logits(warp_gray(example.coarse_logits, shifted_affine))
    sample = AugmentedSample(
        channels[..., :3], channels[..., 3] / 255, hints, weights, coarse_logits
    )
    if config.copy_paste_probability:
        sample = _paste_objects(paste_key, sample, example, config.copy_paste_probability)
    if config.mask_sharpness != 1:
        target = jnp.clip(0.5 + config.mask_sharpness * (sample.target - 0.5), 0, 1)
        sample = sample._replace(target=target)
    pixels = _distort_pixels((color_key, choice_key, noise_key), sample.pixels, config)
    return sample._replace(pixels=pixels)


def random_flip_and_rotate(key: PRNGKeyArray, affine: Affine) -> Affine:
    """Compose `affine` with one of the 8 symmetries of the square, sampled uniformly."""
    bits = jax.random.bernoulli(key, shape=(3,))
    affine = jnp.where(bits[:2, None], -affine, affine)
    return jnp.where(bits[2], affine[::-1], affine)


def sample_affine_warp(key: PRNGKeyArray, *, max_zoom: float, max_shift: float) -> Affine:
    """Sample a rotation, a zoom, a translation, and a stretch with a quarter of the log zoom."""
    angle, zoom, stretch, row_shift, column_shift = jax.random.uniform(key, (5,), minval=-1.0)
    row_scale, column_scale = max_zoom ** (zoom + stretch / 4), max_zoom ** (zoom - stretch / 4)
    return _build_affine(
        angle, row_scale, column_scale, row_shift * max_shift, column_shift * max_shift
    )


def _sample_affine(
    keys: Sequence[PRNGKeyArray], mask: UInt8[Array | np.ndarray, "s s"], config: AugmentConfig
) -> Affine:
    flip_key, apply_warp_key, warp_key, zoom_key = keys
    affine = jnp.eye(2, 3)
    if config.warp_probability:
        warp = sample_affine_warp(warp_key, max_zoom=config.max_zoom, max_shift=config.max_shift)
        is_warped = jax.random.bernoulli(apply_warp_key, config.warp_probability)
        affine = jnp.where(is_warped, warp, affine)
    if config.zoom_out_probability or config.crop_probability:
        choice, position = jax.random.uniform(zoom_key, (2,))
        is_zoomed_out = choice < config.zoom_out_probability
        is_cropped = (1 - choice <= config.crop_probability) & (
            jnp.mean(mask) / 255 <= config.crop_max_foreground
        )
        zoom = jnp.where(
            is_zoomed_out,
            _interpolate_log(config.zoom_out_range, position),
            1 / _interpolate_log(config.crop_range, position),
        )
        max_shift = jnp.where(is_zoomed_out, 0.5, 0.5 - zoom / 2)
        zoomed_affine = _sample_zoomed_warp(warp_key, zoom, max_shift)
        affine = jnp.where(is_zoomed_out | is_cropped, zoomed_affine, affine)
    return random_flip_and_rotate(flip_key, affine) if config.flips_and_turns else affine


def _sample_zoomed_warp(key: PRNGKeyArray, zoom: Array, max_shift: Array | float) -> Affine:
    """Sample a rotation, a translation and a slight stretch, which span `zoom` source sizes."""
    angle, stretch, *shifts = jax.random.uniform(key, (4,), minval=-1.0)
    row_scale, column_scale = zoom * _MAX_STRETCH**stretch, zoom / _MAX_STRETCH**stretch
    return _build_affine(angle, row_scale, column_scale, *(shift * max_shift for shift in shifts))


def _build_affine(
    half_turns: Array, row_scale: Array, column_scale: Array, row_shift: Array, column_shift: Array
) -> Affine:
    cos, sin = jnp.cos(jnp.pi * half_turns), jnp.sin(jnp.pi * half_turns)
    return jnp.array(
        [
            [cos * row_scale, -sin * column_scale, row_shift],
            [sin * row_scale, cos * column_scale, column_shift],
        ]
    )


def _interpolate_log(bounds: tuple[float, float], position: Array) -> Array:
    return bounds[0] * (bounds[1] / bounds[0]) ** position


def _paste_objects(
    key: PRNGKeyArray, sample: AugmentedSample, example: Batch, probability: float
) -> AugmentedSample:
    """With `probability`, paste shrunken copies of the donor's objects (Ghiasi et al., 2021)."""
    assert example.donor_images is not None
    assert example.donor_masks is not None
    choice_key, warp_key = jax.random.split(key)
    choice, position = jax.random.uniform(choice_key, (2,))
    min_zoom = jnp.sqrt(jnp.mean(example.donor_masks) / 255 / _MAX_PASTED_FRACTION).clip(1)
    zoom = min_zoom * _interpolate_log(_PASTE_ZOOM_RANGE, position)
    donor = warp_image(
        jnp.dstack([example.donor_images, example.donor_masks]),
        _sample_zoomed_warp(warp_key, zoom, 0.5),
        len(sample.target),
        antialias=True,
    )
    alpha = (choice < probability) * donor[..., 3] / 255
    return sample._replace(
        pixels=sample.pixels + alpha[..., None] * (donor[..., :3] - sample.pixels),
        target=jnp.maximum(sample.target, alpha),
        weights=None if sample.weights is None else jnp.maximum(sample.weights, alpha > 0.99),
    )


def _distort_pixels(
    keys: Sequence[PRNGKeyArray], pixels: Float[Array, "s s 3"], config: AugmentConfig
) -> Float[Array, "s s 3"]:
    color_key, choice_key, noise_key = keys
    blur_choice, color_choice, noise_choice, blur_strength, noise_strength = jax.random.uniform(
        choice_key, (5,)
    )
    if config.blur_probability:
        blurred = blur_image(pixels, config.max_blur * (1 + blur_strength) / 2, config.max_blur)
        pixels = jnp.where(blur_choice < config.blur_probability, blurred, pixels)
    if config.colour_jitter:
        jittered = jitter_color(color_key, pixels, strength=config.colour_jitter)
        if config.colour_jitter_probability < 1:
            jittered = jnp.where(color_choice < config.colour_jitter_probability, jittered, pixels)
        pixels = jittered
    if config.noise_probability:
        deviation = (noise_choice < config.noise_probability) * noise_strength * config.max_noise
        noise = deviation * jax.random.normal(noise_key, (*pixels.shape[:2], 1))
        pixels = jnp.clip(pixels + noise, 0, 255)
    return pixels


def blur_image(
    pixels: Float[Array, "s s 3"], sigma: Array | float, max_sigma: float
) -> Float[Array, "s s 3"]:
    """Apply a Gaussian blur, truncated at twice `max_sigma`, with reflection padding."""
    radius, size = math.ceil(2 * max_sigma), len(pixels)
    taps = jax.nn.softmax(-0.5 * (jnp.arange(-radius, radius + 1) / sigma) ** 2)
    for _ in range(2):  # Each pass filters the rows, and then transposes.
        padded = jnp.pad(pixels, ((radius, radius), (0, 0), (0, 0)), "symmetric")
        terms = [tap * padded[offset : offset + size] for offset, tap in enumerate(taps)]
        pixels = functools.reduce(jnp.add, terms).swapaxes(0, 1)
    return pixels


def jitter_color(
    key: PRNGKeyArray, pixels: Float[Array, "s s 3"], *, strength: float
) -> Float[Array, "s s 3"]:
    """Scale saturation, contrast and brightness by up to exp(+-strength), and apply a weak tint."""
    log_factors = strength * jax.random.uniform(key, (6,), minval=-1.0)
    saturation, contrast, brightness = jnp.exp(log_factors[:3])
    tint = jnp.exp(log_factors[None, None, 3:] / 4)
    gray = pixels.mean(axis=-1, keepdims=True)
    pixels = gray + saturation * (pixels - gray)
    pixels = gray.mean() + contrast * (pixels - gray.mean())
    return jnp.clip(pixels * brightness * tint, 0, 255)

"""Synthetic aerial scenes with exact masks, for the demo and the tests."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFilter

from pdfnet_jax.data.pairs import Pair
from pdfnet_jax.geo.arrays import RGB, Mask, resize_image
from pdfnet_jax.io.named_array import to_layer_source

SCENE_TYPES = ("ships", "aircraft", "island", "lake", "open water")

Canvas = Float[np.ndarray, "h w 3"]
Field = Float[np.ndarray, "h w"]

# Halves of polygons that are symmetric about the x axis.
_HULL = ((1, 0), (0.85, 0.11), (0.6, 0.18), (-0.92, 0.18), (-1, 0.12))
_CABIN = ((-0.55, 0.13), (-0.8, 0.13))
_HATCHES = ((0.55, 0.11), (-0.4, 0.11))
_AIRFRAME = (
    *((1, 0), (0.85, 0.09), (0.25, 0.1), (-0.3, 0.95), (-0.43, 0.95), (-0.15, 0.1)),
    *((-0.68, 0.08), (-0.92, 0.36), (-1, 0.36), (-0.93, 0.02)),
)


def draw_scene(seed: int, shape: tuple[int, int] = (256, 320)) -> tuple[RGB, Mask]:
    """Draw a synthetic image and its mask.

    Args:
        seed: The random seed. The scene type is `SCENE_TYPES[seed % len(SCENE_TYPES)]`.
        shape: The height and width in pixels.
    """
    rng = np.random.default_rng(seed)
    scene_type = SCENE_TYPES[seed % len(SCENE_TYPES)]
    water = _generate_texture(rng, shape, (28, 62, 84), contrast=4)
    land = _generate_texture(rng, shape, (104, 116, 72), contrast=16)
    if scene_type == "ships":
        canvas, mask = _draw_vehicles(rng, water, _HULL, (176, 92, 70), (_HATCHES, _CABIN))
    elif scene_type == "aircraft":
        apron = _generate_texture(rng, shape, (118, 116, 110), contrast=6)
        canvas, mask = _draw_vehicles(rng, apron, _AIRFRAME, (236, 238, 240))
    elif scene_type == "open water":
        canvas, mask = water, np.zeros(shape, bool)
    else:
        level_set = _generate_blob(rng, shape)
        mask = level_set > 0
        inside, outside = (land, water) if scene_type == "island" else (water, land)
        shore = (mask if scene_type == "island" else ~mask) * np.exp(-((level_set / 0.07) ** 2))
        canvas = np.where(mask[..., None], inside, outside) + shore[..., None] * [[[90, 74, 66]]]
    image = Image.fromarray(canvas.clip(0, 255).astype(np.uint8))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(0.6))), mask


def generate_pairs(count: int) -> list[Pair]:
    """Generate the 96 x 128 pairs of the seeds 0 to `count - 1`."""
    pairs = []
    for seed in range(count):
        image, mask = draw_scene(seed, (96, 128))
        name = f"synthetic-{seed:04}"
        pairs.append(Pair(name, image, to_layer_source(mask, name)))
    return pairs


def _generate_noise(rng: np.random.Generator, shape: tuple[int, int], roughness: float) -> Field:
    """Return fractal noise with zero mean and unit variance."""
    noise = np.zeros(shape)
    for octave in range(7):
        grid = rng.standard_normal((3 << octave, 3 << octave), np.float32)
        noise += roughness**octave * resize_image(grid, shape)
    return (noise - noise.mean()) / (noise.std() + 1e-9)


def _generate_texture(
    rng: np.random.Generator, shape: tuple[int, int], color: tuple[int, ...], *, contrast: int
) -> Canvas:
    tint = color + rng.normal(0, 5, (1, 1, 3))
    noise = _generate_noise(rng, shape, 0.95)
    return tint + contrast * noise[..., None] + rng.normal(0, 2, (*shape, 3))


def _generate_blob(rng: np.random.Generator, shape: tuple[int, int]) -> Field:
    """Return a level-set function that is positive inside an irregular region near the center."""
    rows, columns = np.indices(shape)
    center_row, center_column = rng.uniform(0.4, 0.6, 2) * shape
    radius = rng.uniform(0.2, 0.3) * min(shape)
    distance = np.hypot(rows - center_row, columns - center_column) / radius
    return 1 - distance + 0.22 * _generate_noise(rng, shape, 0.65)


def _draw_vehicles(
    rng: np.random.Generator,
    canvas: Canvas,
    half_polygon: tuple,
    color: tuple[int, ...],
    details: tuple = (),
) -> tuple[Canvas, Mask]:
    height, width = canvas.shape[:2]
    mask = np.zeros((height, width), bool)
    count = int(rng.integers(1, 4))
    for index in range(count):
        center = complex((index + 1) / (count + 1) * width, rng.uniform(0.25, 0.75) * height)
        pose = rng.uniform(0.11, 0.17) * min(height, width) * np.exp(2j * np.pi * rng.random())
        body = _rasterize_symmetric_polygon(half_polygon, pose, center, mask.shape)
        canvas[np.roll(body, (2, 2), axis=(0, 1)) & ~mask] *= 0.55  # The drop shadow.
        canvas[body] = color
        for detail, gray in zip(details, (120, 235), strict=False):
            canvas[_rasterize_symmetric_polygon(detail, pose, center, mask.shape) & body] = gray
        mask |= body
    return canvas, mask


def _rasterize_symmetric_polygon(
    half_polygon: tuple, pose: complex, center: complex, shape: tuple[int, ...]
) -> Mask:
    """Mirror `half_polygon`, scale and rotate it by `pose`, move it to `center`, and fill it."""
    half_points = np.array([complex(*point) for point in half_polygon])
    points = np.concatenate([half_points, half_points[::-1].conj()]) * pose + center
    image = Image.new("L", (shape[1], shape[0]))
    ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in points], fill=1)
    return np.asarray(image) > 0

"""Prediction on an accelerator as one compiled program, from uint8 images to uint8 probabilities.

An image of any size lies in the corner of a canvas of fixed size, and its shape is an argument. So
resizing, the network, test-time augmentation, edge refinement and the sigmoid all run on the
device, and only a few programs are compiled. The results equal the host's, up to rounding.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real, UInt8

from pdfnet_jax.batching import DeviceBatcher
from pdfnet_jax.geo.arrays import RGB, SaliencyMap, resize_image
from pdfnet_jax.inference.edge_refinement import (
    CELL_SIZE,
    MARGIN,
    MAX_UPSAMPLING,
    PATCH_SIZE,
    find_edge_cells,
)
from pdfnet_jax.models.network import Network, Params

Shapes = Int[Array, "b 2"]

_CANVAS_SIZES = (640, 1280)  # Beside the model's own size. A larger image is shrunk on the host.
_PATCHES_PER_IMAGE = 16  # The refiner's batch, per image. A typical image needs one or two.


@dataclass(frozen=True)
class DevicePredictor:
    """Predicts images through `predict_canvases`, batched over threads and devices."""

    network: Network
    params: Params
    precision: str
    batcher: DeviceBatcher
    devices: Sequence[Any] | None = None

    @classmethod
    def create(
        cls,
        network: Network,
        params: Params,
        precision: str,
        devices: Sequence[Any] | None = None,
        *,
        use_tta: bool = False,
    ) -> "DevicePredictor":
        """Return the predictor of `network` on `devices`, by default all local accelerators."""
        program = partial(_run_program, network, precision, use_tta)
        return cls(network, params, precision, DeviceBatcher(program, params, devices), devices)

    def add_tta(self) -> "DevicePredictor":
        """Return this predictor with test-time augmentation inside its program."""
        return self.create(self.network, self.params, self.precision, self.devices, use_tta=True)

    def __call__(self, images: Sequence[RGB]) -> list[SaliencyMap]:
        """Return each image's probability map, in steps of 1/255."""
        canvas_sizes = sorted({self.network.config.size, *_CANVAS_SIZES})
        inputs = [_shrink_image(image, canvas_sizes[-1]) for image in images]
        shapes = np.array([image.shape[:2] for image in inputs], np.int32)
        canvas_size = next(size for size in canvas_sizes if size >= shapes.max())
        canvases = np.zeros((len(inputs), canvas_size, canvas_size, 3), np.uint8)
        for canvas, image in zip(canvases, inputs, strict=True):
            canvas[: image.shape[0], : image.shape[1]] = image
        outputs = np.asarray(self.batcher(canvases, shapes))
        maps = (x[:h, :w] / np.float32(255) for x, (h, w) in zip(outputs, shapes, strict=True))
        return [
            saliency
            if saliency.shape == image.shape[:2]
            else resize_image(saliency, image.shape).copy()
            for saliency, image in zip(maps, images, strict=True)
        ]


def predict_canvases(
    network: Network,
    use_tta: bool,
    params: Params,
    canvases: UInt8[Array, "b c c 3"],
    shapes: Shapes,
) -> UInt8[Array, "b c c"]:
    """Return the probabilities, times 255, of the images in the corners of `canvases`.

    Args:
        network: The model definition.
        use_tta: Average the logits over the 8 flips and rotations.
        params: The network's parameters.
        canvases: Each has one image at its top left corner.
        shapes: The height and the width of each image. Padding examples have zeros.
    """
    size, canvas_size = network.config.size, canvases.shape[1]
    shapes = shapes.clip(1)
    logit_shapes = jnp.full_like(shapes, size)
    pixels = resize_canvases(canvases, shapes, logit_shapes, size)
    apply = partial(network, params)
    logits = _average_symmetries(apply, pixels) if use_tta else apply(pixels)
    logits = logits.astype(jnp.float32)[..., None]
    if network.config.has_image_refiner:
        max_size = min(max(canvas_size, size), round(MAX_UPSAMPLING * size))
        refined_shapes = shapes.clip(size, max_size)
        padded_size = CELL_SIZE * math.ceil(max_size / CELL_SIZE) + 2 * MARGIN
        resize = partial(
            resize_canvases, output_shapes=refined_shapes, size=padded_size, margin=MARGIN
        )
        pixels, logits = resize(canvases, shapes), resize(logits, logit_shapes)
        logits = _refine_edges(
            partial(network.refine_logits, params), pixels, logits[..., 0], refined_shapes
        )
        logits, logit_shapes = logits[..., None], refined_shapes
    logits = resize_canvases(logits, logit_shapes, shapes, canvas_size)[..., 0]
    return jnp.round(255 * jax.nn.sigmoid(logits)).astype(jnp.uint8)


def resize_canvases(
    canvases: Real[Array, "b c c d"],
    shapes: Shapes,
    output_shapes: Shapes,
    size: int,
    margin: int = 0,
) -> Float[Array, "b size_ size_ d"]:
    """Resize each canvas's image as Pillow does: bilinearly, with antialiasing when it shrinks.

    Args:
        canvases: Each has one image at its top left corner.
        shapes: The images' shapes.
        output_shapes: Their new shapes.
        size: The size of the new canvases. Around its image, each is filled by mirroring.
        margin: The offset of the new images from the top and from the left.
    """

    def build_matrix(length: Int[Array, ""], output_length: Int[Array, ""]) -> Array:
        positions = (jnp.arange(size) - margin) % (2 * output_length)
        positions = jnp.minimum(positions, 2 * output_length - 1 - positions)
        scale, sources = length / output_length, jnp.arange(canvases.shape[1])[None]
        distances = jnp.abs(sources + 0.5 - scale * (positions[:, None] + 0.5)) / scale.clip(1)
        weights = (1 - distances).clip(0) * (sources < length)
        return weights / weights.sum(axis=1, keepdims=True)

    rows, columns = (jax.vmap(build_matrix)(shapes[:, i], output_shapes[:, i]) for i in (0, 1))
    images = canvases.astype(jnp.float32)
    for subscripts, matrix in (("blk,bjkd->bjld", columns), ("bij,bjld->bild", rows)):
        images = jnp.einsum(subscripts, matrix, images, precision="high")
        if canvases.dtype == jnp.uint8:  # Pillow rounds after each axis, and a tie goes up.
            images = jnp.floor(images + 0.5001)
    return images


_predict_canvases = jax.jit(predict_canvases, static_argnums=(0, 1))


def _run_program(network: Network, precision: str, use_tta: bool, *arguments: Any) -> Array:
    """Unlike a jitted function, this can be pickled."""
    with jax.default_matmul_precision(precision):
        return _predict_canvases(network, use_tta, *arguments)


def _shrink_image(image: RGB, max_size: int) -> RGB:
    shape = tuple(min(size, max_size) for size in image.shape[:2])
    return image if shape == image.shape[:2] else resize_image(image, shape)


def _average_symmetries(apply: Callable, pixels: Float[Array, "b s s 3"]) -> Float[Array, "b s s"]:
    """Scan over the symmetries, so that the network is compiled once and the memory stays flat."""

    def flip(x: Array, flags: Array) -> Array:
        x = jnp.where(flags[0], x[:, ::-1], x)
        return jnp.where(flags[1], x[:, :, ::-1], x)

    def transpose(x: Array, flags: Array) -> Array:
        return jnp.where(flags[2], x.swapaxes(1, 2), x)

    def compute_logits(flags: Array) -> Array:
        return flip(transpose(apply(transpose(flip(pixels, flags), flags)), flags), flags)

    symmetries = jnp.array(list(np.ndindex(2, 2, 2)), bool)
    return jax.lax.map(compute_logits, symmetries).astype(jnp.float32).mean(axis=0)


def _refine_edges(
    refine_patches: Callable,
    pixels: Float[Array, "b p p 3"],
    logits: Float[Array, "b p p"],
    shapes: Shapes,
) -> Float[Array, "b q q"]:
    """Refine the cells near an edge, in as many batches of patches as these images need."""
    batch_size, cell_count = len(logits), logits.shape[1] // CELL_SIZE
    is_inside = CELL_SIZE * jnp.arange(cell_count)[None, None] < shapes[..., None]
    is_edge = find_edge_cells(logits) & is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
    patch_count = _PATCHES_PER_IMAGE * batch_size
    # The fill value is out of bounds, so the scatter below drops it.
    index_count = patch_count * math.ceil(is_edge.size / patch_count)
    indices = jnp.argwhere(is_edge, size=index_count, fill_value=batch_size + cell_count)
    layers = jnp.concatenate([pixels, logits[..., None]], axis=-1)

    def slice_patch(index: Int[Array, "3"]) -> Array:
        start = index[0], CELL_SIZE * index[1], CELL_SIZE * index[2], 0
        return jax.lax.dynamic_slice(layers, start, (1, PATCH_SIZE, PATCH_SIZE, 4))[0]

    def refine_batch(batch_index: Array, cells: Array) -> Array:
        batch = jax.lax.dynamic_slice_in_dim(indices, batch_index * patch_count, patch_count)
        patches = jax.vmap(slice_patch)(batch)
        refined = refine_patches(patches[..., :3], patches[..., 3]).astype(cells.dtype)
        return cells.at[*batch.T].set(refined[:, MARGIN:-MARGIN, MARGIN:-MARGIN], mode="drop")

    inner = logits[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    cells = inner.reshape(batch_size, cell_count, CELL_SIZE, cell_count, CELL_SIZE).swapaxes(2, 3)
    cells = jax.lax.fori_loop(0, -(-is_edge.sum() // patch_count), refine_batch, cells)
    return cells.swapaxes(2, 3).reshape(inner.shape)

"""The predictor: a batch of images or windows in, a batch of probability maps out."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Array, Float, Float32, UInt8

from pdfnet_jax.geo.arrays import RGB, Mask, SaliencyMap, resize_image, resize_to_square
from pdfnet_jax.inference.device_program import DevicePredictor

ImageBatch = UInt8[np.ndarray, "b s s 3"]
LogitsBatch = Float[Array | np.ndarray, "b t t"]
LogitsFunction = Callable[[ImageBatch], LogitsBatch]
EdgeRefiner = Callable[[Float32[np.ndarray, "t t"], RGB], Float32[np.ndarray, "_h _w"]]


@dataclass(frozen=True)
class Predictor:
    """Resizes on the host around a model of fixed input size, so that the model compiles once.

    Attributes:
        logits: Maps uint8 images (batch, size, size, 3) to a square of logits for each.
        size: The model's input size in pixels.
        window_logits: Replaces `logits` for the windows of a larger scene, if given.
        refine_edges: Refines one image's logits along their edges, at the image's resolution.
        capacity: The number of images that the accelerators process at once, or 0 on a CPU.
        device_predictor: One compiled program that replaces all these steps on an accelerator.
    """

    logits: LogitsFunction
    size: int
    window_logits: LogitsFunction | None = None
    refine_edges: EdgeRefiner | None = None
    capacity: int = 0
    device_predictor: DevicePredictor | None = None

    def __call__(
        self,
        images: Sequence[RGB],
        valid_masks: Sequence[Mask] | None = None,
        *,
        is_window: bool = False,
    ) -> list[SaliencyMap]:
        """Return each image's probability map, at that image's size.

        Args:
            images: RGB images of any sizes.
            valid_masks: The pixels of each image that have data. The default is all of them.
            is_window: Whether the images are windows of a larger scene.
        """
        valid_masks = valid_masks or [np.ones(image.shape[:2], bool) for image in images]
        pairs = list(zip(images, valid_masks, strict=True))
        if self.device_predictor and self.device_predictor.batcher.capacity:
            return self.device_predictor(
                [
                    image
                    if valid.all()
                    else _fill_nodata(image, valid, resize_to_square(image, valid, self.size))
                    for image, valid in pairs
                ]
            )
        resized = [resize_to_square(image, valid, self.size) for image, valid in pairs]
        if self.refine_edges:
            images = list(map(_fill_nodata, images, valid_masks, resized, strict=True))
        shapes = [valid.shape for valid in valid_masks]
        return self.predict_resized(np.stack(resized), images, shapes, is_window=is_window)

    def predict_resized(
        self,
        resized: ImageBatch,
        images: Sequence[RGB | None],
        shapes: Sequence[tuple[int, ...]],
        *,
        is_window: bool = False,
    ) -> list[SaliencyMap]:
        """Return the probability maps of images that are already resized to `size`.

        Args:
            resized: The model's input.
            images: The same images at full resolution. Only `refine_edges` needs them.
            shapes: The (height, width) of each map.
            is_window: Whether the images are windows of a larger scene.
        """
        compute_logits = self.window_logits if is_window and self.window_logits else self.logits
        maps = []
        for logits, image, shape in zip(
            np.asarray(compute_logits(resized)), images, shapes, strict=True
        ):
            if self.refine_edges:
                assert image is not None
                logits = self.refine_edges(logits, image)
            maps.append(logits_to_saliency(logits, shape))
        return maps


def add_test_time_augmentation(predictor: Predictor) -> Predictor:
    """Return `predictor` with its logits averaged over the 8 flips and rotations (TTA)."""
    window_logits, device_predictor = predictor.window_logits, predictor.device_predictor
    return replace(
        predictor,
        logits=partial(_average_symmetries, predictor.logits),
        window_logits=window_logits and partial(_average_symmetries, window_logits),
        device_predictor=device_predictor and device_predictor.add_tta(),
    )


def logits_to_saliency(logits: Float32[np.ndarray, "_h _w"], shape: tuple[int, ...]) -> SaliencyMap:
    """Resize `logits` to `shape`, then apply the sigmoid. This order keeps edges sharp."""
    return 0.5 + 0.5 * np.tanh(0.5 * resize_image(logits, shape))


def _fill_nodata(image: RGB, valid: Mask, resized: RGB) -> RGB:
    """Replace nodata pixels with the mirrored content that `resized` has there."""
    if valid.all():
        return image
    return np.where(valid[..., None], image, resize_image(resized, valid.shape))


def _average_symmetries(compute_logits: LogitsFunction, images: ImageBatch) -> LogitsBatch:
    outputs = []
    for rotation_count, row_step in itertools.product(range(4), (1, -1)):
        augmented = np.rot90(images[:, ::row_step], rotation_count, axes=(1, 2))
        logits = np.asarray(compute_logits(augmented))
        outputs.append(np.rot90(logits, -rotation_count, axes=(1, 2))[:, ::row_step])
    return np.mean(outputs, axis=0)

"""Training of the refiner alone, on crops along predicted edges.

The frozen network predicts coarse logits for each image once. The refiner has a small receptive
field, and the errors are at edges, so it converges much faster on edge crops than on whole images.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.ndimage import binary_erosion
from tqdm import tqdm

from pdfnet_jax.data.augment import AugmentedSample
from pdfnet_jax.data.batches import Example, quantize_logits
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import resize_image
from pdfnet_jax.inference.edge_refinement import get_refinement_shape
from pdfnet_jax.inference.network_predictor import build_network_predictor
from pdfnet_jax.models.network import Params
from pdfnet_jax.train.forward import SampleKeys
from pdfnet_jax.train.losses import LossTerms
from pdfnet_jax.train.tasks.base import TrainingTask

logger = logging.getLogger(__name__)

CROPS_PER_IMAGE = 32


class RefinerTask(TrainingTask):
    """Training of the refiner on crops of size `train.refiner_chip`."""

    def is_task_param(self, name: str) -> bool:
        """Return whether `name` is a parameter of the refiner."""
        return name.startswith("refiner/")

    def prepare_examples(self, examples: list[Example], params: Params) -> list[Example]:
        """Return crops along the predicted edges, each with its coarse logits."""
        crop_size = self.config.train.refiner_chip
        predictor = build_network_predictor(self.coarse_network, params, devices=())
        rng = np.random.default_rng(self.config.train.seed)
        crops: list[Example] = []
        examples_with_logits = []
        for example in tqdm(examples, desc="Coarse logits", disable=None, leave=False):
            logits = np.asarray(predictor.logits(example.image[None]))[0]
            if self.config.model.has_image_refiner:
                example, logits = _resize_to_refinement_shape(example, logits)
            examples_with_logits.append(replace(example, coarse_logits=quantize_logits(logits)))
            crops += sample_edge_crops(examples_with_logits[-1], logits > 0, crop_size, rng)
        if not crops:  # This happens when a recipe is tested with only a few steps.
            logger.warning("The starting model predicts no edges, so the refiner cannot learn")
            for example in examples_with_logits:
                crops += sample_edge_crops(example, example.mask > 0, crop_size, rng)
        if not crops:
            raise InputError("train.refiner_chip is set, but the training masks have no edges")
        return crops

    def compute_loss(
        self, params: Params, samples: AugmentedSample, keys: SampleKeys
    ) -> tuple[LossTerms, Params]:
        """Return the mask loss of the refined logits. There are no batch statistics."""
        assert samples.coarse_logits is not None
        logits = self.network.refine_logits(params, samples.pixels, samples.coarse_logits)
        return self.compute_mask_loss(logits, samples), {}


def sample_edge_crops(
    example: Example, foreground: np.ndarray, crop_size: int, rng: np.random.Generator
) -> Iterator[Example]:
    """Yield `CROPS_PER_IMAGE` random crops on the edges of `foreground`, if it has any."""
    edge_pixels = np.argwhere(foreground ^ binary_erosion(foreground, border_value=1))
    anchors = rng.choice(edge_pixels, CROPS_PER_IMAGE if len(edge_pixels) else 0)
    corners = anchors - rng.integers(crop_size // 4, crop_size - crop_size // 4, anchors.shape)
    for top, left in corners.clip(0, np.subtract(foreground.shape, crop_size)):
        window = np.s_[top : top + crop_size, left : left + crop_size]
        yield replace(
            example,
            image=example.image[window],
            mask=example.mask[window],
            valid=None if example.valid is None else example.valid[window],
            coarse_logits=None if example.coarse_logits is None else example.coarse_logits[window],
        )


def _resize_to_refinement_shape(example: Example, logits: np.ndarray) -> tuple[Example, np.ndarray]:
    """Resize an example and its coarse logits to the shape at which inference refines them."""
    assert example.full_resolution_image is not None
    shape = get_refinement_shape(example.full_resolution_image.shape, len(logits))
    mask, valid = (
        resize_image(array * np.uint8(255), shape) for array in example.unpack_ground_truth()
    )
    resized_example = replace(
        example,
        image=resize_image(example.full_resolution_image, shape),
        mask=mask,
        valid=None if example.valid is None else valid,
    )
    return resized_example, resize_image(logits, shape)

"""Decoded training examples, and the batch of each training step."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from pdfnet_jax.data.packed_mask import PackedMask, unpack_mask
from pdfnet_jax.data.sampling import is_donor, sample_donor_indices, sample_example_indices
from pdfnet_jax.geo.arrays import (
    RGB,
    Gray,
    Mask,
)
from pdfnet_jax.geo.bands import BandConfig

_LOGIT_ZERO_POINT, _LOGIT_SCALE = 128, 10


@dataclass(frozen=True)
class Example:
    """A pair, or one tile of a large pair, resized to the network's input size.

    Attributes:
        name: The pair's name. A tile appends "@ROW,COLUMN".
        image: The resized image.
        mask: The resized mask, with antialiased edges.
        valid: 255 where both the image and the mask have data. None if all pixels do.
        ground_truth: The mask and its valid pixels, at full resolution.
        foreground_fraction: The fraction of valid pixels that are objects.
        pixel_hash: The SHA-256 of the full-resolution image.
        hints: The teacher's features, from `quantize_logits`.
        coarse_logits: The coarse logits that a refiner corrects, from `quantize_logits`.
        full_resolution_image: The image as decoded, if the model refines edges at that resolution.
    """

    name: str
    image: RGB
    mask: Gray
    valid: Gray | None
    ground_truth: PackedMask
    foreground_fraction: float
    pixel_hash: bytes
    hints: UInt8[np.ndarray, "_g _g _k"] | None = None
    coarse_logits: Gray | None = None
    full_resolution_image: RGB | None = None

    def unpack_ground_truth(self) -> tuple[Mask, Mask]:
        """Return the mask and its valid pixels, at full resolution."""
        return unpack_mask(self.ground_truth)


class Batch(NamedTuple):
    """The stacked arrays of several examples. See `Example` for their meaning.

    Each example's donor is another example, whose objects copy-paste adds to it.
    """

    images: UInt8[Array | np.ndarray, "*b s s 3"]
    masks: UInt8[Array | np.ndarray, "*b s s"]
    hints: UInt8[Array | np.ndarray, "*b g g k"] | None = None
    valid: UInt8[Array | np.ndarray, "*b s s"] | None = None
    coarse_logits: UInt8[Array | np.ndarray, "*b s s"] | None = None
    donor_images: UInt8[Array | np.ndarray, "*b s s 3"] | None = None
    donor_masks: UInt8[Array | np.ndarray, "*b s s"] | None = None


@dataclass(frozen=True)
class TrainingData:
    """The training and validation examples, and the band config that they were read with."""

    train: list[Example]
    validation: list[Example]
    band_config: BandConfig = BandConfig()

    @cached_property
    def sha256(self) -> str:
        """A hash of the pixels, independent of their source. Run directories store it."""
        digest = hashlib.sha256(str(len(self.train)).encode())
        for example in self.train + self.validation:
            digest.update(example.pixel_hash + example.mask.tobytes())
        return digest.hexdigest()

    @cached_property
    def donors(self) -> list[int]:
        """The indices of the training examples whose objects copy-paste may use."""
        return [
            index
            for index, example in enumerate(self.train)
            if is_donor(example.mask, example.foreground_fraction)
        ]

    def get_batch_indices(
        self, step: int, *, size: int, seed: int, shard: tuple[int, int], with_donors: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the indices in `train` of the examples and the donors of `get_batch`."""
        shard_index, shard_count = shard
        indices = sample_example_indices(len(self.train), step, size, seed)
        donor_indices = sample_donor_indices(self.donors, step, size, seed) if with_donors else None
        return jax.tree.map(
            lambda array: array.reshape(shard_count, -1)[shard_index], (indices, donor_indices)
        )

    def get_batch(
        self,
        step: int,
        *,
        size: int,
        seed: int,
        shard: tuple[int, int] = (0, 1),
        with_donors: bool = False,
    ) -> Batch:
        """Return the batch of a training step.

        Args:
            step: The step number.
            size: The global batch size.
            seed: Determines the order of the examples, together with the epoch number.
            shard: The process index and the process count, which select a shard of the batch.
            with_donors: Whether to add one of `donors` to each example.
        """
        indices, donor_indices = self.get_batch_indices(
            step, size=size, seed=seed, shard=shard, with_donors=with_donors
        )
        batch = stack_examples([self.train[index] for index in indices])
        if donor_indices is None:
            return batch
        donors = stack_examples([self.train[index] for index in donor_indices])
        return batch._replace(donor_images=donors.images, donor_masks=donors.masks)


def stack_examples(examples: Sequence[Example]) -> Batch:
    """Return the batch of `examples`, without donors."""
    rows = [
        (each.image, each.mask, each.hints, each.valid, each.coarse_logits) for each in examples
    ]
    return Batch(*jax.tree.map(lambda *arrays: np.stack(arrays), *rows))


def quantize_logits(values: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Quantize values in about [-12, 12] to uint8, so that they can be warped like an image."""
    return np.rint(_LOGIT_ZERO_POINT + _LOGIT_SCALE * values).clip(0, 255).astype(np.uint8)


def dequantize_logits(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Invert `quantize_logits`."""
    return (values - _LOGIT_ZERO_POINT) / _LOGIT_SCALE

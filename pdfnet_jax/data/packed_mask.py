"""Compact storage of the full-resolution ground truth that validation needs for each example."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import UInt8

from pdfnet_jax.geo.arrays import Mask

Bits = UInt8[np.ndarray, " _bytes"]


@dataclass(frozen=True)
class PackedMask:
    """A binary mask and its valid pixels, at one bit per pixel each.

    Attributes:
        shape: The height and width.
        foreground_bits: The mask, from `np.packbits`.
        valid_bits: The valid pixels, likewise. None if all pixels are valid.
    """

    shape: tuple[int, ...]
    foreground_bits: Bits
    valid_bits: Bits | None


def pack_mask(foreground: Mask, valid: Mask) -> PackedMask:
    """Pack a binary mask and its valid pixels."""
    valid_bits = None if valid.all() else np.packbits(valid)
    return PackedMask(foreground.shape, np.packbits(foreground), valid_bits)


def unpack_mask(mask: PackedMask) -> tuple[Mask, Mask]:
    """Return the arguments of `pack_mask`."""
    foreground = _unpack_bits(mask.foreground_bits, mask.shape)
    if mask.valid_bits is None:
        return foreground, np.ones(mask.shape, bool)
    return foreground, _unpack_bits(mask.valid_bits, mask.shape)


def _unpack_bits(bits: Bits, shape: tuple[int, ...]) -> Mask:
    return np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)

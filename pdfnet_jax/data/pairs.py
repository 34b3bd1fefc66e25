"""Image and mask pairs, grouped by split."""

import bisect
import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdfnet_jax.geo.arrays import RGB
from pdfnet_jax.io.files import File
from pdfnet_jax.io.mask_encoding import MaskEncoding
from pdfnet_jax.io.masks import infer_mask_encoding
from pdfnet_jax.io.named_array import LayerSource

SIZE_CLASSES = ("empty", "to 0.2%", "to 1%", "to 5%", "to 20%", "over 20%")
_SIZE_CLASS_BOUNDS = (0, 0.002, 0.01, 0.05, 0.2)


@dataclass(frozen=True)
class Pair:
    """An image and its ground truth.

    Attributes:
        name: Unique within a split. If a source has several datasets, it is "DATASET/STEM".
        image: A file, or an RGB array. The masked pixels of a masked array are nodata.
        mask: A mask file, a polygon file or an array.
        encoding: The mask encoding of the dataset, from `attach_mask_encodings`.
    """

    name: str
    image: File | RGB
    mask: LayerSource
    encoding: MaskEncoding | None = None

    @property
    def files(self) -> tuple[File, File]:
        """The image file and the mask file, of a pair from `find_pairs` or a TFDS build."""
        assert isinstance(self.image, File)
        assert isinstance(self.mask, File)
        return self.image, self.mask


Splits = dict[str, list[Pair]]
"""The pairs of each nonempty split ("train", "validation", "test"), sorted by name."""


def attach_mask_encodings(
    splits: Splits, *, object_values: Sequence[int] = (), ignore_values: Sequence[int] = ()
) -> Splits:
    """Set each pair's `encoding`, which is inferred separately for each dataset in `splits`.

    The keyword arguments are those of `infer_mask_encoding`.
    """
    masks_by_dataset = defaultdict(list)
    for pairs in splits.values():
        for pair in pairs:
            masks_by_dataset[_get_dataset_name(pair)].append(pair.mask)
    encodings = {
        name: infer_mask_encoding(masks, object_values=object_values, ignore_values=ignore_values)
        for name, masks in masks_by_dataset.items()
    }
    return {
        split: [replace(pair, encoding=encodings[_get_dataset_name(pair)]) for pair in pairs]
        for split, pairs in splits.items()
    }


def hash_pairs(splits: Splits) -> str:
    """Return a SHA-256 of each pair's split, name and file contents. TFDS builds store it.

    The hash does not depend on the directory layout.
    """
    digest = hashlib.sha256()
    for split, pairs in sorted(splits.items()):
        for pair in pairs:
            key = os.fsencode(f"{split}/{pair.name}")
            for content in (key, *(file.read_bytes() for file in pair.files)):
                digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


def get_size_class(foreground_fraction: float) -> int:
    """Return the index in `SIZE_CLASSES` of a mask with this fraction of foreground pixels."""
    return bisect.bisect_left(_SIZE_CLASS_BOUNDS, foreground_fraction)


def _get_dataset_name(pair: Pair) -> str:
    return pair.name.rpartition("/")[0]

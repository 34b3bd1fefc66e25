"""Dataset checks: unreadable or unpaired files, suspicious masks and duplicate images."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.pairs import Pair, attach_mask_encodings
from pdfnet_jax.errors import InputError
from pdfnet_jax.geo.arrays import RGB, hash_pixels, resize_image
from pdfnet_jax.geo.bands import Bands
from pdfnet_jax.geo.windows import get_full_window
from pdfnet_jax.io.mask_decoding import extract_border
from pdfnet_jax.io.masks import read_scene_mask
from pdfnet_jax.io.readers import open_scene

_THUMBNAIL_SIZE = 48
# In ORSSD, images of the same scene correlate above 0.9, and similar scenes up to 0.85.
_DUPLICATE_THRESHOLD = 0.88
_PROJECTION_SIZE = 96
# After the projection, near-duplicates exceed this by more than 5 standard deviations.
_CANDIDATE_THRESHOLD = 0.65
_BATCH_SIZE = 256


@dataclass(frozen=True)
class PairSummary:
    """The properties of one readable pair.

    Attributes:
        split: The split of the pair.
        pair: The pair itself.
        shape: Its height and width.
        foreground_fraction: The fraction of its pixels that are objects.
        is_soft: Whether the mask had to be thresholded.
        is_likely_inverted: Whether objects cover the majority of the mask and of its border.
        pixel_hash: The SHA-256 of the image's pixels.
        descriptor: The image's descriptor for near-duplicate detection.
    """

    split: str
    pair: Pair
    shape: tuple[int, int]
    foreground_fraction: float
    is_soft: bool
    is_likely_inverted: bool
    pixel_hash: bytes
    descriptor: np.ndarray

    @property
    def display_name(self) -> str:
        """The split and the pair's name."""
        return f"{self.split} {self.pair.name}"


@dataclass(frozen=True)
class DatasetReport:
    """The result of `check_data`.

    Attributes:
        pairs: The summary of each readable pair.
        errors: The problems that prevent training.
        warnings: The other findings, by section title.
    """

    pairs: list[PairSummary]
    errors: list[str]
    warnings: dict[str, list[str]]


def check_data(
    source: Path,
    bands: Bands = (),
    *,
    object_values: Sequence[int] = (),
    ignore_values: Sequence[int] = (),
) -> DatasetReport:
    """Read every pair of a dataset, and collect errors and warnings.

    Args:
        source: A directory or a zip archive.
        bands: The red, green and blue bands of rasters.
        object_values: The mask values of objects, if known.
        ignore_values: The mask values of unlabeled pixels.

    Raises:
        InputError: If `source` has no pairs, an invalid split list or ambiguous masks.
    """
    errors: list[str] = []
    splits = find_pairs(source, on_unpaired=errors.append)
    splits = attach_mask_encodings(splits, object_values=object_values, ignore_values=ignore_values)

    def summarize_or_get_error(item: tuple[str, Pair]) -> PairSummary | str:
        try:
            return _summarize_pair(*item, bands)
        except InputError as error:
            return str(error)

    items = ((split, pair) for split, pairs in splits.items() for pair in pairs)
    results = list(map_in_threads(summarize_or_get_error, items))
    summaries = [result for result in results if isinstance(result, PairSummary)]
    errors += [result for result in results if isinstance(result, str)]
    return DatasetReport(summaries, errors, _collect_warnings(summaries))


def _summarize_pair(split: str, pair: Pair, bands: Bands) -> PairSummary:
    with open_scene(pair.image, bands=bands, has_mask=True) as scene:
        mask = read_scene_mask(pair.mask, scene, pair.encoding)
        pixels, _ = scene.read(get_full_window(scene.shape))
    foreground_fraction, border_fraction = mask.values.mean(), extract_border(mask.values).mean()
    return PairSummary(
        split=split,
        pair=pair,
        shape=scene.shape,
        foreground_fraction=float(foreground_fraction),
        is_soft=mask.is_soft,
        is_likely_inverted=bool(foreground_fraction > 0.5 and border_fraction > 0.75),
        pixel_hash=hash_pixels(pixels),
        descriptor=_compute_descriptor(pixels),
    )


def _collect_warnings(summaries: list[PairSummary]) -> dict[str, list[str]]:
    names_by_hash = defaultdict(list)
    for summary in summaries:
        names_by_hash[summary.pixel_hash].append(summary.display_name)
    return {
        "Empty masks": [item.display_name for item in summaries if not item.foreground_fraction],
        "Non-binary masks": [item.display_name for item in summaries if item.is_soft],
        "Possibly inverted masks": [
            item.display_name for item in summaries if item.is_likely_inverted
        ],
        "Identical images": [
            " = ".join(names) for names in names_by_hash.values() if len(names) > 1
        ],
        "Near-duplicates": list(_find_near_duplicates(summaries)),
    }


def _compute_descriptor(pixels: RGB) -> np.ndarray:
    """Return a normalized high-pass thumbnail. The tanh keeps salient objects from dominating."""
    gray = np.asarray(Image.fromarray(pixels).convert("F"))
    thumbnail = resize_image(gray, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    high_pass = thumbnail - ndimage.gaussian_filter(thumbnail, 2)
    descriptor = np.tanh(high_pass / (2 * np.median(np.abs(high_pass)) + 0.1))
    return descriptor / max(float(np.linalg.norm(descriptor)), 1.0)


def _find_near_duplicates(summaries: list[PairSummary]) -> Iterator[str]:
    """Describe the images whose descriptors correlate under a flip or a 90-degree rotation."""
    if not summaries:
        return
    for indices in _find_candidate_pairs([summary.descriptor for summary in summaries]):
        first, second = (summaries[index] for index in indices)
        correlations = _stack_symmetries(first.descriptor) @ second.descriptor.ravel()
        correlation, symmetry = correlations.max(), correlations.argmax()
        if correlation > _DUPLICATE_THRESHOLD and first.pixel_hash != second.pixel_hash:
            transform = "" if symmetry == 0 else ", rotated" if symmetry < 4 else ", flipped"
            yield f"{first.display_name} ~ {second.display_name} ({correlation:.2f}{transform})"


def _find_candidate_pairs(descriptors: list[np.ndarray]) -> Iterator[list[int]]:
    """Compare all descriptors cheaply, after a random projection that preserves correlations."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((_THUMBNAIL_SIZE**2, _PROJECTION_SIZE), np.float32)
    batches = itertools.batched(map(_stack_symmetries, descriptors), _BATCH_SIZE, strict=False)
    projections = np.vstack([np.vstack(batch) @ basis for batch in batches])
    projections = projections.reshape(-1, 8, _PROJECTION_SIZE)
    norms = np.linalg.norm(projections, axis=-1, keepdims=True)
    projections /= norms.clip(min=_PROJECTION_SIZE**0.5 / 2)
    for start in range(0, len(descriptors), _BATCH_SIZE):
        queries = projections[start : start + _BATCH_SIZE].swapaxes(0, 1)
        similarity = (queries @ projections[start:, 0].T).max(axis=0)
        yield from (start + np.argwhere(np.triu(similarity, 1) > _CANDIDATE_THRESHOLD)).tolist()


def _stack_symmetries(descriptor: np.ndarray) -> np.ndarray:
    """Return 8 flattened rows: 4 rotations of `descriptor`, then 4 of its flipped copy."""
    flips = descriptor, descriptor[::-1]
    return np.reshape([np.rot90(flip, count) for flip in flips for count in range(4)], (8, -1))

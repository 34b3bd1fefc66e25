"""`score`: saliency metrics for maps and masks that are passed in from Python."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.errors import InputError
from pdfnet_jax.evaluation.directories import score_layer
from pdfnet_jax.io.masks import infer_mask_encoding, read_mask
from pdfnet_jax.io.named_array import LayerSource, to_layer_source
from pdfnet_jax.io.saliency_maps import infer_map_scale, read_map
from pdfnet_jax.metrics.aggregation import MapScores, summarize_scores


def score(
    maps: Iterable[Any],
    masks: Iterable[Any],
    *,
    stretch: bool = True,
    mask_objects: Sequence[int] = (),
    mask_void: Sequence[int] = (),
) -> dict[str, float]:
    """Score saliency maps against ground-truth masks.

    The masked pixels of a NumPy masked array are ignored, in a map or in a mask.

    Args:
        maps: Arrays of probabilities or of uint8 values, PIL images or paths. Each map is resized
            to the size of its mask.
        masks: One mask per map, in the same order and the same forms. An array contains booleans,
            floats in [0, 1], or integer values in [0, 255] of any dtype.
        stretch: Min-max normalize each map first, as the standard evaluation tools do.
        mask_objects: The mask values of objects. Needed only if the masks are ambiguous.
        mask_void: The mask values of unlabeled pixels, which are ignored.

    Returns:
        The metrics of `pdfnet evaluate --json`, by name.

    Raises:
        InputError: If `maps` and `masks` are empty or differ in length, or an array has other
            values, such as logits.
    """
    maps, masks = list(maps), list(masks)
    if len(maps) != len(masks) or not maps:
        raise InputError(
            "expected `maps` and `masks` of the same nonzero length, "
            f"got {len(maps)} maps and {len(masks)} masks"
        )
    map_sources, mask_sources = _to_layer_sources(maps, "map"), _to_layer_sources(masks, "mask")
    # Integer maps may be binary. Probabilities are already scaled by 255, however low they are.
    scale = 255 if np.asarray(maps[0]).dtype.kind == "f" else infer_map_scale(map_sources)
    encoding = infer_mask_encoding(
        mask_sources, object_values=mask_objects, ignore_values=mask_void
    )

    def score_pair(index: int) -> MapScores:
        saliency = read_map(map_sources[index], scale)
        return score_layer(saliency, read_mask(mask_sources[index], encoding), stretch=stretch)

    return summarize_scores(list(map_in_threads(score_pair, range(len(maps)))))


def _to_layer_sources(layers: Sequence[Any], role: str) -> list[LayerSource]:
    def convert_layer(index: int) -> LayerSource:
        return to_layer_source(layers[index], f"{role} {index}")

    return list(map_in_threads(convert_layer, range(len(layers))))

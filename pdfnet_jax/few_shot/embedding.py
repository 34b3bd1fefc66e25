"""Object embeddings: frozen DINOv2 features of a small crop around each polygon.

An embedding is the mean of the object's patch tokens in two middle blocks. The class token and the
last blocks encode more of the surroundings, and so transfer worse to other scenes.
"""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import shapely
from flax import linen as nn
from jaxtyping import Array, Float, Float32, UInt8

from pdfnet_jax.few_shot.features import load_dinov2_params
from pdfnet_jax.geo.arrays import RGB, resize_to_square
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import shift_window
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE, encode_tokens
from pdfnet_jax.models.network import InputScaling

Embeddings = Float32[np.ndarray, "_count _width"]

_TOKEN_WIDTH = 384
_BLOCK_NUMBERS = (6, 9)
_GRID_SIZE = 6
_CROP_TO_BOX_RATIO = 1.3
_BATCH_SIZE = 8
EMBEDDING_SIZE = len(_BLOCK_NUMBERS) * _TOKEN_WIDTH


class ObjectEncoder(nn.Module):
    """The first blocks of DINOv2-small, pooled over the inner tokens of a crop."""

    @nn.compact
    def __call__(self, crops: UInt8[Array, "b s s 3"]) -> Float[Array, "b width"]:
        """Return one embedding per crop."""
        grid, lora_ranks = (_GRID_SIZE, _GRID_SIZE), [0] * max(_BLOCK_NUMBERS)
        tokens = encode_tokens(InputScaling()(crops), grid, _TOKEN_WIDTH, lora_ranks)
        return jnp.hstack([tokens[n - 1][:, 1:-1, 1:-1].mean((1, 2)) for n in _BLOCK_NUMBERS])


_apply_encoder = jax.jit(ObjectEncoder().apply)


def crop_object(polygon: shapely.Geometry, scene: Scene) -> RGB:
    """Return the encoder's input: a square crop centered on `polygon`, mirrored past the border."""
    left, top, right, bottom = polygon.bounds
    size = max(round(_CROP_TO_BOX_RATIO * max(right - left, bottom - top)), 2)
    row, column = round((top + bottom - size) / 2), round((left + right - size) / 2)
    window = (
        slice(max(row, 0), min(row + size, scene.shape[0])),
        slice(max(column, 0), min(column + size, scene.shape[1])),
    )
    pixels, valid = np.zeros((size, size, 3), np.uint8), np.zeros((size, size), bool)
    in_crop = shift_window(window, (-row, -column))
    pixels[in_crop], valid[in_crop] = scene.read(window)
    return resize_to_square(pixels, valid, PATCH_SIZE * _GRID_SIZE)


def compute_embeddings(crops: Iterable[RGB]) -> Embeddings:
    """Return one row per crop from `crop_object`."""
    batches = [np.zeros((0, EMBEDDING_SIZE), np.float32)]
    for batch in itertools.batched(crops, _BATCH_SIZE, strict=False):
        padded = np.resize(batch, (_BATCH_SIZE, *batch[0].shape))  # One shape compiles once.
        batches.append(np.asarray(_apply_encoder(_load_variables(), padded))[: len(batch)])
    return np.concatenate(batches)


@functools.cache
def _load_variables() -> dict:
    return {"params": jax.device_put(load_dinov2_params())}

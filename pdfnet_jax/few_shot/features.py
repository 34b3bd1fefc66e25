"""Dense features of an image: the patch tokens of three blocks of the frozen DINOv2-small.

Position embeddings are a centered window of the pretrained table and are not interpolated, so an
object has about the same tokens in a tile of any size.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Float32, UInt8
from PIL import Image

from pdfnet_jax import ops
from pdfnet_jax.batching import DeviceBatcher, get_accelerators
from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.geo.arrays import RGB
from pdfnet_jax.models.backbones.dinov2 import PATCH_SIZE, TransformerBlock
from pdfnet_jax.models.backbones.pretrained import load_backbone_params
from pdfnet_jax.models.network import InputScaling, ModelConfig, Network

TokenGrid = Float32[np.ndarray, "_rows _columns _channels"]

MAX_TILE_TOKENS = 28
"""The height and width of the largest tile. The cost of attention per token grows with the tile."""

_BLOCK_NUMBERS = (3, 6, 9)
FEATURE_WIDTH = 384 * len(_BLOCK_NUMBERS)
_TILE_OVERLAP = 2  # Tokens.
_TILE_MULTIPLE = 4  # Tokens. Each tile shape is one compilation.


def encode_image(pixels: RGB, zoom: float) -> tuple[TokenGrid, Float[np.ndarray, " 2"]]:
    """Resize `pixels` by about `zoom` to whole tokens, and encode it in overlapping tiles.

    Returns:
        The tokens, and the width and height of one token in pixels of `pixels`.
    """
    height, width = pixels.shape[:2]
    rows, columns = (max(round(length * zoom / PATCH_SIZE), 1) for length in (height, width))
    size = columns * PATCH_SIZE, rows * PATCH_SIZE
    resized = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
    padding = [(0, -min(n, MAX_TILE_TOKENS) % _TILE_MULTIPLE * PATCH_SIZE) for n in (rows, columns)]
    padded = np.pad(resized, [*padding, (0, 0)], "reflect")

    (row_windows, row_interiors), (column_windows, column_interiors) = (
        zip(*_split_axis(token_count), strict=True) for token_count in (rows, columns)
    )
    windows = itertools.product(row_windows, column_windows)
    grids = encode_tiles(padded[window] for window in windows)
    strips = [
        np.hstack([next(grids)[row_interior, interior] for interior in column_interiors])
        for row_interior in row_interiors
    ]
    return np.vstack(strips), np.array([width / columns, height / rows])


def encode_tiles(tiles: Iterable[RGB]) -> Iterator[TokenGrid]:
    """Yield the tokens of tiles of one shape. On accelerators, concurrent tiles share batches."""
    return map_in_threads(
        lambda tile: encode_batch(tile[None])[0],
        tiles,
        thread_count=_load_encoder().capacity or 1,
    )


def encode_batch(images: UInt8[np.ndarray, "b h w 3"]) -> Float32[np.ndarray, "b rows columns c"]:
    """Return the tokens of images whose height and width are multiples of `PATCH_SIZE`."""
    return np.asarray(_load_encoder()(images))


def load_dinov2_params() -> dict:
    """Load the shipped pretrained weights, so that features do not depend on the saliency model."""
    network = Network(ModelConfig(backbone="dinov2_small_sparse", path_widths=(1,) * 4))
    return unflatten_dict(load_backbone_params(network), sep="/")["backbone"]


def _split_axis(token_count: int) -> list[tuple[slice, slice]]:
    """Return each tile's slice of the image in pixels, and the slice of its tokens to keep."""
    stride = MAX_TILE_TOKENS - _TILE_OVERLAP
    tile_count = max(math.ceil((token_count - _TILE_OVERLAP) / stride), 1)
    size = (token_count - _TILE_OVERLAP) / tile_count + _TILE_OVERLAP
    size = _TILE_MULTIPLE * math.ceil(size / _TILE_MULTIPLE)
    starts = np.linspace(0, max(token_count - size, 0), tile_count).round().astype(int).tolist()
    seams = [(left + size + right) // 2 for left, right in itertools.pairwise(starts)]
    return [
        (slice(start * PATCH_SIZE, (start + size) * PATCH_SIZE), slice(low - start, high - start))
        for start, low, high in zip(starts, [0, *seams], [*seams, token_count], strict=True)
    ]


@functools.cache
def _load_encoder() -> DeviceBatcher:
    params = load_dinov2_params()
    blocks = [params[f"encoder.layer.{index}"] for index in range(max(_BLOCK_NUMBERS))]
    stacked_blocks = jax.tree.map(lambda *x: np.stack(x), *blocks)
    encoder_params = jax.device_put((params["embeddings"], stacked_blocks))
    accelerators = get_accelerators()
    apply_encoder = _apply_encoder_in_bfloat16 if accelerators else _apply_encoder
    return DeviceBatcher(apply_encoder, encoder_params, accelerators)


def _apply_encoder_in_bfloat16(params: tuple[dict, dict], images: Array) -> Array:
    with jax.default_matmul_precision("bfloat16"):
        return _apply_encoder(params, images)


@jax.jit
def _apply_encoder(
    params: tuple[dict, dict], images: UInt8[Array, "b h w 3"]
) -> Float[Array, "b rows columns c"]:
    embeddings, blocks = params
    projection, positions = (
        embeddings["patch_embeddings.projection"],
        embeddings["position_embeddings"],
    )
    patches = ops.to_patches(InputScaling()(images), PATCH_SIZE) @ projection["kernel"][0, 0]
    batch_size, rows, columns, width = patches.shape
    grid_size = math.isqrt(positions.shape[1])
    top, left = (grid_size - rows) // 2, (grid_size - columns) // 2
    grid = (positions[:, 1:] + projection["bias"][None, None]).reshape(1, grid_size, grid_size, -1)
    patches += grid[:, top : top + rows, left : left + columns]
    class_token = (embeddings["cls_token"] + positions[:, :1]).repeat(batch_size, axis=0)
    tokens = jnp.hstack([class_token, patches.reshape(batch_size, -1, width)])

    def apply_block(x: Array, block: dict) -> tuple[Array, Array]:
        x = jnp.asarray(TransformerBlock(0).apply({"params": block}, x))
        return x, x[:, 1:]

    # A scan compiles one block instead of all, which matters with many tile shapes.
    _, outputs = jax.lax.scan(apply_block, tokens, blocks)
    features = [jax.nn.standardize(outputs[n - 1], epsilon=1e-6) for n in _BLOCK_NUMBERS]
    return jnp.concatenate(features, axis=-1).reshape(batch_size, rows, columns, -1)

"""DINOv2 (Oquab et al., TMLR 2024) with LoRA. Parameter names follow Hugging Face Transformers.

The stored name of every tensor that is not pretrained contains `ADAPTER_MARKER`. These tensors are
the LoRA factors, the convolutional stem, and the projections of the feature pyramid.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import Conv, FeatureMap, LoRADense, gelu

Tokens = Float[Array, "b n _channels"]

ADAPTER_MARKER = "adapter"
PATCH_SIZE = 14
_PRETRAINED_GRID_SIZE = 37
_HEAD_DIM = 64


class TransformerBlock(nn.Module):
    """A pre-norm transformer block with LayerScale, and LoRA on all but the key projection."""

    lora_rank: int

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        """Apply self-attention and the MLP, each on a residual branch."""
        embed_dim, rank = x.shape[-1], self.lora_rank

        def apply_layer_scale(branch: Tokens, name: str) -> Tokens:
            scale = self.param(f"{name}.lambda1", nn.initializers.ones, (embed_dim,))
            return scale[None, None] * branch

        y = nn.LayerNorm(name="norm1")(x)
        query = LoRADense(embed_dim, rank, name="attention.attention.query")(y)
        key = LoRADense(embed_dim, rank=0, name="attention.attention.key")(y)
        value = LoRADense(embed_dim, rank, name="attention.attention.value")(y)
        y = ops.dot_product_attention(query, key, value, _HEAD_DIM)
        y = LoRADense(embed_dim, rank, name="attention.output.dense")(y)
        x += apply_layer_scale(y, name="layer_scale1")
        y = LoRADense(4 * embed_dim, rank, name="mlp.fc1")(nn.LayerNorm(name="norm2")(x))
        y = LoRADense(embed_dim, rank, name="mlp.fc2")(gelu(y))
        return x + apply_layer_scale(y, name="layer_scale2")


class PatchEmbedding(nn.Module):
    """The class token and the patch tokens, with interpolated position embeddings."""

    embed_dim: int

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> Tokens:
        """Return the class token, followed by the patch tokens in row-major order."""
        projection = Conv(self.embed_dim, 1, name="patch_embeddings.projection")
        patch_tokens = projection(ops.to_patches(images, PATCH_SIZE))
        batch_size, row_count, column_count, _ = patch_tokens.shape
        initializer = nn.initializers.normal(0.02)
        positions = self.param(
            "position_embeddings", initializer, (1, 1 + _PRETRAINED_GRID_SIZE**2, self.embed_dim)
        )
        grid = positions[0, 1:].reshape(_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE, -1)
        row_weights, column_weights = map(_build_bicubic_matrix, (row_count, column_count))
        patch_tokens += jnp.einsum("ri,cj,ijd->rcd", row_weights, column_weights, grid)[None]
        cls_token = self.param("cls_token", initializer, (1, 1, self.embed_dim)) + positions[:, :1]
        cls_tokens = cls_token.repeat(batch_size, axis=0)
        return jnp.hstack([cls_tokens, patch_tokens.reshape(batch_size, -1, self.embed_dim)])


def _build_bicubic_matrix(size: int) -> Float[np.ndarray, "size grid"]:
    """Return the matrix that resizes one axis of the pretrained position grid to `size`.

    It matches PyTorch's bicubic kernel, which has a = -0.75. JAX's has a = -0.5.
    """
    centers = (np.arange(size) + 0.5) * _PRETRAINED_GRID_SIZE / size - 0.5
    taps = np.arange(-2, _PRETRAINED_GRID_SIZE + 2)
    distance = np.abs(centers[:, None] - taps[None]).clip(max=2)
    weights = np.where(
        distance < 1,
        (1.25 * distance - 2.25) * distance**2 + 1,
        -0.75 * (distance - 1) * (distance - 2) ** 2,
    )
    return weights @ np.eye(_PRETRAINED_GRID_SIZE)[taps.clip(0, _PRETRAINED_GRID_SIZE - 1)]


class ConvStem(nn.Module):
    """A convolutional branch for the fine detail that 14-pixel patch tokens cannot resolve."""

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> tuple[FeatureMap, FeatureMap]:
        """Return feature maps at strides 4 and 8."""
        x = ops.relu(Conv(32, 1, name="conv1")(ops.to_patches(images, 4)))
        stride4 = ops.relu(Conv(32, name="conv2")(x))
        return stride4, ops.relu(Conv(64, 1, name="conv3")(ops.to_patches(stride4, 2)))


def encode_tokens(
    images: Float[Array, "b h w 3"],
    grid_shape: tuple[int, int],
    embed_dim: int,
    lora_ranks: Sequence[int],
) -> list[FeatureMap]:
    """Run the transformer. Call it inside a compact Flax method, whose module owns the parameters.

    Args:
        images: Normalized images. They are resized to `PATCH_SIZE` pixels per token.
        grid_shape: The (rows, columns) of the token grid.
        embed_dim: The number of channels per token.
        lora_ranks: The LoRA rank of each block, or 0 for none. Its length is the depth.

    Returns:
        The layer-normalized patch tokens after each block, as feature maps.
    """
    row_count, column_count = grid_shape
    resized = ops.resize(images, (PATCH_SIZE * row_count, PATCH_SIZE * column_count))
    x = PatchEmbedding(embed_dim, name="embeddings")(resized)
    outputs = []
    for index, lora_rank in enumerate(lora_ranks):
        x = TransformerBlock(lora_rank, name=f"encoder.layer.{index}")(x)
        patch_tokens = x[:, 1:].reshape(-1, row_count, column_count, embed_dim)
        outputs.append(nn.LayerNorm(use_bias=False, use_scale=False)(patch_tokens))
    return outputs


class DINOv2(nn.Module):
    """A feature pyramid from a DINOv2 transformer and a convolutional stem.

    A coarse token grid suffices to locate salient regions, while boundaries and small objects need
    the stem. The first third of the blocks has no LoRA, so backpropagation skips those blocks.

    Attributes:
        embed_dim: The number of channels per token.
        depth: The number of transformer blocks.
        lora_rank: The rank of the LoRA updates.
        token_stride: The distance between adjacent tokens, in input pixels.
    """

    embed_dim: int
    depth: int
    lora_rank: int
    token_stride: int = 16

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> list[FeatureMap]:
        """Return feature maps at strides 4, 8, 16 and 32."""
        _, height, width, _ = images.shape
        lora_ranks = [self.lora_rank * (index >= self.depth // 3) for index in range(self.depth)]
        grid_shape = round(height / self.token_stride), round(width / self.token_stride)
        block_outputs = encode_tokens(images, grid_shape, self.embed_dim, lora_ranks)

        def project_block(depth_fraction: float, channels: int, name: str) -> FeatureMap:
            """Reduce one block's channels, which makes the paths' 3 x 3 convolutions cheaper."""
            features = block_outputs[round(depth_fraction * self.depth) - 1]
            return Conv(channels, 1, name=name)(features)

        stride4, stride8 = ConvStem(name="pixel_adapter")(images)
        early = project_block(1 / 3, 4 * 64, name="early_adapter")
        early = ops.resize(ops.from_patches(early, 2), stride8.shape[1:3])
        stride16_shape = height // 16, width // 16
        middle = ops.resize(project_block(3 / 4, 128, name="middle_adapter"), stride16_shape)
        last = ops.resize(project_block(1.0, 128, name="last_adapter"), stride16_shape)
        return [
            stride4,
            jnp.concatenate([stride8, early], axis=-1),
            jnp.concatenate([middle, last], axis=-1),
            ops.max_pool(last),
        ]

"""PVTv2 (Wang et al., Computational Visual Media 2022). Parameter names follow timm."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import Conv, DepthwiseConv, FeatureMap, gelu

_HEAD_COUNTS = (1, 2, 5, 8)
_REDUCTION_RATIOS = (8, 4, 2, 1)
_PYTORCH_EPSILON = 1e-5  # The norms outside the residual stream have PyTorch's default.
_INITIALIZER = nn.initializers.truncated_normal(0.02)


class SpatialReductionAttention(nn.Module):
    """Self-attention whose keys and values are downsampled by `reduction_ratio`."""

    head_count: int
    reduction_ratio: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        """Attend from each position to the downsampled map."""
        width, context = x.shape[-1], x
        if self.reduction_ratio > 1:
            context = Conv(width, 1, name="sr")(ops.to_patches(x, self.reduction_ratio))
            context = nn.LayerNorm(_PYTORCH_EPSILON, name="norm")(context)
        query = Conv(width, 1, _INITIALIZER, name="q")(x)
        key, value = jnp.split(Conv(2 * width, 1, _INITIALIZER, name="kv")(context), 2, axis=-1)
        query, key, value = (y.reshape(len(x), -1, width) for y in (query, key, value))
        output = ops.dot_product_attention(query, key, value, width // self.head_count)
        return Conv(width, 1, _INITIALIZER, name="proj")(output.reshape(x.shape))


class PVTBlock(nn.Module):
    """Attention, and an MLP with a depthwise convolution, each on a residual branch."""

    head_count: int
    reduction_ratio: int
    mlp_ratio: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        """Apply the block."""
        width = x.shape[-1]
        attention = SpatialReductionAttention(self.head_count, self.reduction_ratio, name="attn")
        x += attention(nn.LayerNorm(name="norm1")(x))
        y = nn.LayerNorm(name="norm2")(x)
        y = Conv(self.mlp_ratio * width, 1, _INITIALIZER, name="mlp.fc1")(y)
        y = gelu(DepthwiseConv(3, name="mlp.dwconv")(y))
        return x + Conv(width, 1, _INITIALIZER, name="mlp.fc2")(y)


class PVTv2(nn.Module):
    """A PVTv2 encoder, with `depths[i]` blocks of `widths[i]` channels in stage i."""

    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 320, 512)
    mlp_ratios: tuple[int, ...] = (8, 8, 4, 4)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> list[FeatureMap]:
        """Return each stage's output, at strides 4, 8, 16 and 32."""
        x, pyramid = images, []
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            prefix = f"stages.{stage}.downsample" if stage else "patch_embed"
            size, stride = (3, 2) if stage else (7, 4)  # Overlapping patches.
            x = nn.Conv(width, (size, size), stride, size // 2, name=f"{prefix}.proj")(x)
            x = nn.LayerNorm(_PYTORCH_EPSILON, name=f"{prefix}.norm")(x)
            shape = _HEAD_COUNTS[stage], _REDUCTION_RATIOS[stage], self.mlp_ratios[stage]
            for block in range(depth):
                x = PVTBlock(*shape, name=f"stages.{stage}.blocks.{block}")(x)
            x = nn.LayerNorm(name=f"stages.{stage}.norm")(x)
            pyramid.append(x)
        return pyramid

"""ConvNeXt (Liu et al., CVPR 2022). Parameter names follow timm."""

from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import Conv, DepthwiseConv, FeatureMap, gelu


class ConvNeXtBlock(nn.Module):
    """A 7 x 7 depthwise convolution and a pointwise MLP, with LayerScale."""

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        """Apply the block on a residual branch."""
        width = x.shape[-1]
        y = nn.LayerNorm(name="norm")(DepthwiseConv(7, name="conv_dw")(x))
        y = gelu(Conv(4 * width, 1, name="mlp.fc1")(y))
        y = Conv(width, 1, name="mlp.fc2")(y)
        gamma = self.param("gamma", nn.initializers.constant(1e-6), (width,))
        return x + gamma[None, None, None] * y


class ConvNeXt(nn.Module):
    """A ConvNeXt encoder, with `depths[i]` blocks of `widths[i]` channels in stage i."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> list[FeatureMap]:
        """Return each stage's output, at strides 4, 8, 16 and 32."""
        x = Conv(self.widths[0], 1, name="stem.0")(ops.to_patches(images, 4))
        x = nn.LayerNorm(name="stem.1")(x)
        pyramid = []
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if stage > 0:
                x = nn.LayerNorm(name=f"stages.{stage}.downsample.0")(x)
                x = Conv(width, 1, name=f"stages.{stage}.downsample.1")(ops.to_patches(x, 2))
            for block in range(depth):
                x = ConvNeXtBlock(name=f"stages.{stage}.blocks.{block}")(x)
            pyramid.append(x)
        return pyramid

"""ResNet v1.5 (He et al., CVPR 2016), strided at the 3 x 3 kernels. Parameter names follow timm."""

from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import HE_NORMAL, Conv, FeatureMap


def _build_conv(width: int, kernel_size: int, name: str, stride: int = 1) -> nn.Module:
    if stride == 1:
        return Conv(width, kernel_size, use_bias=False, name=name)
    return nn.Conv(
        width,
        (kernel_size, kernel_size),
        strides=stride,
        padding=kernel_size // 2,  # Symmetric, as in PyTorch. "SAME" is asymmetric at stride 2.
        use_bias=False,
        kernel_init=HE_NORMAL,
        name=name,
    )


def build_batch_norm(parent: nn.Module, name: str, initial_scale: float = 1.0) -> nn.Module:
    """Return a batch norm that uses the batch's statistics if `parent` may update them."""
    return nn.BatchNorm(
        use_running_average=not parent.is_mutable_collection("batch_stats"),
        momentum=0.9,
        scale_init=nn.initializers.constant(initial_scale),
        name=name,
    )


class ResidualBlock(nn.Module):
    """Convolutions with batch norm on a residual branch.

    Attributes:
        convolutions: The width, the kernel size and the stride of each convolution.
    """

    convolutions: tuple[tuple[int, int, int], ...]

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        """Apply the block. The shortcut is a projection if the shape changes."""
        y = x
        for number, (width, kernel_size, stride) in enumerate(self.convolutions, 1):
            is_last = number == len(self.convolutions)
            y = _build_conv(width, kernel_size, name=f"conv{number}", stride=stride)(y)
            y = build_batch_norm(self, name=f"bn{number}", initial_scale=float(not is_last))(y)
            y = y if is_last else ops.relu(y)
        if x.shape[1:] != y.shape[1:]:
            stride = max(stride for _, _, stride in self.convolutions)
            x = _build_conv(y.shape[-1], 1, name="downsample.0")(x[:, ::stride, ::stride])
            x = build_batch_norm(self, name="downsample.1")(x)
        return ops.relu(x + y)


class ResNet(nn.Module):
    """A ResNet encoder.

    Attributes:
        depths: The number of blocks in each stage.
        use_bottleneck: Whether the blocks are bottlenecks, or two 3 x 3 convolutions.
        width_factor: Multiplies a bottleneck's inner width, as in Wide ResNet.
    """

    depths: tuple[int, ...]
    use_bottleneck: bool = True
    width_factor: int = 1

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> list[FeatureMap]:
        """Return each stage's output, at strides 4, 8, 16 and 32."""
        x = _build_conv(64, 7, name="conv1", stride=2)(images)
        x = ops.relu(build_batch_norm(self, name="bn1")(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        pyramid = []
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                width, inner_width = 64 * 2**stage, 64 * 2**stage * self.width_factor
                bottleneck = (inner_width, 1, 1), (inner_width, 3, stride), (4 * width, 1, 1)
                basic = (width, 3, stride), (width, 3, 1)
                convolutions = bottleneck if self.use_bottleneck else basic
                x = ResidualBlock(convolutions, name=f"layer{stage + 1}.{block}")(x)
            pyramid.append(x)
        return pyramid

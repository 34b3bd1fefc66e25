"""Flax layers built on `ops`, which keep the models independent of the platform.

In every model, the strings passed to `self.param` and as `name=` form the tensor names of model
files and checkpoints. They are a stored format, and must not change.
"""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops

FeatureMap = Float[Array, "b _height _width _channels"]

# The paper's unit-variance Gaussian saturates a network of this depth, so we use He initialization.
HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_in", "normal")

# The stored tensor names of the LoRA factors.
LORA_A_NAME = "adapter_down"
LORA_B_NAME = "adapter_up"


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Apply the exact GELU with erf. `nn.gelu` uses erfc, which is slower on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


class Conv(nn.Module):
    """A stride-1 convolution with "SAME" padding and `width` output channels."""

    width: int
    kernel_size: int = 3
    kernel_init: nn.initializers.Initializer = HE_NORMAL
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w d"]:
        """Convolve `x`."""
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.width)
        kernel = self.param("kernel", self.kernel_init, kernel_shape)
        if not self.use_bias:
            return ops.conv(x, kernel)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return ops.conv(x, kernel) + bias[None, None, None]


class UpsamplingConv(nn.Module):
    """A 3 x 3 `Conv`, fused with the upsampling and concatenation of its inputs."""

    width: int

    @nn.compact
    def __call__(
        self, feature_maps: Sequence[FeatureMap], size: tuple[int, ...]
    ) -> Float[Array, "b h w d"]:
        """Convolve the concatenation of `feature_maps`, each upsampled to `size`."""
        kernel_shape = (3, 3, sum(x.shape[-1] for x in feature_maps), self.width)
        kernel = self.param("kernel", HE_NORMAL, kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return ops.conv_upsampled(feature_maps, size, kernel) + bias[None, None, None]


class DepthwiseConv(nn.Module):
    """A stride-1 depthwise convolution with "SAME" padding."""

    kernel_size: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        """Convolve each channel of `x` separately."""
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1])
        kernel = self.param("kernel", nn.initializers.normal(1 / self.kernel_size), kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return ops.depthwise_conv(x, kernel) + bias[None, None, None]


class LoRADense(nn.Module):
    """A dense layer with low-rank adaptation (LoRA; Hu et al., ICLR 2022).

    Attributes:
        width: The number of output features.
        rank: The rank of the update A B, which is initialized to zero. 0 disables LoRA.
    """

    width: int
    rank: int = 0

    @nn.compact
    def __call__(self, x: Float[Array, "b n c"]) -> Float[Array, "b n d"]:
        """Return x (W + A B) + b, or x W + b for parameters from `merge_lora`."""
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        is_merged = not (self.is_initializing() or self.has_variable("params", LORA_B_NAME))
        if not self.rank or is_merged:
            return ops.matmul(x, kernel) + bias[None, None]
        lora_a = self.param(LORA_A_NAME, nn.initializers.lecun_normal(), (x.shape[-1], self.rank))
        lora_b = self.param(LORA_B_NAME, nn.initializers.zeros, (self.rank, self.width))
        return ops.lora_matmul(x, kernel, lora_a, lora_b) + bias[None, None]


def merge_lora(params: Mapping[str, Array | np.ndarray]) -> dict[str, Array | np.ndarray]:
    """Return `params` with each LoRA update A B added to its kernel, and without the factors."""
    merged = dict(params)
    for name in params:
        layer_name, _, leaf_name = name.rpartition("/")
        if leaf_name == LORA_B_NAME:
            kernel = merged.pop(f"{layer_name}/{LORA_A_NAME}") @ merged.pop(name)
            kernel += params[f"{layer_name}/kernel"]
            merged[f"{layer_name}/kernel"] = kernel
    return merged

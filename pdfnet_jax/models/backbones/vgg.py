"""VGG (Simonyan and Zisserman, ICLR 2015). Parameter names follow timm."""

from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.backbones.resnet import build_batch_norm
from pdfnet_jax.models.layers import Conv, FeatureMap


class VGG(nn.Module):
    """A VGG encoder, by default VGG-16: the feature extractor of PDF-Net, and of the FCN.

    Attributes:
        depths: The number of convolutions in each of the five blocks.
        batch_norm: Whether a batch norm follows each convolution.
        fully_connected: Whether to append the two fully connected layers as convolutions.
    """

    depths: tuple[int, ...] = (2, 2, 3, 3, 3)
    batch_norm: bool = False
    fully_connected: bool = False

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> list[FeatureMap]:
        """Return each block's output before pooling, at strides 1, 2, 4, 8 and 16.

        With `fully_connected`, return the FCN's inputs instead: pool3, pool4, and the output of the
        second fully connected layer, at strides 8, 16 and 32.
        """
        pyramid: list[FeatureMap] = []
        layer_index = 0  # In timm, the ReLU and pooling layers also have indices.
        for width, depth in zip((64, 128, 256, 512, 512), self.depths, strict=True):
            x = ops.max_pool(pyramid[-1]) if pyramid else images
            for _ in range(depth):
                x = Conv(width, name=f"features.{layer_index}")(x)
                if self.batch_norm:
                    x = build_batch_norm(self, name=f"features.{layer_index + 1}")(x)
                x = ops.relu(x)
                layer_index += 2 + self.batch_norm
            pyramid.append(x)
            layer_index += 1
        if not self.fully_connected:
            return pyramid
        pool3, pool4, x = map(ops.max_pool, pyramid[2:])
        for name, kernel_size in (("pre_logits.fc1", 7), ("pre_logits.fc2", 1)):
            x = ops.relu(Conv(4096, kernel_size, name=name)(x))
            x = nn.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x)
        return [pool3, pool4, x]

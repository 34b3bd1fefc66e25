"""PDF-Net: parallel paths of dense units, with cross-path connections and feature fusion.

Li, Cong, Guo, Li, Zhang, Zheng and Zhao, "A Parallel Down-Up Fusion Network for Salient Object
Detection in Optical Remote Sensing Images", Neurocomputing 2020. Layer numbers are the paper's.

The VGG-16 feature extractor is `backbones.vgg.VGG`, and the fusion is `heads.FusionHead`.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import Conv, FeatureMap
from pdfnet_jax.models.outputs import PREDICTION_NAME, AuxiliaryOutput, ModelOutput, split_outputs


class DenseUnit(nn.Module):
    """Three sequential convolutions, whose outputs are concatenated.

    Unlike in DenseNet, each convolution takes only the previous one's output.

    Attributes:
        width: The number of output channels of each convolution.
        dense_connections: If false, the unit returns only the last convolution's output.
    """

    width: int
    dense_connections: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w d"]:
        """Return 3 * `width` channels, or `width` channels without dense connections."""
        outputs = []
        for index in range(3):
            x = ops.relu(Conv(self.width, name=f"conv{index + 1}")(x))
            outputs.append(x)
        return jnp.concatenate(outputs, axis=-1) if self.dense_connections else x


class GlobalContext(nn.Module):
    """Multi-head self-attention on a zero-initialized residual branch. It is not in the paper.

    Saliency depends on the whole image, which a small backbone's receptive field barely covers.
    """

    head_count: int = 4
    head_dim: int = 32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        """Add self-attention over all positions to `x`."""
        batch_size, height, width, channels = x.shape
        qkv = Conv(3 * self.head_count * self.head_dim, 1, name="project")(x)
        query, key, value = jnp.split(qkv.reshape(batch_size, height * width, -1), 3, axis=-1)
        context = ops.dot_product_attention(query, key, value, self.head_dim)
        context = context.reshape(batch_size, height, width, -1)
        return x + Conv(channels, 1, kernel_init=nn.initializers.zeros, name="output")(context)


class ParallelPath(nn.Module):
    """One path: two dense units (layers 1-3 and 5-7), each followed by a compression layer.

    Attributes:
        width: The number of output channels of each convolution.
        compression_kernel: The kernel size of the compression layers 4 and 8.
        dense_connections: Whether the dense units concatenate their outputs.
        use_first_unit: If false, layers 1-3 are omitted.
        normalize_input: Whether to apply layer normalization to the input.
        use_attention: Whether to apply `GlobalContext` to the input.
    """

    width: int
    compression_kernel: int = 3
    dense_connections: bool = True
    use_first_unit: bool = True
    normalize_input: bool = False
    use_attention: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w c"], cross_path_input: Float[Array, "b h w e"] | None = None
    ) -> tuple[Float[Array, "b h w d"], Float[Array, "b h w d"]]:
        """Return the outputs of layer 4, for the next path, and of layer 8, for the head.

        Args:
            x: The backbone's feature map for this path.
            cross_path_input: The output of `cross_path`, concatenated to the input of layer 4.
        """
        if self.normalize_input:
            x = nn.LayerNorm(name="norm")(x)
        if self.use_attention:
            x = GlobalContext(name="context")(x)
        if self.use_first_unit:
            x = DenseUnit(self.width, self.dense_connections, name="unit1")(x)
        if cross_path_input is not None:
            x = jnp.concatenate([x, cross_path_input], axis=-1)
        layer4 = ops.relu(Conv(self.width, self.compression_kernel, name="layer4")(x))
        x = DenseUnit(self.width, self.dense_connections, name="unit2")(layer4)
        layer8 = ops.relu(Conv(self.width, self.compression_kernel, name="layer8")(x))
        return layer4, layer8


def cross_path(layer4: FeatureMap, features: FeatureMap) -> FeatureMap:
    """Downsample one path's `layer4` output to the resolution of the next path's `features`."""
    return layer4 if layer4.shape[1:3] == features.shape[1:3] else ops.max_pool(layer4)


class PDFNet(nn.Module):
    """The parallel down-up fusion network.

    Flax derives tensor names from the attribute names `backbone`, `paths`, `head` and `refiner`,
    as in `paths_0/unit1/conv1/kernel`. These four names are therefore a stored format.

    Attributes:
        backbone: The encoder. It returns one feature map per path, each at half the resolution of
            the previous one.
        paths: The parallel paths, finest first.
        head: Fuses the paths' outputs to logits.
        cross_path_connections: Whether each path passes its layer 4 output to the next path.
        down_up: Whether each path runs at its feature map's resolution. If false, all feature maps
            are first upsampled to the finest one's resolution.
        refiner: Maps the images and the coarse logits to refined logits. It is not in the paper.
        overview_size: If nonzero, the logits are averaged with those of a second pass at this input
            size, where the receptive field covers large objects. It is not in the paper.
    """

    backbone: nn.Module
    paths: Sequence[ParallelPath]
    head: nn.Module
    cross_path_connections: bool = True
    down_up: bool = True
    refiner: nn.Module | None = None
    overview_size: int = 0

    def __call__(self, images: Float[Array, "b h w c"]) -> ModelOutput:
        """Return the saliency logits of normalized `images`, and any named outputs of the head."""
        logits, auxiliary_outputs = self._compute_outputs(images)
        if self.overview_size:
            overview, _ = self._compute_outputs(ops.resize(images, (self.overview_size,) * 2))
            logits = (logits + ops.resize(overview[..., None], logits.shape[1:])[..., 0]) / 2
        if self.refiner is not None:
            logits = self.refiner(images, logits)
        return {PREDICTION_NAME: logits, **auxiliary_outputs} if auxiliary_outputs else logits

    def _compute_outputs(
        self, images: Float[Array, "b h w c"]
    ) -> tuple[Float[Array, "b h w"], dict[str, AuxiliaryOutput]]:
        pyramid = self.backbone(images)
        if not self.down_up:
            pyramid = [ops.resize(features, pyramid[0].shape[1:3]) for features in pyramid]
        path_outputs, layer4 = [], None
        for path, features in zip(self.paths, pyramid, strict=True):
            if layer4 is not None and self.cross_path_connections:
                layer4, layer8 = path(features, cross_path(layer4, features))
            else:
                layer4, layer8 = path(features)
            path_outputs.append(layer8)
        return split_outputs(self.head(path_outputs, images), images.shape[:3], "model.head")

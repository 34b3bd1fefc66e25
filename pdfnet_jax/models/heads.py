"""The fusion heads, which decode the outputs of the parallel paths to logits."""

from collections.abc import Callable, Sequence

from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import Conv, FeatureMap, UpsamplingConv
from pdfnet_jax.models.registry import Registry


class FusionHead(nn.Module):
    """The paper's multi-resolution feature fusion: upsampling, concatenation, 3 convolutions."""

    width: int

    @nn.compact
    def __call__(
        self, feature_maps: Sequence[FeatureMap], images: Float[Array, "b h w c"]
    ) -> Float[Array, "b h w"]:
        """Return logits at the resolution of `images`."""
        x = ops.relu(UpsamplingConv(self.width, name="conv1")(feature_maps, images.shape[1:3]))
        x = ops.relu(Conv(self.width, name="conv2")(x))
        # Small initial weights limit the overshoot of Adam's first steps in these wide layers.
        return Conv(1, kernel_init=nn.initializers.normal(1e-4), name="logits")(x)[..., 0]


class SubpixelHead(nn.Module):
    """A lightweight head at the finest path's resolution, with a pixel shuffle at its output.

    It also takes the pixels of each patch, which locate edges within it. It is not in the paper.
    """

    width: int

    @nn.compact
    def __call__(
        self, feature_maps: Sequence[FeatureMap], images: Float[Array, "b h w c"]
    ) -> Float[Array, "b h w"]:
        """Return logits at the resolution of `images`."""
        grid_shape = feature_maps[0].shape[1:3]
        patch_size = images.shape[1] // grid_shape[0]
        x = Conv(self.width, 1, name="pixels")(ops.to_patches(images, patch_size))
        for index, features in enumerate(feature_maps):
            x += ops.resize(Conv(self.width, 1, name=f"project{index + 1}")(features), grid_shape)
        x = ops.relu(x)
        x += ops.relu(Conv(self.width, name="conv1")(x))
        x = ops.relu(Conv(self.width, name="conv2")(x))
        logits = Conv(patch_size**2, 1, kernel_init=nn.initializers.normal(0.01), name="logits")(x)
        return ops.from_patches(logits, patch_size)[..., 0]


HEADS = Registry[Callable[[int], nn.Module]](
    "head", {"fusion": FusionHead, "subpixel": SubpixelHead}
)
"""For each value of `model.head`, a factory that takes `model.head_width`."""


def register_head(name: str, module: nn.Module) -> None:
    """Register a custom head (decoder), so that configs and model files can select it by name.

    A model file stores only the name, so register the head again before loading the file.
    Registering a custom name again replaces its module, and clears JAX's in-memory caches.

    Args:
        name: The value of `model.head` that selects it.
        module: A Flax module, called as `module(feature_maps, images)`. `feature_maps` is a list of
            the parallel paths' outputs in NHWC layout, finest first. `images` are the normalized
            inputs, of shape (batch, height, width, 3). It returns logits of shape
            (batch, height, width), or a dict with those under "logits" and an `AuxiliaryOutput`
            under each other name. `model.head_width` does not apply to it.

    Raises:
        ValueError: If `name` is that of a built-in head.

    Examples:
        >>> pdfnet_jax.register_head("top_down", TopDownHead())
        >>> detector = pdfnet_jax.fit({"extends": "convnext", "model.head": "top_down"}, pairs)
    """
    HEADS.register(name, lambda width: module, source=module)

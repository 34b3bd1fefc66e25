"""FCN-32s, 16s and 8s (Long, Shelhamer and Darrell, CVPR 2015): the low-rank method's prior."""

from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.layers import Conv


class FCN(nn.Module):
    """A fully convolutional network, which sums score layers from the coarsest features upward.

    A two-class softmax depends only on the difference of its logits, so there is one logit.

    Attributes:
        backbone: The encoder. Flax uses this attribute name in the stored tensor names.
        stride: The stride of the finest feature map that has a skip connection.
        normalize_features: Whether to standardize each feature vector before its score layer.
    """

    backbone: nn.Module
    stride: int
    normalize_features: bool = False

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> Float[Array, "b h w"]:
        """Return the logits of normalized `images`."""
        scores = None
        for features in reversed(self.backbone(images)):
            if (stride := images.shape[1] // features.shape[1]) < self.stride:
                break
            if self.normalize_features:
                features = nn.standardize(features)
            # With zero initialization, a new skip connection preserves a coarser FCN's output.
            skip = Conv(1, 1, kernel_init=nn.initializers.zeros, name=f"score{stride}")(features)
            scores = skip if scores is None else skip + ops.resize(scores, skip.shape[1:3])
        assert scores is not None
        return ops.resize(scores, images.shape[1:3])[..., 0]

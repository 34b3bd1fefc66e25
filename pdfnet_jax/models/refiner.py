"""Boundary refinement: a small second PDF-Net that corrects coarse logits. Not in the paper."""

from typing import cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax import ops
from pdfnet_jax.models.heads import SubpixelHead
from pdfnet_jax.models.layers import Conv, FeatureMap
from pdfnet_jax.models.pdfnet import ParallelPath, PDFNet

# In pixels. Farther from an edge, the refiner has too little context to override the coarse logits.
EDGE_RADIUS = 4


class PatchPyramid(nn.Module):
    """A minimal backbone, with one linear 2 x 2 patch embedding per level."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: FeatureMap) -> list[FeatureMap]:
        """Return one feature map per width, at strides 2, 4, 8 and so on."""
        pyramid = []
        for level, width in enumerate(self.widths):
            x = Conv(width, 1, name=f"level{level + 1}")(ops.to_patches(x, 2))
            pyramid.append(x)
        return pyramid


class Refiner(nn.Module):
    """A gated residual correction of the logits near edges, which is initially close to zero."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w 3"], coarse_logits: Float[Array, "b h w"]
    ) -> Float[Array, "b h w"]:
        """Return the refined logits of normalized `images`."""
        paths = [ParallelPath(width, compression_kernel=1, parent=None) for width in self.widths]
        head = SubpixelHead(self.widths[0], parent=None)
        network = PDFNet(PatchPyramid(self.widths, parent=None), paths, head, name="network")
        inputs = jnp.concatenate([images, jnp.tanh(coarse_logits / 4)[..., None]], axis=-1)
        correction = cast(Array, network(inputs))  # Its head has no auxiliary outputs.
        return coarse_logits + compute_edge_gate(coarse_logits) * correction


def compute_edge_gate(logits: Float[Array, "b h w"]) -> Float[Array, "b h w"]:
    """Return a gate that is 1 within `EDGE_RADIUS` of an edge and 0 elsewhere.

    It is half the morphological gradient of the logits' soft sign, so it is continuous in `logits`.
    """
    soft_sign = jnp.tanh(2 * jax.lax.stop_gradient(logits))
    extrema = jnp.stack([soft_sign, -soft_sign], axis=-1)
    for window_shape in ((2 * EDGE_RADIUS + 1, 1), (1, 2 * EDGE_RADIUS + 1)):
        extrema = nn.max_pool(extrema, window_shape=window_shape, strides=(1, 1), padding="SAME")
    return extrema.mean(axis=-1)

"""Per-image losses, whose batch mean does not depend on the number of devices."""

from collections.abc import Callable, Mapping

import jax
import optax
from flax import linen as nn
from jaxtyping import Array, Float

from pdfnet_jax.models.registry import Registry

MapBatch = Float[Array, "b h w"]
LossTerms = dict[str, Array]
"""Named terms whose sum is the loss."""
LossFunction = Callable[[MapBatch, MapBatch, MapBatch], Array | Mapping[str, Array]]


def binary_cross_entropy(
    logits: MapBatch, targets: MapBatch, weights: MapBatch | None = None
) -> Float[Array, " b"]:
    """Compute the weighted binary cross-entropy (BCE), averaged over all pixels of each image."""
    losses = optax.sigmoid_binary_cross_entropy(logits, targets)
    return (losses if weights is None else weights * losses).mean(axis=(1, 2))


def iou_loss(
    logits: MapBatch, targets: MapBatch, weights: MapBatch | None = None
) -> Float[Array, " b"]:
    """Compute the soft IoU loss, 1 - (sum(p t) + 1) / (sum(p + t - p t) + 1), of each image.

    The smoothing constant 1 makes the minimum 0 for an empty mask too.
    """
    probabilities = jax.nn.sigmoid(logits)
    weighted = probabilities if weights is None else weights * probabilities
    intersection = (weighted * targets).sum(axis=(1, 2))
    total = (weighted + (targets if weights is None else weights * targets)).sum(axis=(1, 2))
    return 1 - (intersection + 1) / (total - intersection + 1)


def compute_edge_weights(targets: MapBatch, *, strength: float, kernel_size: int = 15) -> MapBatch:
    """Compute the pixel weights 1 + strength |t - box_filter(t)|, which emphasize mask edges.

    Source: Wei, Wang and Huang, AAAI 2020.
    """
    local_means = targets[..., None]
    for window_shape in ((kernel_size, 1), (1, kernel_size)):
        local_means = nn.avg_pool(local_means, window_shape, padding="SAME")
    return 1 + strength * abs(targets - local_means[..., 0])


def structure_loss(
    logits: MapBatch, targets: MapBatch, weights: MapBatch, *, kernel_size: int = 31
) -> LossTerms:
    """Compute F3Net's loss: BCE and soft IoU, both weighted toward the mask's edges.

    Source: Wei, Wang and Huang, AAAI 2020.
    """
    weights *= compute_edge_weights(targets, strength=5.0, kernel_size=kernel_size)
    mean_weights = weights.mean(axis=(1, 2)).clip(1e-6)  # A crop may have no valid pixel.
    return {
        "cross_entropy": binary_cross_entropy(logits, targets, weights) / mean_weights,
        "iou": iou_loss(logits, targets, weights),
    }


def edge_loss(logits: MapBatch, targets: MapBatch, weights: MapBatch) -> Float[Array, " b"]:
    """Compute the BCE with the edges of `targets`: their 3 x 3 morphological gradient."""

    def dilate(maps: MapBatch) -> MapBatch:
        return nn.max_pool(maps[..., None], (3, 3), strides=(1, 1), padding="SAME")[..., 0]

    # Eroding the weights excludes the false edges where an object meets unlabeled pixels.
    return binary_cross_entropy(logits, dilate(targets) + dilate(-targets), -dilate(-weights))


LOSSES = Registry[LossFunction](
    "loss", {"cross_entropy": binary_cross_entropy, "structure": structure_loss}
)


def register_loss(name: str, loss: LossFunction) -> None:
    """Register a custom loss, which a config can select instead of binary cross-entropy (BCE).

    Args:
        name: The value for `train.loss`.
        loss: A pure function of logits, targets in [0, 1] and pixel weights, each of shape
            (batch, height, width). Unlabeled pixels have weight 0. It returns one value per image,
            or a dict of such terms, which are summed and logged by name.
    """
    LOSSES.register(name, loss)

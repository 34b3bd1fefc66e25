"""Superpixels in fixed-length arrays, and the reductions that the stages apply to them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

LabelMap = Int[Array, "s s"]
ScalarMap = Float[Array, "s s"]


class Regions(NamedTuple):
    """The superpixels of one image, padded to a static count n with regions of zero area.

    Attributes:
        labels: The region index of each pixel.
        areas: The pixel count of each region.
        adjacency: Whether two different regions have 4-connected pixels.
    """

    labels: LabelMap
    areas: Float[Array, " n"]
    adjacency: Bool[Array, "n n"]

    @classmethod
    def from_labels(cls, labels: LabelMap, region_count: int) -> "Regions":
        """Build the regions of `labels`, whose values are in [0, `region_count`)."""
        areas = jnp.bincount(labels.ravel(), length=region_count).astype(float)
        touches = jnp.zeros((region_count, region_count), bool)
        touches = touches.at[labels[1:], labels[:-1]].set(True)
        touches = touches.at[labels[:, 1:], labels[:, :-1]].set(True)
        return cls(labels, areas, (touches | touches.T) & ~jnp.eye(region_count, dtype=bool))

    @property
    def valid(self) -> Bool[Array, " n"]:
        """The mask of the regions that are not padding."""
        return self.areas > 0

    def compute_means(self, values: Float[Array, "s s *c"]) -> Float[Array, "n *c"]:
        """Average per-pixel `values` over each region. The mean of padding is 0."""
        rows = values.reshape(self.labels.size, -1)
        sums = jax.ops.segment_sum(rows, self.labels.ravel(), len(self.areas))
        return (sums / self.areas.clip(1)[:, None]).reshape(-1, *values.shape[2:])

    def compute_centroids(self) -> Float[Array, "n 2"]:
        """Return each region's (row, column) centroid, as a fraction of the image size."""
        return self.compute_means(compute_pixel_centers(len(self.labels)))

    def to_map(self, values: Float[Array, " n"]) -> ScalarMap:
        """Assign each region's value to its pixels."""
        return values[self.labels]


def compute_pixel_centers(size: int) -> Float[Array, "s s 2"]:
    """Return each pixel's (row, column) center, as a fraction of the image `size`."""
    return (jnp.moveaxis(jnp.indices((size, size)), 0, -1) + 0.5) / size


def normalize_min_max(
    x: Float[Array, "*shape"], where: Array | None = None
) -> Float[Array, "*shape"]:
    """Rescale `x` to [0, 1] by its range over the mask `where`. A constant array becomes 0."""
    low, high = x.min(where=where, initial=jnp.inf), x.max(where=where, initial=-jnp.inf)
    return jnp.where(high - low >= 1e-6, (x - low) / (high - low), 0).clip(0, 1)


def compute_pairwise_distances(
    a: Float[Array, "n c"], b: Float[Array, "m c"]
) -> Float[Array, "n m"]:
    """Return the Euclidean distance between each row of `a` and each row of `b`."""
    return jnp.linalg.norm(a[:, None] - b[None], axis=-1)


def compute_masked_means(
    values: Float[Array, "n m"], where: Bool[Array, "#n m"]
) -> Float[Array, " n"]:
    """Average each row over the mask `where`. An empty row gives NaN, which compares false."""
    return jnp.where(where, values, 0).sum(axis=1) / where.sum(axis=1)

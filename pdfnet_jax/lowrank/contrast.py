"""PCA of superpixel features, and contrast in the space of the principal components."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pdfnet_jax.lowrank.regions import compute_masked_means, compute_pairwise_distances


class PCA(NamedTuple):
    """A fitted correlation PCA.

    Attributes:
        mean: The mean of each feature.
        inverse_std: The reciprocal of each feature's standard deviation, or 0 if it is constant.
        components: The principal axes, as columns. Those of discarded components are zero.
        explained_variance: The fraction of the variance in the first k components, for each k
            (equation 26).
    """

    mean: Float[Array, "1 d"]
    inverse_std: Float[Array, "1 d"]
    components: Float[Array, "d k"]
    explained_variance: Float[Array, " n"]

    def project_features(self, features: Float[Array, "m d"]) -> Float[Array, "m k"]:
        """Standardize `features` and project them onto the principal axes (equation 13)."""
        return ((features - self.mean) * self.inverse_std) @ self.components


def fit_pca(
    features: Float[Array, "n d"],
    valid: Bool[Array, " n"],
    *,
    max_components: int,
    variance_fraction: float = 1.0,
) -> PCA:
    """Fit a correlation PCA (equations 11-13).

    Args:
        features: One row per superpixel.
        valid: The mask of the rows that are not padding.
        max_components: The maximum number of retained components.
        variance_fraction: No more components are retained than explain this much of the variance.
    """
    row_mask = valid[:, None]
    mean = features.mean(axis=0, keepdims=True, where=row_mask)
    std = features.std(axis=0, keepdims=True, where=row_mask)
    inverse_std = jnp.where(std > 1e-6 + 1e-5 * jnp.abs(mean), 1 / std, 0)
    standardized = row_mask * (features - mean) * inverse_std
    # There are fewer superpixels than deep features, so this is smaller than the covariance matrix.
    gram = jnp.matmul(standardized, standardized.T, precision="highest")
    eigenvalues, eigenvectors = jnp.linalg.eigh(gram)
    eigenvalues, eigenvectors = eigenvalues[::-1].clip(0), eigenvectors[:, ::-1]
    fractions = eigenvalues / jnp.maximum(eigenvalues.sum(), 1e-12)
    is_retained = (fractions > 1e-6) & (jnp.cumsum(fractions) - fractions < variance_fraction)
    components = (
        standardized.T
        @ (eigenvectors * jnp.where(is_retained, eigenvalues**-0.5, 0)[None])[:, :max_components]
    )
    return PCA(mean, inverse_std, components, jnp.cumsum(fractions))


def compute_contrast(
    points: Float[Array, "n k"],
    reference_points: Float[Array, "m k"],
    pair_mask: Bool[Array, "#n m"],
) -> Float[Array, " n"]:
    """Return each point's mean distance to the reference points in `pair_mask` (equation 14)."""
    distances = compute_pairwise_distances(points, reference_points)
    return jnp.nan_to_num(compute_masked_means(distances, pair_mask))

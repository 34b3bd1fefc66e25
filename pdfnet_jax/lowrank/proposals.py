"""Region proposals: the superpixels of a finer scale that get features and a score."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pdfnet_jax.lowrank.regions import (
    Regions,
    ScalarMap,
    compute_masked_means,
    compute_pairwise_distances,
)

ProposalMask = Bool[Array, " n"]


def select_proposals(
    previous_map: ScalarMap, regions: Regions, *, bin_count: int, max_bin_fraction: float
) -> ProposalMask:
    """Select the regions with over half their pixels above the histogram's mode (equation 4).

    Args:
        previous_map: The saliency map of the previous scale, in [0, 1].
        regions: The superpixels of this scale.
        bin_count: The number K of histogram bins.
        max_bin_fraction: Gamma. A bin with at least this fraction of the pixels cannot be the
            mode. The lowest bin is exempt, because a sparse map would otherwise lose its objects.
    """
    bin_indices = (previous_map * bin_count).astype(int).clip(0, bin_count - 1)
    histogram = jnp.bincount(bin_indices.ravel(), length=bin_count) / previous_map.size
    is_eligible = (histogram < max_bin_fraction).at[0].set(True)
    mode_index = jnp.where(is_eligible, histogram, -1).argmax()
    return regions.compute_means((bin_indices > mode_index).astype(float)) > 0.5


def optimize_regions(
    proposals: ProposalMask, regions: Regions, colors: Float[Array, "n 6"], *, max_iterations: int
) -> ProposalMask:
    """Reassign regions between proposals and background by mean color distance (equations 5-7).

    A proposal is removed if it is closer to the adjacent background than to the other proposals.
    A background region is added if it is closer to the adjacent proposals than to the adjacent
    background. An update that would remove every proposal is discarded.

    Args:
        proposals: The initial proposals.
        regions: The superpixels of this scale.
        colors: Each region's mean RGB, and its mean CIELAB divided by 100.
        max_iterations: The maximum number of synchronous updates. They stop earlier when nothing
            changes or, since they often cycle, at the first repeated state.
    """
    distances = compute_pairwise_distances(colors, colors)
    off_diagonal = ~jnp.eye(len(colors), dtype=bool)

    def should_continue(state: tuple[Array, Array]) -> Array:
        iteration, history = state
        equals_current = (history == history[iteration][None]).all(axis=1)
        # A fixed point is a cycle of length 1.
        return (iteration < max_iterations) & (equals_current.argmax() == iteration)

    def run_iteration(state: tuple[Array, Array]) -> tuple[Array, Array]:
        iteration, history = state
        current = history[iteration]
        to_proposals = compute_masked_means(distances, current[None] & off_diagonal)
        to_background = compute_masked_means(distances, regions.adjacency & ~current[None])
        to_adjacent_proposals = compute_masked_means(distances, regions.adjacency & current[None])
        updated = jnp.where(
            current, ~(to_proposals > to_background), to_background > to_adjacent_proposals
        )
        return iteration + 1, history.at[iteration + 1].set(
            jnp.where(updated.any(), updated, current)
        )

    initial_state = jnp.int32(0), jnp.tile(proposals, (max_iterations + 1, 1))
    iteration_count, history = jax.lax.while_loop(should_continue, run_iteration, initial_state)
    return history[iteration_count]

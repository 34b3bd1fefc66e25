import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax.lowrank.model import load_lowrank_config
from pdfnet_jax.lowrank.proposals import optimize_regions, select_proposals
from pdfnet_jax.lowrank.regions import Regions
from tests.lowrank.helpers import build_stripe_regions


def test_select_proposals_selects_regions_above_histogram_mode():
    regions = build_stripe_regions()
    previous_map = regions.to_map(jnp.array([0.1, 0.35, 0.35, 0.8, 0]))
    actual = select_proposals(previous_map, regions, bin_count=10, max_bin_fraction=0.9)
    assert actual.tolist() == [0, 0, 0, 1, 0]


def test_select_proposals_keeps_object_of_sparse_map():
    previous_map, regions = jnp.zeros((8, 8)).at[:5, :2].set(1), build_stripe_regions()
    actual = select_proposals(previous_map, regions, bin_count=10, max_bin_fraction=0.9)
    assert actual.tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "proposals",
    [
        pytest.param([1, 0, 0, 0, 0], id="adds-similar-neighbor"),
        pytest.param([1, 1, 1, 0, 0], id="removes-background-color"),
    ],
)
def test_optimize_regions_groups_regions_by_color(proposals):
    colors = jnp.tile(jnp.array([1.0, 1.0, 0.0, 0.0, 0.0])[:, None], (1, 6))
    regions = build_stripe_regions()
    actual = optimize_regions(jnp.array(proposals, bool), regions, colors, max_iterations=1)
    assert actual.tolist() == [1, 1, 0, 0, 0]


def test_literal_optimizes_regions_until_first_repeated_state():
    regions = Regions.from_labels(jnp.arange(36).reshape(6, 6), 36)
    optimize = jax.jit(optimize_regions, static_argnames="max_iterations")
    max_iterations = load_lowrank_config("literal", []).optimisation_sweeps
    cycle_lengths = set()
    for rng in map(np.random.default_rng, range(40)):
        colors, states = jnp.array(rng.random((36, 6))), [(rng.random(36) < 0.3).tolist()]
        while states[-1] not in states[:-1]:
            states.append(
                optimize(np.array(states[-1]), regions, colors, max_iterations=1).tolist()
            )
        cycle_lengths.add(len(states) - 1 - states.index(states[-1]))
        actual = optimize(np.array(states[0]), regions, colors, max_iterations=max_iterations)
        assert actual.tolist() == states[-1]
    assert max(cycle_lengths) > 1

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse, special

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.lowrank.model import load_lowrank_config
from pdfnet_jax.lowrank.pipeline import LowRankWeights, compute_saliency
from pdfnet_jax.lowrank.priors import compute_shortest_paths
from pdfnet_jax.models.serialization import read_network
from tests.helpers import REFERENCES
from tests.lowrank.helpers import SMALL_CONFIG_OVERRIDES


def test_shortest_paths_match_scipy():
    values = np.random.default_rng(0).random((12, 12))
    edge_costs = np.where(values + values.T < 0.9, values + values.T, np.inf)
    expected = sparse.csgraph.shortest_path(edge_costs)
    np.testing.assert_allclose(compute_shortest_paths(jnp.array(edge_costs)), expected, rtol=1e-5)


def test_fcn_prior_inverts_rotation_before_averaging_zooms():
    overrides = [*SMALL_CONFIG_OVERRIDES, "features=hand-made", "prior_zooms=[1.4]"]
    config = load_lowrank_config("literal", overrides)
    network, params = read_network(REFERENCES / "format-1.safetensors")
    image = draw_scene(2, (64, 64))[0]

    @jax.jit
    def compute_prior(weights, pixels):
        return compute_saliency(config, network, weights, pixels).stages["prior"]

    actual = compute_prior(LowRankWeights(jnp.eye(53), params), image)

    mean_logits = 0
    for rotation_count, size in enumerate((64, 96)):
        rotated = np.float32(np.rot90(image, rotation_count))
        augmented = jax.image.resize(rotated, (size, size, 3), "bilinear")
        logits = jax.jit(network)(params, augmented[None])[0]
        mean_logits += jax.image.resize(np.rot90(logits, -rotation_count), (48, 48), "bilinear") / 2
    np.testing.assert_allclose(actual, special.expit(mean_logits), atol=1e-3)
    assert np.ptp(actual) > 0.3  # A constant prior would match under any rotation.

import jax.numpy as jnp
import numpy as np

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.lowrank.regions import Regions

SMALL_CONFIG_OVERRIDES = ["size=48", "grids=[4,6,8]", "prior_grid=6"]


def normalize_min_max(x):
    return (x - x.min()) / np.ptp(x)


def draw_normalized_image():
    """Return a 96 x 96 RGB image, min-max normalized as scikit-image's SLIC normalizes it."""
    return jnp.asarray(normalize_min_max(draw_scene(2, (96, 96))[0]))


def build_stripe_regions():
    """Return four vertical stripes of an 8 x 8 image, and one padding region."""
    return Regions.from_labels(jnp.tile(jnp.arange(8) // 2, (8, 1)), 5)

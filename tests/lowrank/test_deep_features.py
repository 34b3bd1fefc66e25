import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax.lowrank.deep_features import extract_crop_features, pool_feature_maps
from tests.lowrank.helpers import build_stripe_regions


@pytest.fixture(scope="module")
def regions():
    return build_stripe_regions()


@pytest.fixture(scope="module")
def image(regions):
    return jnp.dstack([regions.to_map(jnp.array([0.0, 0.2, 0.4, 1.0, 0]))] * 3)


@pytest.fixture(scope="module")
def crop_features(image, regions):
    """The mean intensity of each crop, with only region 1 selected."""
    return extract_crop_features(
        lambda crops: crops[..., :1].mean(axis=(1, 2)),
        image,
        regions,
        jnp.arange(5) == 1,
        crop_size=8,
        fill_color=jnp.ones(3),
    )


def test_pool_feature_maps_averages_three_contexts(image, regions):
    features = pool_feature_maps([image[::2, ::2, :1]], regions)
    np.testing.assert_allclose(features[1], [0.2, 0.2, 1.4 / 3], atol=1e-6)


def test_extract_crop_features_encodes_three_contexts(crop_features):
    np.testing.assert_allclose(crop_features[1], [0.2, 0.2, 0.6], atol=0.02)


def test_extract_crop_features_skips_unselected_regions(crop_features):
    assert not np.delete(crop_features, 1, axis=0).any()

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.decomposition import PCA

from pdfnet_jax.lowrank.contrast import fit_pca


@pytest.mark.parametrize(
    ("options", "sklearn_components"),
    [({"max_components": 4}, 4), ({"max_components": 34, "variance_fraction": 0.95}, 0.95)],
)
def test_fit_pca_matches_scikit_learn_on_valid_rows(options, sklearn_components):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((30, 6)) @ rng.standard_normal((6, 50)) + rng.random((30, 50))
    reference = PCA(sklearn_components)
    expected = reference.fit_transform((rows - rows.mean(axis=0)) / rows.std(axis=0))
    component_count = expected.shape[1]

    padded = jnp.asarray(np.pad(rows, ((0, 4), (0, 2))))
    pca = fit_pca(padded, jnp.arange(34) < 30, **options)
    actual = np.abs(pca.project_features(padded))[:30]

    np.testing.assert_allclose(actual[:, :component_count], np.abs(expected), atol=1e-3)
    assert not actual[:, component_count:].any()
    assert pca.explained_variance[component_count - 1] == pytest.approx(
        reference.explained_variance_ratio_.sum(), 1e-5
    )

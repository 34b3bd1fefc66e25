import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.lowrank.model import deserialize_lowrank, load_lowrank_config
from pdfnet_jax.lowrank.pipeline import LowRankConfig, LowRankWeights, compute_saliency
from pdfnet_jax.models.model_file import read_model_file
from pdfnet_jax.models.weights import resolve_model_path
from tests.lowrank.helpers import SMALL_CONFIG_OVERRIDES


def test_compute_saliency_under_vmap_matches_unbatched():
    config = load_lowrank_config("classic", SMALL_CONFIG_OVERRIDES)
    run_pipeline = partial(compute_saliency, config, None, LowRankWeights(jnp.eye(53), {}))
    images = jnp.stack([draw_scene(seed, (48, 48))[0] for seed in (2, 3, 4)])
    batched_maps = jax.jit(jax.vmap(run_pipeline))(images).saliency
    run_unbatched = jax.jit(run_pipeline)
    assert batched_maps[0].max() > 0.9  # All-zero maps would match trivially.
    for image, saliency in zip(images, batched_maps, strict=True):
        assert np.abs(run_unbatched(image).saliency - saliency).mean() < 2e-3


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_compute_saliency_lowers_for_accelerator(platform):
    model = deserialize_lowrank(read_model_file(resolve_model_path("lowrank")), "lowrank")
    weights = LowRankWeights(model.transform, model.params)
    image = np.zeros((model.size, model.size, 3), np.uint8)
    run_pipeline = jax.jit(partial(compute_saliency, model.config, model.network))
    exported = jax.export.export(run_pipeline, platforms=[platform])(weights, image)
    assert exported.out_avals[0].shape == (model.config.size, model.config.size)


@pytest.mark.parametrize(("key", "value"), [("prior_grid", 7), ("crop_size", 100)])
def test_config_rejects_indivisible_size(key, value):
    with pytest.raises(ValueError, match=f"{key}.*{value}"):
        LowRankConfig(**{key: value})


def test_config_keys_are_documented(pytestconfig):
    page_paths = (pytestconfig.rootpath / "docs").rglob("lowrank*.md")
    text = "\n".join(path.read_text() for path in page_paths)
    keys = [field.name for field in dataclasses.fields(LowRankConfig)]
    assert [key for key in keys if f"`{key}`" not in text] == []

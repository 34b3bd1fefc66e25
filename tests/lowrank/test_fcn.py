"""The FCN that provides the prior, and its training presets."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.models.backbones.pretrained import load_backbone_params
from pdfnet_jax.models.network import Network
from pdfnet_jax.train.recipe import load_config
from pdfnet_jax.train.run_config import TrainConfig
from pdfnet_jax.train.schedules import create_optimizer
from tests.helpers import REFERENCES


def test_fcn_8s_with_zero_skip_connections_matches_fcn_32s():
    config = load_config("fcn-light", ["model.size=64", "model.backbone=convnext_smoke"]).model
    fcn_32s, fcn_8s = (Network(dataclasses.replace(config, fcn_stride=s)) for s in (32, 8))
    rng = np.random.default_rng(0)
    params = {
        name: rng.standard_normal(shape, np.float32)
        for name, shape in fcn_8s.get_param_shapes().items()
    }
    params_without_skips = {
        name: param * (name.split("/")[0] not in ("score8", "score16"))
        for name, param in params.items()
    }
    images = draw_scene(0, (64, 64))[0][None]
    run_fcn_8s, expected = jax.jit(fcn_8s), jax.jit(fcn_32s)(params, images)
    # The match is approximate, because three bilinear upsampling steps differ from a single one.
    error_without_skips = np.abs(run_fcn_8s(params_without_skips, images) - expected).mean()
    assert error_without_skips < 0.1 * np.abs(run_fcn_8s(params, images) - expected).mean()


def test_fcn_32s_has_published_parameter_count():
    assert round(Network(load_config("fcn-32s").model).count_parameters() / 1e6) == 134


def test_sgd_optimizer_accumulates_momentum():
    optimizer = create_optimizer(TrainConfig(optimizer="sgd", momentum=0.5, learning_rate=1.0))
    params = gradients = {"a/kernel": jnp.ones(())}
    _, state = optimizer.update(gradients, optimizer.init(params), params)
    updates, _ = optimizer.update(gradients, state, params)
    assert updates["a/kernel"] == -1.5


def test_vgg_fully_connected_layers_match_pytorch(hub, xla_optimizations):
    network = Network(load_config("fcn-8s").model)
    variables = {"params": unflatten_dict(load_backbone_params(network), sep="/")["backbone"]}
    with np.load(REFERENCES / "vgg_fc.npz") as reference:
        pyramid = jax.jit(network.module.backbone.apply)(variables, np.float32(reference["pixels"]))
        for actual, name in zip(pyramid, ("pool3", "pool4", "fc2"), strict=True):
            expected = reference[name]
            error = np.abs(actual[..., : expected.shape[-1]] - expected).max()
            assert error < 1e-5 * np.abs(actual).max() < 1e-3 * expected.max()

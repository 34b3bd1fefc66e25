from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from scipy import ndimage, signal

from pdfnet_jax.models.network import Network
from pdfnet_jax.models.pdfnet import GlobalContext, ParallelPath
from pdfnet_jax.train.recipe import load_config

ABLATIONS = ["no-dense-connections", "one-dense-unit", "no-cross-path", "no-down-up"]


class Activations(NamedTuple):
    logits: jax.Array
    pyramid: list[jax.Array]
    path_outputs: list[jax.Array]


def build_small_network(preset):
    """Return the preset's topology, with a small input size and small widths."""
    return Network(replace(load_config(preset).model, size=16, path_widths=(6,) * 5, head_width=5))


def sample_params(network):
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) * (2 / np.prod(shape[:-1])) ** 0.5
        if len(shape) > 1
        else rng.uniform(0, 0.2, shape).astype(np.float32)
        for name, shape in network.get_param_shapes().items()
    }


@partial(jax.jit, static_argnums=0)
def apply_with_intermediates(network, params, images):
    def is_captured(module, _):
        return isinstance(module, ParallelPath) or module.name == "backbone"

    return network.module.apply({"params": params}, images, capture_intermediates=is_captured)


def compute_activations(network, params):
    images = np.random.default_rng(1).standard_normal((1, 16, 16, 3), np.float32)
    logits, state = apply_with_intermediates(network, unflatten_dict(params, sep="/"), images)
    outputs = {name: calls["__call__"][0] for name, calls in state["intermediates"].items()}
    path_outputs = [outputs[f"paths_{index}"][1] for index in range(5)]
    return Activations(logits[0], outputs["backbone"], path_outputs)


def compute_reference_logits(preset, params, pyramid):
    """Implement the paper's description independently, in float64 with SciPy."""

    def apply_conv(name, x):
        kernel, padded = params[f"{name}/kernel"], np.pad(x, ((1, 1), (1, 1), (0, 0)))
        channels = [
            signal.correlate(padded, channel_kernel, "valid", "direct")
            for channel_kernel in np.moveaxis(kernel, -1, 0)
        ]
        y = np.dstack(channels) + params[f"{name}/bias"]
        return y if name == "head/logits" else y.clip(0)

    def apply_dense_unit(name, x):
        first = apply_conv(f"{name}/conv1", x)
        second = apply_conv(f"{name}/conv2", first)
        third = apply_conv(f"{name}/conv3", second)
        return third if preset == "no-dense-connections" else np.dstack([first, second, third])

    def upsample_to_input_size(x):
        zoom = 16 // len(x)
        return ndimage.zoom(x, (zoom, zoom, 1), order=1, mode="nearest", grid_mode=True)

    path_outputs, layer4 = [], None
    for index, features in enumerate(pyramid):
        x = np.asarray(features[0], np.float64)
        x = upsample_to_input_size(x) if preset == "no-down-up" else x
        x = x if preset == "one-dense-unit" else apply_dense_unit(f"paths_{index}/unit1", x)
        if index > 0 and preset != "no-cross-path":
            pooled = np.max([layer4[i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=0)
            x = np.dstack([x, layer4 if preset == "no-down-up" else pooled])
        layer4 = apply_conv(f"paths_{index}/layer4", x)
        x = apply_dense_unit(f"paths_{index}/unit2", layer4)
        path_outputs.append(upsample_to_input_size(apply_conv(f"paths_{index}/layer8", x)))
    x = apply_conv("head/conv2", apply_conv("head/conv1", np.dstack(path_outputs)))
    return apply_conv("head/logits", x)[..., 0]


def test_paper_preset_has_61_2_million_parameters():
    assert round(Network(load_config("paper").model).count_parameters() / 1e6, 1) == 61.2


@pytest.mark.parametrize("preset", ["paper", *ABLATIONS])
def test_pdfnet_matches_reference_implementation(preset):
    network = build_small_network(preset)
    params = sample_params(network)
    logits, pyramid, _ = compute_activations(network, params)
    assert [features.shape[1] for features in pyramid] == [16, 8, 4, 2, 1]
    assert logits.std() > 1e-3
    np.testing.assert_allclose(logits, compute_reference_logits(preset, params, pyramid), atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "layer_name", "expected_indices"),
    [
        ("paper", "paths_0/unit1/conv1", [0, 1, 2, 3, 4]),
        ("paper", "paths_0/layer4", [0, 1, 2, 3, 4]),
        ("paper", "paths_0/unit2/conv1", [0]),
        ("paper", "paths_2/layer4", [2, 3, 4]),
        ("no-cross-path", "paths_0/unit1/conv1", [0]),
        ("no-cross-path", "paths_0/layer4", [0]),
    ],
)
def test_cross_path_propagates_layer4_to_coarser_paths(preset, layer_name, expected_indices):
    network = build_small_network(preset)
    params = sample_params(network)
    perturbed_params = params | {f"{layer_name}/bias": params[f"{layer_name}/bias"] + 5}
    original = compute_activations(network, params).path_outputs
    perturbed = compute_activations(network, perturbed_params).path_outputs
    changed_indices = [i for i in range(5) if not np.array_equal(original[i], perturbed[i])]
    assert changed_indices == expected_indices


def test_overview_averages_logits_of_two_scales():
    config = replace(build_small_network("paper").config, size=32)
    single_scale, two_scale = Network(config), Network(replace(config, overview_size=16))
    params, compute_logits = sample_params(two_scale), jax.jit(Network.__call__, static_argnums=0)
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype(np.float32)
    downsampled = jax.image.resize(pixels, (1, 16, 16, 3), "bilinear")
    overview_logits = compute_logits(single_scale, params, downsampled)
    upsampled_logits = jax.image.resize(overview_logits, (1, 32, 32), "bilinear")
    expected = (compute_logits(single_scale, params, pixels) + upsampled_logits) / 2
    np.testing.assert_allclose(compute_logits(two_scale, params, pixels), expected, atol=1e-4)


@pytest.fixture
def global_context():
    """A module, its initial variables, an input, and the generator of that input."""
    module, rng = GlobalContext(head_count=2, head_dim=3), np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((2, 3, 4, 5), np.float32))
    return module, module.init(jax.random.key(0), x), x, rng


def test_global_context_is_identity_at_initialization(global_context):
    module, variables, x, _ = global_context
    np.testing.assert_array_equal(module.apply(variables, x), x)


def test_global_context_matches_jax_attention(global_context):
    module, variables, x, rng = global_context
    variables = jax.tree.map(
        lambda param: jnp.asarray(rng.standard_normal(param.shape, np.float32)), variables
    )

    def apply_projection(name, inputs):
        params = jax.tree.map(np.asarray, variables["params"][name])
        return np.asarray(inputs) @ params["kernel"][0, 0] + params["bias"]

    query, key, value = np.moveaxis(apply_projection("project", x).reshape(2, 12, 3, 2, 3), 2, 0)
    context = jax.nn.dot_product_attention(query, key, value).reshape(2, 3, 4, 6)
    expected = x + apply_projection("output", context)
    np.testing.assert_allclose(module.apply(variables, x), expected, atol=1e-4)

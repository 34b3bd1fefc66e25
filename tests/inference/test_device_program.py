"""The accelerators' program, on simulated CPU devices, against the host's path."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.geo.arrays import resize_image
from pdfnet_jax.inference import device_program
from pdfnet_jax.inference.detector import Detector
from pdfnet_jax.inference.device_program import predict_canvases, resize_canvases
from pdfnet_jax.inference.network_predictor import build_network_predictor
from pdfnet_jax.inference.predictor import add_test_time_augmentation
from pdfnet_jax.models.network import ModelConfig, Network
from tests import tiny  # noqa: F401 (It registers the backbone.)

CONFIG = ModelConfig(
    size=64,
    backbone="tiny",
    path_widths=(4,),
    dense_units=1,
    head_width=4,
    refiner_widths=(4,),
    refiner_resolution="image",
)

shapes = st.tuples(st.integers(1, 40), st.integers(1, 40))
_resize_canvases = jax.jit(resize_canvases, static_argnums=(3, 4))


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32)
        * np.float32((2 / np.prod(shape[:-1])) ** 0.5)
        * (0 if name.endswith("bias") else 3 if "logits" in name else 1)
        for name, shape in Network(CONFIG).get_param_shapes().items()
    }


@pytest.fixture
def predictors(params, monkeypatch):
    """The host's predictor and the devices', in float32. Small canvases keep this quick."""
    monkeypatch.setattr(device_program, "_CANVAS_SIZES", (160,))
    create = partial(build_network_predictor, Network(CONFIG), params, precision="float32")
    return create(devices=()), create(devices=jax.local_devices()[:1])


@given(shapes, shapes)
def test_resize_canvases_matches_pillow(shape, output_shape):
    canvas = np.random.default_rng(0).random((40, 40), np.float32)
    resized = _resize_canvases(
        canvas[None, ..., None], np.array([shape]), np.array([output_shape]), 48, 4
    )
    expected = resize_image(canvas[: shape[0], : shape[1]], output_shape)
    expected = np.pad(expected, [(4, 44 - size) for size in output_shape], "symmetric")
    np.testing.assert_allclose(resized[0, ..., 0], expected, atol=1e-4)


def assert_maps_close(actual, expected):
    assert actual.shape == expected.shape
    assert expected.std() > 0.05
    assert np.abs(actual - expected).mean() < 0.5 / 255


@pytest.mark.parametrize("shape", [(70, 90), (40, 150), (160, 130)])
def test_device_program_matches_host(predictors, shape):
    image = draw_scene(1, shape)[0]
    (expected,), (actual,) = (predictor([image]) for predictor in predictors)
    assert_maps_close(actual, expected)
    (unrefined,) = replace(predictors[0], refine_edges=None)([image])
    assert np.abs(unrefined - expected).mean() > 5 * np.abs(actual - expected).mean()


def test_device_program_handles_nodata(predictors):
    image, valid = draw_scene(1, (70, 90))[0], np.tri(70, 90, 50, bool)
    (expected,), (actual,) = (p([image * valid[..., None]], [valid]) for p in predictors)
    (unfilled,) = predictors[0]([image * valid[..., None]])
    assert np.abs(actual - expected)[valid].mean() < np.abs(unfilled - expected)[valid].mean() / 2


def test_image_larger_than_canvas_keeps_its_shape(predictors):
    image = draw_scene(1, (100, 200))[0]
    (expected,), (actual,) = (predictor([image]) for predictor in predictors)
    assert actual.shape == (100, 200)
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.98


def test_device_tta_matches_host(predictors):
    image = draw_scene(1, (64, 64))[0]
    (expected,), (actual,) = (add_test_time_augmentation(p)([image]) for p in predictors)
    assert_maps_close(actual, expected)


def test_scene_map_is_independent_of_batching(predictors):
    image = draw_scene(1, (150, 200))[0]
    expected, actual = (Detector(**vars(p))(image, window=90) for p in predictors)
    assert predictors[1].capacity > predictors[0].capacity == 0
    assert_maps_close(actual, expected)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowered_program_is_uint8_to_uint8_with_bfloat16_convolutions(params, platform):
    inputs = np.zeros((2, 160, 160, 3), np.uint8), np.zeros((2, 2), np.int32)
    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(partial(predict_canvases, Network(CONFIG), False)).trace(params, *inputs)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert (traced.out_info.shape, traced.out_info.dtype) == ((2, 160, 160), np.uint8)
    assert set(re.findall(r"stablehlo.convolution.*\(tensor<[\dx]*(\w+)>", text)) == {"bf16"}
    assert "callback" not in text

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.inference import network_predictor
from pdfnet_jax.inference.detector import Detector
from tests.helpers import save_image

IMAGE = draw_scene(0, (70, 90))[0]


@pytest.fixture(scope="module")
def detector(smoke_run):
    return pdfnet_jax.load(smoke_run / "model.safetensors")


def test_map_is_unstretched_probability():
    detector = Detector(lambda images: jnp.where(images[..., 0] > 128, -4.0, -1e4), 8)
    saliency = detector(np.repeat(np.uint8([0, 255]), 40 * 90 * 3).reshape(80, 90, 3))
    assert (saliency.shape, saliency.dtype) == ((80, 90), np.float32)
    assert (saliency[0, 0], saliency.max()) == pytest.approx((0, 1 / (1 + np.exp(4))), abs=1e-6)


def test_arrays_pil_images_and_paths_agree(detector, tmp_path):
    path = save_image(tmp_path / "a.png", IMAGE)
    for image in (path, str(path), Image.fromarray(IMAGE).convert("RGBA"), jnp.asarray(IMAGE)):
        np.testing.assert_array_equal(detector(image), detector(IMAGE))


def test_predictor_batch_matches_single_images(brightness_detector):
    images = [IMAGE, draw_scene(1, (50, 40))[0]]
    for actual, image in zip(brightness_detector.predictor(images), images, strict=True):
        np.testing.assert_array_equal(actual, brightness_detector(image))


def test_test_time_augmentation_is_equivariant(smoke_run, detector):
    averaged = pdfnet_jax.load(smoke_run / "model.safetensors", average_views=True)
    image = draw_scene(2, (64, 64))[0]
    for transform in (np.rot90, np.fliplr):
        np.testing.assert_allclose(
            averaged(transform(image)), transform(averaged(image)), atol=1e-5
        )
        assert not np.allclose(detector(transform(image)), transform(detector(image)), atol=1e-3)


def test_new_image_sizes_do_not_recompile(detector):
    detector(IMAGE)
    program_count = network_predictor._call_traced._cache_size()
    for shape in ((1, 1), (3, 500), (333, 64)):
        assert detector(np.zeros((*shape, 3), np.uint8)).shape == shape
    assert network_predictor._call_traced._cache_size() == program_count


@pytest.mark.parametrize("image", [IMAGE > 9, IMAGE[0, 0], IMAGE * 1j, IMAGE[None], IMAGE[:0]])
def test_invalid_array_raises(brightness_detector, image):
    with pytest.raises(pdfnet_jax.InputError, match="shape"):
        brightness_detector(image)


def test_pickled_detector_gives_same_map(tiny_run):
    detector = pdfnet_jax.load(tiny_run / "model.safetensors", average_views=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(detector))(IMAGE), detector(IMAGE))

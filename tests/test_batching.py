import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from pdfnet_jax.batching import DeviceBatcher

IMAGES = np.random.default_rng(0).integers(0, 255, (100, 1, 4, 4, 3), np.uint8)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def batcher(calls):
    multiply = jax.jit(lambda params, images: params["factor"] * images[..., 0])

    def run_model(params, images):
        calls.append((params["factor"].device, images.shape))
        time.sleep(0.05)
        if (np.asarray(images) == 255).any():
            raise ArithmeticError
        return multiply(params, images)

    return DeviceBatcher(run_model, {"factor": np.array(2, "f4")}, jax.local_devices())


def test_threads_share_batches_on_all_devices(batcher, calls):
    with ThreadPoolExecutor(batcher.capacity) as pool:
        np.testing.assert_array_equal(list(pool.map(batcher, IMAGES)), 2.0 * IMAGES[..., 0])
    assert {device for device, _ in calls} == set(jax.local_devices())
    assert {shape for _, shape in calls} <= {(size, 4, 4, 3) for size in (1, 8, 32)}
    assert len(calls) < 40


def test_batcher_recovers_after_model_error(batcher):
    with pytest.raises(ArithmeticError):
        batcher(np.full_like(IMAGES[0], 255))
    np.testing.assert_array_equal(batcher(IMAGES[:, 0]), 2.0 * IMAGES[:, 0, ..., 0])


def test_batch_has_one_upload_one_dispatch_and_one_download(batcher, calls, monkeypatch):
    upload, download = Mock(wraps=jax.device_put), Mock(wraps=jax.device_get)
    monkeypatch.setattr(jax, "device_put", upload)
    monkeypatch.setattr(jax, "device_get", download)
    with jax.transfer_guard("disallow"), jax.transfer_guard_device_to_host("allow"):
        batcher(IMAGES[:20, 0])
    assert (upload.call_count, len(calls), download.call_count) == (1, 1, 1)


def test_examples_of_different_shapes_do_not_share_batches(batcher):
    images = [image[:, : 3 + index % 2] for index, image in enumerate(IMAGES)]
    with ThreadPoolExecutor(32) as pool:
        for actual, image in zip(pool.map(batcher, images), images, strict=True):
            np.testing.assert_array_equal(actual, 2.0 * image[..., 0])

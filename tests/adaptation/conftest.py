import contextlib
import io
import socket
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from pdfnet_jax.few_shot.fitting import FitConfig
from pdfnet_jax.inference.network_predictor import build_network_predictor
from tests.adaptation.helpers import build_adapt_arguments, draw_objects
from tests.helpers import REFERENCES, run_cli


def compute_brightness_logits(images):
    return jax.device_put((images[..., 0] - np.float32(150)) / 4)


def encode_thumbnails(images):
    """Return each patch's 2 x 2 thumbnail as its token."""
    batch_size, height, width, _ = images.shape
    blocks = images.reshape(batch_size, height // 14, 2, 7, width // 14, 2, 7, 3)
    tokens = blocks.mean(axis=(3, 6), dtype=np.float32).swapaxes(2, 3)
    return tokens.reshape(*tokens.shape[:3], 12)


@pytest.fixture(scope="package")
def model_path():
    """A model file, with stand-ins for its network and for DINOv2, which take many seconds."""

    def build_predictor(*arguments, **options):
        predictor = build_network_predictor(*arguments, **options)
        stand_in = type(predictor)(compute_brightness_logits, 128)
        return replace(predictor, **vars(stand_in))

    config_class = partial(FitConfig, fold_count=3, step_count=200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pdfnet_jax.inference.loading.build_network_predictor", build_predictor)
        patch.setattr("pdfnet_jax.few_shot.features.encode_batch", encode_thumbnails)
        patch.setattr("pdfnet_jax.few_shot.features.FEATURE_WIDTH", 12)
        patch.setattr("pdfnet_jax.adaptation.pipeline.FitConfig", config_class)
        patch.setattr("pdfnet_jax.few_shot.training_set._LABEL_CROP_COUNT", 96)
        patch.setattr("pdfnet_jax.few_shot.training_set._BACKGROUND_CROP_COUNT", 16)
        yield REFERENCES / "format-1.safetensors"


@pytest.fixture(scope="package")
def adapted(model_path, tmp_path_factory):
    """The result of `pdfnet adapt` on 6 of 13 crosses among discs, without network access."""
    directory, (pixels, boxes) = tmp_path_factory.mktemp("adapted"), draw_objects(0)
    arguments = build_adapt_arguments(directory, model_path, pixels, boxes["+"][:6])
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
        assert run_cli(*arguments) == 0
    path = directory / "adapted.safetensors"
    return SimpleNamespace(path=path, arguments=arguments, output=output.getvalue())

from unittest.mock import Mock

import jax
import pytest

import pdfnet_jax
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.heads import FusionHead
from pdfnet_jax.models.network import Network
from pdfnet_jax.models.refiner import PatchPyramid
from pdfnet_jax.train.recipe import load_config
from tests.tiny import TINY


@pytest.fixture
def clear_caches(monkeypatch):
    """A mock of `jax.clear_caches`, because the real function would slow down other tests."""
    monkeypatch.setattr(jax, "clear_caches", mock := Mock())
    yield mock
    del BACKBONES["replaced"]


def test_register_rejects_built_in_name():
    with pytest.raises(ValueError, match=r"`name`.*fusion"):
        pdfnet_jax.register_head("fusion", FusionHead(4))


@pytest.mark.usefixtures("clear_caches")
def test_register_replaces_custom_component():
    for width in (3, 5):
        pdfnet_jax.register_backbone("replaced", PatchPyramid((width,)), (2,))
        network = Network(load_config("smoke", [*TINY, "model.backbone=replaced"]).model)
        assert network.get_param_shapes()["backbone/level1/bias"] == (width,)


def test_register_clears_jax_caches_on_replacement(clear_caches):
    for width in (3, 5):
        pdfnet_jax.register_backbone("replaced", PatchPyramid((width,)), (2,))
    clear_caches.assert_called_once()

import pytest

from pdfnet_jax import InputError
from pdfnet_jax.geo.sizes import SizeRange, resolve_window_size
from pdfnet_jax.io.readers import open_scene
from tests.geo.helpers import SMALL_IMAGE


@pytest.fixture
def scene():
    with open_scene(SMALL_IMAGE) as scene:
        yield scene


@pytest.mark.parametrize("window", ["large", "nan", 31, "100m"])
def test_resolve_window_size_rejects_invalid_window(scene, window):
    with pytest.raises(InputError, match="`window`"):
        resolve_window_size(window, scene)


def test_size_range_in_meters_requires_georeference(scene):
    with pytest.raises(InputError, match="`object_size`"):
        SizeRange(10.0, 20.0, is_metric=True).to_pixels(scene)

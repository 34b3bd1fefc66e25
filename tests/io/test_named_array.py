import numpy as np
import pytest
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.io.masks import read_mask
from pdfnet_jax.io.named_array import to_layer_source
from pdfnet_jax.io.saliency_maps import read_map
from tests.helpers import save_image
from tests.io.mask_helpers import BOUNDARY, IMAGE, MASK, encode_mask

PIXELS = {
    "gray": encode_mask((0, 200)),
    "red": encode_mask([(0, 0, 0), (255, 0, 0)]),
    "gray-alpha": np.dstack([encode_mask((0, 255)), encode_mask((255, 0), BOUNDARY)]),
    "rgba": np.dstack([IMAGE | 255, encode_mask((0, 255))]),
}


@pytest.mark.parametrize("read", [read_mask, read_map])
@pytest.mark.parametrize("mode", PIXELS)
def test_named_array_decodes_like_its_file(tmp_path, read, mode):
    image = Image.fromarray(PIXELS[mode])
    actual, expected = (
        read(to_layer_source(image, "a")),
        read(save_image(tmp_path / "a.png", image)),
    )
    np.testing.assert_array_equal([actual.values, actual.valid], [expected.values, expected.valid])


@pytest.mark.parametrize("layer", [MASK, MASK[None], MASK[..., None], MASK * 1.0, MASK * 255.0])
def test_to_layer_source_converts_to_uint8(layer):
    expected = encode_mask((0, 255))[..., None]
    np.testing.assert_array_equal(to_layer_source(layer, "a").pixels, expected, strict=True)


@pytest.mark.parametrize(
    "layer",
    [np.zeros(3), np.zeros((0, 4)), np.zeros((5, 6, 2)), np.zeros((2, 5, 6, 3)), [["a"]], None],
)
def test_to_layer_source_rejects_invalid_shape_or_dtype(layer):
    with pytest.raises(InputError, match=r"^mask 3: .*shape"):
        to_layer_source(layer, "mask 3")


@pytest.mark.parametrize("value", [-1, 256, 1.5, np.nan, np.inf])
def test_to_layer_source_rejects_invalid_value(value):
    with pytest.raises(InputError, match=f"^mask 3: .*{value}"):
        to_layer_source([[0, value]], "mask 3")

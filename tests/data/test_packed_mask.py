import numpy as np
import pytest

from pdfnet_jax.data.packed_mask import pack_mask, unpack_mask


@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (16, 8)])
@pytest.mark.parametrize("valid_fraction", [0.5, 1])
def test_unpack_mask_inverts_pack_mask(shape, valid_fraction):
    rng = np.random.default_rng(0)
    arrays = rng.random(shape) < 0.5, rng.random(shape) < valid_fraction
    np.testing.assert_array_equal(unpack_mask(pack_mask(*arrays)), arrays, strict=True)


def test_pack_mask_uses_one_bit_per_pixel_if_all_are_valid():
    packed = pack_mask(np.eye(16, dtype=bool), np.ones((16, 16), bool))
    assert (packed.foreground_bits.nbytes, packed.valid_bits) == (32, None)

import numpy as np
import pytest

from pdfnet_jax import InputError
from pdfnet_jax.geo.windows import MapBlock, get_full_window
from pdfnet_jax.io.provenance import Provenance, read_provenance
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.io.saliency_maps import infer_map_scale, read_detections_text, read_map, write_map
from tests.helpers import save_image, write_raster
from tests.io.mask_helpers import BOUNDARY, EMPTY, IMAGE, MASK, encode_mask

PERFECT_MAP = encode_mask((0, 255))
MAP_WRITERS = {
    "uint8": lambda path: save_image(path, encode_mask((0, 1))),
    "int32": lambda path: write_raster(path, encode_mask((0, 1), dtype="i4")),
    "uint16": lambda path: save_image(path, encode_mask((0, 255), dtype="u2")),
    "float-255": lambda path: write_raster(path, encode_mask((0, 255), dtype="f4")),
    "overshoot": lambda path: write_raster(path, encode_mask((-1e-7, 1.0000001), dtype="f4")),
    "softmax": lambda path: write_raster(path, np.dstack([~MASK, MASK]).astype("f4")),
    "nodata-255": lambda path: write_raster(path, PERFECT_MAP, nodata=255),
    "nan-background": lambda path: write_raster(path, encode_mask((np.nan, 1), dtype="f4")),
    "white-alpha": lambda path: save_image(path, np.dstack([IMAGE | 255, PERFECT_MAP])),
    "black-alpha": lambda path: save_image(path, np.dstack([IMAGE * 0, PERFECT_MAP])),
    "image-alpha": lambda path: save_image(path, np.dstack([IMAGE, PERFECT_MAP])),
    "raster-alpha": lambda path: write_raster(path, np.dstack([IMAGE, PERFECT_MAP]), alpha="yes"),
    "red": lambda path: save_image(path, encode_mask([(0, 0, 0), (255, 0, 0)])),
}


@pytest.mark.parametrize("encoding", MAP_WRITERS)
def test_read_map_decodes_perfect_map(tmp_path, encoding):
    file = MAP_WRITERS[encoding](tmp_path / "a.png")
    actual = read_map(file, infer_map_scale([file]))
    np.testing.assert_array_equal([actual.values, actual.valid], [PERFECT_MAP, ~EMPTY])


def test_infer_map_scale_uses_all_maps(tmp_path):
    files = [save_image(tmp_path / f"{peak}.png", encode_mask((0, peak))) for peak in (1, 200)]
    assert read_map(files[0], infer_map_scale(files)).values.max() == 1


@pytest.mark.parametrize(
    ("pixels", "pattern"),
    [
        (encode_mask((-4, 6), dtype="f4"), "-4 to 6"),
        (encode_mask([(0, 0, 128), (128, 0, 0)]), "heat map"),
        (np.dstack([MASK, BOUNDARY]).astype("f4"), "2 .*bands"),
    ],
    ids=["logits", "heat-map", "two-bands"],
)
def test_read_map_rejects_other_rasters(tmp_path, pixels, pattern):
    with pytest.raises(InputError, match=f"a.tif: .*{pattern}"):
        read_map(write_raster(tmp_path / "a.tif", pixels))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("text_length", "is_stored"), [(0, False), (6_000_000, True), (9_000_000, False)]
)
def test_write_map_stores_detections_text(tmp_path, suffix, text_length, is_stored):
    path, text = tmp_path / f"map{suffix}", "a+/=" * (text_length // 4)
    provenance = Provenance(*["0" * 24] * 4)
    with open_scene(write_raster(tmp_path / "a.tif", IMAGE)) as scene:
        block = MapBlock(get_full_window(scene.shape), np.float32(MASK))
        write_map(path, [block], scene, str(provenance), text)
    assert {read_detections_text(path)} == {text if is_stored else None}
    assert read_provenance(path) == provenance
    np.testing.assert_array_equal(read_map(path).values, PERFECT_MAP)

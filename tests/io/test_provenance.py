from dataclasses import replace

import numpy as np
import pytest
import rasterio
from PIL import Image

from pdfnet_jax import __version__
from pdfnet_jax.geo.windows import MapBlock, get_full_window
from pdfnet_jax.io.output import open_output
from pdfnet_jax.io.provenance import (
    Provenance,
    compute_short_hash,
    has_provenance,
    read_provenance,
    write_checksum,
)
from pdfnet_jax.io.readers import open_scene
from pdfnet_jax.io.saliency_maps import write_map
from tests.helpers import write_raster

PROVENANCE = Provenance(*(digit * 24 for digit in "abcd"))
LEGACY_LINE = f"pdfnet-jax input={'a' * 24} model={'b' * 24} settings={'c' * 24} options={'d' * 24}"


@pytest.fixture(params=[".png", ".tif"])
def map_path(request, tmp_path):
    """A map of noise, which is longer than the header that has the provenance line."""
    saliency = np.random.default_rng(0).random((400, 400), np.float32)
    image = write_raster(tmp_path / "scene.tif", np.full((400, 400, 3), 99, np.uint8))
    with open_scene(image) as scene, open_output(tmp_path / f"map{request.param}") as path:
        write_map(path, [MapBlock(get_full_window(scene.shape), saliency)], scene, str(PROVENANCE))
    return tmp_path / path.name


def test_provenance_line_has_stored_format():
    assert str(PROVENANCE) == f"{LEGACY_LINE} version={__version__} content={'0' * 24}"


def test_read_provenance_parses_legacy_map(tmp_path):
    (path := tmp_path / "map.png").write_text(LEGACY_LINE)
    assert read_provenance(path) == replace(PROVENANCE, version="") != PROVENANCE


def test_read_provenance_parses_legacy_vector_file(tmp_path):
    content = f"{LEGACY_LINE} content="
    (path := tmp_path / "objects.geojson").write_text(content + compute_short_hash(content))
    assert read_provenance(path) == replace(PROVENANCE, version="")


def test_read_provenance_rejects_edited_vector_file(tmp_path):
    (path := tmp_path / "objects.geojson").write_text(str(PROVENANCE))
    write_checksum(path)
    assert read_provenance(path) == PROVENANCE
    path.write_text(path.read_text() + " edited")
    assert read_provenance(path) is None


def test_read_provenance_accepts_intact_map(map_path):
    assert read_provenance(map_path) == PROVENANCE


@pytest.mark.parametrize("map_path", [".png"], indirect=True)
def test_checksum_keeps_png_valid(map_path):
    with Image.open(map_path) as image:
        image.verify()


def test_truncated_map_is_recognized_but_not_up_to_date(map_path):
    map_path.write_bytes(map_path.read_bytes()[:-1])
    assert (read_provenance(map_path), has_provenance(map_path)) == (None, True)


@pytest.mark.parametrize("map_path", [".tif"], indirect=True)
def test_edited_map_is_recognized_but_not_up_to_date(map_path):
    with rasterio.open(map_path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as dataset:
        dataset.write(np.zeros((8, 8), np.uint8), 1, window=((0, 8), (0, 8)))
    assert (read_provenance(map_path), has_provenance(map_path)) == (None, True)

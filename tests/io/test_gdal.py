import numpy as np
import pytest
import rasterio

from pdfnet_jax import InputError
from pdfnet_jax.io.readers import open_scene
from tests.geo.helpers import (
    LOSSLESS_JP2,
    SMALL_IMAGE,
    SQUARE_IMAGE,
    SQUARE_UINT16,
    read_first_band,
    read_ground_truth,
    read_pixels,
)
from tests.helpers import GRID, run_cli, save_image, write_raster

# Files that reference {url}. The tests fill in that of their own loopback listener.
REMOTE_VRT = (
    '<VRTDataset rasterXSize="64" rasterYSize="48"><Metadata>'
    '<MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata><VRTRasterBand dataType="Byte">'
    "<SimpleSource><SourceFilename>/vsicurl/{url}</SourceFilename></SimpleSource>"
    "</VRTRasterBand></VRTDataset>"
)
REMOTE_PAM = (
    '<PAMDataset><SRS>{url}</SRS><Metadata domain="OVERVIEWS">'
    '<MDI key="OVERVIEW_FILE">/vsicurl/{url}</MDI></Metadata></PAMDataset>'
)
REMOTE_VECTOR_FILES = {
    "a.geojson": '{{"features": [], "crs": {{"type": "URL", "properties": {{"url": "{url}"}}}}}}',
    "a.gpkg": (
        "<OGRVRTDataSource><OGRVRTLayer name='a'><SrcDataSource>{url}</SrcDataSource>"
        "</OGRVRTLayer></OGRVRTDataSource>"
    ),
}


@pytest.fixture
def raster_path(tmp_path):
    return write_raster(tmp_path / "a.tif", SMALL_IMAGE)


@pytest.mark.usefixtures("brightness_detector")
@pytest.mark.parametrize(
    ("filename", "profile"), [("a.jp2", LOSSLESS_JP2), ("a.img", {"driver": "HFA"})]
)
@pytest.mark.parametrize("pixels", [SQUARE_IMAGE, SQUARE_UINT16], ids=["uint8", "uint16"])
def test_jpeg2000_and_hfa_predictions_match_geotiff(tmp_path, filename, profile, pixels):
    write_raster(tmp_path / "in" / filename, pixels, **profile)
    write_raster(tmp_path / "in/b.tif", pixels)
    assert run_cli("predict", tmp_path / "in", "--out", tmp_path) == 0
    np.testing.assert_array_equal(
        read_first_band(tmp_path / "a.tif"), read_first_band(tmp_path / "b.tif")
    )


def test_from_dataset_matches_file(tmp_path):
    path = write_raster(tmp_path / "a.tif", SQUARE_UINT16)
    with rasterio.open(path) as dataset:
        np.testing.assert_array_equal(read_pixels(dataset), read_pixels(path))


def test_from_dataset_does_not_close_dataset(raster_path):
    with rasterio.open(raster_path) as dataset:
        read_pixels(dataset)
        assert not dataset.closed


@pytest.mark.parametrize(
    ("filename", "world_filename"),
    [("a.b.jpg", "a.b.jgw"), ("é.PNG", "é.PGW"), ("a.tif", "a.wld")],
)
def test_open_raster_reads_world_file_and_prj(tmp_path, filename, world_filename):
    path = save_image(tmp_path / filename, SMALL_IMAGE)
    (tmp_path / world_filename).write_bytes(b"2\r\n0\r\n0\r\n-2\r\n500001\r\n5999999\r\n")
    path.with_suffix(".prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    with open_scene(path) as scene:
        assert scene.georeference.transform == GRID
        assert scene.georeference.crs.to_epsg() == 32633


@pytest.mark.parametrize("truncated_part", ["header", "pixels"])
def test_open_raster_rejects_truncated_file(raster_path, truncated_part):
    content = raster_path.read_bytes()
    raster_path.write_bytes(content[: 6 if truncated_part == "header" else len(content) // 2])
    with pytest.raises(InputError, match=r"a\.tif: "):
        read_pixels(raster_path)


def test_open_raster_rejects_oversized_dimension(tmp_path):
    path, profile = tmp_path / "wide.tif", {"dtype": "uint8", "transform": GRID, "sparse_ok": True}
    rasterio.open(path, "w", "GTiff", 600_000, 8, 1, **profile).close()
    with pytest.raises(InputError, match=r"wide\.tif.*500,000"):
        read_pixels(path)


@pytest.mark.parametrize("filename", ["a.tif", "a.tif.msk"])
def test_open_raster_rejects_vrt_with_other_suffix(raster_path, request_listener, filename):
    url, requests = request_listener
    raster_path.with_name(filename).write_text(REMOTE_VRT.format(url=url))
    with pytest.raises(InputError, match=filename):
        read_pixels(raster_path)
    assert requests == []


def test_open_raster_rejects_external_overview_tag(tmp_path, request_listener):
    url, requests = request_listener
    tags = {"ns": "OVERVIEWS", "OVERVIEW_FILE": f"/vsicurl/{url}"}
    path = write_raster(
        tmp_path / "a.tif", SMALL_IMAGE, edit=lambda dataset: dataset.update_tags(**tags)
    )
    with pytest.raises(InputError, match=r"a\.tif"):
        read_pixels(path)
    assert requests == []


@pytest.mark.parametrize(
    ("filename", "template"),
    [("a.tif.ovr", REMOTE_VRT), ("a.tif.aux.xml", REMOTE_PAM)],
    ids=["ovr", "pam"],
)
def test_open_raster_ignores_url_in_sidecar(raster_path, request_listener, filename, template):
    url, requests = request_listener
    raster_path.with_name(filename).write_text(template.format(url=url))
    np.testing.assert_array_equal(read_pixels(raster_path), SMALL_IMAGE)
    assert requests == []


@pytest.mark.parametrize("filename", REMOTE_VECTOR_FILES)
def test_vector_labels_reject_url_reference(raster_path, request_listener, filename):
    url, requests = request_listener
    raster_path.with_name("a.tif.ovr").write_text(REMOTE_VRT.format(url=url))
    labels_path = raster_path.with_name(filename)
    labels_path.write_text(REMOTE_VECTOR_FILES[filename].format(url=url))
    with pytest.raises(InputError, match=filename):
        read_ground_truth(raster_path, labels_path)
    assert requests == []

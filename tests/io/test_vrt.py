import re

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.vrt import WarpedVRT

from pdfnet_jax import InputError
from pdfnet_jax.io.readers import open_image, open_scene, read_header
from tests.geo.helpers import SQUARE_IMAGE, read_pixels
from tests.helpers import GRID, write_raster


def build_vrt(source, band_attributes=""):
    bands = (
        f'<VRTRasterBand dataType="Byte" band="{number}" {band_attributes}><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
        f"<SourceBand>{number}</SourceBand></SimpleSource></VRTRasterBand>"
        for number in (1, 2, 3)
    )
    return f'<VRTDataset rasterXSize="64" rasterYSize="64">{"".join(bands)}</VRTDataset>'


VALID_VRT = build_vrt("a.tif")
# Each is saved as inner.vrt, with the URL of the test's own loopback listener for {url}.
DISALLOWED_VRTS = {
    "vsicurl_source": build_vrt("/vsicurl/{url}"),
    "url_source": build_vrt("{url}"),
    "text_source": build_vrt("text.txt"),
    "vrt_with_tif_suffix": build_vrt("renamed_vrt.tif"),
    "cycle": build_vrt("inner.vrt"),
    "raw_band": build_vrt("text.txt", 'subClass="VRTRawRasterBand"'),
    "derived_band": build_vrt("a.tif", 'subClass="VRTDerivedRasterBand"'),
    "lowercase_element": VALID_VRT.replace("SourceFilename", "sourcefilename"),
    "source_attribute": VALID_VRT.replace(
        "<SimpleSource>", '<SimpleSource SourceFilename="{url}">'
    ),
    "url_crs": VALID_VRT.replace("<VRTRasterBand", "<SRS>{url}</SRS><VRTRasterBand", 1),
}


@pytest.fixture(scope="module")
def vrt_directory(tmp_path_factory):
    """Write a simple and a warped VRT with GDAL, and a VRT that references the simple one."""
    directory = tmp_path_factory.mktemp("vrt")
    source_path = write_raster(directory / "tiles & é/a.tif", SQUARE_IMAGE, nodata=0)
    rasterio.shutil.copy(source_path, directory / "simple.vrt", driver="VRT")
    with rasterio.open(source_path) as dataset, WarpedVRT(dataset) as warped:
        rasterio.shutil.copy(warped, directory / "warped.vrt", driver="VRT")
    (directory / "nested.VRT").write_text(build_vrt("simple.vrt"))
    return directory


@pytest.mark.parametrize("filename", ["simple.vrt", "warped.vrt", "nested.VRT"])
def test_vrt_reads_source_pixels(vrt_directory, filename):
    np.testing.assert_array_equal(read_pixels(vrt_directory / filename), SQUARE_IMAGE)


def test_vrt_preserves_georeference(vrt_directory):
    with open_scene(vrt_directory / "simple.vrt") as scene:
        assert scene.georeference.transform == GRID
        assert scene.georeference.crs.to_epsg() == 32633


@pytest.mark.usefixtures("brightness_detector")
def test_vrt_source_is_protected_from_overwrite(tmp_path, assert_cli_error):
    source_path = write_raster(tmp_path / "a.tif", SQUARE_IMAGE)
    rasterio.shutil.copy(source_path, tmp_path / "a.vrt", driver="VRT")
    arguments = ["predict", tmp_path / "a.vrt", "--out", tmp_path, "--overwrite"]
    assert_cli_error(arguments, "a.tif", "input")


@pytest.mark.parametrize("case", DISALLOWED_VRTS)
def test_sanitize_vrt_rejects_disallowed_content_at_any_depth(tmp_path, request_listener, case):
    url, requests = request_listener
    write_raster(tmp_path / "a.tif", SQUARE_IMAGE)
    (tmp_path / "renamed_vrt.tif").write_text(VALID_VRT)
    (tmp_path / "text.txt").write_text("not a raster" * 999)
    (tmp_path / "inner.vrt").write_text(DISALLOWED_VRTS[case].format(url=url))
    (tmp_path / "outer.vrt").write_text(build_vrt("inner.vrt"))
    for filename in ("inner.vrt", "outer.vrt"):
        with pytest.raises(InputError, match=r"\.vrt|text\.txt|renamed_vrt\.tif"):
            read_pixels(tmp_path / filename)
    assert requests == []


IS_VALID = np.tri(64, dtype=bool)


def read_raster(path):
    with open_image(path) as raster:
        values, valid = raster.read_all((1, 2, 3))
    return np.moveaxis(values, 0, -1), valid


def write_warped_vrt(source_path, **options):
    with rasterio.open(source_path) as dataset, WarpedVRT(dataset, **options) as warped:
        rasterio.shutil.copy(warped, path := source_path.with_suffix(".vrt"), driver="VRT")
    return path


def write_masked_raster(path, storage, pixels=SQUARE_IMAGE, valid=IS_VALID):
    if storage == "alpha":
        return write_raster(path, np.dstack([pixels, valid * np.uint8(255)]))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=storage == "internal"):
        return write_raster(path, pixels, edit=lambda dataset: dataset.write_mask(valid))


def test_symlinked_vrt_reads_sources_of_target(vrt_directory, tmp_path):
    (tmp_path / "link.vrt").symlink_to(vrt_directory / "nested.VRT")
    np.testing.assert_array_equal(read_pixels(tmp_path / "link.vrt"), SQUARE_IMAGE)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("method", ["GCP_POLYNOMIAL", "GCP_TPS", "RPC", "cutline"])
def test_warped_vrt_matches_gdal(tmp_path, method):
    gcps = [GroundControlPoint(r, c, *GRID @ (c + r / 9, r)) for r in (0, 64) for c in (0, 64)]
    one, column, row = np.eye(20)[:3].tolist()
    rpcs = RPC(0, 1, 50, 0.01, one, [-x for x in row], 32, 32, 10, 0.01, one, column, 32, 32)
    profile, options = {"transform": None, "gcps": gcps}, {"SRC_METHOD": method}
    if method == "RPC":
        profile = {"transform": None, "crs": None, "rpcs": rpcs}
        options |= {"src_crs": "EPSG:4326", "crs": "EPSG:4326"}
    elif method == "cutline":
        profile, options = {}, {"cutline": "POLYGON ((0 0, 60 10, 20 60, 0 0))"}
    path = write_warped_vrt(write_raster(tmp_path / "a.tif", SQUARE_IMAGE, **profile), **options)
    assert (
        method.removesuffix("_POLYNOMIAL").removeprefix("GCP_").lower() in path.read_text().lower()
    )
    with rasterio.open(path) as dataset:
        expected = np.moveaxis(dataset.read(), 0, -1)
    assert expected.any()
    np.testing.assert_array_equal(read_raster(path)[0], expected)


@pytest.mark.parametrize("storage", ["internal", "sidecar", "alpha"])
@pytest.mark.parametrize("writer", ["translate", "warp", "no_mask_band", "nested"])
def test_vrt_keeps_source_mask(tmp_path, storage, writer):
    source_path, path = write_masked_raster(tmp_path / "a.tif", storage), tmp_path / "a.vrt"
    if writer == "translate":
        rasterio.shutil.copy(source_path, path, driver="VRT")
    elif writer == "warp":
        write_warped_vrt(source_path)
    else:
        (tmp_path / "inner.vrt").write_text(VALID_VRT)
        path.write_text(build_vrt("inner.vrt") if writer == "nested" else VALID_VRT)
    pixels, valid = read_raster(path)
    np.testing.assert_array_equal(valid, IS_VALID)
    np.testing.assert_array_equal(pixels[valid], SQUARE_IMAGE[valid])


def test_vrt_mosaic_ignores_masked_pixels_of_top_source(tmp_path):
    write_masked_raster(tmp_path / "a.tif", "internal", SQUARE_IMAGE * IS_VALID[..., None])
    write_masked_raster(
        tmp_path / "b.tif", "sidecar", SQUARE_IMAGE * ~IS_VALID[..., None], ~IS_VALID
    )
    xml = re.sub(
        "<SimpleSource>.*?</SimpleSource>",
        lambda m: m[0] + m[0].replace("a.tif", "b.tif"),
        VALID_VRT,
    )
    (tmp_path / "a.vrt").write_text(xml)
    pixels, valid = read_raster(tmp_path / "a.vrt")
    assert valid.all()
    np.testing.assert_array_equal(pixels, SQUARE_IMAGE)


def test_vrt_header_lists_source_mask_file(tmp_path):
    write_masked_raster(tmp_path / "a.tif", "sidecar")
    (tmp_path / "a.vrt").write_text(VALID_VRT)
    assert tmp_path / "a.tif.msk" in read_header(tmp_path / "a.vrt").files

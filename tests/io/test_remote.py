import multiprocessing
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import rasterio

from pdfnet_jax import InputError
from pdfnet_jax.io.band_inference import infer_band_config
from pdfnet_jax.io.files import URL
from pdfnet_jax.io.readers import read_header
from pdfnet_jax.io.remote import build_gdal_options
from tests import http_server
from tests.geo.helpers import read_first_band, read_pixels
from tests.helpers import GRID, read_directory, run_cli, write_raster

pytestmark = pytest.mark.usefixtures("brightness_detector")


class Server(NamedTuple):
    """A loopback HTTP server of `directory`, in which bucket/a.tif contains `pixels`."""

    url: str
    directory: Path
    pixels: np.ndarray


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Start the server in its own process, because GDAL holds the GIL during a request."""
    directory, context = tmp_path_factory.mktemp("www"), multiprocessing.get_context("spawn")
    pixels = np.random.default_rng(0).integers(20, 250, (1024, 1024, 3), np.uint8)
    write_raster(directory / "bucket/a.tif", pixels, driver="COG", blocksize=128, compress="none")
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=http_server.serve, args=(directory, child_connection))
    process.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("GDAL_HTTP_RETRY_DELAY", "0.001")
        yield Server(f"http://127.0.0.1:{parent_connection.recv()}", directory, pixels)
    process.kill()
    process.join()


@pytest.fixture
def no_credentials(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GS_", "GOOGLE_", "CPL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


def copy_served_raster(server, filename):
    shutil.copy(server.directory / "bucket/a.tif", server.directory / filename)
    return f"{server.url}/{filename}"


@pytest.fixture
def aoi_output_directory(server, tmp_path, brightness_detector):
    """Predict a 64-pixel AOI from a signed URL, which is unique to bypass GDAL's cache."""
    (server.directory / "sizes.log").write_text("")
    west, north, east, south = *GRID @ (300, 300), *GRID @ (364, 364)
    url = f"{server.url}/bucket/a.tif?token=secret&test={tmp_path.name}"
    aoi = f"{west},{south},{east},{north}"
    options = ["--polygons", "--aoi", aoi, "--window", 64]  # With a window, the map is dense.
    assert run_cli("predict", url, "--out", tmp_path, *options) == 0
    return tmp_path


def test_remote_aoi_prediction_matches_source(server, aoi_output_directory):
    is_foreground = read_first_band(aoi_output_directory / "a.tif") > 127
    np.testing.assert_array_equal(is_foreground, server.pixels[300:364, 300:364, 0] >= 135)


@pytest.mark.usefixtures("aoi_output_directory")
def test_remote_aoi_fetches_only_needed_ranges(server):
    fetched_bytes = sum(map(int, (server.directory / "sizes.log").read_text().split()))
    assert 0 < fetched_bytes < server.pixels.nbytes / 10


def test_remote_outputs_omit_url_and_local_path(aoi_output_directory):
    content = b"".join(read_directory(aoi_output_directory).values())
    for private_text in (b"127.0.0.1", b"secret", bytes(aoi_output_directory)):
        assert private_text not in content


def test_remote_read_retries_truncated_response(server):
    url = copy_served_raster(server, "drops-once.tif")
    np.testing.assert_array_equal(read_pixels(url), server.pixels)


def test_remote_read_failure_leaves_no_output(server, tmp_path):
    url = copy_served_raster(server, "drops-always.tif")
    assert run_cli("predict", url, "--out", tmp_path) == 1
    assert read_directory(tmp_path) == {}


def test_remote_404_error_omits_token(server, tmp_path, capsys):
    assert run_cli("predict", f"{server.url}/absent.tif?token=secret", "--out", tmp_path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "absent.tif" in line
    assert "404" in line
    assert "secret" not in line


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.usefixtures("no_credentials")
def test_public_bucket_read_makes_no_credential_request(
    server, request_listener, monkeypatch, scheme
):
    mock_metadata_url, requests = request_listener
    environment = {
        "AWS_S3_ENDPOINT": server.url,
        "AWS_VIRTUAL_HOSTING": "FALSE",
        "CPL_GS_ENDPOINT": f"{server.url}/",
        "CPL_AWS_AUTODETECT_EC2": "NO",
        "CPL_AWS_EC2_API_ROOT_URL": mock_metadata_url,
        "CPL_MACHINE_IS_GCE": "YES",
        "CPL_GCE_CREDENTIALS_URL": mock_metadata_url,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    np.testing.assert_array_equal(read_pixels(f"{scheme}://bucket/a.tif"), server.pixels)
    assert requests == []


@pytest.fixture
def changed_url(request, server):
    """Serve an uncompressed raster, read it, and replace it. Return its URL and old signature."""
    path, url = server.directory / request.param, URL(f"{server.url}/{request.param}")
    os.utime(write_raster(path, server.pixels[:64, :64]), (0, 1e9))
    read_pixels(url)
    fingerprint = read_header(url).compute_fingerprint()
    write_raster(path, server.pixels[64:128, :64])
    return url, fingerprint


@pytest.mark.parametrize("changed_url", ["etag.tif", "dated.tif"], indirect=True)
def test_remote_fingerprint_changes_with_content(changed_url):
    url, old_fingerprint = changed_url
    assert read_header(url).compute_fingerprint() != old_fingerprint


@pytest.mark.parametrize("changed_url", ["cached.tif"], indirect=True)
def test_remote_read_is_not_served_from_stale_cache(server, changed_url):
    np.testing.assert_array_equal(read_pixels(changed_url[0]), server.pixels[64:128, :64])


def test_remote_fingerprint_ignores_url_token(server):
    first, second = (read_header(URL(f"{server.url}/bucket/a.tif?key={key}")) for key in "ab")
    assert first.compute_fingerprint() == second.compute_fingerprint()


def test_remote_open_retries_503(server):
    assert read_header(URL(copy_served_raster(server, "503-once.tif"))).is_georeferenced


def test_remote_open_rejects_partly_read_header(server):
    def add_long_tag(dataset):  # The georeference is stored after it, so needs a second request.
        dataset.update_tags(HISTORY="a" * 200_000)

    write_raster(server.directory / "503-late.tif", server.pixels[:64, :64], edit=add_long_tag)
    with pytest.raises(InputError, match=r"503-late\.tif.*header"):
        read_header(URL(f"{server.url}/503-late.tif"))


def test_remote_open_reports_missing_range_support(server):
    with pytest.raises(InputError, match=r"no-ranges\.tif.*range requests"):
        read_header(URL(copy_served_raster(server, "no-ranges.tif")))


def test_infer_band_config_accepts_url(server):
    assert infer_band_config([URL(f"{server.url}/bucket/a.tif")], (3, 2, 1)).bands == (3, 2, 1)


def get_signed_services():
    options = build_gdal_options()
    return [service for service in ("AWS", "GS") if options[f"{service}_NO_SIGN_REQUEST"] == "NO"]


@pytest.mark.usefixtures("no_credentials")
@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("AWS_REGION", []),
        ("AWS_DEFAULT_PROFILE", ["AWS"]),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", ["AWS"]),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", ["AWS"]),
        ("CPL_AWS_CREDENTIALS_FILE", ["AWS"]),
        ("GS_OAUTH2_PRIVATE_KEY", ["GS"]),
        ("GS_OAUTH2_PRIVATE_KEY_FILE", ["GS"]),
        ("CPL_GS_CREDENTIALS_FILE", ["GS"]),
    ],
)
def test_gdal_options_sign_requests_with_credential_variable(monkeypatch, variable, expected):
    monkeypatch.setenv(variable, "value")
    assert get_signed_services() == expected


@pytest.mark.usefixtures("no_credentials")
@pytest.mark.parametrize(
    ("filename", "content", "expected"),
    [
        (".aws/credentials", "[default]\naws_access_key_id = a", ["AWS"]),
        (".aws/credentials", "[other]\naws_access_key_id = a", []),
        (".boto", "[Credentials]\ngs_access_key_id = a", ["GS"]),
        (".boto", "[Credentials]\n#gs_access_key_id = a", []),
    ],
)
def test_gdal_options_sign_requests_with_credential_file(tmp_path, filename, content, expected):
    (tmp_path / ".aws").mkdir()
    (tmp_path / filename).write_text(content)
    assert get_signed_services() == expected


@pytest.mark.usefixtures("no_credentials")
def test_gdal_options_sign_requests_with_credentials_in_rasterio_env():
    with rasterio.Env(GS_OAUTH2_REFRESH_TOKEN="value"):
        assert get_signed_services() == ["GS"]


@pytest.mark.usefixtures("no_credentials")
@pytest.mark.parametrize(
    ("variable", "is_disabled"),
    [("AWS_PROFILE", True), ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", False)],
)
def test_gdal_options_disable_credential_endpoint_outside_container(
    monkeypatch, variable, is_disabled
):
    monkeypatch.setenv(variable, "value")
    assert ("CPL_AWS_EC2_API_ROOT_URL" in build_gdal_options()) == is_disabled

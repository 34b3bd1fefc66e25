"""Download of the official dataset archives, verified by their Git blob IDs."""

import hashlib
import http.client
import shutil
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.output import open_output


@dataclass(frozen=True)
class Archive:
    """The URL of a zip archive, and its expected Git blob ID."""

    url: str
    blob_id: str


_TIMEOUT_SECONDS = 60
_GITHUB_URL = "https://raw.githubusercontent.com/rmcong"
_ORSSD_URL = f"{_GITHUB_URL}/ORSSD-dataset/ca2643f62cc870dfc76396544293dd7757e8b2a2"
_EORSSD_URL = f"{_GITHUB_URL}/EORSSD-dataset/45a92396c77f18efc467f2c13db761517ab77902"

ARCHIVES = {
    "orssd": (
        Archive(f"{_ORSSD_URL}/train.zip", "98e3380a1defced4ae451fbe960a809c992a3a4c"),
        Archive(f"{_ORSSD_URL}/test.zip", "f8563bcfb2cac145781f64b972ac3675f4f9394c"),
    ),
    "eorssd": (Archive(f"{_EORSSD_URL}/EORSSD.zip", "e68dd0fdd2e68921f87dc85f107043883591ea57"),),
}


def compute_blob_id(file: Path) -> str:
    """Return the Git blob ID of a file, as `git hash-object` does."""
    header = f"blob {file.stat().st_size}\0".encode()
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.sha1(header)).hexdigest()


def download_archive(archive: Archive, directory: Path) -> None:
    """Download `archive` into `directory` atomically, unless a verified copy is already there.

    Raises:
        InputError: If the download fails, or its blob ID differs from the expected one.
    """
    path = directory / archive.url.rpartition("/")[2]
    if path.exists() and compute_blob_id(path) == archive.blob_id:
        return
    with open_output(path) as temporary_path:
        _download_file(archive.url, temporary_path)
        if (actual_id := compute_blob_id(temporary_path)) != archive.blob_id:
            raise InputError(
                f"{archive.url}: corrupt download: expected the blob ID {archive.blob_id}, "
                f"got {actual_id}"
            )


def _download_file(url: str, path: Path) -> None:
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            path.open("wb") as file,
            tqdm.wrapattr(file, "write", response.length, desc=path.name, disable=None) as output,
        ):
            shutil.copyfileobj(response, output)
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()  # An HTTPError owns the open response.
        raise InputError(
            f"{url}: download failed ({error}); pass a local copy of the dataset as data.source, "
            "or as `manual_dir` of the TFDS builder"
        ) from error

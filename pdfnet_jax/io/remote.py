"""Reading a GeoTIFF from a URL with GDAL: options, caching and failure detection."""

import ctypes
import itertools
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio._base
import rasterio.cache
from rasterio.env import get_gdal_config

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import URL

_VSI_PREFIXES = {"s3": "/vsis3/", "gs": "/vsigs/"}
_AWS_CONTAINER_OPTIONS = (
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)
# Each option that disables request signing, and the options that supply credentials.
_CREDENTIAL_OPTIONS = {
    "AWS_NO_SIGN_REQUEST": (
        "AWS_ACCESS_KEY_ID",
        "AWS_PROFILE",
        "AWS_DEFAULT_PROFILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONFIG_FILE",
        "CPL_AWS_CREDENTIALS_FILE",
        *_AWS_CONTAINER_OPTIONS,
    ),
    "GS_NO_SIGN_REQUEST": (
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GS_ACCESS_KEY_ID",
        "GS_OAUTH2_REFRESH_TOKEN",
        "GS_OAUTH2_PRIVATE_KEY",
        "GS_OAUTH2_PRIVATE_KEY_FILE",
        "CPL_GS_CREDENTIALS_FILE",
    ),
}
# GDAL's default file in the home directory, and a pattern of the credentials that it would use.
_CREDENTIAL_FILES = {
    "AWS_NO_SIGN_REQUEST": (".aws/credentials", rb"(?m)^\[default\]"),
    "GS_NO_SIGN_REQUEST": (".boto", rb"(?m)^gs_(access_key_id|oauth2_refresh_token)"),
}
_HTTP_OPTIONS = {
    "GDAL_HTTP_MAX_RETRY": "3",
    "GDAL_HTTP_RETRY_DELAY": "0.5",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES",
}
# Patterns of the errors that GDAL only logs, and their messages.
_LOGGED_FAILURES = {
    "Range downloading not supported": (
        "the server does not support HTTP range requests; download the file"
    ),
    "IO error during reading of|Failed to read directory": "a request for its header failed",
}


def to_gdal_path(url: URL) -> str:
    """Convert `url` to a path in GDAL's virtual file system."""
    scheme, _, location = url.url.partition("://")
    return _VSI_PREFIXES[scheme] + location if scheme in _VSI_PREFIXES else f"/vsicurl/{url.url}"


def build_gdal_options() -> dict[str, str]:
    """Return the GDAL options for remote reads, except those that the environment already sets.

    Requests are unsigned unless there are credentials, because GDAL would otherwise query the
    cloud's instance metadata service. To enable that query, set `AWS_NO_SIGN_REQUEST` or
    `GS_NO_SIGN_REQUEST` to NO.
    """
    options = _HTTP_OPTIONS | {
        option: "NO" if _has_credentials(option) else "YES" for option in _CREDENTIAL_OPTIONS
    }
    # GDAL also falls back to the metadata service if the supplied credentials cannot be loaded.
    # In a container it queries the container's endpoint instead, unless this URL is changed.
    if "AWS_NO_SIGN_REQUEST" not in os.environ and not any(map(_is_set, _AWS_CONTAINER_OPTIONS)):
        options["CPL_AWS_EC2_API_ROOT_URL"] = "none://"
    if "GS_NO_SIGN_REQUEST" not in os.environ:
        options["CPL_GCE_SKIP"] = "YES"
    return {name: value for name, value in options.items() if name not in os.environ}


def clear_cached_responses(url: URL) -> None:
    """Drop what GDAL has cached for `url`. It never revalidates content, nor retries a failure."""
    rasterio.cache.invalidate(to_gdal_path(url))


def compute_remote_signature(url: URL, dataset: Any) -> str:
    """Return a string that changes when the content of the open `dataset` at `url` does.

    It has the ETag, or else the modification time. For a server that sends neither, it also has
    the metadata and the compressed sizes of up to 1,000 blocks.
    """
    headers = _fetch_headers(url)
    block_indices = [index for index, _ in dataset.block_windows(1)]
    block_sizes = [
        dataset.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", 1)
        for row, column in block_indices[:: len(block_indices) // 1000 + 1]
    ]
    version = headers.get("etag") or headers.get("last-modified")
    return repr((str(url), version, dataset.profile, dataset.tags(), block_sizes))


@contextmanager
def raise_logged_failures(url: URL) -> Iterator[None]:
    """Raise `InputError` for the failed requests that GDAL only logs while it opens `url`.

    Otherwise it reports an unknown format, or opens the file without its georeference or its mask.
    The caller must hold `guard_gdal`, because this changes a logger's level.
    """
    logger, thread_id, messages = logging.getLogger("rasterio._env"), threading.get_ident(), []
    level, effective_level = logger.level, logger.getEffectiveLevel()

    def record_message(record: logging.LogRecord) -> bool:
        if record.thread == thread_id:
            messages.append(record.getMessage())
        return record.levelno >= effective_level

    logger.addFilter(record_message)
    logger.setLevel(min(effective_level, logging.INFO))  # rasterio logs GDAL's errors as INFO.
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeFilter(record_message)
        for pattern, cause in _LOGGED_FAILURES.items():
            if any(re.search(pattern, message) for message in messages):
                raise InputError(f"{url}: cannot be read: {cause}")


def _is_set(option: str) -> bool:
    """Return whether `option` is in the environment, a `rasterio.Env` or GDAL's config file."""
    return bool(get_gdal_config(option, normalize=False))


def _has_credentials(signing_option: str) -> bool:
    if any(map(_is_set, _CREDENTIAL_OPTIONS[signing_option])):
        return True
    relative_path, pattern = _CREDENTIAL_FILES[signing_option]
    try:
        return bool(re.search(pattern, (Path.home() / relative_path).read_bytes()))
    except OSError:
        return False


def _fetch_headers(url: URL) -> dict[str, str]:
    """Return the response headers by lowercase name. GDAL makes the request, so it is signed."""
    gdal = ctypes.CDLL(rasterio._base.__file__)  # rasterio does not wrap this function.
    if not hasattr(gdal, "VSIGetFileMetadata"):  # Windows does not search a DLL's dependencies.
        return {}
    gdal.VSIGetFileMetadata.restype = ctypes.POINTER(ctypes.c_char_p)
    entries = gdal.VSIGetFileMetadata(to_gdal_path(url).encode(), b"HEADERS", None)
    if not entries:
        raise InputError(f"{url}: cannot be read: the request for its HTTP headers failed")
    lines = list(itertools.takewhile(bool, entries))  # The list ends with a null pointer.
    gdal.CSLDestroy(entries)
    pairs = (line.decode("latin-1").partition("=") for line in lines)
    return {name.lower(): value for name, _, value in pairs}

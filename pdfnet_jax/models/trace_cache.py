"""A persistent cache of traced networks, inside JAX's persistent compilation cache.

To compute the key of its compilation cache, JAX traces a function again in each process. That takes
several times as long as predicting one image.
"""

import functools
import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import flax
import jax

from pdfnet_jax.io.output import write_output

MAX_CACHE_BYTES = 64 * 2**20


def get_compilation_cache_directory() -> str:
    """Return the path or URL of JAX's persistent compilation cache, or "" if it is disabled."""
    is_enabled = jax.config.values["jax_enable_compilation_cache"]
    return (is_enabled and jax.config.values["jax_compilation_cache_dir"]) or ""


def get_trace_cache_directory() -> Path | None:
    """Return the trace cache's directory, or None if JAX's cache is disabled or at a URL."""
    directory = get_compilation_cache_directory()
    return Path(directory, "traces") if directory and "://" not in directory else None


def load_or_trace(
    trace: Callable[[], bytes | bytearray], cache_directory: Path, *key: object
) -> bytes:
    """Return the cached result of `trace`, and call it on a cache miss.

    Args:
        trace: Traces a function, and returns the serialized result.
        cache_directory: The directory of the cache entries. It need not be writable.
        *key: Objects whose `repr` identifies the trace. The source code of `models` and `ops`, and
            the versions of JAX and Flax, are also part of the cache key.
    """
    cache_key = repr((key, _hash_source_files(), jax.__version__, flax.__version__))
    path = cache_directory / hashlib.sha256(cache_key.encode()).hexdigest()
    with suppress(OSError, zlib.error):  # zlib's checksum turns a corrupt entry into a miss.
        serialized = zlib.decompress(path.read_bytes())
        with suppress(OSError):
            path.touch()
        return serialized
    serialized = bytes(trace())
    with suppress(OSError):  # A read-only cache is slower, but not an error.
        write_output(path, zlib.compress(serialized, level=1))
        _evict_entries(cache_directory)
    return serialized


def _evict_entries(cache_directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_CACHE_BYTES`."""
    entries = [(path.stat(), path) for path in cache_directory.iterdir() if path.is_file()]
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (total_bytes := total_bytes + status.st_size) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def _hash_source_files() -> str:
    """Hash the model code, because a source checkout can change without a new package version."""
    root = Path(__file__).parents[1]
    paths = sorted(path for package in ("models", "ops") for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()

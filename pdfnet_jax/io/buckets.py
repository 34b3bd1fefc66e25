"""Files and locks in Google Cloud Storage (GCS).

GCS limits each object to one write per second, and has transient failures. Its clients retry with
backoff for tens of seconds, so an error that reaches this module is persistent.
"""

import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from etils import epath

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.output import write_output

HEARTBEAT_SECONDS = 5.0
_MISSED_HEARTBEAT_LIMIT = 3

type Location = Path | epath.Path


def is_remote(path: str | os.PathLike) -> bool:
    """Return whether `path` is a `gs://` URL."""
    return os.fspath(path).startswith("gs://")


def to_location(path: str | os.PathLike) -> Location:
    """Convert a `gs://` URL to an `epath.Path`, and any other path to a `pathlib.Path`."""
    return epath.Path(path) if is_remote(path) else Path(path)


@contextmanager
def translate_bucket_errors(path: str | os.PathLike) -> Iterator[None]:
    """Raise storage client errors as an `InputError` that names `path`, if `path` is remote."""
    if not is_remote(path):
        yield
        return
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f'{path}: requires the gcs extra; run pip install ".[gcs]"') from error
    except Exception as error:  # The storage clients' exceptions have no common base class.
        raise InputError(f"{path}: storage request failed: {error!r}") from error


def read_if_exists(path: Location) -> bytes | None:
    """Return the content of a local or remote file, or None if it does not exist."""
    with translate_bucket_errors(path), suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def write_file(path: Location, content: bytes) -> None:
    """Write a local or remote file atomically, replacing any existing one."""
    if not is_remote(path):
        write_output(Path(path), content)
        return
    with translate_bucket_errors(path):
        path.write_bytes(content)


class BucketMirror:
    """A temporary local copy of a remote directory, for appends and readers that need a path.

    Attributes:
        remote: The `gs://` directory.
        local: The temporary directory, which `close` deletes.
    """

    def __init__(self, remote: str | os.PathLike) -> None:
        self.remote = epath.Path(remote)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="pdfnet-")
        self.local = Path(self._temporary_directory.name)
        self._synced_signatures: dict[Path, tuple[int, int]] = {}

    def pull(self, relative_path: str = "") -> None:
        """Download a file or directory, if it exists."""
        source, target = self.remote / relative_path, self.local / relative_path
        with translate_bucket_errors(source):
            if source.is_dir():
                for child in source.iterdir():
                    self.pull(f"{relative_path}/{child.name}".lstrip("/"))
            elif source.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(source.read_bytes())
                self._synced_signatures[target] = _get_file_signature(target)

    def push(self, relative_path: str = "") -> None:
        """Upload the new and modified files of a directory."""
        for path in sorted(filter(Path.is_file, (self.local / relative_path).rglob("*"))):
            if self._synced_signatures.get(path) != _get_file_signature(path):
                write_file(self.remote / path.relative_to(self.local).as_posix(), path.read_bytes())
                self._synced_signatures[path] = _get_file_signature(path)

    def close(self) -> None:
        """Delete the local copy."""
        self._temporary_directory.cleanup()


def _get_file_signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


class BucketLock:
    """A lease on a GCS object. Every write is a compare-and-swap on the object's generation.

    The owner renews the lease from a heartbeat thread. A lease that is not renewed is stale, and
    another process may take it over.

    Attributes:
        is_lost: Whether another process has taken the lease over, as it may after a long outage.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.is_lost = False
        self._url, self._owner_id = os.fspath(path), uuid.uuid4().hex.encode()
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._renew_lease, daemon=True)

    def acquire(self) -> None:
        """Acquire the lock. Like `filelock`, raise `TimeoutError` if a live process holds it."""
        generation, _ = self._read_lease()
        if previous_generation := generation:
            time.sleep(_MISSED_HEARTBEAT_LIMIT * HEARTBEAT_SECONDS)
            generation, _ = self._read_lease()
        if generation not in (previous_generation, 0) or not self._try_write_lease(generation):
            raise TimeoutError
        self._heartbeat_thread.start()

    def release(self) -> None:
        """Release the lock. Errors are ignored, since a stale lease only delays the next start."""
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(InputError), translate_bucket_errors(self._url):
            generation, owner_id = self._read_lease()
            if owner_id == self._owner_id:
                bucket, key, _ = self._client.split_path(self._url)
                self._client.call(
                    "DELETE", "b/{}/o/{}", bucket, key, ifGenerationMatch=str(generation)
                )
                self._client.invalidate_cache()

    @cached_property
    def _client(self) -> Any:
        import fsspec  # Slow to import, and local runs do not need it.

        return fsspec.filesystem("gcs")

    def _read_lease(self) -> tuple[int, bytes]:
        """Return the generation and the owner ID, or 0 and no ID if there is no lease."""
        with translate_bucket_errors(self._url), suppress(FileNotFoundError):
            headers, content = self._client.call("GET", self._client.url(self._url))
            return int(headers["x-goog-generation"]), content.partition(b" ")[0]
        return 0, b""

    def _try_write_lease(self, generation: int) -> bool:
        """Write the lease if it is still at `generation`. Return whether this process owns it."""
        # Earlier releases detect a live owner by a change of content, hence the timestamp.
        content = b"%s %d" % (self._owner_id, time.time_ns())
        with translate_bucket_errors(self._url):
            try:
                self._client.pipe_file(self._url, content, if_generation_match=generation)
            except OSError:
                actual_generation, owner_id = self._read_lease()
                if actual_generation == generation:
                    raise
                # The retry of a write whose response was lost also fails its precondition.
                return owner_id == self._owner_id
        return True

    def _renew_lease(self) -> None:
        while not (self.is_lost or self._released.wait(HEARTBEAT_SECONDS)):
            with suppress(InputError):  # The next heartbeat retries.
                generation, owner_id = self._read_lease()
                is_available = owner_id in (self._owner_id, b"")
                self.is_lost = not (is_available and self._try_write_lease(generation))

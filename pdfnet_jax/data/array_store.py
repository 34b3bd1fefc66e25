"""Storage for decoded examples, so that memory does not limit the size of a data set."""

import mmap
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from pdfnet_jax.errors import InputError

MAX_MEMORY_BYTES = 2**31
_SEGMENT_BYTES = 2**30  # Arrays share a mapping, because a process may have only so many.


class ArrayStore:
    """Keeps the first `MAX_MEMORY_BYTES` of arrays in memory, and maps the others from a file.

    The operating system caches as much of the file as fits, and deletes it with its last array.
    """

    def __init__(self) -> None:
        self._memory_bytes = 0
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None

    def add_array(self, array: np.ndarray) -> np.ndarray:
        """Return `array`, or a read-only copy in a temporary file. It is thread-safe.

        Raises:
            InputError: If the temporary directory is full.
        """
        with self._lock:
            if self._memory_bytes + array.nbytes <= MAX_MEMORY_BYTES:
                self._memory_bytes += array.nbytes
                return array
            with _translate_write_errors():
                if not self._file or self._file.tell() + array.nbytes > len(self._segment):
                    self._start_segment(max(_SEGMENT_BYTES, array.nbytes))
                assert self._file
                offset = self._file.tell()
                # On a full disk, writing through the mapping would raise SIGBUS.
                self._file.write(array.tobytes())
                self._file.flush()
            return np.ndarray(array.shape, array.dtype, self._segment, offset)

    def close(self) -> None:
        """Close the current file. The arrays remain valid."""
        if self._file:
            with _translate_write_errors():
                self._file.close()

    def _start_segment(self, byte_count: int) -> None:
        self.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(byte_count)
        self._segment = mmap.mmap(self._file.fileno(), byte_count, access=mmap.ACCESS_READ)


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{tempfile.gettempdir()}: cannot store the decoded images ({error.strerror}); "
            "set TMPDIR to a directory with more space"
        ) from error

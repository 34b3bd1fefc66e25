"""Listing of the images, labels and split lists in a directory or zip archive.

Archives are read into memory, not extracted to disk.
"""

import lzma
import struct
import zipfile
import zlib
from compression import zstd
from pathlib import Path, PurePosixPath

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import (
    File,
    InMemoryFile,
    is_hidden,
    is_image_file,
    is_unsupported_image,
    is_vector_file,
    list_directory,
)

MAX_ZIP_BYTES = 8 * 2**30
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
SPLIT_LIST_SUFFIXES = (".txt", ".lst", ".csv", ".tsv", ".json", *SPREADSHEET_SUFFIXES)

# Each compression method raises its own exception type. bzip2 raises OSError.
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    OSError,
    EOFError,
    RuntimeError,
    UnicodeError,
    struct.error,
)

Listing = dict[PurePosixPath, File]
"""Files by their path relative to the source."""


def list_source(source: Path) -> Listing:
    """List a directory or zip archive. If a directory has no images, list its zip archives too.

    Raises:
        InputError: If `source` does not exist, or an archive is corrupt or too large.
    """
    if not source.exists():
        raise InputError(f"{source}: no such file or directory")
    if source.is_file():
        return _list_zip(source)
    files = list_directory(source)
    listing: Listing = {path: file for path, file in files.items() if _is_dataset_file(path)}
    if not any(map(is_image_file, listing)):
        for path, file in files.items():
            if path.suffix.lower() == ".zip":
                prefix = path.with_suffix("")
                listing |= {prefix / name: member for name, member in _list_zip(file).items()}
    return listing


def _is_dataset_file(path: PurePosixPath) -> bool:
    return not is_hidden(path) and (
        is_image_file(path)
        or is_unsupported_image(path)
        or is_vector_file(path)
        or path.suffix.lower() in SPLIT_LIST_SUFFIXES
    )


def _list_zip(file: Path) -> Listing:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {
                path: member
                for member in archive.infolist()
                if _is_dataset_file(path := PurePosixPath(member.filename.replace("\\", "/")))
            }
            byte_count = sum(member.file_size for member in members.values())
            if byte_count > MAX_ZIP_BYTES:
                raise InputError(
                    f"{file}: expected at most {MAX_ZIP_BYTES >> 30} GiB uncompressed, "
                    f"got {byte_count / 2**30:.1f} GiB; extract it first"
                )
            return {
                path: InMemoryFile(f"{file}/{path}", archive.read(member))
                for path, member in members.items()
            }
    except _ZIP_ERRORS as error:
        raise InputError(f"{file}: not a readable zip archive: {error}") from error

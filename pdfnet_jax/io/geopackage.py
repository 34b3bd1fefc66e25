"""Replacement of one layer in a GeoPackage that has others. A GeoPackage is an SQLite database."""

import errno
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from pdfnet_jax.io.files import read_signature
from pdfnet_jax.io.provenance import read_provenance

SQLITE_SIGNATURE = b"SQLite format 3\0"
_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")
_SYSTEM_TABLE_PREFIXES = ("gpkg_", "rtree_", "sqlite_")


def list_journal_files(path: Path) -> list[Path]:
    """Return the paths of the files that SQLite would apply to the database at `path`."""
    return [path.with_name(path.name + suffix) for suffix in _JOURNAL_SUFFIXES]


def has_other_layers(path: Path, new_path: Path) -> bool:
    """Return whether `path` is a database with a layer or a table that `new_path` lacks.

    Raises:
        OSError: If the database cannot be read, and is not merely corrupt.
    """
    if not (path.is_file() and read_signature(path).startswith(SQLITE_SIGNATURE)):
        return False
    provenance = read_provenance(path)
    if provenance and not provenance.version and len(set(provenance)) == 1:
        return False  # An unedited error layer from when it was named "objects".
    try:
        return bool(_list_tables(path) - _list_tables(new_path))
    except sqlite3.OperationalError as error:
        raise OSError(errno.EIO, str(error)) from error
    except sqlite3.DatabaseError:
        return False


def replace_layer(path: Path, new_path: Path) -> None:
    """Copy the only layer of `new_path` into `path`, in one transaction.

    Raises:
        OSError: If `path` is locked or cannot be written. It is then unchanged.
    """
    from pdfnet_jax.io.vectors import copy_layer  # Loads GDAL, which most outputs do not need.

    # pyogrio deletes a file that it cannot open for update, so it only gets a copy.
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "copy.gpkg")
        try:
            _copy_database(path, copy_path)
            table_names = _list_tables(copy_path)
            copy_layer(new_path, copy_path)
            if not table_names <= _list_tables(copy_path):
                raise OSError(errno.EIO, "is a database, but not a valid GeoPackage")
            _copy_database(copy_path, path)
        except sqlite3.Error as error:
            raise OSError(errno.EIO, str(error)) from error


def _list_tables(path: Path) -> set[str]:
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT lower(name) FROM sqlite_master WHERE type = 'table'")
        return {name for (name,) in rows if not name.startswith(_SYSTEM_TABLE_PREFIXES)}


def _copy_database(source_path: Path, target_path: Path) -> None:
    """Copy through SQLite, which respects the locks and the write-ahead logs of both."""

    def raise_if_locked(status: int, *_page_counts: int) -> None:
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):  # `backup` would retry forever.
            raise OSError(errno.EBUSY, "is locked by another program")

    with (
        closing(sqlite3.connect(source_path)) as source,
        closing(sqlite3.connect(target_path)) as target,
    ):
        source.backup(target, progress=raise_if_locked)

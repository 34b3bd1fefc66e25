"""The output writer: atomic writes, under one overwrite policy.

An output never replaces an input. Unless `overwrite` is set, it replaces an existing file only if
the two are equivalent, or if the caller's `is_replaceable` accepts that file. In a GeoPackage
it replaces only its own layer.
"""

import errno
import filecmp
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pdfnet_jax.errors import InputError, OutputExistsError
from pdfnet_jax.io.files import list_layer_files
from pdfnet_jax.io.geopackage import has_other_layers, list_journal_files, replace_layer
from pdfnet_jax.io.provenance import read_provenance, write_checksum

PathPredicate = Callable[[Path], bool]


def validate_outputs(
    paths: Iterable[Path],
    *,
    inputs: Iterable[Path | None] = (),
    overwrite: bool,
    is_replaceable: PathPredicate | None = None,
) -> None:
    """Apply the overwrite policy before any work starts.

    Args:
        paths: The files to write.
        inputs: The files that are read. Links to them are recognized, and None is ignored.
        overwrite: Whether existing files may be replaced.
        is_replaceable: Accepts an existing file that may be replaced without `overwrite`.

    Raises:
        InputError: If a path is an input or a directory.
        OutputExistsError: If a path exists and may not be replaced.
    """
    existing = [path for path in paths if path.exists()]
    input_ids = {_get_file_id(path) for path in inputs if path and path.exists()}
    for path in existing:
        if _get_file_id(path) in input_ids:
            raise InputError(f"{path}: is an input, and an output would replace it")
        if path.is_dir():
            raise InputError(f"{path}: expected a file path for the output, got a directory")
    if not overwrite:
        _reject_existing([p for p in existing if not (is_replaceable and is_replaceable(p))])


@contextmanager
def open_output(
    path: Path, *, overwrite: bool = True, is_replaceable: PathPredicate | None = None
) -> Iterator[Path]:
    """Yield a temporary path to write, then move that file and its sidecar files to `path`.

    The overwrite policy is applied at the move, so it also protects a file that another process
    has created since `validate_outputs`.

    Args:
        path: The destination. Missing parent directories are created.
        overwrite: Whether any existing file may be replaced.
        is_replaceable: Accepts an existing file that may be replaced without `overwrite`.

    Raises:
        OutputExistsError: If `path` exists and may not be replaced.
        OSError: If writing fails. Its `filename` is `path`.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            if path.suffix in (".png", ".tif"):
                write_checksum(temporary_path)
            _commit_output(temporary_path, path, overwrite, is_replaceable)
    except OSError as error:
        cause = error.strerror or " ".join(map(str, error.args)) or type(error).__name__
        raise OSError(error.errno or errno.EIO, cause, str(path)) from error


def write_output(
    path: Path,
    content: bytes,
    *,
    overwrite: bool = True,
    is_replaceable: PathPredicate | None = None,
) -> None:
    """Write `content` to `path` atomically. The other arguments are those of `open_output`."""
    with open_output(path, overwrite=overwrite, is_replaceable=is_replaceable) as temporary_path:
        temporary_path.write_bytes(content)


def _commit_output(
    temporary_path: Path, path: Path, overwrite: bool, is_replaceable: PathPredicate | None
) -> None:
    sources = {
        path.with_name(source.name): source
        for source in sorted(temporary_path.parent.iterdir(), reverse=True)
        if source.name.startswith(path.stem)
    }
    is_geopackage = path.suffix.lower() == ".gpkg"
    if not overwrite:
        if len(sources) == 1 and not _list_stale_files(path):
            with suppress(OSError):  # The path exists, or the file system has no hard links.
                path.hardlink_to(temporary_path)  # Unlike a rename, this never replaces a file.
                return
        conflicts = [
            target
            for target, source in sources.items()
            if target.exists(follow_symlinks=False)
            and not (is_equivalent(source, target) or (is_replaceable and is_replaceable(target)))
        ]
        _reject_existing(sorted(conflicts, key=lambda target: target != path))
    if is_geopackage and has_other_layers(path, temporary_path):
        replace_layer(path, temporary_path)
        return
    if overwrite or is_geopackage:
        for stale_path in _list_stale_files(path) - sources.keys():
            stale_path.unlink(missing_ok=True)
    for target, source in sources.items():
        source.replace(target)


def _list_stale_files(path: Path) -> set[Path]:
    """Return the existing sidecar files, such as a spatial index, that would corrupt a new file."""
    sidecars = list_layer_files(path)[1:]
    sidecars += [sidecar.with_suffix(sidecar.suffix.upper()) for sidecar in sidecars]
    sidecars += list_journal_files(path) if path.suffix.lower() == ".gpkg" else []
    return {sidecar for sidecar in sidecars if sidecar.exists()}


def is_equivalent(new_path: Path, old_path: Path) -> bool:
    """Compare two files: by provenance if there is one, since a GeoPackage has a timestamp."""
    if provenance := read_provenance(new_path):
        return provenance == read_provenance(old_path)
    return old_path.is_file() and filecmp.cmp(new_path, old_path, shallow=False)


def _reject_existing(paths: Sequence[Path]) -> None:
    if paths:
        others = f", as do {len(paths) - 1} more outputs" if len(paths) > 1 else ""
        raise OutputExistsError(f"{paths[0]}: exists{others}; set `overwrite`, or use another path")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino

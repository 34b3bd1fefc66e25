"""File references, directory listing and format detection. Nothing here loads GDAL."""

import logging
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from pdfnet_jax.errors import InputError

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    """.jpg .jpeg .jpe .jfif .png .tif .tiff .gtiff .geotiff .bmp .webp .gif .jp2 .j2k .img
    .vrt""".split()
)
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    """.heic .heif .avif .jxl .ppm .pgm .pbm .pnm .tga .psd .exr .hdr .dng .cr2 .nef .arw .ntf .nitf
    .ecw .sid .pix .bil .bip .bsq .nc .hdf .h5 .jpf .jpx .npy""".split()
)
VECTOR_SUFFIXES = frozenset({".geojson", ".gpkg", ".shp"})
LAYER_SUFFIXES = (".gpkg", ".geojson", ".shp", ".parquet", ".csv")
_SHAPEFILE_SIDECAR_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx")

SUPPORTED_FORMATS = "JPEG, PNG, TIFF, BMP, WebP, GIF, JPEG 2000, Erdas Imagine or VRT"
PLAIN_IMAGE_DRIVERS = ("PNG", "JPEG", "BMP", "GIF", "WEBP")

# The allowlist of GDAL drivers. Other formats can reference further files and URLs.
_DRIVER_SIGNATURES = {
    "GTiff": rb"II[*+]\0|MM\0[*+]",
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "BMP": rb"BM",
    "GIF": rb"GIF8",
    "WEBP": rb"RIFF....WEBP",
    "JP2OpenJPEG": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "HFA": rb"EHFA_HEADER_TAG",
}
_SIGNATURE_BYTES = 32
_PNG_BIT_DEPTH = slice(24, 25)  # The position of this field in the file.

_MAX_LOGGED_FILES = 3
_UNDECODED_BYTE = "[\udc80-\udcff]"  # How Python represents a non-UTF-8 byte of a file name.


@dataclass(frozen=True)
class InMemoryFile:
    """The content of a file that has no path, such as an archive member."""

    name: str
    content: bytes = field(repr=False)

    def read_bytes(self) -> bytes:
        """Return the content, as `Path.read_bytes` does."""
        return self.content

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class URL:
    """A remote file. `str` omits the user info and the query, which may contain credentials."""

    url: str

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|[?#].*", "", self.url)

    @property
    def name(self) -> str:
        """The last path component, percent-decoded."""
        return PurePosixPath(unquote(str(self))).name


File = Path | InMemoryFile


def to_path_or_url(location: str | os.PathLike) -> Path | URL:
    """Return a `URL` for a string with the scheme http, https, s3 or gs, and otherwise a `Path`."""
    is_url = isinstance(location, str) and re.match("(https?|s3|gs)://", location)
    return URL(str(location)) if is_url else Path(location)


def is_hidden(path: PurePath) -> bool:
    """Return whether any component of a relative path is a dotfile or macOS archive metadata."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def is_image_file(path: PurePath) -> bool:
    """Return whether a relative path is not hidden and has the suffix of a supported format."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden(path)


def is_unsupported_image(path: PurePath) -> bool:
    """Return whether a relative path is not hidden and has the suffix of another image format."""
    return path.suffix.lower() in _UNSUPPORTED_IMAGE_SUFFIXES and not is_hidden(path)


def is_vector_file(file: File | PurePath) -> bool:
    """Return whether `file` has the suffix of a readable vector format."""
    return PurePath(str(file)).suffix.lower() in VECTOR_SUFFIXES


def log_skipped_files(files: Iterable[object], reason: str) -> None:
    """Log one warning that gives `reason` and names the first few `files`, if there are any."""
    if names := list(map(str, files)):
        omitted_count = len(names) - _MAX_LOGGED_FILES
        remainder = f" and {omitted_count} more" if omitted_count > 0 else ""
        logger.warning(f"Skipped, {reason}: {', '.join(names[:_MAX_LOGGED_FILES])}{remainder}")


def validate_suffix(path: Path, suffixes: Sequence[str]) -> None:
    """Raise `InputError` unless the lowercase suffix of `path` is in `suffixes`."""
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"{path}: invalid suffix: expected one of {', '.join(suffixes)}, got {path.suffix!r}"
        )


def list_layer_files(path: Path) -> list[Path]:
    """Return `path` and, for a Shapefile, the paths of all its possible sidecar files."""
    suffixes = _SHAPEFILE_SIDECAR_SUFFIXES if path.suffix.lower() == ".shp" else ()
    return [path, *map(path.with_suffix, suffixes)]


def normalize_stem(path: PurePosixPath) -> str:
    """Return the stem in Unicode NFC, for matching files by name. macOS stores names in NFD."""
    return unicodedata.normalize("NFC", path.stem)


def to_valid_unicode(name: str) -> str:
    """Decode the non-UTF-8 bytes of a file name as Latin-1, so that it can be written as text."""
    return re.sub(_UNDECODED_BYTE, lambda match: os.fsencode(match[0]).decode("latin-1"), name)


def list_directory(directory: Path) -> dict[PurePosixPath, Path]:
    """List the files under `directory` recursively, keyed and sorted by relative path.

    Hidden files are omitted. Symbolic links are followed, except those that form a cycle.
    """
    files = {}
    for root, subdirectories, filenames in os.walk(
        directory, onerror=_raise_error, followlinks=True
    ):
        parent = Path(root)
        ancestors = {parent.resolve(), *(path.resolve() for path in parent.absolute().parents)}
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_hidden(Path(name)) and (parent / name).resolve() not in ancestors
        ]
        for name in filenames:
            if not is_hidden(Path(name)):
                files[PurePosixPath(parent.relative_to(directory).as_posix(), name)] = parent / name
    return dict(sorted(files.items()))


def _raise_error(error: OSError) -> None:
    raise error


def read_signature(file: File) -> bytes:
    """Read the leading bytes that identify a file's format. Raise `InputError` on failure."""
    if isinstance(file, InMemoryFile):
        return file.content[:_SIGNATURE_BYTES]
    try:
        with file.open("rb") as stream:
            return stream.read(_SIGNATURE_BYTES)
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror or error}") from error


def detect_driver(file: File) -> str:
    """Return the GDAL driver for the file's signature. Raise `InputError` if none is allowed."""
    signature = read_signature(file)
    for driver, pattern in _DRIVER_SIGNATURES.items():
        if re.match(pattern, signature, re.DOTALL):
            return driver
    if isinstance(file, Path) and file.suffix.lower() == ".vrt":
        return "VRT"
    raise InputError(f"{file}: not a readable {SUPPORTED_FORMATS}")


def is_raster_candidate(file: File | URL) -> bool:
    """Return whether a file may need GDAL, for extra bands, a high bit depth or a georeference."""
    if isinstance(file, URL) or (driver := detect_driver(file)) not in PLAIN_IMAGE_DRIVERS:
        return True
    is_16_bit_png = driver == "PNG" and read_signature(file)[_PNG_BIT_DEPTH] == b"\x10"
    return is_16_bit_png or bool(find_sidecars(file))


def list_sidecar_suffixes(suffix: str) -> tuple[str, ...]:
    """Return what follows the stem in the names of the sidecar files of a raster with `suffix`."""
    world_files = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    metadata_files = (f"{suffix}.aux.xml", f"{suffix}.msk", ".aux", ".tab", ".rpb", "_rpc.txt")
    return *world_files, *metadata_files, ".prj", ".ige"


def find_mask_file(file: File) -> Path | None:
    """Return the external mask band of a raster, if it has one."""
    paths = find_sidecars(file, f"{file.suffix}.msk") if isinstance(file, Path) else []
    return paths[0] if paths else None


@contextmanager
def link_as_utf8(path: Path) -> Iterator[Path]:
    """Yield `path`, or a symbolic link to it if it is not valid UTF-8, which rasterio requires.

    The sidecar files of a raster are linked too.
    """
    path = path.absolute()
    if not re.search(_UNDECODED_BYTE, str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        for target in [*find_sidecars(path), path]:
            link = Path(directory, to_valid_unicode(target.name))
            link.symlink_to(target)
        yield link


def find_sidecars(file: File, *suffixes: str) -> list[Path]:
    """Return the existing sidecar files of a raster: those with `suffixes`, or by default all."""
    if isinstance(file, InMemoryFile):
        return []
    stem = str(file.with_name(file.stem))
    candidates = dict.fromkeys(
        stem + variant
        for suffix in suffixes or list_sidecar_suffixes(file.suffix)
        for variant in (suffix, suffix.lower(), suffix.upper())
    )
    # Most candidates do not exist, so no `Path` is constructed for them.
    return [Path(name) for name in candidates if os.path.isfile(name)]  # noqa: PTH113

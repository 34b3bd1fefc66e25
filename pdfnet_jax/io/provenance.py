"""The provenance line in the metadata of each map and layer, and the checksum that ends it.

The line has hashes and the package version, and never a path. A GIS preserves metadata when it
saves edits, and so does truncation, so only the checksum reveals that a file has changed.
"""

import functools
import hashlib
import importlib.metadata
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pdfnet_jax.io.files import is_vector_file

_HASH_LENGTH = 24
_HEADER_BYTES = 2**16
_BLOCK_BYTES = 2**22

# A stored format. The keys are independent of the fields of `Provenance`. Files from before the
# `version` key have none, and their maps have no checksum.
_LINE_FORMAT = "pdfnet-jax input={} model={} settings={} options={}"
_VERSION_PREFIX = " version="
_CHECKSUM_PREFIX = " content="
JSON_CHECKSUM_KEY = "content"

_HASH_PATTERN = f"[0-9a-f]{{{_HASH_LENGTH}}}"
_VERSION_PATTERN = rf"(?:{_VERSION_PREFIX}([\w.+!-]+))?"
_LINE_PATTERN = re.compile(
    (_LINE_FORMAT.replace("{}", f"({_HASH_PATTERN})") + _VERSION_PATTERN).encode()
)
_CHECKSUM_PATTERN = re.compile(
    f'({_CHECKSUM_PREFIX}|"{JSON_CHECKSUM_KEY}": ")({_HASH_PATTERN})'.encode()
)

EMPTY_CHECKSUM = "0" * _HASH_LENGTH
CHECKSUM_PLACEHOLDER = _CHECKSUM_PREFIX + EMPTY_CHECKSUM


@functools.cache
def get_package_version() -> str:
    """Return the installed version of this package."""
    return importlib.metadata.version("pdfnet-jax")


@dataclass(frozen=True)
class Provenance:
    """Everything that determines an output. `str` gives the line to store; iteration, the hashes.

    Attributes:
        input: Hash of the input image.
        model: Hash of the model.
        settings: Hash of the settings that affect the saliency map.
        options: Hash of the options that affect only this output.
        version: The package version that wrote the output, or "" if the file does not say.
    """

    input: str
    model: str
    settings: str
    options: str
    version: str = field(default_factory=get_package_version)

    def __iter__(self) -> Iterator[str]:
        return iter((self.input, self.model, self.settings, self.options))

    def __str__(self) -> str:
        return _LINE_FORMAT.format(*self) + _VERSION_PREFIX + self.version + CHECKSUM_PLACEHOLDER

    def has_same_map(self, other: "Provenance | None") -> bool:
        """Return whether both outputs derive from the same saliency map."""
        return other is not None and all(
            getattr(self, name) == getattr(other, name)
            for name in ("input", "model", "settings", "version")
        )


def compute_short_hash(content: bytes | str) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `content`."""
    content = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]


def has_provenance(path: Path) -> bool:
    """Return whether this package wrote the file, even if it was edited or truncated since."""
    return path.is_file() and bool(_LINE_PATTERN.search(_read_header(path)))


def read_provenance(path: Path) -> Provenance | None:
    """Return a file's provenance, or None if it has none or was edited or truncated."""
    if not path.is_file() or not (match := _LINE_PATTERN.search(header := _read_header(path))):
        return None
    write_ahead_log = path.with_name(f"{path.name}-wal")  # Has the latest edits of a GeoPackage.
    if write_ahead_log.is_file() and write_ahead_log.stat().st_size:
        return None
    if _has_checksum(header) and _update_header(path, header) != header:
        return None
    return Provenance(*map(bytes.decode, match.groups(b"")))


def write_checksum(path: Path) -> None:
    """Replace any `CHECKSUM_PLACEHOLDER` in a file's metadata with the hash of the file's rest."""
    if CHECKSUM_PLACEHOLDER.encode() in (header := _read_header(path)):
        header = _update_header(path, header)
        with path.open("r+b") as file:
            file.write(header)


def add_checksum(content: bytes) -> bytes:
    """Return `content` with each checksum field set to the hash of the rest of `content`."""
    return _set_checksum(content, compute_short_hash(_set_checksum(content, "")))


def is_edited(content: bytes) -> bool:
    """Return whether `content` has a checksum that does not match."""
    return _has_checksum(content) and add_checksum(content) != content


def _has_checksum(content: bytes) -> bool:
    match = _CHECKSUM_PATTERN.search(content)
    return match is not None and match[2] != EMPTY_CHECKSUM.encode()


def _read_header(path: Path) -> bytes:
    """Read the part of a file that has the provenance line. In a vector file it can be anywhere."""
    with path.open("rb") as file:
        return file.read(-1 if is_vector_file(path) else _HEADER_BYTES)


def _update_header(path: Path, header: bytes) -> bytes:
    """Apply `add_checksum` to a file that starts with `header`, and may not fit in memory."""
    digest = hashlib.sha256(_set_checksum(header, ""))
    with path.open("rb") as file:
        file.seek(len(header))
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return _set_checksum(header, digest.hexdigest()[:_HASH_LENGTH])


def _set_checksum(content: bytes, checksum: str) -> bytes:
    result = _CHECKSUM_PATTERN.sub(lambda match: match[1] + checksum.encode(), content)
    if content.startswith(b"\x89PNG") and (match := _CHECKSUM_PATTERN.search(content)):
        # The checksum ends a text chunk, so the CRC of that chunk follows.
        end = match.start(2) + len(checksum)
        crc = zlib.crc32(result[result.rfind(b"tEXt", 0, end) : end])
        return result[:end] + crc.to_bytes(4) + result[end + 4 :]
    return result

"""Split lists: text, CSV or JSON files that assign images to the train, val and test splits."""

import csv
import functools
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from pdfnet_jax.data.listing import SPLIT_LIST_SUFFIXES, SPREADSHEET_SUFFIXES, Listing
from pdfnet_jax.data.naming import BASIC_NAMING
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import IMAGE_SUFFIXES, File

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv")
# Matches an image's suffix and the rest of the line, which may be the path of its mask.
_IMAGE_SUFFIX_PATTERN = re.compile(
    rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})([\s,;\"].*)?$", re.IGNORECASE
)
# A file with one of these words in its name is not a split list.
_EXCLUDED_WORDS = frozenset(
    """note notes readme log logs results metrics history loss stats scores config info""".split()
)


class SplitEntry(NamedTuple):
    """An image's split, and the list that assigns it."""

    split: str
    list_file: File


def read_split_lists(listing: Listing, image_stems: Collection[str]) -> dict[str, SplitEntry]:
    """Read all split lists in `listing`, and return their entries by image stem.

    Raises:
        InputError: If a list is unreadable or empty, or an image is assigned to two splits.
    """
    paths = [
        path
        for path in listing
        if path.suffix.lower() in SPLIT_LIST_SUFFIXES and path.stem not in image_stems
    ]
    # Pascal VOC also has lists for its other tasks.
    paths = [path for path in paths if path.parent.name == "Segmentation"] or paths
    resolver, entries = _StemResolver(image_stems), dict[str, SplitEntry]()
    for path in paths:
        for stem, split in _read_assignments(path, file := listing[path], resolver):
            entry = entries.setdefault(stem, SplitEntry(split, file))
            if entry.split != split:
                raise InputError(
                    f"{file}: assigns {stem!r} to {split}, "
                    f"but {entry.list_file} assigns it to {entry.split}"
                )
    return entries


class _StemResolver:
    """A mapping from the names in a split list to image stems."""

    def __init__(self, image_stems: Collection[str]) -> None:
        self._stems = image_stems
        self._stems_by_number = {stem.lstrip("0"): stem for stem in image_stems if stem.isdigit()}

    def resolve_stem(self, name: str) -> str:
        """Convert a stem, a file name or a path, optionally followed by a mask path, to a stem."""
        path = _IMAGE_SUFFIX_PATTERN.sub("", name.strip().strip('"'))
        stem = unicodedata.normalize("NFC", re.split(r"[/\\]", path)[-1])
        if stem.isdigit() and stem not in self._stems:  # Spreadsheets drop leading zeros.
            return self._stems_by_number.get(stem.lstrip("0"), stem)
        return stem

    def count_images(self, names: Collection[str]) -> int:
        """Count the distinct images that `names` refer to."""
        return len({stem for stem in map(self.resolve_stem, names) if stem in self._stems})


def _read_assignments(
    path: PurePosixPath, file: File, resolver: _StemResolver
) -> list[tuple[str, str]]:
    """Return the (stem, split) tuples in a file, or none if it is not a split list."""
    info, suffix = BASIC_NAMING.parse_path(path.stem), path.suffix.lower()
    if not _EXCLUDED_WORDS.isdisjoint(info.other_words):
        return []
    if assignments := _read_multi_split_list(file, suffix, resolver):
        return assignments
    if not info.split and suffix != ".txt" and info.other_words in (("split",), ("splits",)):
        raise InputError(f"{file}: assigns no image to train, val or test")
    if not info.split or "trainval" in re.sub(r"\W|_", "", path.stem.lower()):
        return []  # A trainval list repeats the train and val lists.
    names = _read_single_split_list(file, suffix, resolver)
    is_prose = not names or any(" " in name.strip() for name in names)
    if info.other_words and is_prose and not resolver.count_images(names):
        logger.warning(f"{file}: not used as a split list, because it names no image")
        return []
    if not names:
        raise InputError(f"{file}: empty split list")
    return [(resolver.resolve_stem(name), info.split) for name in names]


def _read_single_split_list(file: File, suffix: str, resolver: _StemResolver) -> list[str]:
    if suffix in SPREADSHEET_SUFFIXES:
        raise InputError(f"{file}: expected a text file as split list; save it as CSV")
    if suffix == ".json":
        return _get_json_names(read_json(file))
    if suffix not in _TABLE_SUFFIXES:
        return [line for line in read_text(file).splitlines() if line.strip()]
    if not (columns := _read_columns(file)):
        return []
    cells = [cell for cell in _select_name_column(columns, resolver) if cell.strip()]
    return list(itertools.dropwhile(lambda cell: _is_header(cell, resolver), cells))


def _read_multi_split_list(
    file: File, suffix: str, resolver: _StemResolver
) -> list[tuple[str, str]]:
    """Read a JSON object or a table that covers all splits. Any other file has no assignments."""
    if suffix == ".json" and "split" in PurePosixPath(str(file)).name.lower():
        document = read_json(file)
        return [
            (resolver.resolve_stem(name), split)
            for key, value in (document.items() if isinstance(document, dict) else ())
            if (split := _parse_split(key))
            for name in _get_json_names(value)
        ]
    return _read_split_table(file, resolver) if suffix in _TABLE_SUFFIXES else []


def _read_split_table(file: File, resolver: _StemResolver) -> list[tuple[str, str]]:
    try:
        columns = _read_columns(file, errors="replace")
    except InputError:  # The table may be unrelated to splits.
        return []
    if not columns:
        return []
    split_column = max(columns, key=lambda column: sum(map(bool, map(_parse_split, column))))
    all_rows = zip(_select_name_column(columns, resolver), split_column, strict=True)
    rows = list(itertools.dropwhile(lambda row: _is_header(row[0], resolver), all_rows))
    assignments = [
        (resolver.resolve_stem(name), split) for name, cell in rows if (split := _parse_split(cell))
    ]
    stems = [stem for stem, _ in assignments]
    if 2 * len(assignments) < len(rows) or not resolver.count_images(stems):
        return []
    for name, cell in rows:
        if resolver.count_images([name]) and not _parse_split(cell):
            raise InputError(
                f"{file}: invalid split for {name}: expected train, val or test, got {cell!r}"
            )
    return assignments


def _is_header(cell: str, resolver: _StemResolver) -> bool:
    is_name_like = re.fullmatch(r"\S*\d\S*|.*\.\w{3,4}", cell.strip())
    return not resolver.count_images([cell]) and not is_name_like


@functools.lru_cache(maxsize=1024)
def _parse_split(text: str) -> str | None:
    info = BASIC_NAMING.parse_path(unicodedata.normalize("NFKC", text))
    return None if info.other_words or "trainval" in text.lower() else info.split


def _select_name_column(columns: list[tuple[str, ...]], resolver: _StemResolver) -> tuple[str, ...]:
    """Select the column of image names. Row numbers can resemble names, so they rank last."""

    def score_column(column: tuple[str, ...]) -> tuple[bool, bool, int]:
        has_file_names = any(map(_IMAGE_SUFFIX_PATTERN.search, column))
        image_count = resolver.count_images(column)
        return has_file_names and image_count > 0, bool(column[0].strip()), image_count

    return max(columns, key=score_column)


def _read_columns(file: File, errors: str = "strict") -> list[tuple[str, ...]]:
    lines = [line for line in read_text(file, errors).splitlines() if line.strip(",;\t ")]
    delimiter = max(",;\t", key="".join(lines[:20]).count)
    try:
        return list(itertools.zip_longest(*csv.reader(lines, delimiter=delimiter), fillvalue=""))
    except csv.Error as error:
        raise InputError(f"{file}: invalid CSV: {error}") from error


def read_json(file: File) -> object:
    """Parse a JSON file, or raise an `InputError` that names it."""
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise InputError(f"{file}: invalid JSON: {error}") from error


def _get_json_names(document: object) -> list[str]:
    """Return the names in a JSON array, or in the `images` array of a COCO document."""
    items = document.get("images") if isinstance(document, dict) else document
    items = items if isinstance(items, list) else []
    return [str(item.get("file_name") if isinstance(item, dict) else item) for item in items]


def read_text(file: File, errors: str = "strict") -> str:
    """Decode a UTF-8 file, or raise an `InputError` that names it."""
    try:
        return file.read_bytes().decode("utf-8-sig", errors)
    except UnicodeDecodeError:
        raise InputError(f"{file}: invalid text encoding: expected UTF-8") from None

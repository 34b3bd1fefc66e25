"""Attribute files, which assign the images of a data set to overlapping subsets.

A text table has a column of image names, and either one 0/1 column per attribute or the names of
each image's attributes. A JSON object lists each attribute's images, or each image's attributes.
"""

import csv
import io
import itertools
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pdfnet_jax.data.listing import SPREADSHEET_SUFFIXES
from pdfnet_jax.data.naming import BASIC_NAMING
from pdfnet_jax.data.split_lists import read_json, read_text
from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t| "
_FLAG_VALUES = dict.fromkeys("true yes y x ✓ ✔ √".split(), 1.0) | dict.fromkeys(
    "false no n".split(), 0.0
)
_COMMENT_TITLE = re.compile(r"(?i)(note|remark|comment|description)s?")
_BLANK_CELLS = frozenset(["", "-", "--", "na", "n/a", "nan", "none", "null"])

_Row = list[str]
_Assignments = Iterator[tuple[str, str]]
"""Tuples of an attribute and a name in the file."""


class _NameIndex:
    """A lookup of mask names by the ways in which people write them."""

    def __init__(self, mask_names: Collection[str]) -> None:
        self._names = set(mask_names)
        self._by_key = defaultdict(list)
        for name in mask_names:
            self._by_key[self._to_key(name)].append(name)

    def find_name(self, text: str) -> str | None:
        """Return the one mask name that a stem, a file name or a path refers to, or None."""
        path = PurePosixPath(unicodedata.normalize("NFC", text.strip()).replace("\\", "/"))
        name = str(path.with_suffix("") if path.suffix.lower() in IMAGE_SUFFIXES else path)
        matches = [name] if name in self._names else self._by_key.get(self._to_key(name), [])
        return matches[0] if len(matches) == 1 else None

    def count_names(self, texts: Sequence[str]) -> int:
        """Count the distinct masks that `texts` refer to."""
        return len(set(map(self.find_name, set(texts))) - {None})

    @staticmethod
    def _to_key(name: str) -> str:
        stem = BASIC_NAMING.mask_affix.sub("", name.rpartition("/")[2]).casefold()
        return stem.lstrip("0") + "#" if stem.isdigit() else stem  # Spreadsheets drop the zeros.


def read_attributes(path: Path, mask_names: Collection[str]) -> dict[str, list[str]]:
    """Return the mask names of each attribute that has any, in the order of the file's attributes.

    Raises:
        InputError: If the file is unreadable or ambiguous, or names an image that has no mask.
    """
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError(f"{path}: invalid `attributes`: expected a text file; save it as CSV")
    index = _NameIndex(mask_names)
    read = _read_json_assignments if path.suffix.lower() == ".json" else _read_table_assignments
    spellings: dict[str, str] = {}
    subsets = defaultdict(set)
    for attribute, text in read(path, index):
        attribute = " ".join(unicodedata.normalize("NFKC", attribute).rstrip(".").split())
        spelling = spellings.setdefault(attribute.casefold(), attribute)
        subsets[spelling].add(_require_name(path, index, text))
    if not subsets:
        raise InputError(f"{path}: invalid `attributes`: assigns no attribute to any image")
    return {key: [name for name in mask_names if name in names] for key, names in subsets.items()}


def _require_name(path: Path, index: _NameIndex, text: str) -> str:
    if (name := index.find_name(text)) is None:
        raise InputError(f"{path}: invalid `attributes`: expected one mask's name, got {text!r}")
    return name


def _read_json_assignments(path: Path, index: _NameIndex) -> _Assignments:
    document = read_json(path)
    if not isinstance(document, dict) or not all(
        isinstance(items, list) and all(isinstance(item, str | int) for item in items)
        for items in document.values()
    ):
        raise InputError(
            f"{path}: invalid `attributes`: expected an object of lists, such as "
            '{"small": ["0001", "0004"]}'
        )
    pairs = [(key, str(item)) for key, items in document.items() for item in items]
    is_keyed_by_image = index.count_names(list(document)) > index.count_names([p[1] for p in pairs])
    return (pair[::-1] if is_keyed_by_image else pair for pair in pairs)


def _read_table_assignments(path: Path, index: _NameIndex) -> _Assignments:
    text = read_text(path)
    rows, name_index = max(
        (_parse_table(path, text, delimiter, index) for delimiter in _DELIMITERS),
        key=lambda table: index.count_names([row[table[1]] for row in table[0]]),
    )
    # Titles and the header precede the first row that has something like a name.
    preamble = list(itertools.takewhile(lambda row: not _is_name(row[name_index], index), rows))
    if not (rows := rows[len(preamble) :]):
        raise InputError(f"{path}: invalid `attributes`: no column has the names of the masks")
    header = max(
        reversed(preamble), key=lambda row: sum(map(bool, row)), default=[""] * len(rows[0])
    )
    rows = [row for row in rows if row != header]
    while not _is_name(rows[-1][name_index], index):
        logger.warning(f"{path}: skipped a last row without an image: {' '.join(rows.pop())}")
    columns = list(zip(*rows, strict=True))
    names = columns[name_index]
    for name in names:
        _require_name(path, index, name)
    labeled_columns = [
        (title, cells)
        for column_index, (title, cells) in enumerate(zip(header, columns, strict=True))
        if column_index != name_index
        and not (_is_row_index(cells) or _COMMENT_TITLE.fullmatch(title))
    ]
    flags = [_parse_flags(path, title, names, cells) for title, cells in labeled_columns]
    # The same value, such as "low", means different things under different titles.
    categories = {
        title.rstrip("0123456789_ ").casefold()
        for (title, _), flag in zip(labeled_columns, flags, strict=True)
        if flag is None and title
    }
    for (title, cells), flag in zip(labeled_columns, flags, strict=True):
        if flag is not None:
            yield from ((title, name) for name in itertools.compress(names, flag))
            continue
        prefix = f"{title}: " if title and len(categories) > 1 else ""
        for name, cell in zip(names, cells, strict=True):
            yield from ((prefix + attribute, name) for attribute in _split_attributes(cell))


def _parse_table(
    path: Path, text: str, delimiter: str, index: _NameIndex
) -> tuple[list[_Row], int]:
    """Return the nonempty rows at equal lengths, and the index of the column of image names."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [row for cells in reader if any(row := [cell.strip() for cell in cells])]
    except csv.Error as error:
        raise InputError(f"{path}: invalid CSV: {error}") from error
    columns = list(itertools.zip_longest(*rows, fillvalue=""))

    def score_column(column: Sequence[str]) -> tuple[bool, bool, int]:
        # Row numbers and flags resemble names such as 0001, unless their zeros or suffix differ.
        has_file_names = any(
            re.match(r"0\d|.*\D", cell) and index.find_name(cell) for cell in column
        )
        name_count = index.count_names(column)
        return has_file_names, name_count > 2 and not _is_row_index(column[1:]), name_count

    scores = list(map(score_column, columns))
    name_index = scores.index(max(scores)) if scores else 0
    return [list(row) for row in zip(*columns, strict=True)], name_index


def _is_name(cell: str, index: _NameIndex) -> bool:
    return bool(index.find_name(cell) or re.fullmatch(r"\S*\d\S*", cell))


def _is_row_index(cells: Sequence[str]) -> bool:
    sequences = ([str(start + offset) for offset in range(len(cells))] for start in (0, 1))
    return len(cells) > 2 and list(cells) in sequences


def _parse_flags(
    path: Path, title: str, names: Sequence[str], cells: Sequence[str]
) -> list[bool] | None:
    """Return a column of flags as booleans, or None for a column of attribute names."""
    rows = zip(names, cells, strict=True)
    filled = [(name, cell) for name, cell in rows if cell.casefold() not in _BLANK_CELLS]
    if 2 * sum(_parse_number(cell) is not None for _, cell in filled) < len(filled):
        return None
    for name, cell in filled:
        if _parse_number(cell) not in (0, 1):
            raise InputError(
                f"{path}: invalid `attributes` in the column {title!r} of {name}: "
                f"expected 0 or 1, or a column of attribute names, got {cell!r}"
            )
    if filled and not title:
        raise InputError(f"{path}: invalid `attributes`: a column of 0 and 1 has no header")
    return [_parse_number(cell) == 1 for cell in cells]


def _parse_number(cell: str) -> float | None:
    """Parse a number with either decimal mark, or a word for true or false."""
    with suppress(ValueError):
        return float(cell.replace(",", "."))
    return _FLAG_VALUES.get(cell.casefold())


def _split_attributes(cell: str) -> list[str]:
    """Split a list. A space separates only abbreviations, as in "BSO CS" but not "big object"."""
    parts = (part.strip(" \t'\"[]") for part in re.split(r"[,;|\n]", cell))
    words = (word for part in parts for word in (part.split() if part.isupper() else [part]))
    return [word for word in words if word.casefold() not in _BLANK_CELLS]

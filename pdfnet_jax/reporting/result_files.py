"""Provenance and overwrite policy of the result files of `pdfnet evaluate`.

Without `overwrite`, a result replaces only an unedited earlier result of the same output type. Each
file stores that type, the package version and a checksum where its data's reader is not affected:

    JSON        A `provenance` object in each measured method's record.
    CSV         A last column, `provenance`.
    Markdown    An HTML comment on the last line.
    LaTeX       A comment on the first line.
    HTML        The `generator` meta element.
    PDF, SVG    The `Creator` metadata.
    PNG         The `Software` metadata.

All but JSON store one line: "pdfnet-jax version=0.2.0 output=csv content=CHECKSUM".
"""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pdfnet_jax.errors import InputError
from pdfnet_jax.io.files import IMAGE_SUFFIXES, is_image_file, list_sidecar_suffixes
from pdfnet_jax.io.output import validate_outputs, write_output
from pdfnet_jax.io.provenance import (
    CHECKSUM_PLACEHOLDER,
    EMPTY_CHECKSUM,
    JSON_CHECKSUM_KEY,
    add_checksum,
    get_package_version,
    is_edited,
)
from pdfnet_jax.reporting.formatting import Table, to_csv, to_markdown

_FIGURE_OUTPUTS = ("curves", "grid")
_FIGURE_SUFFIXES = (".pdf", ".png", ".svg")
_PNG_SIGNATURE = b"\x89PNG"

# The stored format. The output types are stored too: json, csv, markdown, latex, per_image, curves,
# grid and report.
_PACKAGE = "pdfnet-jax"
_PROVENANCE_KEY = "provenance"
_LINE_FORMAT = _PACKAGE + " version={} output={}"
_LINE = _LINE_FORMAT.format(r"(?P<version>[\w.+!-]+)", r"(?P<output>\w+)(?: content=\w+)?").encode()

# The Markdown and LaTeX patterns span the file, so they reject a document that includes a result.
_LINE_PATTERNS = [
    rb"(?:\|[^\n]*\n)+\n[^\n]*\n\n<!-- " + _LINE + rb" -->\n\Z",
    rb"% " + _LINE + rb"\n.*\\end\{tabular\}\}\}\n\Z",
    rb'<!doctype html>.*?<meta name="generator" content="' + _LINE + rb'">',
    rb"%PDF-.*?/Creator \(" + _LINE + rb"\)",
    rb"<\?xml.*?<dc:creator>\s*<cc:Agent>\s*<dc:title>" + _LINE + rb"</dc:title>",
]

# Files from before structured provenance are recognized by their text. Never edit these patterns.
_LEGACY_PROTOCOL = rb"(Maps are resized to their masks|Boxes are matched one to one)"
_LEGACY_PATTERNS = {
    "json": rb'\{\n.*"convention": "' + _LEGACY_PROTOCOL + rb".*\}",
    "csv": rb"(data_set,)?method,.*,convention\r?\n.*" + _LEGACY_PROTOCOL + rb".*",
    "markdown": rb"\| method \|[^\n]*(\n\|[^\n]*)+\n\n" + _LEGACY_PROTOCOL + rb"[^\n]*\n",
    "latex": rb"% " + _LEGACY_PROTOCOL + rb".*\\end\{tabular\}(\}\})?\n",
    "per_image": rb"(data_set,)?image,method,s_measure,mae,[\w,]*foreground_share\r?\n.*",
    "curves": rb".*Curves by pdfnet evaluate.*",
    "grid": rb".*Examples by pdfnet evaluate.*",
    "report": rb"<!doctype html>.*<title>Saliency maps compared</title>.*",
}


class ResultProvenance(NamedTuple):
    """The package version that wrote a result file, and the file's output type."""

    version: str
    output_type: str


def format_provenance(output_type: str) -> str:
    """Return the provenance line of a new result file."""
    return _LINE_FORMAT.format(get_package_version(), output_type) + CHECKSUM_PLACEHOLDER


def add_json_provenance(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a method's record with provenance. A top-level key would be read as a method."""
    provenance = {"package": _PACKAGE, "version": get_package_version(), "output": "json"}
    return {**record, _PROVENANCE_KEY: provenance | {JSON_CHECKSUM_KEY: EMPTY_CHECKSUM}}


def format_csv_result(table: Table, output_type: str) -> str:
    """Format `table` as CSV with a provenance column. CSV has no comment syntax."""
    header, *rows = table
    line = format_provenance(output_type)
    return to_csv([[*header, _PROVENANCE_KEY], *([*row, line] for row in rows)])


def format_markdown_result(table: Table, caption: str) -> str:
    """Format `table` as Markdown, followed by a one-line `caption` and a provenance comment."""
    return f"{to_markdown(table)}\n{caption}\n\n<!-- {format_provenance('markdown')} -->\n"


def build_figure_metadata(output_type: str, file_format: str) -> dict[str, str]:
    """Return the provenance of a figure, as `metadata` for Matplotlib's `savefig`."""
    return {"Software" if file_format == "png" else "Creator": format_provenance(output_type)}


def parse_result_provenance(content: bytes) -> ResultProvenance | None:
    """Return the provenance in the content of a result file of any format, or None."""
    if content.startswith(_PNG_SIGNATURE):
        return _parse_png_provenance(content)
    for pattern in _LINE_PATTERNS:
        if match := re.match(pattern, content, re.DOTALL):
            return _from_match(match)
    return _parse_json_provenance(content) or _parse_csv_provenance(content)


def is_replaceable_result(path: Path, output_type: str) -> bool:
    """Return whether `path` is empty, or is an unedited earlier result of `output_type`."""
    if not path.is_file():
        return not path.exists()
    content = path.read_bytes()
    if provenance := parse_result_provenance(content):
        return provenance.output_type == output_type and not is_edited(content)
    return not content or bool(re.fullmatch(_LEGACY_PATTERNS[output_type], content, re.DOTALL))


def validate_result_paths(
    outputs: Mapping[str, Path], inputs: Sequence[Path], *, overwrite: bool
) -> None:
    """Check the paths of the result files before the evaluation starts.

    Args:
        outputs: The paths by output type.
        inputs: The files and directories that are read.
        overwrite: Whether files other than earlier results may be replaced. An input, an image
            among the inputs, and an image's sidecar file never are.
    """
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        names = ", ".join(f"`{output_type}`" for output_type in outputs)
        raise InputError(f"duplicate output path: expected distinct paths for {names}")
    for output_type, path in outputs.items():
        suffix, is_figure = path.suffix.lower(), output_type in _FIGURE_OUTPUTS
        if is_figure and suffix not in _FIGURE_SUFFIXES:
            raise InputError(f"{path}: invalid `{output_type}`: expected .pdf, .png or .svg")
        is_in_inputs = any(path.parent.resolve().is_relative_to(p.resolve()) for p in inputs)
        if suffix in IMAGE_SUFFIXES and (not is_figure or is_in_inputs):
            raise InputError(f"{path}: `{output_type}` could replace an image; use another path")
        if _is_sidecar(path):
            raise InputError(f"{path}: is the path of an image's sidecar file; use another path")
        is_replaceable = partial(is_replaceable_result, output_type=output_type)
        validate_outputs([path], inputs=inputs, overwrite=overwrite, is_replaceable=is_replaceable)


def write_result(path: Path, output_type: str, content: str | bytes, *, overwrite: bool) -> None:
    """Write a result file atomically, under the overwrite policy of `validate_result_paths`."""
    write_output(
        path,
        add_checksum(content if isinstance(content, bytes) else content.encode(errors="replace")),
        overwrite=overwrite,
        is_replaceable=partial(is_replaceable_result, output_type=output_type),
    )


def _from_match(match: re.Match[bytes]) -> ResultProvenance:
    return ResultProvenance(match["version"].decode(), match["output"].decode())


def _parse_png_provenance(content: bytes) -> ResultProvenance | None:
    """Read the `Software` text chunk. The 4 bytes before a chunk's type are its data length."""
    prefix, separator, suffix = content.partition(b"tEXtSoftware\0")
    text = suffix[: int.from_bytes(prefix[-4:]) - len(separator.removeprefix(b"tEXt"))]
    match = re.fullmatch(_LINE, text)
    return match and _from_match(match)


def _parse_json_provenance(content: bytes) -> ResultProvenance | None:
    """Read the first method's record, which is at depth 1, or at depth 2 under a data set."""
    with suppress(ValueError, RecursionError):
        node = json.loads(content)
        for _ in range(2):
            node = next(iter(node.values()), None) if isinstance(node, dict) else None
            match isinstance(node, dict) and node.get(_PROVENANCE_KEY):
                case {"package": package, "version": str(version), "output": str(output_type)}:
                    return ResultProvenance(version, output_type) if package == _PACKAGE else None
    return None


def _parse_csv_provenance(content: bytes) -> ResultProvenance | None:
    """Read the last cell of the first data row."""
    rows = csv.reader(io.StringIO(content.decode(errors="replace"), newline=""))
    with suppress(csv.Error):
        header, first_row = next(rows, []), next(rows, [])
        if header[-1:] == [_PROVENANCE_KEY] and first_row:
            match = re.fullmatch(_LINE, first_row[-1].encode())
            return match and _from_match(match)
    return None


def _is_sidecar(path: Path) -> bool:
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    return any(
        path.name.lower() == (file.stem + suffix).lower()
        for file in siblings
        if path.name.startswith(file.stem) and is_image_file(Path(file.name))
        for suffix in list_sidecar_suffixes(file.suffix)
    )

import json
import zipfile
from pathlib import Path, PurePosixPath
from unittest.mock import ANY

import numpy as np
import pytest

from pdfnet_jax import __version__
from pdfnet_jax.errors import InputError, OutputExistsError
from pdfnet_jax.reporting.plots import render_figure
from pdfnet_jax.reporting.result_files import (
    is_replaceable_result,
    parse_result_provenance,
    validate_result_paths,
    write_result,
)
from tests.evaluation.helpers import parse_csv
from tests.helpers import REFERENCES, run_cli, save_image, write_boxes

# Each file is CASE/OUTPUT_TYPE.SUFFIX.
TABLES = ["json.json", "csv.csv", "markdown.md"]
FILENAMES = {
    "saliency": [*TABLES, "latex.tex", "per_image.csv", "report.html", "curves.pdf", "grid.png"],
    "two_datasets": ["json.json", "csv.csv", "per_image.csv"],
    "detection": TABLES,
}
RESULT_FILES = [f"{case}/{name}" for case, names in FILENAMES.items() for name in names]
OUTPUT_TYPES = [Path(name).stem for name in FILENAMES["saliency"]]

LEGACY_ARCHIVE = REFERENCES / "results-legacy.zip"
with zipfile.ZipFile(LEGACY_ARCHIVE) as _archive:
    LEGACY_FILES = {name: _archive.read(name) for name in _archive.namelist()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    for directory in ("A/masks", "A/images", "B/masks", "maps/A", "maps/B"):
        save_image(root / directory / "a.png", np.tri(8, dtype=bool))
    for name in ("boxes.gpkg", "labels.gpkg"):
        write_boxes(root / name, [(0, 0, 10, 10)])
    arguments = {
        "saliency": ["method=maps/A", "--masks=A/masks"],
        "two_datasets": ["provenance=maps", "--masks=A/masks", "--masks=B/masks"],
        "detection": ["method=boxes.gpkg", "--labels=labels.gpkg"],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for case, names in FILENAMES.items():
            options = [f"--{Path(name).stem.replace('_', '-')}={case}/{name}" for name in names]
            assert run_cli("evaluate", *arguments[case], *options) == 0
    return root


def list_replacing_types(path):
    return [output_type for output_type in OUTPUT_TYPES if is_replaceable_result(path, output_type)]


@pytest.mark.parametrize("name", RESULT_FILES)
def test_result_has_provenance(results, name):
    provenance = parse_result_provenance((results / name).read_bytes())
    assert provenance == (__version__, Path(name).stem)


@pytest.mark.parametrize("file_format", ["pdf", "png", "svg"])
def test_figure_has_provenance(file_format):
    content = render_figure(lambda figure: figure.text(0, 0, "a"), file_format, output_type="grid")
    assert parse_result_provenance(content) == (__version__, "grid")


@pytest.mark.parametrize("case", ["saliency", "detection"])
def test_json_stores_provenance_in_method_record(results, case):
    records = json.loads((results / case / "json.json").read_text())
    assert list(records) == ["method"]
    expected = {"package": "pdfnet-jax", "version": __version__, "output": "json"}
    assert records["method"]["provenance"] == expected | {"content": ANY}


@pytest.mark.parametrize("name", ["saliency/csv", "saliency/per_image", "detection/csv"])
def test_csv_stores_provenance_in_last_column(results, name):
    (row,) = parse_csv((results / f"{name}.csv").read_text())
    expected = f"pdfnet-jax version={__version__} output={Path(name).name}"
    assert (list(row)[-1], row["provenance"].partition(" content=")[0]) == ("provenance", expected)


@pytest.mark.parametrize("name", RESULT_FILES)
def test_result_is_replaceable_only_by_same_output_type(results, name):
    assert list_replacing_types(results / name) == [Path(name).stem]


@pytest.mark.parametrize("name", RESULT_FILES)
def test_edited_result_is_not_replaceable(results, tmp_path, name):
    before, _, after = (results / name).read_bytes().rpartition(b"1")
    (path := tmp_path / "result").write_bytes(before + b"2" + after)
    assert list_replacing_types(path) == []


def test_result_of_other_version_is_replaceable(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("method,provenance\na,pdfnet-jax version=9.0.dev1+local output=csv\n")
    assert list_replacing_types(path) == ["csv"]


@pytest.mark.parametrize("name", LEGACY_FILES)
def test_legacy_result_is_replaceable_only_by_same_output_type(tmp_path, name):
    (path := tmp_path / "result").write_bytes(LEGACY_FILES[name])
    assert parse_result_provenance(LEGACY_FILES[name]) is None
    assert list_replacing_types(path) == [PurePosixPath(name).stem]


@pytest.mark.parametrize("name", ["markdown.md", "latex.tex"])
@pytest.mark.parametrize("template", [b"Notes\n%b", b"%bNotes\n"])
def test_document_that_includes_result_is_not_replaceable(results, tmp_path, name, template):
    (path := tmp_path / name).write_bytes(template % (results / "saliency" / name).read_bytes())
    assert list_replacing_types(path) == []


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"\xff\0\r\xfe",
        b"\x89PNG",
        b"[1]",
        b"[" * 200_000,
        b'{"a": {"provenance": "survey"}}',
        b'{"a": {"provenance": {"package": "other", "version": "1", "output": "json"}}}',
        b"method,provenance\na,survey\n",
    ],
    ids=["text", "binary", "png", "json_list", "deep_json", "json_text", "other_package", "csv"],
)
def test_unrelated_file_is_not_replaceable(tmp_path, content):
    (path := tmp_path / "result").write_bytes(content)
    assert list_replacing_types(path) == []


def test_empty_file_is_replaceable(tmp_path):
    (path := tmp_path / "result").touch()
    assert list_replacing_types(path) == OUTPUT_TYPES


def test_validate_result_paths_requires_overwrite_for_unrelated_file(tmp_path):
    (path := tmp_path / "notes.md").write_text("notes")
    validate_result_paths({"markdown": path}, [], overwrite=True)
    with pytest.raises(OutputExistsError, match="`overwrite`"):
        validate_result_paths({"markdown": path}, [], overwrite=False)


def test_validate_result_paths_rejects_sidecar(tmp_path):
    save_image(tmp_path / "a.png", np.tri(8, dtype=bool))
    with pytest.raises(InputError, match=r"a\.pgw"):
        validate_result_paths({"json": tmp_path / "a.pgw"}, [], overwrite=True)


def test_write_result_preserves_file_created_after_validation(tmp_path):
    (path := tmp_path / "notes.md").write_text("notes")
    with pytest.raises(OutputExistsError):
        write_result(path, "markdown", "table", overwrite=False)
    assert path.read_text() == "notes"

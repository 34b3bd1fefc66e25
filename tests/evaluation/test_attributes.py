import json
import shutil
from pathlib import Path

import pytest

from pdfnet_jax import InputError
from pdfnet_jax.evaluation.attributes import read_attributes
from tests.evaluation.helpers import (
    MAP_DIRECTORIES,
    MASK_OPTIONS,
    parse_csv,
    run_evaluate,
    write_two_datasets,
)
from tests.helpers import run_cli

NAMES = ["0001", "0002", "0003", "0004"]
EXPECTED = {"BSO": ["0001", "0003"], "CS": ["0003", "0004"]}
ARGUMENTS = [*MAP_DIRECTORIES, *MASK_OPTIONS, "--attributes", "ORSSD=attributes.csv"]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("image,BSO,CS\n0001,1,0\n0002,0,0\n0003,1,1\n0004,0,1\n", id="flags"),
        pytest.param(
            "\ufeffTest set;;\r\n\r\nid;BSO;CS\r\n1;x;\r\n3;TRUE;x\r\n4;FALSE;x\r\n;;\r\nTotal;2;2",
            id="spreadsheet",
        ),
        pytest.param(",name,BSO,CS\n0,1,1.0,0.0\n1,3,1.0,1.0\n2,4,0.0,1.0\n", id="pandas-index"),
        pytest.param("image,attribute\n0001,BSO\n0003,bso\n0003,CS\n0004,CS\n", id="long"),
        pytest.param("0001.jpg,BSO\n0003.jpg,BSO;CS\n0004.jpg,CS\n", id="list"),
        pytest.param("a\\0001.jpg;BSO\na\\0003.jpg;BSO, CS\na\\0004.jpg;CS\n", id="paths"),
        pytest.param("id,tags,Notes\n1,BSO.,seen\n3,BSO|CS,\n4,CS,\n", id="comments"),
        pytest.param("0001 BSO\n0002\n0003  BSO CS\n0004 CS\n", id="spaces"),
        pytest.param("tags\timage\nBSO\t0001\nBSO CS\t0003\nCS\t0004\n", id="name-last"),
    ],
)
def test_read_attributes_reads_table(text, tmp_path):
    (path := tmp_path / "attributes.csv").write_text(text)
    assert read_attributes(path, NAMES) == EXPECTED


@pytest.mark.parametrize("document", [EXPECTED, {"1": ["BSO"], "3": ["BSO", "CS"], "4": ["CS"]}])
def test_read_attributes_reads_json(document, tmp_path):
    (path := tmp_path / "attributes.json").write_text(json.dumps(document))
    assert read_attributes(path, NAMES) == EXPECTED


def test_read_attributes_distinguishes_categorical_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("image,contrast,clutter\n0001,low,high\n0002,low,low\n")
    assert read_attributes(path, NAMES)["clutter: low"] == ["0002"]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("image,BSO\n0001,1\n0009,0\n", "0009"),
        ("image,BSO\n0001,1\n0002,0\n0003,maybe\n", "BSO.*0003.*maybe"),
        ("image,BSO\n0001,1\n0002,7\n", "BSO.*0002.*7"),
        ("0001,1\n0002,0\n", "header"),
        ("image,BSO\n0001,0\n", "no attribute"),
        ("", "names"),
    ],
)
def test_read_attributes_rejects_ambiguous_table(text, pattern, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=f"a.csv.*{pattern}"):
        read_attributes(path, NAMES)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(write_two_datasets(tmp_path))
    Path("attributes.csv").write_text("image,a_b,CS\n0000,1,0\n0002,1,1\n0003,0,1\n")


@pytest.mark.usefixtures("datasets")
def test_evaluate_attribute_metrics_equal_those_of_subset():
    record = json.loads(run_evaluate("json", *ARGUMENTS))["ORSSD"]["soft"]["by_attribute"]["CS"]
    shutil.copytree("ORSSD/test-labels", "CS", ignore=shutil.ignore_patterns("000[01].png"))
    maps = ["sharp=maps/sharp/ORSSD", "soft=maps/soft/ORSSD", "--ignore-extra-maps"]
    expected = json.loads(run_evaluate("json", *maps, "--masks", "CS"))["soft"]
    assert record["images"] == 2
    assert record == {key: expected[key] for key in record}


@pytest.mark.usefixtures("datasets")
def test_evaluate_writes_attributes_in_every_table_format(capsys):
    types = ["csv", "markdown", "latex", "report", "per-image"]
    options = [item for name in types for item in (f"--{name}", f"out.{name}")]
    assert run_cli("evaluate", *ARGUMENTS, *options) == 0
    texts = {name: Path(f"out.{name}").read_text() for name in types}
    (row,) = [r for r in parse_csv(texts["csv"]) if (r["method"], r["attribute"]) == ("soft", "CS")]
    value = f"{float(row['s_measure']):.4f}"
    assert f"| CS (2): soft | {value} [" in texts["markdown"]
    assert r"ORSSD & Method & a\_b (2) & CS (2) \\" in texts["latex"]
    for text in (texts["latex"], texts["report"], capsys.readouterr().out):
        assert value in text.partition("CS (2)")[2]
    assert parse_csv(texts["per-image"])[6]["attributes"] == "a_b; CS"


@pytest.mark.usefixtures("datasets")
@pytest.mark.parametrize("output_option", ["latex", "markdown"])
def test_evaluate_replaces_earlier_attribute_table(output_option):
    assert "CS (2)" in run_evaluate(output_option, *ARGUMENTS)
    assert "CS (2)" not in run_evaluate(output_option, *ARGUMENTS[:-2])


@pytest.mark.usefixtures("datasets")
def test_evaluate_requires_dataset_name_for_attributes(assert_cli_error):
    assert_cli_error(["evaluate", *ARGUMENTS[:-1], "attributes.csv"], "--attributes", "EORSSD")

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from pdfnet_jax.reporting.columns import METRIC_COLUMNS
from tests.evaluation.helpers import (
    DATASET_SEEDS,
    MAP_DIRECTORIES,
    MASK_OPTIONS,
    parse_latex_rows,
    run_evaluate,
    write_two_datasets,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_two_datasets(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="module")
def rows_and_records(root):
    arguments = [*reversed(MAP_DIRECTORIES), "copy=maps/sharp", *MASK_OPTIONS, "--json=out.json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        rows = parse_latex_rows(run_evaluate("latex", *arguments, "--columns", "mae,s_measure"))
    return rows, json.loads((root / "out.json").read_text())


def test_latex_header_shows_ranking_direction(rows_and_records):
    rows, _ = rows_and_records
    assert rows["Method"] == [r"MAE\,$\downarrow$", r"$S_\alpha$\,$\uparrow$"] * 2


def test_latex_emphasizes_best_two_values(rows_and_records):
    rows, records = rows_and_records
    formats = {"sharp": r"\textbf{%.4f}", "soft": r"\underline{%.4f}", "blurry": "%.4f"}
    for method, cell_format in formats.items():
        assert rows[method] == [
            cell_format % records[dataset][method][key]
            for dataset in DATASET_SEEDS
            for key in ("mae", "s_measure")
        ]


def test_latex_emphasizes_ties_equally(rows_and_records):
    rows, _ = rows_and_records
    assert rows["copy"] == rows["sharp"]


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="LaTeX is not installed"
)
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles_with_literal_names(root, monkeypatch, packages):
    monkeypatch.chdir(root)
    names = ["[1] a&b 5%", "*x#{y}$", r"\input{x}", "a--b", "Müller-β", "模型", "~^_<>|"]
    methods = [f"{name}=maps/soft" for name in names]
    methods += [f"s-seed{seed}={MAP_DIRECTORIES[seed]}" for seed in (0, 1)]
    run_evaluate("latex", *methods, *MASK_OPTIONS, "--average-seeds", "--columns", *METRIC_COLUMNS)
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        r"\begin{table}\centering\caption{Results}\input{out.latex}\end{table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, capture_output=True, errors="replace", check=True).stdout
    assert ("Overfull" in log) == ("graphicx" not in packages)
    text = subprocess.check_output(["pdftotext", "-raw", "paper.pdf", "-"], text=True)
    assert [name for name in (*names[:4], "U+6A21U+578B") if name not in text] == []

import json

import pytest

from pdfnet_jax.data.sources import DataConfig
from pdfnet_jax.evaluation.model_scoring import score_test_split
from tests.data.helpers import write_train_test_pairs
from tests.evaluation.helpers import parse_latex_rows
from tests.helpers import run_cli, write_pairs
from tests.tiny import TINY


def test_ablate_prints_test_metrics_and_published_metrics(tmp_path, capsys):
    data_directory = write_pairs(tmp_path / "data", "train-images", "train-masks")
    write_pairs(data_directory, "test-images", "test-masks", range(10, 13))
    options = ["--data", data_directory, "--workdir", tmp_path, "--set", *TINY, "train.steps=10"]
    assert run_cli("ablate", "--config", "smoke", *options, "--variants", "full") == 0
    row = capsys.readouterr().out.splitlines()[-1].split()

    model_path = tmp_path / "full/model.safetensors"
    map_directory, json_path = tmp_path / "maps", tmp_path / "metrics.json"
    run_cli(
        "predict", data_directory / "test-images", "--out", map_directory, "--model", model_path
    )
    run_cli(
        "evaluate", map_directory, "--masks", data_directory / "test-masks", "--json", json_path
    )
    metrics = json.loads(json_path.read_text())["maps"]
    expected = [f"{metrics[name]:.4f}" for name in ("dataset_f", "mae", "s_measure")]
    assert [row[0], *row[3:]] == ["full", *expected, "0.8860", "0.0149", "0.9112"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, tiny_run):
    """The root and the arguments of a finished sweep over two step counts and two seeds."""
    root = tmp_path_factory.mktemp("sweep")
    arguments = [
        *("ablate", "--config", "smoke", "--data", write_train_test_pairs(root / "data")),
        *("--workdir", root, "--set", *TINY, "--grid", "train.steps=1,2", "--seeds", 0, 1),
        *("--baselines", f"tiny={tiny_run}/model.safetensors"),
        *("--latex", root / "table.tex", "--json", root / "table.json"),
    ]
    assert run_cli(*arguments) == 0
    return root, arguments


def test_ablate_averages_seeds_of_each_combination(sweep):
    root, _ = sweep
    data = DataConfig(str(root / "data"))
    maes = [
        score_test_split(root / f"train.steps=2/seed{seed}/model.safetensors", data)["mae"]
        for seed in (0, 1)
    ]
    assert maes[0] != maes[1]
    actual = json.loads((root / "table.json").read_text())["steps=2"]["mae"]
    assert actual == pytest.approx(sum(maes) / 2)


def test_ablate_writes_latex_row_per_combination_and_baseline(sweep):
    rows = parse_latex_rows((sweep[0] / "table.tex").read_text())
    assert list(rows) == ["Method", "steps=1", "steps=2", "tiny"]


def test_ablate_rerun_neither_trains_nor_predicts(sweep, monkeypatch, capsys):
    root, arguments = sweep
    logs = {path: path.read_bytes() for path in root.rglob("metrics.jsonl")}
    monkeypatch.delattr("pdfnet_jax.evaluation.model_scoring.load_detector")
    assert run_cli(*arguments) == 0
    assert "steps=2 - steps=1" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in root.rglob("metrics.jsonl")} == logs


@pytest.mark.parametrize(
    ("options", "substrings"),
    [
        pytest.param([], ["test split"], id="no-test-split"),
        pytest.param(
            ["--variants", "full", "no-such"],
            ["--variants", "no-such", "no-down-up"],
            id="unknown-variant",
        ),
        pytest.param(["--grid", "train.steps=1,x"], ["train.steps"], id="invalid-value"),
        pytest.param(["--baselines", "no-such"], ["no-such"], id="unknown-baseline"),
    ],
)
def test_ablate_validates_inputs_before_training(options, substrings, tmp_path, assert_cli_error):
    workdir = tmp_path / "runs"
    assert_cli_error(["ablate", "--config", "smoke", "--workdir", workdir, *options], *substrings)
    assert not workdir.exists()

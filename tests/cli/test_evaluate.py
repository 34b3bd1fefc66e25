"""`pdfnet evaluate --masks` on one data set."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

from pdfnet_jax.data.synthetic import draw_scene
from tests.evaluation.helpers import parse_csv, write_special_names_dataset
from tests.helpers import evaluate_maps, read_directory, run_cli, save_image

OUTPUT_FILES = {
    "json": "metrics.json",
    "csv": "metrics.csv",
    "markdown": "table.md",
    "latex": "table.tex",
    "per-image": "images.csv",
    "curves": "curves.pdf",
}


@pytest.fixture
def small_dataset(tmp_path):
    for seed in range(3):
        _, mask = draw_scene(seed, (48, 64))
        save_image(tmp_path / f"masks/{seed}.png", mask)
        save_image(tmp_path / f"zero_one_masks/{seed}.png", mask.astype(np.uint8))
        save_image(tmp_path / f"maps/{seed}.jpg", mask[::2, ::2])
    return tmp_path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("dataset")


@pytest.fixture(scope="module")
def command(root):
    return write_special_names_dataset(root)


@pytest.fixture(scope="module")
def original_inputs(root, command):
    return read_directory(root)


@pytest.fixture(scope="module")
def outputs(command, original_inputs, tmp_path_factory):
    """The paths of `OUTPUT_FILES`, after a run."""
    directory = tmp_path_factory.mktemp("outputs")
    paths = {option: directory / name for option, name in OUTPUT_FILES.items()}
    assert run_cli(*command, *(f"--{option}={path}" for option, path in paths.items())) == 0
    return paths


@pytest.fixture(scope="module")
def records(outputs):
    return json.loads(outputs["json"].read_text())


@pytest.fixture(scope="module")
def s_measures(outputs):
    """The per-image S-measures, with one row per method."""
    rows = parse_csv(outputs["per-image"].read_text())
    return np.array([float(row["s_measure"]) for row in rows]).reshape(-1, 3).T


def assert_matches_scipy_interval(interval, values):
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert interval == pytest.approx(expected, abs=0.06 * np.ptp(expected))


def test_evaluate_reads_zero_one_masks_in_place(small_dataset):
    original = read_directory(small_dataset)
    methods = [small_dataset / "maps", small_dataset / "masks"]
    records = evaluate_maps(methods, small_dataset / "zero_one_masks")
    assert records["masks"]["s_measure"] == pytest.approx(1)
    assert read_directory(small_dataset) == original


def test_evaluate_prints_metrics(small_dataset, capsys):
    records = evaluate_maps([small_dataset / "maps"], small_dataset / "zero_one_masks")
    assert f"{records['maps']['s_measure']:.4f}" in capsys.readouterr().out


def test_evaluate_names_methods_by_path_on_collision(small_dataset):
    other = shutil.copytree(small_dataset / "zero_one_masks", small_dataset / "other/maps")
    methods = [small_dataset / "maps", other]
    assert list(evaluate_maps(methods, small_dataset / "masks")) == list(map(str, methods))


def test_evaluate_rejects_extra_map_unless_ignored(small_dataset, assert_cli_error):
    command = ["evaluate", small_dataset / "maps", "--masks", small_dataset / "masks"]
    (small_dataset / "masks/2.png").unlink()
    assert_cli_error(command, "2.jpg", "--ignore-extra-maps")
    assert run_cli(*command, "--ignore-extra-maps") == 0


def test_evaluate_rejects_missing_map(small_dataset, assert_cli_error):
    command = ["evaluate", small_dataset / "maps", "--masks", small_dataset / "masks"]
    (small_dataset / "masks/2.png").unlink()
    (small_dataset / "maps/1.jpg").unlink()
    assert_cli_error([*command, "--ignore-extra-maps"], small_dataset / "maps", "masks/1.png")


def test_evaluate_reproduces_published_metrics(orssd, published_maps):
    methods = [published_maps / "CorrNet", published_maps / "HFANet-R"]
    records = evaluate_maps(methods, orssd / "test-labels")
    names = ["s_measure", "max_f", "mean_f", "adaptive_f", "max_e", "mean_e", "mae"]
    from_paper = [0.9380, 0.9129, 0.9002, 0.8875, 0.9790, 0.9746, 0.0098, 0.9721]
    actual = [records["CorrNet"][name] for name in (*names, "adaptive_e")]
    assert actual == pytest.approx(from_paper, abs=2e-4)
    from_pysodmetrics = [0.93998, 0.91109, 0.89790, 0.88209, 0.97702, 0.97084, 0.00918, 0.89400]
    actual = [records["HFANet-R"][name] for name in (*names, "weighted_f")]
    assert actual == pytest.approx(from_pysodmetrics, abs=1e-4)


def test_evaluate_is_deterministic(command, outputs, tmp_path):
    assert run_cli(*command, "--json", tmp_path / "repeat.json") == 0
    assert (tmp_path / "repeat.json").read_text() == outputs["json"].read_text()


def test_evaluate_preserves_inputs(root, original_inputs, outputs):
    assert read_directory(root) == original_inputs


def test_interval_matches_scipy_bootstrap(records, s_measures):
    assert_matches_scipy_interval(records["good"]["intervals"]["s_measure"], s_measures[0])


def test_difference_is_paired_by_image(records, s_measures):
    record, differences = records["<b>a_b%c"], s_measures[1] - s_measures[0]
    assert record["difference"]["s_measure"] == pytest.approx(differences.mean())
    assert_matches_scipy_interval(record["difference_intervals"]["s_measure"], differences)


def test_size_classes_partition_images(records, s_measures):
    by_size = records["good"]["by_size"]
    assert by_size["empty"] == {"images": 4, "s_measure": 1, "mae": 0}
    total = sum(metrics["images"] * metrics["s_measure"] for metrics in by_size.values())
    assert total == pytest.approx(s_measures[0].sum())


def test_nonempty_metrics_exclude_empty_masks(records):
    assert records["good"]["max_f_nonempty"] == pytest.approx(records["good"]["max_f"] * 20 / 16)


def test_no_stretch_scores_raw_values(tmp_path):
    save_image(tmp_path / "masks/a_gt.png", np.tri(8, dtype=bool))
    save_image(tmp_path / "maps/a.png", np.tri(8, dtype=np.uint8) * 51)
    directories = [tmp_path / "maps"], tmp_path / "masks"
    assert evaluate_maps(*directories)["maps"]["mae"] == 0
    record = evaluate_maps(*directories, "--no-stretch")["maps"]
    assert record["mae"] == pytest.approx(0.8 * 36 / 64)
    assert "not stretched" in record["convention"]


def test_average_seeds_reports_mean_and_deviation(root, records, tmp_path):
    methods = ["good", "=1+1"]
    runs = [
        shutil.copytree(root / method, tmp_path / f"unet-seed{seed}")
        for seed, method in enumerate(methods)
    ]
    values = [records[method]["max_f"] for method in methods]
    (average,) = evaluate_maps(runs, root / "test-labels", "--average-seeds").values()
    assert average["max_f"] == pytest.approx(np.mean(values))
    assert average["seed_deviation"]["max_f"] == pytest.approx(np.std(values, ddof=1))


def test_csv_escapes_formulas(outputs):
    rows = parse_csv(outputs["csv"].read_text())
    assert [row["method"] for row in rows] == ["good", "<b>a_b%c", "'=1+1"]


def test_csv_stores_negative_values_as_numbers(outputs):
    assert float(parse_csv(outputs["csv"].read_text())[2]["difference_s_measure"]) < 0


def test_per_image_csv_has_documented_columns(outputs):
    expected = "image,method,s_measure,mae,adaptive_f,adaptive_e,weighted_f,iou,foreground_share"
    assert outputs["per-image"].read_text().startswith(f"{expected},provenance\n")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("per-image", "\n'=1+1,good,"),
        ("markdown", r"| \<b\>a\_b%c |"),
        ("latex", r"\textless{}b\textgreater{}a\_b\%c &"),
    ],
)
def test_table_escapes_names(outputs, option, expected):
    assert expected in outputs[option].read_text()


def test_curves_format_follows_suffix(outputs):
    assert outputs["curves"].read_bytes().startswith(b"%PDF")


def test_output_cannot_replace_input_image(root, command, assert_cli_error):
    assert_cli_error([*command, "--curves", root / "test-labels/0001.png"], "0001.png", "--curves")


def test_outputs_require_distinct_paths(command, assert_cli_error):
    assert_cli_error([*command, "--csv", "a", "--json", "a"], "--csv", "--json")

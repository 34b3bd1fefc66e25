"""Training, validation, model selection and fine-tuning."""

import io
import json
import shutil
from contextlib import redirect_stderr
from unittest.mock import Mock

import chex
import jax
import pytest

from pdfnet_jax import InputError
from pdfnet_jax.data.synthetic import generate_pairs
from pdfnet_jax.io.masks import read_mask
from pdfnet_jax.models.backbones import BACKBONES
from pdfnet_jax.models.serialization import read_network
from pdfnet_jax.train import run
from pdfnet_jax.train.recipe import load_recipe
from pdfnet_jax.train.stages import train_recipe
from tests.helpers import (
    build_smoke_arguments,
    build_tiny_arguments,
    evaluate_maps,
    read_metrics_log,
    read_run_model,
    read_scene,
    run_cli,
    save_image,
    write_pairs,
)
from tests.tiny import TINY
from tests.train.helpers import assert_same_weights, build_start_override, read_metric


def patch_validation_scores(monkeypatch, *scores):
    remaining = iter(scores)
    monkeypatch.setattr(
        run, "compute_validation_metrics", lambda *_: {"validation_s_measure": next(remaining)}
    )


@pytest.fixture(scope="module")
def unimproved_run(smoke_run, tmp_path_factory):
    """The directory and the stderr of a fine-tuning run whose validation score decreases."""
    workdir = tmp_path_factory.mktemp("unimproved")
    arguments = build_smoke_arguments(workdir, build_start_override(smoke_run), "train.steps=10")
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as stderr:
        patch_validation_scores(patch, 0.9, 0.1)
        assert run_cli(*arguments) == 0
    return workdir, stderr.getvalue()


def test_training_logs_at_configured_interval(smoke_run):
    assert read_metric(smoke_run, "step") == [10, 20, 30, 40, 50, 60]


def test_training_reduces_loss(smoke_run):
    losses = read_metric(smoke_run, "loss")
    assert losses[-1] < 0.75 * losses[0]


def test_exported_model_stores_default_values(smoke_run):
    model = read_run_model(smoke_run)
    assert model.config["dense_units"] == 2
    assert model.input_scaling["mean"] == [0.485, 0.456, 0.406]


def test_validation_matches_predict_and_evaluate(smoke_run, tmp_path):
    names = json.loads((smoke_run / "training-pairs.json").read_text())["validation"]
    for pair in (pair for pair in generate_pairs(40) if pair.name in names):
        save_image(tmp_path / f"images/{pair.name}.png", read_scene(pair.image)[0])
        save_image(tmp_path / f"masks/{pair.name}.png", read_mask(pair.mask).values)
    map_directory, metrics_path = tmp_path / "maps", tmp_path / "metrics.json"
    model_path = smoke_run / "model.safetensors"
    run_cli("predict", tmp_path / "images", "--out", map_directory, "--model", model_path)
    run_cli("evaluate", map_directory, "--masks", tmp_path / "masks", "--json", metrics_path)
    expected = pytest.approx(max(read_metric(smoke_run, "validation_s_measure")), abs=1e-6)
    assert json.loads(metrics_path.read_text())["maps"]["s_measure"] == expected


def test_training_exports_best_checkpoint(tmp_path, monkeypatch):
    patch_validation_scores(monkeypatch, 0.2, 0.9, 0.5, 0.0)
    run_cli(*build_tiny_arguments(tmp_path / "long", "train.steps=3", "train.checkpoint_every=1"))
    run_cli(*build_tiny_arguments(tmp_path / "short", "train.steps=2"))
    assert read_run_model(tmp_path / "long").provenance["step"] == 2
    assert_same_weights(tmp_path / "long", tmp_path / "short")


def test_divergence_raises_without_saving_model(tmp_path):
    with pytest.raises(InputError, match=r"train\.learning_rate"):
        train_recipe(load_recipe("smoke", [*TINY, "train.learning_rate=1e30"]), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_training_reports_unreadable_image(tmp_path, assert_cli_error):
    command = [*build_tiny_arguments(tmp_path / "run"), "--data", write_pairs(tmp_path / "data")]
    (tmp_path / "data/images/0002.jpg").write_text("not an image")
    assert_cli_error(command, "0002.jpg")


def test_training_reports_missing_mask_before_decoding(tmp_path, assert_cli_error):
    command = [*build_tiny_arguments(tmp_path / "run"), "--data", write_pairs(tmp_path / "data")]
    (tmp_path / "data/images/0002.jpg").write_text("not an image")
    (tmp_path / "data/masks/0001.png").unlink()
    assert_cli_error(command, "0001.jpg", "mask")


def test_fine_tuning_starts_from_trained_weights(unimproved_run, smoke_run):
    workdir, _ = unimproved_run
    assert read_metrics_log(workdir)[-1]["loss"] < 0.75 * read_metrics_log(smoke_run)[0]["loss"]


def test_fine_tuning_without_improvement_exports_starting_model(unimproved_run, smoke_run):
    workdir, _ = unimproved_run
    assert_same_weights(workdir, smoke_run)


def test_fine_tuning_without_improvement_warns(unimproved_run):
    _, stderr = unimproved_run
    assert "train.start_from" in stderr.splitlines()[-1]


def test_fine_tuning_provenance_omits_local_directory(unimproved_run):
    workdir, _ = unimproved_run
    assert read_run_model(workdir).provenance["train"]["start_from"] == "model.safetensors"


def test_export_checkpoint_last_ignores_validation_score(tiny_run, tmp_path, monkeypatch):
    patch_validation_scores(monkeypatch, 0.75, 0.25)
    overrides = build_start_override(tiny_run), "train.steps=10", "train.export_checkpoint=last"
    assert run_cli(*build_tiny_arguments(tmp_path, *overrides)) == 0
    provenance = read_run_model(tmp_path).provenance
    assert (provenance["step"], provenance["validation_s_measure"]) == (10, 0.25)


def test_fine_tuning_logs_initial_and_best_scores(tiny_run, tmp_path, monkeypatch, capsys):
    patch_validation_scores(monkeypatch, 0.25, 0.75)
    arguments = build_tiny_arguments(tmp_path, build_start_override(tiny_run), "train.steps=10")
    assert run_cli(*arguments) == 0
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.endswith("S 0.7500, at step 10; the starting model has 0.2500")


@pytest.fixture(scope="module")
def averaged_run(tmp_path_factory):
    """A run of three steps with weight averaging, and each step's parameters without it."""
    root, params = tmp_path_factory.mktemp("averaged"), []
    for steps in (1, 2, 3):
        assert run_cli(*build_tiny_arguments(root / str(steps), f"train.steps={steps}")) == 0
        params.append(read_run_model(root / str(steps)).parts["network"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            run, "build_network_predictor", spy := Mock(wraps=run.build_network_predictor)
        )
        assert (
            run_cli(*build_tiny_arguments(root / "ema", "train.steps=3", "train.ema_decay=0.5"))
            == 0
        )
    return read_run_model(root / "ema").parts["network"], params, spy.call_args.args[1]


def test_model_file_has_weight_average(averaged_run):
    actual, params, _ = averaged_run
    expected = jax.tree.map(lambda a, b, c: (a + 2 * b + 4 * c) / 7, *params)
    chex.assert_trees_all_close(actual, expected, atol=1e-6)


def test_validation_uses_weight_average(averaged_run):
    exported_params, _, validated_params = averaged_run
    chex.assert_trees_all_equal(validated_params, exported_params)


def test_epochs_set_length_and_can_be_extended(tmp_path, assert_cli_error):
    assert run_cli(*build_tiny_arguments(tmp_path, "train.epochs=1")) == 0
    assert_cli_error(command := build_tiny_arguments(tmp_path, "train.epochs=2"), "--extend")
    assert run_cli(*command, "--extend") == 0
    assert read_metric(tmp_path, "step") == [5, 9]  # 36 training pairs, in batches of 8.


def test_resume_rejects_changed_component_source(tiny_run, tmp_path, monkeypatch, assert_cli_error):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    monkeypatch.setitem(BACKBONES.source_hashes, "tiny", "changed")
    assert_cli_error(build_tiny_arguments(workdir), "source code", "model.backbone")


@pytest.mark.parametrize("is_changed", [False, True])
def test_load_warns_of_changed_component_source(tiny_run, monkeypatch, is_changed):
    monkeypatch.setattr("pdfnet_jax.models.network.logger", logger := Mock())
    if is_changed:
        monkeypatch.setitem(BACKBONES.source_hashes, "tiny", "changed")
    read_network(tiny_run / "model.safetensors")
    assert ("model.backbone" in str(logger.warning.call_args)) == is_changed


def test_test_option_matches_predict_and_evaluate(tmp_path):
    write_pairs(tmp_path / "data/train")
    test_root = write_pairs(tmp_path / "data/test", seeds=range(6, 8))
    command = build_tiny_arguments(tmp_path / "run", "train.steps=10")
    assert run_cli(*command, "--data", tmp_path / "data", "--test") == 0
    model_path = tmp_path / "run/model.safetensors"
    run_cli("predict", test_root / "images", "--out", tmp_path / "maps", "--model", model_path)
    expected = evaluate_maps([tmp_path / "maps"], test_root / "masks")["maps"]["s_measure"]
    actual = json.loads((tmp_path / "run/test-metrics.json").read_text())["s_measure"]
    assert actual == pytest.approx(expected)


def test_test_option_requires_test_split_before_training(tmp_path, assert_cli_error):
    command = [*build_tiny_arguments(tmp_path / "run"), "--data", write_pairs(tmp_path / "data")]
    assert_cli_error([*command, "--test"], "test")
    assert not (tmp_path / "run").exists()

import json
from pathlib import Path

import pytest

from pdfnet_jax.evaluation.complexity import count_flops
from pdfnet_jax.models.network import ModelConfig, Network
from tests.evaluation.helpers import (
    MASK_OPTIONS,
    parse_latex_rows,
    run_evaluate,
    write_two_datasets,
)
from tests.helpers import read_run_model


def test_complexity_is_reported_only_for_method_with_model(tmp_path, monkeypatch, tiny_run):
    monkeypatch.chdir(write_two_datasets(tmp_path))
    maps = ["a=maps/sharp/ORSSD", "b=maps/soft/ORSSD"]
    options = [*MASK_OPTIONS[:2], f"--model=b={tiny_run / 'model.safetensors'}", "--latex=t.tex"]
    record = json.loads(run_evaluate("json", *maps, *options))["b"]
    tensors = read_run_model(tiny_run).parts["network"].values()
    assert record["parameters"] == sum(tensor.size for tensor in tensors) / 1e6
    assert min(record["flops"], record["speed"]) > 0
    assert parse_latex_rows(Path("t.tex").read_text())["a"][:3] == ["--"] * 3


def test_count_flops_matches_vgg16():
    """VGG-16's convolutions take 15.35 G multiply-adds at 224 px. XLA excludes the padding."""
    vgg = Network(ModelConfig(architecture="fcn", size=224, fcn_stride=16))
    assert count_flops(vgg) == pytest.approx(2 * 15.35e9, rel=0.04)

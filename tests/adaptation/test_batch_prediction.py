"""Tests of `inference.batch` that need the adapted model of this package's fixtures."""

from unittest.mock import Mock

import pandas as pd

from pdfnet_jax.inference import batch
from tests.adaptation.helpers import draw_objects
from tests.helpers import run_cli, write_raster


def test_batch_detects_once_for_map_layer_and_rerun(adapted, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "predict_scene", predict_scene := Mock(wraps=batch.predict_scene))
    scene = write_raster(tmp_path / "a.tif", draw_objects(2, "+", count=2)[0])
    command = ["predict", scene, "--model", adapted.path, "--out", tmp_path / "out"]
    for name in ("first.csv", "second.csv"):
        assert run_cli(*command, "--layer", tmp_path / name) == 0
    assert predict_scene.call_count == 1
    assert len(pd.read_csv(tmp_path / "first.csv")) == 4
    assert (tmp_path / "second.csv").read_text() == (tmp_path / "first.csv").read_text()

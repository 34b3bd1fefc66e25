"""Models on the Hugging Face Hub, their cards, and custom components from a module."""

import json
import re
import sys
from unittest.mock import Mock

import huggingface_hub
import pytest

from pdfnet_jax.errors import InputError
from pdfnet_jax.models.weights import resolve_model_path
from tests.helpers import read_run_model, run_cli


@pytest.mark.parametrize(
    ("url", "filename", "revision"),
    [
        ("hf://lab/ships", "model.safetensors", None),
        ("hf://lab/ships@v2/small/a.safetensors", "small/a.safetensors", "v2"),
    ],
)
def test_hub_url_resolves_to_download(monkeypatch, tmp_path, url, filename, revision):
    download = Mock(return_value=str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert resolve_model_path(url) == tmp_path
    download.assert_called_once_with("lab/ships", filename, revision=revision)


@pytest.mark.parametrize("url", ["hf://lab", "hf://lab/absent"])
def test_unavailable_hub_model_raises(monkeypatch, url):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=ConnectionError))
    with pytest.raises(InputError, match=url):
        resolve_model_path(url)


def test_model_card_describes_model(tiny_run, tmp_path):
    assert run_cli("model-card", tiny_run / "model.safetensors", "--out", tmp_path / "a.md") == 0
    card, model = (tmp_path / "a.md").read_text(), read_run_model(tiny_run)
    assert huggingface_hub.ModelCard(card).data.pipeline_tag == "image-segmentation"
    assert f"{model.provenance['validation_s_measure']:.4f}" in card
    assert json.loads(re.search(r"```json(.*)```", card, re.DOTALL)[1])["config"] == model.config


@pytest.mark.parametrize("module", ["lab_parts", "code/lab_parts.py"])
def test_import_option_runs_module_first(tmp_path, monkeypatch, module):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "code").mkdir()
    (tmp_path / module).with_suffix(".py").write_text("IS_IMPORTED = True")
    assert run_cli("model-card", "lowrank-classic", "--out", "a.md", "--import", module) == 0
    assert sys.modules.pop("lab_parts").IS_IMPORTED


def test_missing_import_fails(tmp_path, assert_cli_error, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = ["model-card", "light", "--out", tmp_path / "a.md", "--import", "absent_module"]
    assert_cli_error(command, "--import", "absent_module")

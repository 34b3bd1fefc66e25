"""The built wheel, used outside the source checkout."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.data.tfds import build_dataset
from pdfnet_jax.models.weights import SHIPPED_MODELS
from tests.helpers import read_metrics_log, save_image, write_pairs


def run_python(*arguments, site_directory, cwd):
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module")
def site_directory(pytestconfig, tmp_path_factory):
    """The directory into which a newly built wheel is extracted."""
    build_directory, directory = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("site")
    arguments = ["-m", "hatchling", "build", "-t", "wheel", "-d", build_directory]
    run_python(*arguments, site_directory=directory, cwd=pytestconfig.rootpath)
    with zipfile.ZipFile(next(build_directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory)
    return directory


def test_wheel_contains_shipped_models(site_directory):
    paths = (site_directory / "pdfnet_jax/models/weights").glob("*.safetensors")
    assert set(SHIPPED_MODELS) <= {path.stem for path in paths}


def test_wheel_uses_packaged_presets(site_directory, tmp_path):
    script = "from pdfnet_jax.config import PRESET_DIRECTORY; print(PRESET_DIRECTORY)"
    output = run_python("-c", script, site_directory=site_directory, cwd=tmp_path)
    assert Path(output.strip()) == site_directory / "pdfnet_jax/configs"


def test_wheel_trains_and_predicts(site_directory, tmp_path):
    save_image(tmp_path / "a.jpg", draw_scene(0)[0])
    for command in (
        "-m pdfnet_jax.train --config smoke --set train.steps=2",
        "-m pdfnet_jax predict a.jpg --out maps --model runs/smoke/model.safetensors",
    ):
        run_python(*command.split(), site_directory=site_directory, cwd=tmp_path)
    assert (tmp_path / "maps/a.png").exists()


def test_wheel_runs_unet_study(site_directory, pytestconfig, tmp_path):
    write_pairs(tmp_path / "pairs/train")
    write_pairs(tmp_path / "pairs/test", seeds=range(6, 8))
    build_dataset("orssd", source=tmp_path / "pairs", data_dir=tmp_path / "tfds")
    script = pytestconfig.rootpath / "examples/unet_study.py"
    overrides = ["model.architecture=unet-tiny", "model.size=16", "train.epochs=2"]
    run_python(script, "tfds", *overrides, site_directory=site_directory, cwd=tmp_path)
    table = (tmp_path / "runs/unet/table.tex").read_text()
    assert re.search(r"(?s)\\begin\{tabular\}(?=.*U-Net)(?=.*light-orssd)", table)
    runs = [path.parent for path in tmp_path.glob("runs/unet/**/metrics.jsonl")]
    first, second = (read_metrics_log(run)[-1] for run in runs)
    assert first["loss/outputs/side1"] != second["loss/outputs/side1"]

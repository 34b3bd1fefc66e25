import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.pairs import hash_pairs
from pdfnet_jax.data.sources import DataConfig
from pdfnet_jax.data.tfds import build_dataset, read_dataset, select_builder_config
from pdfnet_jax.io.masks import read_mask
from tests.data.helpers import hash_training_data, read_source, write_train_test_pairs
from tests.helpers import (
    build_tiny_arguments,
    get_pair_names,
    read_directory,
    run_cli,
    save_image,
    write_pairs,
    zip_directory,
)


@pytest.fixture
def source(tmp_path):
    return write_train_test_pairs(tmp_path / "source")


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "tfds"


@pytest.fixture
def build_directory(source, data_dir):
    return build_dataset("orssd", source=source, data_dir=data_dir)


@pytest.fixture
def without_array_record(monkeypatch):
    """Make array-record unavailable, as on macOS and Windows."""
    for name in [name for name in sys.modules if name.startswith("array_record.")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "array_record", None)


def test_build_normalizes_images_and_masks(source, data_dir):
    (source / "train/images/0000.jpg").unlink()
    save_image(source / "train/images/0000.png", Image.new("RGBA", (64, 48), (1, 2, 3, 255)))
    save_image(source / "train/masks/0000.png", np.eye(48, 64, dtype=np.uint8))
    builder = tfds.builder_from_directory(build_dataset("eorssd", source=source, data_dir=data_dir))
    example = next(item for item in builder.as_data_source("train") if item["name"] == b"0000")
    np.testing.assert_array_equal(example["image"], np.broadcast_to([1, 2, 3], (48, 64, 3)))
    np.testing.assert_array_equal(example["mask"][..., 0], 255 * np.eye(48, 64))


def test_build_stores_source_and_hash(source, build_directory):
    expected = {"source": str(source.resolve()), "sha256": hash_pairs(find_pairs(source))}
    assert json.loads((build_directory / "metadata.json").read_text()) == expected


@pytest.mark.parametrize("subdirectory", ["", "orssd", "orssd/orssd", "orssd/orssd/1.0.0"])
def test_moved_build_is_readable_without_source(source, data_dir, tmp_path, subdirectory):
    expected = hash_training_data(find_pairs(source))
    build_dataset("orssd", source=zip_directory(source, tmp_path / "a.zip"), data_dir=data_dir)
    (tmp_path / "a.zip").unlink()
    moved = data_dir.rename(tmp_path / "moved")
    assert hash_training_data(read_source(DataConfig(str(moved / subdirectory)))) == expected


def test_read_dataset_rejects_stale_build(source, build_directory):
    save_image(source / "train/masks/0000.png", np.ones((48, 64), bool))
    with pytest.raises(InputError, match=re.escape(str(source.resolve()))):
        read_dataset(build_directory)


def test_build_dataset_replaces_stale_build(source, data_dir, build_directory):
    save_image(source / "train/masks/0000.png", np.ones((48, 64), bool))
    assert build_dataset("orssd", data_dir=data_dir) == build_directory
    assert read_mask(read_dataset(build_directory)["train"][0].mask).values.all()


def test_other_source_does_not_replace_orssd_build(source, data_dir, build_directory, tmp_path):
    other = write_pairs(tmp_path / "other", seeds=range(20, 25))
    files = read_directory(build_directory)
    splits = read_source(DataConfig(str(other), tfds_dir=str(data_dir)))
    assert hash_training_data(splits) == hash_training_data(find_pairs(other))
    assert read_directory(build_directory) == files


def test_other_source_is_not_built_as_orssd(source, data_dir):
    read_source(DataConfig(str(source), tfds_dir=str(data_dir)))
    assert not (data_dir / "orssd/orssd").exists()
    assert get_pair_names(read_source(DataConfig(str(data_dir)))) == get_pair_names(
        find_pairs(source)
    )


def test_custom_build_follows_changed_source(source, data_dir):
    read_source(config := DataConfig(str(source), tfds_dir=str(data_dir)))
    write_pairs(source / "train", seeds=[30])
    assert len(read_source(config)["train"]) == 7


def test_several_custom_builds_are_ambiguous(source, data_dir):
    for split in ("train", "test"):
        read_source(DataConfig(str(source / split), tfds_dir=str(data_dir)))
    with pytest.raises(InputError, match=r"custom_test.*custom_train"):
        read_source(DataConfig(str(data_dir)))


def test_builder_keeps_build_of_other_source(data_dir, build_directory, tmp_path):
    with pytest.raises(InputError, match=re.escape(str(build_directory))):
        build_dataset("orssd", source=write_pairs(tmp_path / "other"), data_dir=data_dir)


def test_unofficial_orssd_build_is_reported(data_dir, build_directory, caplog):
    read_source(DataConfig(tfds_dir=str(data_dir)))
    assert f"{build_directory}: is not the official orssd" in caplog.text


def test_orsi4199_builds_from_manual_directory(source, data_dir):
    build_dataset("orsi4199", source=source, data_dir=data_dir)
    splits = read_source(DataConfig(str(data_dir), dataset="orsi4199"))
    assert get_pair_names(splits) == get_pair_names(find_pairs(source))


def test_orsi4199_requires_manual_directory(data_dir):
    with pytest.raises(InputError, match="manual_dir"):
        build_dataset("orsi4199", data_dir=data_dir)


def test_real_orssd_gets_official_builder_config(orssd, data_dir):
    assert select_builder_config(orssd, data_dir) == "orssd"


def test_failed_rebuild_keeps_existing_build(source, data_dir, build_directory):
    expected = hash_training_data(find_pairs(source))
    (source / "train/images/0001.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"0001.jpg"):
        build_dataset("orssd", source=source, data_dir=data_dir)
    shutil.rmtree(source)
    assert hash_training_data(read_dataset(build_directory)) == expected


def test_read_dataset_rejects_truncated_build(build_directory):
    next(build_directory.glob("*train.array_record*")).write_bytes(b"")
    with pytest.raises(InputError, match=f"{re.escape(str(build_directory))}: .*ArrayRecord"):
        read_dataset(build_directory)


def test_train_reads_build(source, data_dir, build_directory, tmp_path):
    shutil.rmtree(source)
    arguments = build_tiny_arguments(tmp_path / "run", "train.steps=2")
    assert run_cli(*arguments, "--data", data_dir) == 0
    assert (tmp_path / "run/model.safetensors").exists()


def test_train_reads_directory_without_tfds(source, tmp_path):
    script = (
        "import runpy, sys; sys.modules['tensorflow_datasets'] = None; "
        "runpy.run_module('pdfnet_jax.train', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--config", "smoke", "--set", "train.steps=0"]
    subprocess.run([*command, "--data", source], cwd=tmp_path, check=True)
    assert (tmp_path / "runs/smoke/model.safetensors").exists()


def test_tfds_cli_builds_same_pairs(tfds_command, source, data_dir, pytestconfig):
    options = ["--config", "orssd", "--manual_dir", source, "--data_dir", data_dir]
    command = [tfds_command, "build", "tfds_orssd", *options]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    splits = read_source(DataConfig(str(data_dir)))
    assert hash_training_data(splits) == hash_training_data(find_pairs(source))


def test_build_rejects_orssd_for_eorssd_config(orssd, data_dir):
    with pytest.raises(InputError, match=r"eorssd.*\borssd"):
        build_dataset("eorssd", source=orssd, data_dir=data_dir)


def test_orssd_build_yields_released_training_data(orssd, data_dir):
    splits = read_dataset(build_dataset("orssd", source=orssd, data_dir=data_dir))
    data = prepare_training_data(splits, size=32, validation_fraction=0.1)
    assert (len(data.train), len(data.validation), len(splits["test"])) == (539, 60, 200)
    # Existing run directories store this hash, and resume only if it matches.
    assert data.sha256.startswith("8fd9d3d0917f0f13")
    assert "0003" not in {example.name for example in data.train + data.validation}
    assert sum(example.foreground_fraction == 0 for example in data.validation) == 2


def test_documented_data_source_call_reads_build(source, build_directory, tmp_path, pytestconfig):
    (script,) = [
        block
        for page in (pytestconfig.rootpath / "docs").rglob("*.md")
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        if "tfds.data_source" in block
    ]
    shutil.rmtree(source)
    script += "print(len(pairs), image.shape, mask.shape, mask.max())"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "6 (48, 64, 3) (48, 64, 1) 255"


def test_build_requires_array_record(source, data_dir, without_array_record):
    with pytest.raises(InputError, match="array-record"):
        build_dataset("orssd", source=source, data_dir=data_dir)


def test_train_reports_missing_array_record(
    source, data_dir, tmp_path, without_array_record, assert_cli_error
):
    arguments = build_tiny_arguments(tmp_path / "run", f"data.tfds_dir={data_dir}")
    assert_cli_error([*arguments, "--data", source], "array-record", "Linux", "data.source")

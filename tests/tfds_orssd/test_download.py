import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest

from pdfnet_jax import InputError
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.sources import DataConfig
from pdfnet_jax.data.tfds import build_dataset
from tests.data.helpers import hash_training_data, read_source, write_train_test_pairs
from tests.helpers import get_pair_names, zip_directory
from tfds_orssd.download import ARCHIVES, Archive, compute_blob_id


@pytest.fixture
def source(tmp_path):
    return write_train_test_pairs(tmp_path / "source")


@pytest.fixture
def server_root(tmp_path, source, monkeypatch):
    """The document root of a loopback server that replaces the official host."""
    root = tmp_path / "www"
    paths = [zip_directory(source / split, root / f"{split}.zip") for split in ("train", "test")]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        archives = [Archive(f"{base_url}/{path.name}", compute_blob_id(path)) for path in paths]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(ARCHIVES, "orssd", archives)
        yield root
        server.shutdown()


def test_compute_blob_id_matches_git(tmp_path):
    (tmp_path / "file").write_bytes(b"hello\n")
    assert compute_blob_id(tmp_path / "file") == "ce013625030ba8dba906f756967f9e9ca394464a"


def test_default_source_is_downloaded_and_built(server_root, source, tmp_path):
    splits = read_source(DataConfig(tfds_dir=str(tmp_path / "tfds")))
    assert hash_training_data(splits) == hash_training_data(find_pairs(source))


def test_existing_build_needs_no_download(server_root, source, tmp_path):
    read_source(config := DataConfig(tfds_dir=str(tmp_path / "tfds")))
    shutil.rmtree(server_root)
    shutil.rmtree(tmp_path / "tfds/downloads")
    assert get_pair_names(read_source(config)) == get_pair_names(find_pairs(source))


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [(lambda file: file.write_bytes(b"other"), "blob ID"), (Path.unlink, r"404.*data\.source")],
    ids=["corrupt", "missing"],
)
def test_failed_download_leaves_no_files(server_root, tmp_path, corrupt, pattern):
    corrupt(server_root / "train.zip")
    with pytest.raises(InputError, match=f"train.zip: .*{pattern}"):
        build_dataset("orssd", data_dir=tmp_path / "tfds")
    assert not [path for path in (tmp_path / "tfds").rglob("*") if path.is_file()]

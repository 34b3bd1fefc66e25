import zipfile

import pytest

from pdfnet_jax import InputError
from pdfnet_jax.data.listing import list_source
from tests.helpers import write_pairs, zip_directory


def test_list_source_rejects_truncated_zip(tmp_path):
    path = zip_directory(write_pairs(tmp_path / "data"), tmp_path / "data.zip")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"data.zip: .*zip archive"):
        list_source(path)


@pytest.mark.parametrize("method", ["ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"])
def test_list_source_rejects_corrupt_zip_member(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", getattr(zipfile, method)) as archive:
        archive.writestr("images/a.png", bytes(range(256)) * 99)
    content = path.read_bytes()
    path.write_bytes(content[:46] + b"\xff" * 20 + content[66:])
    with pytest.raises(InputError, match=r"a.zip: .*zip archive"):
        list_source(path)

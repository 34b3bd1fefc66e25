import pytest

from tests.geo.helpers import SQUARE_IMAGE
from tests.helpers import run_cli, write_raster


@pytest.mark.usefixtures("brightness_detector")
def test_unsupported_image_is_logged_as_skipped(tmp_path, capsys):
    write_raster(tmp_path / "in/a.tif", SQUARE_IMAGE)
    (tmp_path / "in/b.ecw").touch()
    assert run_cli("predict", tmp_path / "in", "--out", tmp_path) == 0
    assert "b.ecw" in capsys.readouterr().err

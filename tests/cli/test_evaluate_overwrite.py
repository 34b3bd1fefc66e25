import pytest

from pdfnet_jax.data.synthetic import draw_scene
from tests.helpers import read_directory, run_cli, save_image

SUFFIXES = {
    "json": "json",
    "csv": "csv",
    "markdown": "md",
    "latex": "tex",
    "per-image": "tsv",
    "curves": "pdf",
    "report": "html",
}


@pytest.fixture
def command(tmp_path):
    for directory in ("maps", "masks"):
        save_image(tmp_path / directory / "a.png", draw_scene(0, (64, 64))[0][..., 0] > 128)
    return ["evaluate", tmp_path / "maps", "--masks", tmp_path / "masks"]


def test_evaluate_replaces_own_results(command, tmp_path):
    options = [f"--{name}={tmp_path}/results.{suffix}" for name, suffix in SUFFIXES.items()]
    assert [run_cli(*command, *options) for _ in range(2)] == [0, 0]


def test_edited_result_requires_overwrite(command, tmp_path, assert_cli_error):
    path = tmp_path / "results.md"
    assert run_cli(*command, "--markdown", path) == 0
    path.write_text(edited := path.read_text() + "My conclusions.")
    assert_cli_error([*command, "--markdown", path], "results.md", "--overwrite")
    assert path.read_text() == edited
    assert run_cli(*command, "--markdown", path, "--overwrite") == 0


def test_result_of_other_format_requires_overwrite(command, tmp_path, assert_cli_error):
    assert run_cli(*command, "--json", tmp_path / "results.json") == 0
    before = read_directory(tmp_path)
    assert_cli_error([*command, "--csv", tmp_path / "results.json"], "results.json", "--overwrite")
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("name", ["maps/a.pgw", "masks/a.png.aux.xml"])
def test_evaluate_never_writes_sidecar(command, tmp_path, assert_cli_error, name):
    (tmp_path / "maps/a.pgw").write_text("2\n0\n0\n-2\n1\n1\n")
    before = read_directory(tmp_path)
    assert_cli_error([*command, "--csv", tmp_path / name, "--overwrite"], name)
    assert read_directory(tmp_path) == before

"""A batch resumes, and replaces or deletes only its own outputs."""

import numpy as np
import pytest

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.errors import InputError
from pdfnet_jax.inference import batch, jobs
from tests.helpers import read_directory, run_cli, save_image, write_raster

IMAGE = draw_scene(0, (64, 64))[0]

pytestmark = pytest.mark.usefixtures("brightness_detector")


@pytest.fixture
def command(tmp_path):
    write_raster(tmp_path / "in/a.tif", IMAGE)
    write_raster(tmp_path / "in/b.tif", IMAGE[::-1])
    return ["predict", tmp_path / "in", "--out", tmp_path / "out"]


def get_mtimes(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.iterdir()}


@pytest.mark.parametrize("options", [["--polygons"], ["--polygon-format=gpkg", "--overwrite"]])
def test_rerun_writes_only_missing_outputs(command, tmp_path, capsys, options):
    if "--overwrite" in options:
        save_image(tmp_path / "in/c.png", IMAGE)
    assert run_cli(*command, *options, "--overlay") == 0
    before, deleted = get_mtimes(tmp_path / "out"), {"a.overlay.png", "b.tif"}
    for name in deleted:
        (tmp_path / "out" / name).unlink()
    (tmp_path / "in").rename(tmp_path / "moved")
    assert run_cli("predict", tmp_path / "moved", *command[2:], *options, "--overlay") == 0
    assert {name for name, _ in get_mtimes(tmp_path / "out").items() - before.items()} == deleted
    assert run_cli("predict", tmp_path / "moved", *command[2:], *options) == 0
    assert "already current" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    "option",
    [
        "--window=40",
        "--object-size=20",
        "--model=large",
        "--average-views",
        "--bands=3,2,1",
        "--threshold=0.9",
        "--aoi=500000,5999900,500100,6000000",
    ],
)
def test_output_is_stale_after_option_change(command, assert_cli_error, option):
    assert run_cli(*command, "--polygons") == 0
    assert_cli_error([*command, "--polygons", option], "exists", "--overwrite")


def test_output_is_stale_after_input_change(command, tmp_path, assert_cli_error):
    assert run_cli(*command) == 0
    (tmp_path / "in/b.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32634</SRS></PAMDataset>")
    assert_cli_error(command, "b.tif", "exists")
    write_raster(tmp_path / "in/a.tif", IMAGE[:, ::-1])
    assert_cli_error(command, "a.tif", "1 more")


def test_output_is_stale_after_package_upgrade(command, monkeypatch, assert_cli_error):
    assert run_cli(*command) == 0
    monkeypatch.setattr(jobs, "version", lambda _: "99.0")
    assert_cli_error(command, "a.tif", "--overwrite")


def test_new_map_deletes_stale_outputs_and_keeps_user_files(command, tmp_path, capsys):
    assert run_cli(*command, "--polygons", "--overlay", "--window=64") == 0
    edited = tmp_path / "out/b.geojson"
    edited.write_text(edited.read_text().replace('"pixels"', '"checked": true, "pixels"'))
    (tmp_path / "out/a.gpkg").write_text("user labels")
    assert run_cli(*command, "--window=40", "--overwrite") == 0
    assert get_mtimes(tmp_path / "out").keys() == {"a.tif", "a.gpkg", "b.tif", "b.geojson"}
    assert "b.geojson" in capsys.readouterr().err


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_concurrently_written_map_is_kept(command, tmp_path, monkeypatch, has_hard_links):
    write_map = batch.write_map

    def write_map_with_race(path, *arguments):
        write_map(path, *arguments)
        if path.name == "a.tif":
            (tmp_path / "out/a.tif").write_text("another run")

    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(batch, "write_map", write_map_with_race)
    if not has_hard_links:
        monkeypatch.setattr(type(tmp_path), "hardlink_to", raise_permission_error)
    assert run_cli(*command, "--polygons") == 1
    assert (tmp_path / "out/a.tif").read_text() == "another run"
    assert get_mtimes(tmp_path / "out").keys() == {"a.tif", "b.tif", "b.geojson"}


def test_existing_file_requires_overwrite(tmp_path, assert_cli_error):
    inputs = [save_image(tmp_path / name, IMAGE) for name in ("a.jpg", "b.jpg")]
    command = ["predict", *inputs, "--out", tmp_path]
    mask = save_image(tmp_path / "b.png", np.eye(4, dtype=bool))
    before = read_directory(tmp_path)
    assert_cli_error(command, "b.png", "--overwrite")
    assert read_directory(tmp_path) == before
    assert run_cli(*command, "--overwrite") == 0
    assert mask.read_bytes() != before[mask]


@pytest.mark.parametrize("output_directory", ["in", "link", "in/../in"])
def test_output_never_replaces_image(tmp_path, assert_cli_error, output_directory):
    save_image(tmp_path / "in/a.png", IMAGE)
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = read_directory(tmp_path / "in")
    command = ["predict", tmp_path / "in", "--out", tmp_path / output_directory, "--overwrite"]
    assert_cli_error(command, "a.png", "is an input")
    assert read_directory(tmp_path / "in") == before


def test_output_never_replaces_scene(tmp_path, assert_cli_error):
    scene = write_raster(tmp_path / "a.tif", IMAGE)
    assert_cli_error(["predict", scene, "--out", tmp_path, "--overwrite"], "a.tif", "is an input")


def test_colliding_maps_fail(tmp_path, assert_cli_error):
    inputs = [save_image(tmp_path / name, IMAGE) for name in ("a.jpg", "a.bmp")]
    assert_cli_error(["predict", *inputs, "--out", tmp_path / "o", "--overwrite"], "a.jpg", "a.bmp")


def test_colliding_overlays_fail(tmp_path, assert_cli_error):
    inputs = write_raster(tmp_path / "a.tif", IMAGE), save_image(tmp_path / "a.jpg", IMAGE)
    assert_cli_error(["predict", *inputs, "--out", tmp_path / "o", "--overlay"], "a.overlay.png")


def test_own_outputs_are_not_inputs(command, tmp_path):
    save_image(tmp_path / "in/c.jpg", IMAGE)
    nested_command = [*command, "--overlay", "--out", tmp_path / "in/results"]
    assert run_cli(*nested_command) == 0
    before = read_directory(tmp_path)
    assert run_cli(*nested_command) == 0
    assert read_directory(tmp_path) == before


def test_header_error_fails_job_without_plain_map(command, tmp_path, monkeypatch, capsys):
    def raise_transient_error(image):
        raise InputError(f"{image}: status 503")

    monkeypatch.setattr(jobs, "read_header", raise_transient_error)
    assert run_cli(*command) == 1
    assert "503" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

"""Vector files, as `open_output` writes them and `read_features` reads them."""

import errno
import os
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely

from pdfnet_jax.errors import InputError, OutputExistsError
from pdfnet_jax.geo.georeference import WGS84
from pdfnet_jax.io.files import LAYER_SUFFIXES
from pdfnet_jax.io.output import open_output
from pdfnet_jax.io.provenance import Provenance, read_provenance
from pdfnet_jax.io.vectors import list_layers, read_features, write_polygons
from tests.helpers import read_directory, write_boxes

NAMES = ["a!b", "a;b", "x!y;z/a", "x.zip!/a", "a?", "a#b%20", os.fsdecode(b"caf\xe9")]


def write_layer(path, count=2, *, overwrite=True, layer="objects"):
    polygons = shapely.box(np.arange(count), 0, np.arange(count) + 0.5, 1)
    provenance = str(Provenance(*[f"{count:024}"] * 4))
    with open_output(path, overwrite=overwrite) as temporary_path:
        write_polygons(temporary_path, polygons, {"n": np.arange(count)}, WGS84, provenance, layer)
    return path


def count_features(path, layer=None):
    return len(read_features(path, layer).polygons)


def leave_write_ahead_log(path, statement):
    """Run `statement` as a GIS that crashes before it moves the change into the database."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute(statement)
        contents = read_directory(path.parent)
    for file, content in contents.items():
        file.write_bytes(content)


@pytest.fixture
def project(tmp_path):
    return write_layer(write_layer(tmp_path / "my!project.gpkg", 5, layer="berths"))


@pytest.mark.parametrize("name", NAMES, ids=ascii)
@pytest.mark.parametrize("suffix", LAYER_SUFFIXES)
def test_vector_path_may_have_any_character(tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(tmp_path)
    path = write_layer(Path("out", name + suffix))
    assert {file.with_suffix(suffix) for file in read_directory(Path())} == {path}
    if suffix not in (".csv", ".parquet"):
        assert read_features(path).fields["n"].tolist() == [0, 1]


@pytest.mark.parametrize("name", ["ALL.SHP", "All.Shp", "ALL.GPKG", "ALL.GeoJSON"])
def test_vector_suffix_may_have_any_case(tmp_path, name):
    path = write_layer(write_layer(tmp_path / name), 3)
    assert (count_features(path), read_features(path).crs) == (3, WGS84)


def test_overwrite_removes_sidecars_of_other_case(tmp_path):
    for name in ("ALL.dbf", "ALL.QIX"):
        (tmp_path / name).write_text("stale")
    write_layer(tmp_path / "ALL.SHP")
    assert b"stale" not in read_directory(tmp_path).values()


def test_overwrite_replaces_only_own_layer(project):
    write_layer(project, 3)
    assert {name: count_features(project, name) for name in list_layers(project)} == {
        "berths": 5,
        "objects": 3,
    }


def test_overwrite_keeps_table_in_write_ahead_log(tmp_path):
    path = write_layer(tmp_path / "a.gpkg")
    leave_write_ahead_log(path, "CREATE TABLE layer_styles AS SELECT CAST('red' AS TEXT) AS color")
    assert count_features(write_layer(path, 3)) == 3
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT * FROM layer_styles").fetchall() == [("red",)]


def test_geopackage_with_other_layer_requires_overwrite(project):
    original = project.read_bytes()
    with pytest.raises(OutputExistsError):
        write_layer(project, overwrite=False)
    assert project.read_bytes() == original


def test_locked_geopackage_is_unchanged(project, monkeypatch):
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
    with closing(sqlite3.connect(project)) as database:
        database.execute("BEGIN IMMEDIATE")
        with pytest.raises(OSError, match="locked"):
            write_layer(project, 3)
    assert count_features(project, "objects") == 2


@pytest.mark.parametrize("is_deleted", [False, True])
def test_stale_write_ahead_log_is_not_applied(tmp_path, is_deleted):
    path = write_layer(tmp_path / "a.gpkg")
    leave_write_ahead_log(path, "DELETE FROM objects")
    if is_deleted:
        path.unlink()
    write_layer(path, 3, overwrite=not is_deleted)
    assert list(tmp_path.iterdir()) == [path]
    assert count_features(path) == 3


def test_edit_in_write_ahead_log_is_not_up_to_date(tmp_path):
    path = write_layer(tmp_path / "a.gpkg")
    shutil.copy(path, tmp_path / "a.gpkg-wal")
    assert read_provenance(path) is None


def test_overwrite_replaces_truncated_geopackage(tmp_path):
    path = write_layer(tmp_path / "a.gpkg")
    path.write_bytes(path.read_bytes()[:5000])
    assert count_features(write_layer(path, 3)) == 3


@pytest.mark.parametrize("layer", [None, "piers"])
def test_read_features_lists_layers_in_error(project, layer):
    with pytest.raises(InputError, match="berths"):
        read_features(project, layer)


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp"])
def test_read_features_keeps_multipolygon_and_drops_empty(tmp_path, suffix):
    parts = shapely.MultiPolygon([shapely.box(0, 0, 1, 1), shapely.box(2, 0, 3, 1)])
    columns = {"n": [None, 1, 2], "geometry": [parts, None, shapely.Polygon()]}
    geopandas.GeoDataFrame(columns, crs=4326).to_file(path := tmp_path / f"a{suffix}")
    features = read_features(path)
    assert shapely.equals(features.polygons, parts).tolist() == [True]
    assert features.fields["n"].tolist() == [None]


def test_read_features_applies_write_ahead_log_of_staged_copy(tmp_path):
    path = write_boxes(tmp_path / "a.gpkg", [(0, 0, 1, 1), (2, 2, 3, 3)])
    leave_write_ahead_log(path := path.rename(tmp_path / "a!.gpkg"), "DELETE FROM a WHERE fid = 1")
    assert count_features(path) == 1


def test_open_output_describes_error_without_errno(tmp_path):
    with pytest.raises(OSError, match="encoder failed") as caught, open_output(tmp_path / "a.png"):
        raise OSError("encoder failed")
    assert (caught.value.errno, caught.value.strerror) == (errno.EIO, "encoder failed")

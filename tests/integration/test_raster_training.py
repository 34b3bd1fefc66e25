"""Training on georeferenced tiles and polygon labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely

import pdfnet_jax
from pdfnet_jax import InputError
from pdfnet_jax.data import examples
from pdfnet_jax.data.augment import AugmentConfig, augment_example
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.examples import prepare_training_data
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.geo.bands import BandConfig
from pdfnet_jax.train.losses import binary_cross_entropy, iou_loss
from tests.helpers import (
    GRID,
    build_smoke_arguments,
    build_tiny_arguments,
    read_run_model,
    read_scene,
    run_cli,
    save_image,
    write_raster,
)
from tests.train.helpers import build_start_override

IMAGE, MASK = draw_scene(0, (64, 64))


def write_labels(path, mask, crs):
    shapes = rasterio.features.shapes(mask.astype(np.uint8), mask, transform=GRID)
    reprojected = [rasterio.warp.transform_geom("EPSG:32633", crs, shape) for shape, _ in shapes]
    path.parent.mkdir(exist_ok=True)
    geometries = shapely.to_wkb([shapely.geometry.shape(shape) for shape in reprojected])
    pyogrio.raw.write(str(path), geometries, [], [], geometry_type="Polygon", crs=crs)


def write_raster_pair(root, name, image):
    write_raster(root / f"images/{name}.tif", image)
    save_image(root / f"masks/{name}.png", MASK)


def load_training_data(root, **options):
    return prepare_training_data(find_pairs(root), size=64, validation_fraction=0.0, **options)


@pytest.mark.parametrize(
    ("filename", "crs"),
    [
        ("labels/a.geojson", "EPSG:4326"),
        ("images/a.geojson", "EPSG:32633"),
        ("labels.gpkg", "EPSG:3857"),
        ("labels/ships.shp", "EPSG:32634"),
    ],
)
def test_polygon_labels_are_reprojected_and_rasterized(tmp_path, filename, crs):
    write_raster(tmp_path / "images/a.tif", IMAGE)
    write_labels(tmp_path / filename, MASK, crs)
    np.testing.assert_array_equal(load_training_data(tmp_path).train[0].mask, 255 * MASK)


def test_polygon_labels_require_georeferenced_image(tmp_path):
    write_labels(tmp_path / "labels/a.shp", MASK, "EPSG:4326")
    save_image(tmp_path / "images/a.tif", IMAGE)
    with pytest.raises(InputError, match="CRS"):
        load_training_data(tmp_path)


def test_polygon_labels_must_intersect_image(tmp_path):
    write_labels(tmp_path / "labels/a.shp", MASK, "EPSG:4326")
    write_raster(tmp_path / "images/a.tif", IMAGE, crs="EPSG:32634")
    with pytest.raises(InputError, match="object"):
        load_training_data(tmp_path)


def test_corrupt_label_file_is_rejected(tmp_path):
    write_labels(tmp_path / "labels/a.shp", MASK, "EPSG:4326")
    write_raster(tmp_path / "images/a.tif", IMAGE, crs="EPSG:32634")
    (tmp_path / "labels/a.shp").write_text("{")
    with pytest.raises(InputError, match=r"a\.shp.*GeoJSON"):
        load_training_data(tmp_path)


def test_tiles_use_one_contrast_stretch(tmp_path):
    write_raster_pair(tmp_path, "a", IMAGE * np.uint16(9))
    write_raster_pair(tmp_path, "b", IMAGE * np.uint16(27))
    dim_mean, bright_mean = (example.image.mean() for example in load_training_data(tmp_path).train)
    assert bright_mean > 2 * dim_mean


def test_tiles_must_have_same_dtype(tmp_path):
    write_raster_pair(tmp_path, "a", IMAGE * np.uint16(9))
    write_raster_pair(tmp_path, "b", IMAGE * np.float32(0.001))
    with pytest.raises(InputError) as error:
        load_training_data(tmp_path)
    assert all(text in str(error.value) for text in ("b.tif", "float32", "a.tif", "uint16"))


def test_resume_reuses_stored_stretch(tmp_path, monkeypatch):
    write_raster_pair(data_directory := tmp_path / "data", "a", IMAGE * np.uint16(9))
    command = [*build_tiny_arguments(tmp_path / "run", "train.steps=2"), "--data", data_directory]
    with monkeypatch.context() as patch:  # Simulate a release that inferred another stretch.
        band_config = BandConfig(3, "uint16", (1, 2, 3), (5.0, 999.0))
        patch.setattr(examples, "infer_band_config", lambda *_: band_config)
        assert run_cli(*command, "--time-limit", 0) == 0
    assert run_cli(*command) == 0
    assert read_run_model(tmp_path / "run").input_scaling["sensor"]["stretch"] == [5, 999]


@pytest.mark.parametrize("loss", [binary_cross_entropy, iou_loss])
def test_nodata_pixels_have_zero_gradient(tmp_path, loss):
    valid = np.tri(64, dtype=bool)
    write_raster(tmp_path / "images/a.tif", IMAGE * valid[..., None], nodata=0)
    save_image(tmp_path / "masks/a.png", MASK | ~valid)
    example = jax.tree.map(
        lambda x: x[0], load_training_data(tmp_path).get_batch(0, size=1, seed=0)
    )
    sample = augment_example(jax.random.key(0), example, AugmentConfig(flips_and_turns=False))
    compute_gradient = jax.grad(lambda x: loss(x, sample.target[None], sample.weights[None])[0])
    np.testing.assert_array_equal(compute_gradient(jnp.zeros((1, 64, 64)))[0] != 0, valid)


def test_scene_tiling_drops_nodata_tiles(tmp_path):
    scene = np.tile(IMAGE, (1, 48, 1))
    scene[:, 2048:] = 0
    write_raster(tmp_path / "images/a.tif", scene, nodata=0)
    save_image(tmp_path / "masks/a.png", np.tile(MASK, (1, 48)))
    assert [example.name for example in load_training_data(tmp_path).train] == ["a@0,0", "a@0,1024"]


@pytest.fixture(scope="module")
def multispectral_run(smoke_run, tmp_path_factory):
    """A directory with an 8-band scene, its tiles and a run fine-tuned on them, and the mask."""
    root, rng = tmp_path_factory.mktemp("multispectral"), np.random.default_rng(0)
    images, masks = zip(*(draw_scene(1 + 5 * seed, (64, 64)) for seed in range(8)), strict=True)
    scene, mask = rng.integers(0, 60_000, (64, 512, 8), np.uint16), np.hstack(masks)
    scene[..., [4, 2, 1]] = 7 * np.hstack(images).astype(np.uint16) + 300
    write_raster(root / "scene.tif", scene)
    for index, tile in enumerate(np.hsplit(scene, 8)):
        transform = rasterio.Affine(2, 0, GRID.c + 128 * index, 0, -2, GRID.f)
        write_raster(root / f"tiles/{index}.tif", tile, transform=transform)
    write_labels(root / "tiles/labels.geojson", mask, "EPSG:4326")
    overrides = ["data.bands=[5,3,2]", build_start_override(smoke_run)]
    assert run_cli(*build_smoke_arguments(root / "run", *overrides), "--data", root / "tiles") == 0
    return root, mask


def test_multispectral_model_segments_its_scene(multispectral_run, tmp_path):
    root, mask = multispectral_run
    model_path = root / "run/model.safetensors"
    assert run_cli("predict", root / "scene.tif", "--out", tmp_path, "--model", model_path) == 0
    with rasterio.open(tmp_path / "scene.tif") as output:
        predicted = output.read(1) > 127
    assert (predicted & mask).sum() / (predicted | mask).sum() > 0.5


def test_multispectral_model_reproduces_training_preprocessing(multispectral_run):
    root, _ = multispectral_run
    band_config = pdfnet_jax.load(root / "run/model.safetensors").sensor
    expected = load_training_data(root / "tiles", bands=(5, 3, 2)).train[0].image
    actual = read_scene(root / "scene.tif", band_config=band_config)[0][:, :64]
    np.testing.assert_array_equal(actual, expected)

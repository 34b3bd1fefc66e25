from dataclasses import replace

import dask
import dask.array
import distributed
import numpy as np
import pytest
import rioxarray
import xarray

from pdfnet_jax.inference import dask_array
from pdfnet_jax.inference.sliding_window import compute_window_slices
from tests.helpers import GRID, write_raster
from tests.inference.helpers import LOOPBACK_CLUSTER_OPTIONS, draw_bar_grid

PIXELS = draw_bar_grid(350, 500) * np.uint16(9)


@pytest.fixture(autouse=True)
def one_task_per_chunk(monkeypatch):
    """These images are small, so all their chunks would otherwise share one task."""
    monkeypatch.setattr(dask_array, "_MAX_MERGED_TASK_SIZE", 0)


@pytest.fixture
def image():
    return xarray.DataArray(
        np.moveaxis(PIXELS, -1, 0), {"x": np.arange(500) * 2.0}, ("band", "y", "x")
    )


@pytest.fixture
def one_thread_client():
    options = {"n_workers": 1, "processes": False, "set_as_default": False}
    with distributed.Client(**options, **LOOPBACK_CLUSTER_OPTIONS) as client:
        yield client


@pytest.mark.parametrize(
    "options", [{}, {"window": 100}, {"object_size": 90}, {"window": 64, "aoi": (50, 20, 400, 300)}]
)
def test_chunked_array_gives_lazy_map(context_detector, image, options):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed eagerly")):
        lazy_map = context_detector(image.chunk(y=128, x=200), **options)
    eager_map = context_detector(image, **options)
    assert lazy_map.data.npartitions > 1
    xarray.testing.assert_identical(lazy_map.compute(), eager_map)
    assert eager_map.max() > 0.9


def test_chunked_rgba_dataset_matches_eager_map(context_detector, image):
    dataset = image.assign_coords(band=["red", "green", "blue"]).to_dataset("band")
    dataset["alpha"] = ("y", "x"), np.tri(350, 500, dtype=np.uint16)
    lazy_map = context_detector(dataset.chunk(y=200), window=300)
    xarray.testing.assert_identical(lazy_map.compute(), context_detector(dataset, window=300))
    assert not lazy_map.values[dataset["alpha"] == 0].any()


@pytest.mark.parametrize(
    ("options", "is_persisted", "is_large"),
    [
        ({"window": 300}, False, False),
        ({"window": 300}, False, True),
        ({"window": 300}, True, True),
        ({"object_size": 90}, True, True),
    ],
)
def test_lazy_map_completes_on_one_thread(
    context_detector, one_thread_client, image, monkeypatch, options, is_persisted, is_large
):
    if is_large:
        monkeypatch.setattr(dask_array, "_MAX_TASK_INPUT_BYTES", 0)
    chunked = image.chunk(y=200, x=300)
    if is_persisted:
        chunked.data = one_thread_client.persist(chunked.data)
    lazy_map = context_detector(chunked, **options)
    actual = one_thread_client.compute(lazy_map.data).result(timeout=120)
    np.testing.assert_array_equal(actual, context_detector(image, **options))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_lazy_map_of_aoi_is_written_to_zarr_with_crs(context_detector, tmp_path):
    aoi = (*GRID @ (50, 300), *GRID @ (400, 20))
    path = write_raster(tmp_path / "a.tif", PIXELS)
    with rioxarray.open_rasterio(path, chunks={"y": 128, "x": 200}) as image:
        context_detector(image, window=300, aoi=aoi).to_zarr(tmp_path / "map.zarr")
    saliency = xarray.open_zarr(tmp_path / "map.zarr")["saliency"]
    assert saliency.rio.crs.to_epsg() == 32633
    assert saliency.rio.transform() == GRID @ GRID.translation(50, 20)
    np.testing.assert_array_equal(saliency, context_detector(path, window=300, aoi=aoi))


def test_small_chunks_do_not_repeat_windows(context_detector, image, monkeypatch):
    monkeypatch.undo()
    batch_sizes = []

    def count_images(images):
        batch_sizes.append(len(images))
        return context_detector.logits(images)

    lazy_map = replace(context_detector, logits=count_images)(image.chunk(y=100, x=100), window=350)
    assert lazy_map.chunks == ((100, 100, 100, 50), (100,) * 5)
    lazy_map.compute()
    assert sum(batch_sizes) == len(compute_window_slices(500, 350))


def test_large_input_is_not_loaded_during_search(context_detector, monkeypatch):
    monkeypatch.setattr(dask_array, "_MAX_TASK_INPUT_BYTES", 0)
    values = dask.array.ones((3, 400, 400), chunks=100, dtype=np.uint8)
    lazy_map = context_detector(xarray.DataArray(values, dims=("band", "y", "x")))
    dependencies, _ = dask.core.get_deps(dict(dask.optimize(lazy_map.data)[0].dask))
    assert sum(not required_keys for required_keys in dependencies.values()) == 1

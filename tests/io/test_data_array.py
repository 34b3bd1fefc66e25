import numpy as np
import pytest
import rasterio
import rioxarray
import xarray
from rasterio import Affine
from rasterio.control import GroundControlPoint

from pdfnet_jax import InputError
from pdfnet_jax.io.readers import open_scene
from tests.geo.helpers import SQUARE_IMAGE, SQUARE_UINT16, read_pixels, read_valid_mask
from tests.helpers import GRID, read_scene, set_attributes, write_raster

ROTATED_GRID = GRID @ Affine.rotation(25)
IS_VALID = np.tri(64, dtype=bool)
SELECTIONS = {
    "all": ({}, Affine.identity()),
    "crop": ({"y": slice(10, 50), "x": slice(5, 60)}, Affine.translation(5, 10)),
    "flip": ({"y": slice(None, None, -1)}, Affine(1, 0, 0, 0, -1, 64)),
}


def open_written_raster(directory, pixels, **profile):
    with rioxarray.open_rasterio(write_raster(directory / "a.tif", pixels, **profile)) as image:
        return image.load()


def get_georeference(image):
    with open_scene(image) as scene:
        return scene.georeference


@pytest.fixture
def data_array():
    coords = {
        "band": ["blue", "green", "red"],
        "y": GRID.f - 1 - 2 * np.arange(64),
        "x": GRID.c + 1 + 2 * np.arange(64),
        "spatial_ref": ((), 0, {"crs_wkt": rasterio.CRS.from_epsg(32633).to_wkt()}),
    }
    return xarray.DataArray(SQUARE_IMAGE[..., ::-1], coords, ("y", "x", "band"))


@pytest.fixture
def data_array_saliency(brightness_detector, data_array):
    image = data_array.transpose("band", "x", "y").expand_dims(time=[3])
    return brightness_detector(image, window="128m")


def test_data_array_prediction_matches_array(brightness_detector, data_array_saliency):
    np.testing.assert_array_equal(data_array_saliency, brightness_detector(SQUARE_IMAGE))


def test_data_array_prediction_preserves_coordinates(data_array, data_array_saliency):
    xarray.testing.assert_equal(data_array_saliency.x.drop_vars("time"), data_array.x)


def test_data_array_prediction_is_cropped_to_aoi(brightness_detector, data_array):
    saliency = brightness_detector(data_array, aoi=(GRID.c, GRID.f - 80, GRID.c + 100, GRID.f))
    assert saliency.dims == ("y", "x")
    assert saliency.shape == (40, 50)
    assert saliency.y[-1] == GRID.f - 79


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("grid", [GRID, ROTATED_GRID], ids=["north_up", "rotated"])
def test_data_array_has_transform_of_file(tmp_path, grid, selection):
    indexers, offset = SELECTIONS[selection]
    image = open_written_raster(tmp_path, SQUARE_IMAGE, transform=grid).isel(indexers)
    assert get_georeference(image).transform.almost_equals(grid @ offset)


def test_coarsened_data_array_has_scaled_transform(tmp_path):
    image = open_written_raster(tmp_path, SQUARE_IMAGE).coarsen(x=2, y=2).mean()
    assert get_georeference(image).transform == GRID @ Affine.scale(2)


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("registration", [0, 0.5], ids=["corner", "center"])
def test_stackstac_array_is_not_shifted(registration, selection):
    indexers, offset = SELECTIONS[selection]
    xs, ys = GRID @ ((np.arange(64) + registration,) * 2)
    attrs = {"crs": "EPSG:32633", "transform": GRID}
    image = xarray.DataArray(SQUARE_IMAGE, {"y": ys, "x": xs}, ("y", "x", "band"), attrs=attrs)
    assert get_georeference(image.isel(indexers)).transform == GRID @ offset


def test_data_array_keeps_control_points(tmp_path):
    gcps = [GroundControlPoint(r, c, *ROTATED_GRID @ (c, r)) for r in (0, 64) for c in (0, 64)]
    image = open_written_raster(tmp_path, SQUARE_IMAGE, transform=None, gcps=gcps)
    actual = get_georeference(image).to_map(np.array([[5.0, 10]]))
    np.testing.assert_allclose(actual, [ROTATED_GRID @ (5, 10)], 0, 1e-3)


def test_data_array_rejects_uneven_coordinates(data_array):
    with pytest.raises(InputError, match=r"\bx coordinates"):
        read_pixels(data_array.isel(x=[*range(20), *range(40, 64)]))


@pytest.mark.parametrize("marker", ["alpha", "nodata"])
def test_data_array_has_nodata_of_file(tmp_path, marker):
    pixels = SQUARE_IMAGE.clip(1) * IS_VALID[..., None]
    if marker == "alpha":
        image = open_written_raster(tmp_path, np.dstack([SQUARE_IMAGE, IS_VALID * np.uint8(255)]))
    else:
        image = open_written_raster(tmp_path, pixels, nodata=0)
    with open_scene(image, has_mask=True) as scene:
        np.testing.assert_array_equal(scene.read(np.s_[0:64, 0:64])[1], IS_VALID)


def test_data_array_band_named_alpha_marks_nodata():
    pixels = np.dstack([IS_VALID * SQUARE_IMAGE[..., 0].clip(1), SQUARE_IMAGE])
    image = xarray.DataArray(pixels, {"band": ["Alpha", "R", "G", "B"]}, ("y", "x", "band"))
    np.testing.assert_array_equal(read_valid_mask(image), IS_VALID)


def test_data_array_band_names_follow_band_selection(tmp_path):
    edit = set_attributes(descriptions=["blue", "green", "red"])
    image = open_written_raster(tmp_path, SQUARE_IMAGE[..., ::-1], edit=edit)
    np.testing.assert_array_equal(read_pixels(image.sel(band=[3, 2, 1])), SQUARE_IMAGE)


@pytest.mark.filterwarnings("ignore:Transform that is non-rectilinear")
@pytest.mark.parametrize("grid", [GRID, ROTATED_GRID], ids=["north_up", "rotated"])
def test_map_can_be_written_as_geotiff(brightness_detector, tmp_path, grid):
    image = open_written_raster(tmp_path, SQUARE_IMAGE, transform=grid)
    brightness_detector(image[:, 10:, 5:], window=64).rio.to_raster(tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as dataset:
        assert dataset.crs.to_epsg() == 32633
        assert dataset.transform.almost_equals(grid @ Affine.translation(5, 10))


def test_prediction_leaves_input_unchanged(brightness_detector, data_array):
    original = data_array.copy(deep=True)
    brightness_detector(data_array, window=64)
    xarray.testing.assert_identical(data_array, original)
    assert data_array.encoding == {}


def test_data_array_finds_grid_mapping_by_any_name(data_array):
    assert get_georeference(data_array.rename(spatial_ref="crs")).crs.to_epsg() == 32633


@pytest.mark.parametrize("layout", ["variable_per_band", "one_variable", "crs_variable"])
def test_dataset_matches_data_array(brightness_detector, data_array, layout):
    dataset = data_array.to_dataset(
        **{"name": "a"} if layout == "one_variable" else {"dim": "band"}
    )
    dataset = dataset.reset_coords() if layout == "crs_variable" else dataset
    actual, expected = (brightness_detector(image, window=64) for image in (dataset, data_array))
    xarray.testing.assert_identical(actual, expected)


def test_dataset_rejects_variables_of_different_shapes(data_array):
    with pytest.raises(InputError, match=r"Dataset.*image.*mask"):
        read_pixels(xarray.Dataset({"image": data_array, "mask": data_array.max("band")}))


def test_chunked_data_array_matches_array():
    pixels = np.tile(SQUARE_UINT16, (17, 17, 1))
    image = xarray.DataArray(pixels, dims=("y", "x", "band")).chunk(y=500, x=600, band=1)
    np.testing.assert_array_equal(read_scene(image)[0], read_pixels(pixels))

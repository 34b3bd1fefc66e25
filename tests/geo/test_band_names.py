import numpy as np
import pytest

from pdfnet_jax import InputError
from pdfnet_jax.geo.bands import Band, BandConfig, select_bands
from tests.geo.helpers import SMALL_IMAGE, read_pixels
from tests.helpers import set_attributes, write_raster


def select_named_bands(names, band_config=BandConfig()):
    band_metadata = [Band(description=name) for name in names.split(";")]
    return select_bands(band_metadata, "uint16", (), band_config, "a.tif")[0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("B2;B3;B4;B8", (3, 2, 1)),
        ("B01;B02;B03;B04", (4, 3, 2)),
        ("b02;b03;b04", (3, 2, 1)),
        ("B02_10m;B03_10m;B04_10m;B08_10m", (3, 2, 1)),
        ("B1;B2;B3;B4;B5;B6;B7;B8;B8A;B9;B11;B12", (4, 3, 2)),
        (";".join(f"B{n}, central wavelength 1 nm" for n in (8, 2, 3, 4)), (4, 3, 2)),
        ("SR_B1;SR_B2;SR_B3;SR_B4;SR_B5;SR_B6;SR_B7", (4, 3, 2)),
        ("B1;B2;B3;B4;B5;B6;B7;B8;B9;B10;B11;QA_PIXEL", (4, 3, 2)),
        ("SR_B1;SR_B2;SR_B3;SR_B4;SR_B5;SR_B7", (3, 2, 1)),
        (";".join(f"LE07_L2SP_196023_SR_B{n}" for n in (1, 2, 3, 4)), (3, 2, 1)),
        ("B3;B2;B1", (1, 2, 3)),
        ("B8;B4;B3", (1, 2, 3)),
        ("b1;b2;b3;b4", (1, 2, 3)),
        ("Band 1;Band 2;Band 3;Band 4", (1, 2, 3)),
    ],
)
def test_select_bands_follows_sensor_names(names, expected):
    assert select_named_bands(names) == expected


@pytest.mark.parametrize("names", ["B1;B2;B3", "B1;B2;B3;B4", "SR_B1;SR_B2;SR_B3;SR_B4"])
def test_select_bands_rejects_ambiguous_names(names):
    with pytest.raises(InputError, match=r"a\.tif.*B1.*`bands`"):
        select_named_bands(names)


@pytest.mark.parametrize("names", ["B2;B3;B4;B8", "B1;B2;B3;B4"])
def test_select_bands_keeps_bands_of_older_model(names):
    assert select_named_bands(names, BandConfig(4, "uint16", (4, 3, 2), roles=("",) * 4)) == (
        4,
        3,
        2,
    )


def test_sensor_names_override_default_color_tags(tmp_path):
    edit = set_attributes(descriptions=["B2", "B3", "B4"])
    path = write_raster(tmp_path / "a.tif", SMALL_IMAGE[..., ::-1], edit=edit)
    np.testing.assert_array_equal(read_pixels(path), SMALL_IMAGE)

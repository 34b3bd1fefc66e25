import os
import sys

import numpy as np
import pytest

from pdfnet_jax.inference.inputs import find_images
from pdfnet_jax.io.readers import read_header
from tests.geo.helpers import BOX_IMAGE, read_pixels
from tests.helpers import run_cli, save_image, write_raster

GRANULE, SCENE = "L2A.SAFE/GRANULE/L2A_T33SVV", "T33SVV_20240601T100031"
LANDSAT_SCENE = "LC08_L2SP_196023_20240601_20240611_02_T1"
BAND_NAMES = ("B04", "B03", "B02")


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize("suffix", ["", ".jp2", "_10m.jp2"])
def test_find_images_gives_one_scene_for_safe_product(tmp_path, suffix):
    names = [f"IMG_DATA/R{m}m/{SCENE}_{band}_{m}m.jp2" for m in (10, 20, 60) for band in BAND_NAMES]
    masks = [
        f"QI_DATA/MSK_{kind}_{band}.jp2" for kind in ("DETFOO", "QUALIT") for band in BAND_NAMES
    ]
    create_files(tmp_path / GRANULE, names + masks)
    ((scene, _),) = find_images([tmp_path], [band + suffix for band in BAND_NAMES])
    assert scene.files == tuple(tmp_path / GRANULE / name for name in names[:3])


@pytest.mark.parametrize(
    "name",
    [
        f"{GRANULE}/QI_DATA/MSK_CLDPRB_20m.jp2",
        f"{GRANULE}/IMG_DATA/R20m/{SCENE}_SCL_20m.jp2",
        "L2A.SAFE/HTML/banner_1.png",
        f"{LANDSAT_SCENE}_QA_PIXEL.TIF",
        "20240601_100031_00_2479_3B_udm2.tif",
    ],
)
def test_find_images_skips_auxiliary_file(tmp_path, name):
    create_files(tmp_path, [name, f"{LANDSAT_SCENE}_SR_B4.TIF"])
    assert [name for _, name in find_images([tmp_path])] == [f"{LANDSAT_SCENE}_SR_B4"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems require Unicode file names.")
@pytest.mark.usefixtures("brightness_detector")
@pytest.mark.parametrize("relative_path", [b"caf\xe9.tif", b"caf\xe9/a.tif", b"caf\xe9.png"])
def test_latin_1_path_gets_georeferenced_map(tmp_path, relative_path):
    path = tmp_path / "in" / os.fsdecode(relative_path)
    path.parent.mkdir(parents=True)
    if path.suffix == ".png":
        save_image(path, BOX_IMAGE).with_suffix(".pgw").write_text("2\n0\n0\n-2\n1\n1\n")
    else:
        write_raster(tmp_path / "a.tif", BOX_IMAGE).rename(path)
    assert run_cli("predict", tmp_path / "in", "--out", tmp_path / "out", "--window", 64) == 0
    map_path = (tmp_path / "out" / os.fsdecode(relative_path)).with_suffix(".tif")
    assert read_header(map_path).is_georeferenced
    np.testing.assert_array_equal(read_pixels(map_path) > 127, BOX_IMAGE > 127)

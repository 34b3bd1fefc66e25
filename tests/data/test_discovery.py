import itertools
import shutil

import pytest
from PIL import Image

from pdfnet_jax import InputError
from pdfnet_jax.data.discovery import find_pairs
from pdfnet_jax.data.pairs import hash_pairs
from tests.data.helpers import SPLIT_STEMS
from tests.helpers import get_pair_names, save_image, write_pairs, zip_directory

LAYOUTS = [
    ("{}-images", "{}-labels"),
    ("Image-{}", "GT-{}"),
    ("{}/image", "{}/GT"),
    ("{}/images", "{}/lables"),
    ("{}set/image", "{}set/mask"),
    ("{1}Dataset/image {0}", "{1}Dataset/GT{0}"),
    ("images/{}", "masks/{}"),
]
EXPORT_LAYOUTS = {
    "voc": ["JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png"],
    "labelme voc": [
        "JPEGImages/{}.jpg",
        "SegmentationClassPNG/{}.png",
        "SegmentationClassVisualization/{}.jpg",
    ],
    "labelme": ["{}_json/img.png", "{}_json/label.png", "{}_json/label_viz.png"],
    "mmseg": ["img_dir/train/{}.png", "ann_dir/train/{}.png"],
    "cityscapes": [
        "leftImg8bit/train/ulm/{}_leftImg8bit.png",
        "gtFine/train/ulm/{}_gtFine_labelIds.png",
        "gtFine/train/ulm/{}_gtFine_color.png",
    ],
    "camvid": ["train/{}.png", "trainannot/{}.png"],
    "camvid colors": ["train/{}.png", "train_labels/{}_L.png"],
    "roboflow": ["train/{}_jpg.rf.1a.jpg", "train/{}_jpg.rf.1a_mask.png"],
    "deepglobe": ["train/{}_sat.jpg", "train/{}_mask.png", "test/9{}_sat.jpg"],
    "loveda": ["Train/Urban/images_png/{}.png", "Train/Urban/masks_png/{}.png"],
    "nnunet": ["imagesTr/ship_{}_0000.png", "labelsTr/ship_{}.png"],
    "supervisely": ["ds/img/{}.jpg", "ds/masks_machine/{}.png", "ds/masks_human/{}.png"],
    "duts": ["DUTS-TR/DUTS-TR-Image/{}.jpg", "DUTS-TR/DUTS-TR-Mask/{}.png"],
    "prefixes": ["images/image_{}.jpg", "masks/mask_{}.png"],
    "bare prefixes": ["img{}.png", "mask{}.png"],
    "suffixes": ["images/{}.tif", "labels/{}_seg.tif"],
}


def write_layout(root, layout=LAYOUTS[0]):
    for split, stems in SPLIT_STEMS.items():
        write_pairs(root, *(name.format(split, split.title()) for name in layout), map(int, stems))
    return root


@pytest.fixture(scope="module")
def expected_hash(tmp_path_factory):
    return hash_pairs(find_pairs(write_layout(tmp_path_factory.mktemp("reference"))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("parent", ["", "ORSSD", "my-test-images"])
def test_find_pairs_is_independent_of_layout(tmp_path, layout, parent, expected_hash):
    write_layout(tmp_path / "data" / parent, layout)
    for source in (tmp_path / "data", zip_directory(tmp_path / "data", tmp_path / "data.zip")):
        assert get_pair_names(find_pairs(source)) == SPLIT_STEMS
        assert hash_pairs(find_pairs(source)) == expected_hash


@pytest.mark.parametrize("tool", EXPORT_LAYOUTS)
def test_find_pairs_supports_export_layouts(tmp_path, tool):
    templates, numbers = EXPORT_LAYOUTS[tool], (1, 12)
    for template, number in itertools.product(templates, numbers):
        save_image(tmp_path / template.format(number), Image.new("L", (4, 4)))
    (pairs,) = find_pairs(tmp_path).values()
    assert {(pair.image, pair.mask) for pair in pairs} == {
        tuple(tmp_path / template.format(number) for template in templates[:2])
        for number in numbers
    }


@pytest.mark.parametrize("parent", ["", "ORSSD", "ORSSD-{}"])
def test_find_pairs_takes_splits_from_zip_names(tmp_path, parent):
    for split, stems in SPLIT_STEMS.items():
        write_pairs(tmp_path / split / parent.format(split), seeds=map(int, stems))
        zip_directory(tmp_path / split, tmp_path / "zips" / f"{split}.zip")
    assert get_pair_names(find_pairs(tmp_path / "zips")) == SPLIT_STEMS


@pytest.mark.parametrize("suffix", ["", "_mask"])
def test_find_pairs_supports_masks_in_image_directory(tmp_path, suffix):
    for mask in list(write_pairs(tmp_path, ".", ".", range(2)).glob("*.png")):
        mask.rename(mask.with_stem(mask.stem + suffix))
    assert [(pair.image.name, pair.mask.name) for pair in find_pairs(tmp_path)["train"]] == [
        (f"{stem}.jpg", f"{stem}{suffix}.png") for stem in ("0000", "0001")
    ]


def test_find_pairs_normalizes_unicode_names(tmp_path):
    save_image(tmp_path / "images" / "Baía v1.2.JPG", Image.new("L", (4, 4)))
    save_image(tmp_path / "masks" / "Bai\u0301a v1.2.png", Image.new("L", (4, 4)))
    assert get_pair_names(find_pairs(tmp_path)) == {"train": ["Baía v1.2"]}


def test_find_pairs_skips_unrelated_files_and_symlink_loops(tmp_path):
    write_pairs(tmp_path, seeds=[0])
    for name in ("images/._a.jpg", "masks/.cache/a.png", "__MACOSX/images/a.jpg", "edges/a.png"):
        save_image(tmp_path / name, Image.new("L", (4, 4)))
    (tmp_path / "images" / "Thumbs.db").touch()
    (tmp_path / "images" / "loop").symlink_to(tmp_path)
    assert get_pair_names(find_pairs(tmp_path)) == {"train": ["0000"]}


def test_find_pairs_prefixes_names_of_several_datasets(tmp_path):
    write_pairs(tmp_path / "north", seeds=[0])
    write_pairs(tmp_path / "south", seeds=[0])
    assert get_pair_names(find_pairs(tmp_path)) == {"train": ["north/0000", "south/0000"]}


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [
        (lambda root: (root / "masks/0001.png").unlink(), r"images/0001.jpg: "),
        (lambda root: (root / "images/0001.jpg").unlink(), r"masks/0001.png: "),
        (lambda root: (root / "images/0001.bmp").touch(), r"0001.jpg: .*0001.bmp"),
        (lambda root: shutil.rmtree(root / "masks"), "data: .*masks"),
        (lambda root: (root / "images").rename(root / "photos"), "0000.png: .*directory names"),
        (shutil.rmtree, "data: no such file"),
    ],
    ids=["no-mask", "no-image", "same-stem", "no-masks", "unknown-directory", "no-source"],
)
def test_find_pairs_rejects_invalid_source(tmp_path, corrupt, pattern):
    corrupt(write_pairs(tmp_path / "data"))
    with pytest.raises(InputError, match=pattern):
        find_pairs(tmp_path / "data")


def test_find_pairs_reads_dis5k_layout(tmp_path):
    for seed, directory in enumerate(["DIS-TR", "DIS-VD", "DIS-TE1", "DIS-TE2"]):
        write_pairs(tmp_path / directory, "im", "gt", [seed])
    expected = {"train": ["0000"], "validation": ["0001"], "test": ["0002", "0003"]}
    assert get_pair_names(find_pairs(tmp_path)) == expected
    assert get_pair_names(find_pairs(tmp_path / "DIS-TR")) == {"train": ["0000"]}

import re

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from pdfnet_jax.data.synthetic import draw_scene
from tests.helpers import run_cli, save_image, write_pairs
from tests.io.mask_helpers import IMAGE, MASK, encode_mask


def parse_sections(output):
    _, *sections = (section.splitlines() for section in output.split("\n\n"))
    return {title.split(":")[0]: [line.strip() for line in lines] for title, *lines in sections}


def get_near_duplicates(sections):
    return [line.split(" (")[0] for line in sections["Near-duplicates"]]


@pytest.fixture
def dataset_with_warnings(tmp_path):
    scenes = {f"train/{seed}.png": draw_scene(seed, (96, 96)) for seed in range(8)}
    scenes["test/same.png"] = scenes["train/1.png"]
    scenes["test/rotated.jpg"] = [np.rot90(array) for array in scenes["train/2.png"]]
    scenes["train/flipped.jpg"] = [array[::-1] for array in scenes["train/3.png"]]
    for key, (image, mask) in scenes.items():
        split, name = key.split("/")
        save_image(tmp_path / f"{split}-images" / name, image)
        save_image((tmp_path / f"{split}-labels" / name).with_suffix(".png"), mask)
    soft_mask = scenes["train/0.png"][1] * np.uint8(255)
    soft_mask[0, 0] = 90
    save_image(tmp_path / "train-labels/0.png", soft_mask)
    return tmp_path


@pytest.fixture
def error_report(dataset_with_warnings, capsys):
    """The exit status and the output for a dataset with both warnings and errors."""
    root = dataset_with_warnings
    (root / "train-labels/5.png").rename(root / "train-labels/unpaired.png")
    (root / "train-images/6.png").write_text("not an image")
    save_image(root / "train-labels/7.png", np.ones((9, 9), bool))
    return run_cli("check-data", root), capsys.readouterr().out


def test_check_data_succeeds_with_only_warnings(dataset_with_warnings):
    assert run_cli("check-data", dataset_with_warnings) == 0


def test_check_data_prints_split_table(error_report):
    _, output = error_report
    assert output.splitlines()[1].split()[:4] == ["test", "test-images", "test-labels", "2"]


def test_check_data_lists_empty_and_non_binary_masks(error_report):
    sections = parse_sections(error_report[1])
    assert (sections["Empty masks"], sections["Non-binary masks"]) == (["train 4"], ["train 0"])


def test_check_data_lists_duplicates(error_report):
    sections = parse_sections(error_report[1])
    assert sections["Identical images"] == ["test same = train 1"]
    assert get_near_duplicates(sections) == ["test rotated ~ train 2", "train 3 ~ train flipped"]


def test_check_data_fails_and_lists_invalid_files(error_report):
    status, output = error_report
    patterns = [
        "images/5.png: ",
        "labels/unpaired.png: ",
        "images/6.png: ",
        "labels/7.png: .*9 x 9",
    ]
    assert status == 1
    for pattern, line in zip(patterns, parse_sections(output)["Errors"], strict=True):
        assert re.search(pattern, line)


def test_check_data_classifies_inverted_and_non_binary_masks(tmp_path, capsys):
    white_objects = np.where(MASK[..., None], 255, IMAGE)
    masks = {
        "inverted": encode_mask((255, 0)),
        "uint16": encode_mask((0, 65535), dtype=np.uint16),
        "alpha": np.dstack([white_objects, encode_mask((0, 255))]),
        "soft": ndimage.uniform_filter(encode_mask((0, 255))),
    }
    for name, mask in masks.items():
        save_image(tmp_path / f"images/{name}.png", IMAGE)
        save_image(tmp_path / f"masks/{name}.png", mask)
    assert run_cli("check-data", tmp_path) == 0
    expected = "Non-binary masks: 1\n  train soft\n\nPossibly inverted masks: 1\n  train inverted\n"
    assert expected in capsys.readouterr().out


def test_check_data_logs_skipped_images(tmp_path, capsys):
    save_image(write_pairs(tmp_path) / "edges/a.png", Image.new("L", (4, 4)))
    (tmp_path / "images/b.heic").touch()
    assert run_cli("check-data", tmp_path) == 0
    assert re.search("Skipped.*a.png, .*b.heic", capsys.readouterr().err)


def test_check_data_names_options_for_ambiguous_masks(tmp_path, assert_cli_error):
    for code in (1, 255):
        save_image(tmp_path / f"images/{code}.png", IMAGE)
        save_image(tmp_path / f"masks/{code}.png", encode_mask((0, code)))
    assert_cli_error(["check-data", tmp_path], "255.png", "--mask-objects", "--mask-void")


def test_check_data_reports_known_orssd_warnings(orssd, capsys):
    assert run_cli("check-data", orssd) == 0
    sections = parse_sections(capsys.readouterr().out)
    assert len(sections["Empty masks"]) == 26
    assert sections["Identical images"] == ["test 0005 = train 0003", "test 0015 = test 0016"]
    assert get_near_duplicates(sections) == ["test 0008 ~ train 0011", "test 0014 ~ train 0009"]

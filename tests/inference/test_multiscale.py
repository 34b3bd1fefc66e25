import numpy as np
import pytest
import shapely
from rasterio import Affine
from scipy import ndimage
from scipy.special import logit

from pdfnet_jax.inference.detector import Detector
from tests.helpers import write_raster

SMALL_BOXES = [(x, y, x + 60, y + 24) for x in range(260, 1900, 400) for y in (280, 570)]
MEDIUM_BOX, LARGE_BOX = (1400, 900, 1650, 1100), (300, 900, 1100, 1600)
ALL_BOXES = [*SMALL_BOXES, MEDIUM_BOX, LARGE_BOX]


class ScaleSensitiveModel:
    """Marks bright objects only if they fill a fair part of the window, as the real models do.

    In a window without bright pixels, it marks dim ones.
    """

    def __init__(self):
        self.call_count = 0

    def __call__(self, images):
        self.call_count += 1
        red, mask = images[0, ..., 0], np.zeros(images.shape[1:3], bool)
        labels, _ = ndimage.label(red > 180)
        for label, window in enumerate(ndimage.find_objects(labels), 1):
            if 0.06 < max(labels[window].shape) / len(red) < 0.7:
                mask |= labels == label
        mask = mask if (red > 180).any() else red > 90
        return np.where(mask, np.float32(12), np.float32(-12))[None]


@pytest.fixture
def model():
    return ScaleSensitiveModel()


@pytest.fixture
def detector(model):
    return Detector(model, 192)


def draw_boxes(boxes, size=2000):
    image = np.full((size, size, 3), 20, np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 250
    return image


def draw_dense_scene():
    boxes = [(x, y, x + 52, y + 16) for x in range(30, 1560, 90) for y in range(30, 1560, 70)]
    return draw_boxes(boxes, 1600), len(boxes)


def test_search_finds_objects_of_all_sizes(detector):
    objects, expected = detector.objects(draw_boxes(ALL_BOXES)), np.array(ALL_BOXES)
    errors = np.abs(shapely.bounds(objects.in_pixels)[:, None] - expected[None]).max(axis=2)
    assert len(objects) == len(expected)
    assert (errors.min(axis=0) <= 0.02 * (expected[:, 2] - expected[:, 0]) + 1).all()


def test_search_map_matches_detections(detector):
    image = draw_boxes(ALL_BOXES)
    labels, _ = ndimage.label(detector(image) > 0.5)
    assert sorted(np.bincount(labels.ravel())[1:]) == sorted(detector.objects(image)["pixels"])


@pytest.mark.parametrize(
    ("gap_width", "gap_probability", "expected_count"), [(4, 0.2, 1), (4, 0.01, 2), (40, 0.2, 2)]
)
def test_search_joins_parts_only_across_narrow_uncertain_gap(
    gap_width, gap_probability, expected_count
):
    probabilities = np.full((400, 400), 0.004)
    probabilities[180:220, 100 : 260 + gap_width] = 0.996
    probabilities[180:220, 180 : 180 + gap_width] = gap_probability
    image = np.dstack([np.rint(255 * probabilities).astype(np.uint8)] * 3)
    detector = Detector(lambda images: logit(images[..., 0] / np.float32(255)), 400)
    assert len(detector.objects(image)) == expected_count


def test_search_finds_dense_objects(detector):
    image, object_count = draw_dense_scene()
    assert len(detector.objects(image)) == pytest.approx(object_count, rel=0.05)


@pytest.mark.parametrize("is_dense", [False, True])
def test_search_respects_call_budget(detector, model, is_dense):
    image = draw_dense_scene()[0] if is_dense else draw_boxes(ALL_BOXES)
    detector.objects(image)
    assert model.call_count <= 25 * len(image) ** 2 / 1e6


def test_second_stage_rejects_context_dependent_proposal(detector):
    image = draw_boxes([(390, 100, 450, 130)])
    image[100:140, 310:360] = 120  # The first window contains it without its bright neighbor.
    assert detector(image, window=384)[120, 335] > 0
    assert len(detector.objects(image)) == 1


@pytest.mark.parametrize("crop", [np.s_[:1700, :], np.s_[133:, 201:], np.s_[57:1657, 90:1990]])
def test_search_is_stable_under_cropping(detector, crop):
    image = draw_boxes([*SMALL_BOXES, MEDIUM_BOX])
    expected, actual = detector.objects(image), detector.objects(image[crop])
    assert sorted(actual["length"]) == pytest.approx(sorted(expected["length"]), rel=0.04)


@pytest.mark.parametrize("size", [700, 1280, 1400, 1402])
def test_image_size_does_not_change_detections(detector, size):
    assert (
        len(detector.objects(draw_boxes([(260, 280, 320, 304), (560, 570, 620, 594)], size))) == 2
    )


def test_object_size_filters_and_saves_calls(detector, model, tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_boxes(ALL_BOXES))
    detector.objects(scene)
    default_call_count, model.call_count = model.call_count, 0
    lengths = detector.objects(scene, object_size="500m-800m")["length_m"]
    assert lengths == pytest.approx([500], 0.03)
    assert model.call_count < default_call_count / 3


def test_object_size_in_pixels_selects_small_objects(detector):
    assert len(detector.objects(draw_boxes(ALL_BOXES), object_size=60)) == len(SMALL_BOXES)


def test_object_size_finds_small_objects_in_small_image(detector):
    image = draw_boxes([(50, 60, 66, 66), (300, 200, 306, 216), (100, 250, 200, 330)], 400)
    assert len(detector.objects(image)) == 1
    assert detector.objects(image, object_size="16px")["length"] == pytest.approx([16, 16], abs=1)


def test_object_size_filters_on_reported_length(brightness_detector, tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_boxes([(90, 90, 110, 110)], 200))
    assert brightness_detector.objects(scene, object_size="38m-42m")["length_m"] == pytest.approx(
        [40], abs=3
    )
    assert len(brightness_detector.objects(scene, object_size="55m-60m")) == 0


def test_object_size_measures_non_square_pixels_on_ground(brightness_detector, tmp_path):
    image = draw_boxes([(20, 20, 100, 30), (200, 100, 208, 120), (150, 200, 160, 280)], 300)
    scene = write_raster(tmp_path / "a.tif", image, transform=Affine(1, 0, 5e5, 0, -2, 6e6))
    lengths = brightness_detector.objects(scene, object_size="40m-80m")["length_m"]
    assert lengths == pytest.approx([80, 40], abs=4)


@pytest.mark.parametrize(("threshold", "expected"), [(None, 2), (0.97, 1), (0.6, 3), (0.3, 4)])
def test_threshold_sets_minimum_score(threshold, expected):
    image = np.zeros((400, 400, 3), np.uint8)
    for index, probability in enumerate((0.999, 0.95, 0.7, 0.4)):
        image[50 + 80 * index : 100 + 80 * index, 150:240] = round(255 * probability)
    detector = Detector(lambda x: logit(np.float32((x[..., 0] + 0.1) / 255.2)), 400)
    assert len(detector.objects(image, threshold=threshold)) == expected


def test_search_drops_single_pixel_objects():
    image = draw_boxes([(50, 50, 51, 51), (100, 100, 140, 120)], 200)
    detector = Detector(lambda images: images[..., 0] - np.float32(135), 200)
    assert detector.objects(image)["pixels"] == pytest.approx([800], rel=0.05)


def draw_calm_water():
    return np.random.default_rng(0).normal(85, 2, (1600, 1600, 3)).round().astype(np.uint8)


def test_uniform_windows_need_no_calls(detector, model):
    assert (len(detector.objects(draw_calm_water())), model.call_count) == (0, 0)


def test_faint_object_on_uniform_water_is_found(detector):
    water = draw_calm_water()
    water[700:712, 900:950] += 16
    assert detector.objects(water)["length"] == pytest.approx([50], abs=3)

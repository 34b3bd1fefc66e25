"""The review page, driven in Chromium as an analyst uses it."""

import json
import shutil

import numpy as np
import pytest
import rasterio.warp
import shapely
import shapely.affinity
import shapely.geometry
from playwright.sync_api import expect, sync_playwright
from rasterio import Affine

from pdfnet_jax.io.labels import LabelFiles
from pdfnet_jax.io.readers import open_scene
from tests.detection.helpers import BARS, draw_shapes
from tests.helpers import GRID, run_cli, save_image, write_raster

BROWSER_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
MISSED_BOX = (250, 130, 265, 145)

IMAGE = draw_shapes(*BARS)
IMAGE[:, 300:] = np.minimum(IMAGE[:, 300:], 142)  # The third bar scores 0.85, and the others 1.

pytestmark = pytest.mark.usefixtures("brightness_detector")


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page(viewport={"width": 1300, "height": 800}, offline=True)


@pytest.fixture
def page(shared_page):
    """A page that starts with empty storage, and fails the test on any script or policy error."""
    errors = []
    handlers = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: message.type == "error" and errors.append(message.text),
    }
    for event, handler in handlers.items():
        shared_page.on(event, handler)
    yield shared_page
    shared_page.evaluate("localStorage.clear()")
    for event, handler in handlers.items():
        shared_page.remove_listener(event, handler)
    assert errors == []


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "in/a.tif", IMAGE)


def write_report(tmp_path, *options, name="report"):
    path = tmp_path / f"{name}.html"
    command = ["predict", tmp_path / "in", "--out", tmp_path / name, "--window=64"]
    assert run_cli(*command, "--report", path, *options) == 0
    return path


def press_keys(page, keys):
    for key in keys:
        page.keyboard.press(key)


def move_mouse(page, column, row, width=400):
    """Move to a pixel of a scene that is one tile, which is located by its image element."""
    box = page.locator(".leaflet-image-layer").bounding_box()
    scale = box["width"] / width
    page.mouse.move(box["x"] + column * scale, box["y"] + row * scale)


def drag_mouse(page, left, top, right, bottom, width=400):
    move_mouse(page, left, top, width)
    page.mouse.down()
    move_mouse(page, right, bottom, width)
    page.mouse.up()


def download_labels(page, path):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path)
    return path


def read_download(page, tmp_path):
    features = json.loads(download_labels(page, tmp_path / "labels.geojson").read_text())[
        "features"
    ]
    polygons = np.array([shapely.geometry.shape(feature["geometry"]) for feature in features])
    return polygons, [feature["properties"] for feature in features]


def to_pixels(polygon, grid=GRID):
    projected = rasterio.warp.transform_geom("EPSG:4326", "EPSG:32633", polygon)
    return shapely.affinity.affine_transform(
        shapely.geometry.shape(projected), (~grid).to_shapely()
    )


def compute_iou(first, second):
    return first.intersection(second).area / first.union(second).area


def test_report_is_deterministic(scene, tmp_path):
    first, second = (write_report(tmp_path, name=name) for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_report_names_model_and_settings(scene, tmp_path):
    model = tmp_path / "boats.safetensors"
    model.write_bytes(b"abc")
    text = write_report(tmp_path, "--model", model, "--threshold=0.6").read_text()
    assert "<td>model</td><td>boats.safetensors</td>" in text
    assert "<td>ba7816bf8f01cfea414140de</td>" in text  # The SHA-256 of "abc", from FIPS 180.
    assert "<td>score threshold</td><td>0.6</td>" in text
    assert str(tmp_path) not in text


def test_score_filter_updates_count_and_gallery(page, scene, tmp_path):
    page.goto(write_report(tmp_path).as_uri())
    expect(page.locator("#count")).to_have_text("3")
    page.fill("#threshold", "0.9")
    expect(page.locator("#count")).to_have_text("2")
    expect(page.locator("figure:visible")).to_have_count(2)


def test_review_gives_georeferenced_labels(page, scene, tmp_path):
    page.goto(write_report(tmp_path).as_uri())
    press_keys(page, "nrafb")  # The lowest score comes first. One bar stays unreviewed.
    drag_mouse(page, *MISSED_BOX)
    expect(page.locator("#count")).to_have_text("3")
    polygons, properties = read_download(page, tmp_path)
    assert [row["rejected"] for row in properties] == [True, False, False]
    expected = [BARS[2], BARS[0], shapely.box(*MISSED_BOX)]
    assert min(map(compute_iou, map(to_pixels, polygons), expected, strict=True)) > 0.9


@pytest.mark.parametrize("write_image", [write_raster, save_image])
def test_label_reader_gives_each_scene_its_review(page, tmp_path, write_image):
    names = ["2025/a", "2026/a"]  # Two dates of the same ground, or two plain images.
    paths = [write_image(tmp_path / f"in/{name}.tif", IMAGE) for name in names]
    page.goto(write_report(tmp_path).as_uri())
    press_keys(page, "nra")
    page.select_option("#scene", names[1])
    press_keys(page, "b")
    drag_mouse(page, *MISSED_BOX)
    files = LabelFiles(download_labels(page, tmp_path / "labels.geojson"), names)
    expected = [([BARS[2], BARS[0]], [True, False]), ([shapely.box(*MISSED_BOX)], [False])]
    for path, name, (polygons, is_rejected) in zip(paths, names, expected, strict=True):
        with open_scene(path) as scene:
            labels = files.read_labels(scene, name)
        assert labels.is_rejected.tolist() == is_rejected
        assert min(map(compute_iou, labels.polygons, polygons, strict=True)) > 0.9


def test_download_of_aoi_is_in_pixels_of_whole_image(page, tmp_path):
    save_image(tmp_path / "in/a.png", IMAGE)
    page.goto(write_report(tmp_path, "--aoi=150,20,280,120").as_uri())
    press_keys(page, "v")
    (polygon,), _ = read_download(page, tmp_path)
    assert compute_iou(shapely.affinity.scale(polygon, 1, -1, origin=(0, 0)), BARS[1]) > 0.9


def test_oriented_box_follows_drawn_axis(page, tmp_path):
    save_image(tmp_path / "in/a.png", np.zeros_like(IMAGE))
    page.goto(write_report(tmp_path).as_uri())
    press_keys(page, "o")
    drag_mouse(page, 100, 50, 180, 110)
    move_mouse(page, 134, 88)  # 10 px from the axis.
    page.mouse.down()
    page.mouse.up()
    (polygon,), _ = read_download(page, tmp_path)
    expected = shapely.LineString([(100, -50), (180, -110)]).buffer(10, cap_style="flat")
    assert compute_iou(polygon, expected) > 0.9


def test_click_selects_and_undo_restores(page, scene, tmp_path):
    page.goto(write_report(tmp_path).as_uri())
    drag_mouse(page, 200, 60, 200, 60)
    expect(page.locator("#selection")).to_contain_text("a-2")
    press_keys(page, "r")
    expect(page.locator("#count")).to_have_text("2")
    press_keys(page, "z")
    expect(page.locator("#count")).to_have_text("3")


def test_reload_keeps_labels_and_filter(page, scene, tmp_path):
    page.goto(write_report(tmp_path).as_uri())
    press_keys(page, "ppraf")
    page.fill("#threshold", "0.9")
    press_keys(page, "b")
    drag_mouse(page, *MISSED_BOX)
    before = download_labels(page, tmp_path / "before.geojson").read_text()
    page.reload()
    expect(page.locator("#threshold")).to_have_value("0.9")
    assert len(json.loads(before)["features"]) == 3
    assert download_labels(page, tmp_path / "after.geojson").read_text() == before


def test_next_report_matches_previous_labels_to_detections(page, scene, tmp_path):
    page.goto(write_report(tmp_path, "--min-area=1e6", name="empty").as_uri())
    press_keys(page, "b")
    drag_mouse(page, *BARS[0].bounds)
    page.goto(write_report(tmp_path).as_uri())
    expect(page.locator("#legend b")).to_have_text(["1", "2", "0"])


def test_load_restores_download_without_duplicates(page, scene, tmp_path):
    page.goto(write_report(tmp_path).as_uri())
    page.fill("#class", "boat")
    press_keys(page, ["Enter", *"nrfv"])
    path = download_labels(page, tmp_path / "before.geojson")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#clear")
    expect(page.locator("#legend b")).to_have_text(["0", "3", "0"])
    for _ in range(2):
        page.set_input_files("#file", path)
        expect(page.locator("#file")).to_have_value("")
    assert '"class":"boat"' in path.read_text()
    assert download_labels(page, tmp_path / "after.geojson").read_text() == path.read_text()


def test_overlapping_scenes_count_object_once(page, tmp_path):
    write_raster(tmp_path / "in/a.tif", IMAGE[:, :210])
    write_raster(tmp_path / "in/b.tif", IMAGE[:, 150:], transform=GRID @ Affine.translation(150, 0))
    page.goto(write_report(tmp_path).as_uri())
    expect(page.locator("#total")).to_have_text("3")
    expect(page.locator("#counts td")).to_have_text(["a", "2", "1", "b", "2", "2"])


def test_gallery_sorts_and_keeps_names_as_text(page, tmp_path):
    name = "<img src=x onerror=alert(1)><!--<script>$a"
    write_raster(tmp_path / f"in/{name}.tif", IMAGE)
    page.goto(write_report(tmp_path).as_uri())
    page.select_option("#order", "length")
    page.check("#reverse")
    expect(page.locator("figcaption")).to_contain_text([f"{name}-{n}" for n in (3, 2, 1)])
    expect(page.locator("#scene option")).to_have_text(name)


def test_scale_bar_is_in_ground_meters(page, scene, tmp_path):
    page.goto(write_report(tmp_path).as_uri())
    bar, image = page.locator(".scale-bar"), page.locator(".leaflet-image-layer")
    meters = 800 * bar.bounding_box()["width"] / image.bounding_box()["width"]
    assert meters == pytest.approx(float(bar.inner_text().removesuffix(" m")), rel=0.01)

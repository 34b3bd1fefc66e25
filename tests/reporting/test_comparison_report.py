import html.parser
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from pdfnet_jax.io.images import encode_webp
from tests.evaluation.helpers import IMAGE_NAMES, write_special_names_dataset
from tests.helpers import run_cli


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def get_sort_keys(self, index):
        return [
            json.loads(attributes["data-sort-keys"])[index]
            for tag, attributes in self.tags
            if tag == "figure"
        ]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    assert run_cli(*write_special_names_dataset(root), "--report", root / "report.html") == 0
    return (root / "report.html").read_text()


def test_report_escapes_names(report):
    page = ParsedPage(report)
    assert {*IMAGE_NAMES, "<b>a_b%c"} <= set(page.texts)
    assert [tag for tag, _ in page.tags if tag in ("script", "b")] == ["script"]


def test_report_is_self_contained(report):
    urls = [
        value
        for _, attributes in ParsedPage(report).tags
        for name, value in attributes.items()
        if name in ("src", "href")
    ]
    assert len(urls) == 22
    assert all(url.startswith("data:") for url in urls)


def test_report_lists_worst_images_first(report):
    sort_keys = ParsedPage(report).get_sort_keys(0)
    assert sort_keys == sorted(sort_keys)


def test_encode_webp_fits_noise_into_gallery_budget():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (160, 1600, 3), np.uint8))
    assert 2000 < len(encode_webp(noise, 15_000)) <= 15_000


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_gallery_sorts_in_browser(report, tmp_path):
    script = """<script>onload = () => {
        document.title = "loaded " + [...document.images].filter(img => img.naturalWidth).length;
        order.selectedIndex = 7;
        order.dispatchEvent(new Event("change"));
    }</script>"""
    (path := tmp_path / "report.html").write_text(report.replace(' loading="lazy"', "") + script)
    options = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path}", "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    assert re.search("<title>(.*?)<", dom)[1] == "loaded 21"
    sort_keys = ParsedPage(dom).get_sort_keys(7)
    assert sort_keys == sorted(sort_keys) != ParsedPage(report).get_sort_keys(7)

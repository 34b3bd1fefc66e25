"""The self-contained HTML report of a comparison: tables, curves and a sortable image gallery."""

import html
import json
import os
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np
from PIL import Image

from pdfnet_jax.concurrency import map_in_threads
from pdfnet_jax.evaluation.datasets import Dataset, Thumbnails
from pdfnet_jax.io.images import encode_webp, to_data_url
from pdfnet_jax.reporting.comparison import Comparison
from pdfnet_jax.reporting.formatting import to_html
from pdfnet_jax.reporting.plots import render_curves
from pdfnet_jax.reporting.result_files import format_provenance
from pdfnet_jax.reporting.tables import build_attribute_tables, build_main_table, build_size_table
from pdfnet_jax.text import escape_unprintable

_MAX_GALLERY_ROWS = 1000
_MAX_GALLERY_BYTES = 9_000_000  # Base64 adds a third, which keeps the page under 15 MB.
_TILE_SIZE = 160
_SORT_METRICS = ("S", "MAE", "weighted F")
_MISSING_SORT_KEY = 2  # Above every score, so that images without a map sort last.


class _GalleryRow(NamedTuple):
    sort_keys: np.ndarray
    dataset: Dataset
    image_name: str


def render_comparison_report(comparison: Comparison, *, zoom: bool = True) -> str:
    """Render the report as one HTML page. `zoom` is that of `plot_curves`."""
    methods = comparison.methods
    rows = [
        _GalleryRow(sort_keys, dataset, name)
        for dataset in comparison.datasets
        for sort_keys, name in zip(_get_sort_keys(dataset, methods), dataset.masks, strict=True)
    ]
    worst_rows = sorted(rows, key=lambda row: row.sort_keys[0])[:_MAX_GALLERY_ROWS]
    figures = map_in_threads(
        lambda row: _render_gallery_row(comparison, row, _MAX_GALLERY_BYTES // len(worst_rows)),
        worst_rows,
        thread_count=os.process_cpu_count(),  # WebP encoding is CPU-bound.
    )
    tables = [
        build_main_table(comparison, include_intervals=True),
        *(build_size_table(comparison, dataset) for dataset in comparison.datasets),
        *build_attribute_tables(comparison),
    ]
    truncation_note = f"These are the first method's worst {len(worst_rows)} of {len(rows)}."
    sort_labels = [f"{metric} of {method}" for method in methods for metric in _SORT_METRICS]
    return Template(Path(__file__).with_suffix(".html").read_text()).substitute(
        provenance=format_provenance("report"),
        width=_TILE_SIZE * (2 + 2 * len(methods)),
        protocol=html.escape(comparison.protocol),
        tables="".join(map(to_html, tables)),
        curves=to_data_url(render_curves(comparison, "png", zoom=zoom), "image/png"),
        truncation_note=truncation_note if len(worst_rows) < len(rows) else "",
        sort_options=_render_elements("option", sort_labels),
        gallery="\n".join(figures),
    )


def _get_sort_keys(dataset: Dataset, methods: Sequence[str]) -> np.ndarray:
    """Return a row per image, with `_SORT_METRICS` for each method. Lower keys are worse."""
    columns = []
    for method in methods:
        if result := dataset.results.get(method):
            scores = result.per_image
            columns += [scores.s_measure, -scores.mae, scores.weighted_f]
        else:
            columns += [np.full(len(dataset.masks), _MISSING_SORT_KEY)] * len(_SORT_METRICS)
    return np.transpose(columns)


def _render_gallery_row(comparison: Comparison, row: _GalleryRow, max_bytes: int) -> str:
    sort_keys, dataset, image_name = row
    methods = comparison.methods
    captions = [comparison.get_prefix(dataset) + image_name, "mask"]
    for method, keys in zip(methods, sort_keys.reshape(len(methods), -1), strict=True):
        s_measure, mae = keys[0], -keys[1]
        captions.append(method)
        captions.append(f"S {s_measure:.3f}, MAE {mae:.4f}" if method in dataset.results else "")
    montage = _draw_montage(dataset.read_thumbnails(image_name, _TILE_SIZE), methods)
    source = to_data_url(encode_webp(montage, max_bytes), "image/webp")
    return (
        f'<figure data-sort-keys="{json.dumps(sort_keys.round(5).tolist())}">'
        f"<figcaption>{_render_elements('span', captions)}</figcaption>"
        f'<img loading="lazy" alt="" src="{source}"></figure>'
    )


def _draw_montage(thumbnails: Thumbnails, methods: Sequence[str]) -> Image.Image:
    """Draw one row of tiles: the image, its mask, and each method's map and error map."""
    image, mask, maps = thumbnails
    placeholder = np.full_like(mask, 230)
    tiles = [placeholder if image is None else image, mask]
    for saliency in map(maps.get, methods):
        if saliency is None:
            tiles += [placeholder, placeholder]
            continue
        union = np.maximum(saliency, mask)
        false_positives, false_negatives = union - mask, union - saliency
        errors = np.dstack([false_negatives, false_positives + false_negatives, false_positives])
        tiles += [saliency, ~errors]
    montage = Image.new("RGB", (_TILE_SIZE * len(tiles), len(mask)), "white")
    for index, tile in enumerate(tiles):
        montage.paste(Image.fromarray(tile), (index * _TILE_SIZE, 0))
    return montage


def _render_elements(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{html.escape(escape_unprintable(text))}</{tag}>" for text in texts)

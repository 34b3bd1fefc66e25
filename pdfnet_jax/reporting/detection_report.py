"""A self-contained HTML report of a batch: a viewer for review, counts and a gallery of objects."""

import html
import json
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from string import Template

import numpy as np
import shapely
from PIL import Image

from pdfnet_jax.detection.table import ObjectTable
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import center_window, get_window_shape
from pdfnet_jax.inference.batch import open_job_scene
from pdfnet_jax.inference.detector import Detector
from pdfnet_jax.inference.jobs import Job, PredictOptions
from pdfnet_jax.inference.visualization import draw_polygons, read_resized_window
from pdfnet_jax.io.images import encode_webp, to_data_url
from pdfnet_jax.io.provenance import compute_short_hash
from pdfnet_jax.progress import create_progress_bar
from pdfnet_jax.reporting.detection_report_scenes import (
    compute_scales,
    encode_tiles,
    serialize_scene,
)
from pdfnet_jax.text import escape_unprintable, format_count

MAX_SCENES, MAX_OBJECTS = 200, 3000
_GALLERY_BYTES, _THUMBNAIL_SIZE = 7_000_000, 144
_SCRIPT_NAMES = ("labels", "viewer", "controls")

Columns = Mapping[str, tuple[str, str]]
"""By heading, a field name and its format string."""


def render_detection_report(
    detector: Detector,
    tables: Mapping[Job, ObjectTable],
    objects: ObjectTable,
    failed_names: Sequence[str] = (),
) -> str:
    """Return the report's HTML.

    Args:
        detector: The model, whose band selection applies to the images.
        tables: The objects of each scene.
        objects: The objects of all scenes, after merging.
        failed_names: The scenes that have no result.
    """
    shown_jobs = sorted(tables, key=lambda job: -len(tables[job]))[:MAX_SCENES]
    shapes = []
    for job in shown_jobs:  # The header's shape does not reflect an AOI.
        with open_job_scene(detector, job) as scene:
            shapes.append(scene.shape)
    pixel_counts = [math.prod(shape) for shape in shapes]
    scales = dict(zip(shown_jobs, compute_scales(pixel_counts), strict=True))
    total_pixels = float(np.dot(pixel_counts, np.square(list(scales.values()))))

    rows = np.linspace(0, len(objects), min(len(objects), MAX_OBJECTS), endpoint=False, dtype=int)
    counted_ids, gallery_ids = set(objects["id"]), set(objects["id"][rows])
    gallery, columns = objects.select_rows(rows), _get_columns(objects)
    properties_by_id = {feature["properties"]["id"]: feature["properties"] for feature in gallery}
    scenes, cards = [], []
    progress = create_progress_bar(tables.items(), description="report", unit="scene")
    for index, (job, table) in enumerate(progress):
        with open_job_scene(detector, job) as scene:
            tiles = encode_tiles(scene, scales[job], total_pixels) if job in scales else []
            identity = job.name, job.build_provenance(job.map_path).input, scene.aoi_window
            scenes.append(
                {"name": escape_unprintable(job.name), "key": compute_short_hash(repr(identity))}
                | {"tiles": tiles}
                | serialize_scene(scene, table, counted_ids)
            )
            for row, object_id in enumerate(table["id"]):
                if object_id in gallery_ids:
                    thumbnail = _draw_thumbnail(table.in_pixels[row], scene)
                    image = encode_webp(thumbnail, _GALLERY_BYTES // len(gallery))
                    properties = properties_by_id[object_id]
                    cards.append(_render_card(image, properties, columns, index, row))

    options = next(iter(tables)).options
    settings = _list_settings(options)
    page_key = compute_short_hash(repr((settings, [scene["key"] for scene in scenes])))
    data = json.dumps({"key": page_key, "scenes": scenes}, separators=(",", ":"))
    duplicate_count = sum(map(len, tables.values())) - len(objects)
    summary = f"{format_count(len(objects), 'object')} in {format_count(len(tables), 'scene')}"
    return Template(_read_asset("detection_report.html")).substitute(
        summary=summary
        + f"; {format_count(len(failed_names), 'scene')} failed" * bool(failed_names),
        duplicates=f"Merged {format_count(duplicate_count, 'duplicate')} of overlapping scenes."
        * bool(duplicate_count),
        counts=_render_count_rows(tables, failed_names),
        scenes_shown=_format_coverage(len(shown_jobs), len(tables), "those with the most objects")
        + _format_reduction(list(scales.values())),
        settings="".join(_render_row(name, value) for name, value in settings.items()),
        objects_shown=_format_coverage(len(gallery), len(objects), "sampled evenly"),
        orders="".join(f"<option>{heading}</option>" for heading in ["scene", *columns]),
        gallery="\n".join(cards),
        data=data.replace("<", "\\u003c"),  # A name must not end the script element.
        script="\n".join(_read_asset(f"detection_report_{name}.js") for name in _SCRIPT_NAMES),
        leaflet_license=_read_asset("leaflet/LICENSE"),
        leaflet_script=_read_asset("leaflet/leaflet.js"),
        leaflet_style=_read_asset("leaflet/leaflet.css"),
    )


def _read_asset(relative_path: str) -> str:
    return (Path(__file__).parent / relative_path).read_text("utf-8")


def _list_settings(options: PredictOptions) -> dict[str, str]:
    """Return the settings by heading. A file is given by its name, without its directory."""
    aoi = (
        options.aoi.name if isinstance(options.aoi, Path) else ",".join(map(str, options.aoi or ()))
    )
    settings = {
        "model": options.model_name,
        "model file's SHA-256": options.model_file_hash,
        "pdfnet-jax": version("pdfnet-jax"),
        "test-time augmentation": "on" if options.average_views else "off",
        "precision": options.precision,
        "bands": ",".join(Path(str(band)).name for band in options.bands or options.band_files),
        "object size": options.object_size,
        "window": options.window,
        "score threshold": options.threshold,
        "minimum area": f"{options.min_area:g}",
        "area of interest": aoi or "none",
        "zones": options.zones.name if options.zones else "none",
    }
    return {
        name: "default" if value in (None, "") else str(value) for name, value in settings.items()
    }


def _render_count_rows(tables: Mapping[Job, ObjectTable], failed_names: Sequence[str]) -> str:
    rows = [
        _render_row(job.name, f"{len(table):,}", extra_html=f'<td id="reviewed-{index}"></td>')
        for index, (job, table) in enumerate(tables.items())
    ]
    return "".join([*rows, *(_render_row(name, "failed") for name in failed_names)])


def _render_row(*cells: str, extra_html: str = "") -> str:
    escaped = "".join(f"<td>{html.escape(escape_unprintable(cell))}</td>" for cell in cells)
    return f"<tr>{escaped}{extra_html}</tr>"


def _get_columns(objects: ObjectTable) -> Columns:
    if objects.is_on_earth:
        sizes = ("length_m", "{:,.1f} m"), ("width_m", "{:,.1f} m"), ("area_m2", "{:,.0f} m²")
    else:
        sizes = ("length", "{:,.1f}"), ("width", "{:,.1f}"), ("pixels", "{:,} px")
    others = {"orientation": ("orientation", "{:.0f}°"), "score": ("mean_score", "{:.3f}")}
    return dict(zip(("length", "width", "area"), sizes, strict=True)) | others


def _render_card(
    webp: bytes, properties: Mapping, columns: Columns, scene_index: int, row: int
) -> str:
    sort_keys = json.dumps([properties[field] for field, _ in columns.values()])
    entries = "".join(
        f"<dt>{heading}</dt><dd>{template.format(properties[field])}</dd>"
        for heading, (field, template) in columns.items()
    )
    entries += "".join(
        f"<dt>{field}</dt><dd>{html.escape(properties[field])}</dd>"
        for field in ("class", "zone")
        if field in properties
    )
    caption = f"<figcaption>{html.escape(properties['id'])}<dl>{entries}</dl></figcaption>"
    image = f'<img loading="lazy" alt="" src="{to_data_url(webp, "image/webp")}">'
    attributes = f'data-scene="{scene_index}" data-row="{row}" data-keys="{sort_keys}"'
    return f"<figure {attributes}>{image}{caption}</figure>"


def _draw_thumbnail(polygon: shapely.Polygon, scene: Scene) -> Image.Image:
    left, top, right, bottom = polygon.bounds
    crop_size = float(np.clip(1.4 * max(right - left, bottom - top), 24, 4096))
    rows, columns = window = center_window(polygon.bounds, crop_size, scene.shape)
    scale = _THUMBNAIL_SIZE / max(get_window_shape(window))
    shape = tuple(max(round(length * scale), 1) for length in get_window_shape(window))
    in_crop = shapely.transform(polygon, lambda xy: xy - [[columns.start, rows.start]])
    return draw_polygons(read_resized_window(scene, window, shape), [in_crop], scale, 1)


def _format_reduction(scales: Sequence[float]) -> str:
    if min(scales) == 1:
        return ""
    return (
        f" To limit the page's size, the largest scene has {min(scales):.0%} of its resolution."
        " For more, report fewer scenes or a smaller area of interest."
    )


def _format_coverage(shown_count: int, total_count: int, selection: str) -> str:
    if shown_count == total_count:
        return ""
    return f"Showing {shown_count:,} of {total_count:,}: {selection}."

"""Overlays and contact sheets."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pdfnet_jax.geo.arrays import RGB, SaliencyMap, resize_image, resize_to_square, to_uint8
from pdfnet_jax.geo.scene import Scene
from pdfnet_jax.geo.windows import MapBlock, Window
from pdfnet_jax.inference.sliding_window import compute_window_slices

_HIGHLIGHT_COLOR = (255, 40, 160)  # Magenta is rare in aerial images.
_MARGIN, _CAPTION_HEIGHT = 8, 26
_MAX_SCALE_BAR_FRACTION = 0.25  # Of the image's width.


def draw_overlay(image: RGB, saliency: SaliencyMap, max_opacity: float = 0.55) -> RGB:
    """Tint `image` in proportion to `saliency`."""
    opacity = max_opacity * saliency[..., None]
    color = np.array([[_HIGHLIGHT_COLOR]])
    return np.rint((1 - opacity) * image + opacity * color).astype(np.uint8)


def draw_polygons(
    image: RGB, polygons: Iterable[Any], scale: float = 1.0, line_width: int = 2
) -> Image.Image:
    """Draw shapely `polygons`, whose coordinates times `scale` are the image's (column, row)."""
    draw = ImageDraw.Draw(canvas := Image.fromarray(image))
    for polygon in polygons:
        for ring in (polygon.exterior, *polygon.interiors):
            points = scale * np.array(ring.coords) - 0.5
            draw.line(points.ravel().tolist(), _HIGHLIGHT_COLOR, line_width)
    return canvas


def draw_scene_overlay(
    scene: Scene, blocks: Iterable[MapBlock], polygons: Iterable[Any], max_size: int = 4096
) -> Image.Image:
    """Return `scene` shrunk to `max_size`, with a tint of its map, `polygons` and a scale bar."""
    scale = min(max_size / max(scene.shape), 1.0)
    height, width = (math.ceil(size * scale) for size in scene.shape)
    canvas = np.zeros((height, width, 3), np.uint8)
    for window, saliency in blocks:
        rows, columns = (
            slice(math.ceil(s.start * scale), math.ceil(s.stop * scale)) for s in window
        )
        if (target := canvas[rows, columns]).size:
            image = read_resized_window(scene, window, target.shape)
            target[:] = draw_overlay(image, resize_image(np.fmax(saliency, 0), target.shape), 0.2)
    overlay, gsd = draw_polygons(canvas, polygons, scale), compute_horizontal_gsd(scene)
    _draw_scale_bar(overlay, (gsd or 1) / scale, "m" if gsd else "px")
    return overlay


def read_resized_window(scene: Scene, window: Window, shape: tuple[int, ...]) -> RGB:
    """Read `window` and resize it to `shape`. Nodata pixels are black."""
    pixels, valid = scene.read(window)
    return resize_image(pixels * valid[..., None], shape)


def compute_horizontal_gsd(scene: Scene) -> float | None:
    """Return the width in meters of the scene's central pixel, or None if it is not on Earth."""
    if not (georeference := scene.earth_georeference):
        return None
    from pdfnet_jax.detection.geometry import compute_pixel_basis  # It loads GDAL.

    column_vector = compute_pixel_basis(scene)[0]
    return georeference.compute_gsd(scene.shape) * float(np.linalg.norm(column_vector))


def draw_contact_sheet(results: Mapping[str, tuple[RGB, SaliencyMap]]) -> RGB:
    """Return one column per caption, with its image, map and overlay. All must have one size."""
    return _draw_panels(
        [
            {caption: image, "map": to_uint8(saliency), "overlay": draw_overlay(image, saliency)}
            for caption, (image, saliency) in results.items()
        ]
    )


def draw_stage_sheet(
    compute_stages: Callable[[RGB], dict[str, SaliencyMap]],
    scene: Scene,
    window_size: int,
    input_size: int,
) -> RGB:
    """Return the scene's central window beside the map of each stage.

    Args:
        compute_stages: Maps an image of `input_size` to the maps by name.
        scene: The scene.
        window_size: The window's size in the scene's pixels.
        input_size: The model's input size.
    """
    rows, columns = (compute_window_slices(length, window_size) for length in scene.shape)
    pixels, valid = scene.read((rows[len(rows) // 2], columns[len(columns) // 2]))
    image = resize_to_square(pixels, valid, input_size)
    maps = {name: to_uint8(saliency) for name, saliency in compute_stages(image).items()}
    panels = [("image", resize_image(image, maps["result"].shape)), *maps.items()]
    column_count = len(panels) // 2
    return _draw_panels([dict(panels[index::column_count]) for index in range(column_count)])


def _draw_scale_bar(image: Image.Image, units_per_pixel: float, unit: str) -> None:
    """Draw a bar of 1, 2 or 5 times a power of ten `unit`s in the lower left corner."""
    max_length = _MAX_SCALE_BAR_FRACTION * image.width * units_per_pixel
    magnitude = 10 ** math.floor(math.log10(max_length))
    length = max(f * magnitude for f in (1, 2, 5) if f == 1 or f * magnitude <= max_length)
    font_size = max(min(image.size) // 50, 10)
    left, bottom = font_size, image.height - font_size // 2
    right, top = left + max(round(length / units_per_pixel), 1) - 1, bottom - font_size // 4
    draw = ImageDraw.Draw(image)
    draw.rectangle((left - 1, top - 1, right + 1, bottom + 1), "black")
    draw.rectangle((left, top, right, bottom), "white")
    style: dict[str, Any] = {"font_size": font_size, "stroke_width": 2, "stroke_fill": "black"}
    draw.text((left, top - 2), f"{length:,g} {unit}", "white", anchor="ld", **style)


def _draw_panels(columns: list[dict[str, np.ndarray]]) -> RGB:
    height, width = next(iter(columns[0].values())).shape[:2]
    cell_width, cell_height = width + _MARGIN, height + _CAPTION_HEIGHT
    size = len(columns) * cell_width + _MARGIN, len(columns[0]) * cell_height + _MARGIN
    draw = ImageDraw.Draw(sheet := Image.new("RGB", size, "white"))
    for column, panels in enumerate(columns):
        for row, (caption, panel) in enumerate(panels.items()):
            left, top = _MARGIN + column * cell_width, row * cell_height
            draw.text((left, top + 6), caption, fill="black", font_size=15)
            sheet.paste(Image.fromarray(panel), (left, top + _CAPTION_HEIGHT))
    return np.asarray(sheet)

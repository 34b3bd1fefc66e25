import numpy as np
import shapely
from PIL import Image, ImageDraw

from tests.helpers import write_boxes, write_raster

OBJECT_SIZE, CELL_SIZE = 36, 100


def draw_objects(seed, symbols="+o", count=5):
    """Return a grid of white crosses (+), yellow crosses (y) and discs (o), and their boxes."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(30, 70, (count * CELL_SIZE,) * 2 + (3,), np.uint8))
    draw, boxes = ImageDraw.Draw(image), {symbol: [] for symbol in symbols}
    for index, cell in enumerate(np.ndindex(count, count)):
        x, y = (CELL_SIZE * np.array(cell) + rng.integers(24, 40, 2)).tolist()
        symbol, last = symbols[index % len(symbols)], OBJECT_SIZE - 1
        boxes[symbol].append((x, y, x + OBJECT_SIZE, y + OBJECT_SIZE))
        if symbol == "o":
            draw.ellipse((x, y, x + last, y + last), "orange")
        else:
            color = "white" if symbol == "+" else (255, 255, 180)
            draw.rectangle((x, y + 12, x + last, y + 23), color)
            draw.rectangle((x + 12, y, x + 23, y + last), color)
    return np.asarray(image), boxes


def build_adapt_arguments(directory, model_path, pixels, boxes, *options):
    scene = write_raster(directory / "scene.tif", pixels)
    labels = write_boxes(directory / "labels.gpkg", boxes)
    output = "--out", directory / "adapted.safetensors"
    return ["adapt", scene, "--labels", labels, *output, "--model", model_path, *options]


def get_sorted_bounds(polygons):
    """Return the bounds in the order of `draw_objects`."""
    bounds = shapely.bounds(polygons)
    return bounds[np.lexsort((bounds[:, :2] // CELL_SIZE).T[::-1])]

"""Generate `adapted-1.npz`. Run this with version 0.1, whose modules it imports.

It holds a synthetic image, the tensors of an object class, and that version's detections in it.
"""

import sys

import jax
import numpy as np
import shapely
from pdfnet_jax.imagery import open_scene
from pdfnet_jax.predict.appearance import cut_out, describe
from pdfnet_jax.predict.kind import Kind
from PIL import Image, ImageDraw

from pdfnet_jax import Detector

image = Image.new("RGB", (160, 160), (40, 50, 60))
draw = ImageDraw.Draw(image)
for x, y in ((24, 30), (104, 108)):
    draw.rectangle((x, y + 8, x + 23, y + 15), "white")
    draw.rectangle((x + 8, y, x + 15, y + 23), "white")
for x, y in ((106, 26), (28, 104)):
    draw.ellipse((x, y, x + 23, y + 23), "orange")
pixels = np.asarray(image)

with open_scene(pixels) as scene:
    boxes = shapely.box(22, 29, 49, 55), shapely.box(105, 24, 131, 51)
    exemplars = describe(cut_out(box, scene) for box in boxes)
tensors = {
    "scale": np.float32([10, 60, 0]),
    "centre": exemplars.mean(axis=0),
    "exemplars": exemplars,
    "weights": np.float32([4, -4]),
    "bias": np.float32([0]),
}
detector = Detector(
    lambda images: jax.device_put((images[..., 0] - np.float32(150)) / 4),
    64,
    kind=Kind.from_tensors(tensors, ""),
)
objects = detector.objects(pixels)
bounds, scores = shapely.bounds(objects.in_pixels), objects["mean_score"]
np.savez_compressed(sys.argv[1], pixels=pixels, bounds=bounds, scores=scores, **tensors)

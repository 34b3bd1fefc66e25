"""Generate `lowrank-1.*` in the working directory.

The committed files come from the release of model format version 1. They test backward
compatibility, so do not regenerate them.
"""

from PIL import Image

from pdfnet_jax import load
from pdfnet_jax.cli import main
from pdfnet_jax.data.synthetic import draw_scene

MODEL_PATH = "lowrank-1.safetensors"
OVERRIDES = ["size=48", "grids=[4,6,8]", "prior_grid=6", "features=hand-made"]

main(["lowrank", "pack", "--fcn", "format-1.safetensors", "--out", MODEL_PATH, "--set", *OVERRIDES])
saliency = load(MODEL_PATH)(draw_scene(2, (64, 64))[0])
Image.fromarray((255 * saliency).round().astype("uint8")).save("lowrank-1.png")

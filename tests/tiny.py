"""Minimal backbones that compile in seconds, and a CLI entry point that registers them."""

import sys

from pdfnet_jax.cli import main
from pdfnet_jax.models.backbones import register_backbone
from pdfnet_jax.models.refiner import PatchPyramid

# Config overrides that select them.
TINY = ["model.backbone=tiny", "model.path_widths=[4]", "model.dense_units=1", "model.head_width=8"]
TINY_FCN = ["model.backbone=tiny-deep", "model.architecture=fcn"]

register_backbone("tiny-deep", PatchPyramid((4, 8, 8, 16, 16)), strides=(2, 4, 8, 16, 32))
register_backbone("tiny", PatchPyramid((8,)), strides=(2,))

if __name__ == "__main__":
    sys.exit(main())

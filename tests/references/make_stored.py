"""Generate `stored-1.zip`. This was run at the release of version 1 of the stored formats.

The archive contains a TFDS build, a run on it that stopped after one step, and the finished run.
"""

import os
import shutil
import sys
from pathlib import Path

from PIL import Image

from pdfnet_jax.cli import main
from pdfnet_jax.data.synthetic import draw_scene

OVERRIDES = [
    "model.size=32",
    "model.path_widths=[2,2,2,2]",
    "model.head_width=4",
    "data.tfds_dir=tfds",
    "train.steps=6",
    "train.accumulation=2",
    "train.schedule=cosine",
    "train.warmup_share=0.4",
    "train.weight_decay=0.1",
    "train.log_every=1",
]

os.chdir(sys.argv[1])  # An empty directory.
for seed in range(5):
    for subdirectory, pixels in zip(("images", "masks"), draw_scene(seed, (32, 32)), strict=True):
        Path("pairs", subdirectory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pairs/{subdirectory}/{seed}.png")
command = ["train", "--config", "smoke", "--data", "pairs", "--set", *OVERRIDES]
main([*command, "--workdir", "stopped", "--time-limit", "0"])
main([*command, "--workdir", "finished"])
for directory in ("stopped/tensorboard", "finished/tensorboard", "finished/checkpoints"):
    shutil.rmtree(directory)
for curves_path in Path().glob("*/curves.png"):
    curves_path.unlink()
shutil.make_archive("../stored-1", "zip")

"""Train a U-Net with deep supervision and two seeds, and compare it with a shipped model in LaTeX.

python examples/unet_study.py TFDS_DIRECTORY [KEY=VALUE ...]

The same command resumes an interrupted study. docs/how-to/data.md shows how to build the data set.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import linen as nn

import pdfnet_jax
from pdfnet_jax.experiments.sweep import run_sweep
from pdfnet_jax.reporting.latex import to_latex


class ConvBlock(nn.Module):
    """Two 3 x 3 convolutions, each with batch normalization and a ReLU."""

    width: int

    @nn.compact
    def __call__(self, x):
        """Return a feature map with `width` channels."""
        is_training = self.is_mutable_collection("batch_stats")
        for _ in range(2):
            x = nn.Conv(self.width, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not is_training, momentum=0.9)(x))
        return x


class UNet(nn.Module):
    """U-Net (Ronneberger et al., MICCAI 2015), with a side output at each coarser level."""

    widths: tuple[int, ...] = (32, 64, 128, 256)

    @nn.compact
    def __call__(self, images):
        """Return the prediction under "logits", and the outputs that only the loss reads."""
        x, skips, outputs = images, [], {}
        for width in self.widths[:-1]:
            skips.append(ConvBlock(width)(x))
            x = nn.max_pool(skips[-1], (2, 2), strides=(2, 2))
        x = ConvBlock(self.widths[-1])(x)
        for level, skip in reversed(list(enumerate(skips, 1))):
            side_logits = nn.Dense(1)(x)[..., 0]
            outputs[f"side{level}"] = pdfnet_jax.AuxiliaryOutput(side_logits, weight=0.5**level)
            x = jax.image.resize(x, (*skip.shape[:3], x.shape[-1]), "bilinear")
            x = ConvBlock(skip.shape[-1])(jnp.concatenate([x, skip], axis=-1))
        outputs["edges"] = pdfnet_jax.AuxiliaryOutput(nn.Dense(1)(x)[..., 0], target="edges")
        return {"logits": nn.Dense(1)(x)[..., 0], **outputs}


pdfnet_jax.register_model("unet", UNet())
pdfnet_jax.register_model("unet-tiny", UNet(widths=(4, 8)))  # For a quick trial.

CONFIG = {
    "model": {"architecture": "unet", "size": 256},
    "augment": {"warp_probability": 0.5, "antialias": True, "colour_jitter": 0.2},
    "train": {
        "epochs": 60,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "weight_decay": 0.05,
        "schedule": "polynomial",
        "warmup_share": 0.05,
        "loss": "structure",
        "ema_decay": 0.99,
    },
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    data, *overrides = sys.argv[1:]
    comparison = run_sweep(
        CONFIG,
        "runs/unet",
        data=data,
        overrides=overrides,
        name="U-Net",
        seeds=(0, 1),
        baselines=["light-orssd"],
    )
    Path("runs/unet/table.tex").write_text(table := to_latex(comparison), "utf-8")
    print(table)

"""Compute a model's input gradients, and write their magnitude to gradients.png.

python examples/image_gradients.py [MODEL]
"""

import sys

import jax
import numpy as np
from PIL import Image

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene

detector = pdfnet_jax.load(*sys.argv[1:2])
image, mask = draw_scene(2, (detector.size, detector.size))  # An island.
pixels = image.astype(np.float32)


def compute_mean_logit(params, pixels):
    """Return the mean logit over the object's pixels."""
    return detector.apply(params, pixels)[mask].mean()


gradient = np.asarray(jax.jit(jax.grad(compute_mean_logit, argnums=1))(detector.params, pixels))
magnitude = np.linalg.norm(gradient, axis=-1)
heatmap = (255 * magnitude / np.quantile(magnitude, 0.99)).clip(0, 255).astype(np.uint8)
Image.fromarray(np.hstack([image, np.dstack([heatmap] * 3)])).save("gradients.png")


@jax.jit
def compute_directional_derivative(params, pixels, direction):
    """Return the derivative of the mean logit along `direction`, in forward mode."""
    return jax.jvp(lambda x: compute_mean_logit(params, x), (pixels,), (direction,))[1]


# Forward and reverse mode give the same derivative with respect to a uniform brightness offset.
forward = compute_directional_derivative(detector.params, pixels, np.ones_like(pixels))
reverse = gradient.sum()
print(f"d(mean logit)/d(brightness): {forward:.6f} in forward mode, {reverse:.6f} in reverse mode")

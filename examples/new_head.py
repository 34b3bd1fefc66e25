"""Train a network with a custom head, then load its model file and evaluate it.

python examples/new_head.py
"""

import jax
from flax import linen as nn

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene


def resize_like(x, reference):
    """Resize `x` bilinearly to the height and width of `reference`."""
    return jax.image.resize(x, (*reference.shape[:3], x.shape[-1]), "bilinear")


class TopDownHead(nn.Module):
    """An FPN-style decoder, which sums the paths' feature maps from coarsest to finest."""

    width: int = 16

    @nn.compact
    def __call__(self, feature_maps, images):
        """Return logits of shape (batch, height, width)."""
        x = nn.Dense(self.width)(feature_maps[-1])
        for features in reversed(feature_maps[:-1]):
            x = nn.relu(resize_like(x, features) + nn.Dense(self.width)(features))
        return resize_like(nn.Conv(1, (3, 3))(x), images)[..., 0]


pdfnet_jax.register_head("top_down", TopDownHead())

# For real data, extend "convnext" and pass your own (image, mask) pairs.
config = {"extends": "smoke", "model.head": "top_down"}
pairs = [draw_scene(seed, (96, 96)) for seed in range(40)]
train_pairs, test_pairs = pairs[:30], pairs[30:]
pdfnet_jax.fit(config, train_pairs, workdir="runs/top-down")

# The model file stores only the head's name, so a program must register the head before loading it.
detector = pdfnet_jax.load("runs/top-down/model.safetensors")
images, masks = zip(*test_pairs, strict=True)
metrics = pdfnet_jax.score(map(detector, images), masks)
print(f"Test set: S-measure {metrics['s_measure']:.3f}, MAE {metrics['mae']:.3f}")

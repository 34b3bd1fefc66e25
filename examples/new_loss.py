"""Train with a custom loss and optimizer on in-memory data, then evaluate the model.

python examples/new_loss.py
"""

import jax
import optax

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene


def compute_focal_dice_loss(logits, targets, weights):
    """Return the focal and Dice loss of each image. `weights` is 0 at unlabeled pixels."""

    def average_pixels(values):
        return (weights * values).mean(axis=(1, 2))

    probabilities = jax.nn.sigmoid(logits)
    intersection = average_pixels(probabilities * targets)
    return {
        "focal": average_pixels(optax.sigmoid_focal_loss(logits, targets)),
        "dice": 1 - (2 * intersection + 1e-3) / (average_pixels(probabilities + targets) + 1e-3),
    }


pdfnet_jax.register_loss("focal_and_dice", compute_focal_dice_loss)
pdfnet_jax.register_optimizer("nadam", optax.nadam)

# For real data, extend "convnext" and pass your own (image, mask) pairs.
config = {
    "extends": "smoke",
    "train": {"loss": "focal_and_dice", "iou_weight": 0, "optimizer": "nadam"},
}
pairs = [draw_scene(seed, (96, 96)) for seed in range(40)]
train_pairs, test_pairs = pairs[:30], pairs[30:]
detector = pdfnet_jax.fit(config, train_pairs)

images, masks = zip(*test_pairs, strict=True)
metrics = pdfnet_jax.score(map(detector, images), masks)
print(f"Test set: S-measure {metrics['s_measure']:.3f}, MAE {metrics['mae']:.3f}")

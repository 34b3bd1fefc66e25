import jax
import numpy as np

from pdfnet_jax.data.augment import AugmentConfig, augment_example
from pdfnet_jax.data.batches import Batch, quantize_logits
from pdfnet_jax.data.synthetic import draw_scene


def test_augmentation_warps_coarse_logits_with_mask():
    image, mask = draw_scene(2, (64, 64))
    example = Batch(image, mask * np.uint8(255), coarse_logits=quantize_logits(10 * mask - 5.0))
    sample = augment_example(jax.random.key(0), example, AugmentConfig(warp_probability=1.0))
    np.testing.assert_allclose(sample.coarse_logits, 10 * sample.target - 5, atol=1e-3)

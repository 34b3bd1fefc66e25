"""A registered model and an augmentation that use every extension point. `--import` loads them."""

import jax
from flax import linen as nn

import pdfnet_jax

# Config overrides with all the training options that can be combined with a registered model.
ALL_OPTIONS = """model.architecture=regularized model.size=32 train.optimizer=adamw
    train.loss=structure train.structure_window=7 train.ema_decay=0.9 train.scales=[1,2]
    train.adam_b2=0.99 train.schedule=polynomial train.warmup_share=0.1 train.weight_decay=0.05
    train.weight_decay_mask=matrices augment.source_size=80 augment.warp_probability=0.5
    augment.zoom_out_probability=0.2 augment.crop_probability=0.2 augment.crop_max_foreground=1
    augment.copy_paste_probability=0.5 augment.colour_jitter=0.2 augment.blur_probability=0.3
    augment.colour_jitter_probability=0.8 augment.noise_probability=0.3 augment.mask_sharpness=2
    augment.function=gamma""".split()


class RegularizedModel(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Dense(4, use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(not self.is_mutable_collection("batch_stats"), momentum=0.5)(x))
        is_deterministic = not self.has_rng("drop_path")
        drop_path = nn.Dropout(0.3, (1, 2, 3), is_deterministic, rng_collection="drop_path")
        x += drop_path(nn.Dense(4)(x))
        self.sow("losses", "sparsity", 0.1 * x.mean() ** 2)
        logits, side_logits, edge_logits = jax.numpy.unstack(nn.Dense(3)(x), axis=-1)
        return {
            "logits": logits,
            "side": pdfnet_jax.AuxiliaryOutput(side_logits[:, ::2, ::2], 0.5),
            "edges": pdfnet_jax.AuxiliaryOutput(edge_logits, target="edges"),
        }


def adjust_gamma(key, image, labels):
    return 255 * (image.clip(0) / 255) ** jax.random.uniform(key, minval=0.7, maxval=1.4), labels


pdfnet_jax.register_model("regularized", RegularizedModel())
pdfnet_jax.register_augmentation("gamma", adjust_gamma)

"""The architectures that `model.backbone = "timm/ARCHITECTURE.TAG"` can name."""

from flax import linen as nn

from pdfnet_jax.models.backbones.convnext import ConvNeXt
from pdfnet_jax.models.backbones.pvt import PVTv2
from pdfnet_jax.models.backbones.resnet import ResNet
from pdfnet_jax.models.backbones.vgg import VGG

_VGG_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_CONVNEXT_SHAPES = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
    "xlarge": (256, (3, 3, 27, 3)),
}

TIMM_ARCHITECTURES: dict[str, nn.Module] = {
    "resnet18": ResNet((2, 2, 2, 2), use_bottleneck=False),
    "resnet34": ResNet((3, 4, 6, 3), use_bottleneck=False),
    "resnet26": ResNet((2, 2, 2, 2)),
    "resnet50": ResNet((3, 4, 6, 3)),
    "resnet101": ResNet((3, 4, 23, 3)),
    "resnet152": ResNet((3, 8, 36, 3)),
    "wide_resnet50_2": ResNet((3, 4, 6, 3), width_factor=2),
    "wide_resnet101_2": ResNet((3, 4, 23, 3), width_factor=2),
    **{f"vgg{count}": VGG(depths) for count, depths in _VGG_DEPTHS.items()},
    **{f"vgg{count}_bn": VGG(depths, batch_norm=True) for count, depths in _VGG_DEPTHS.items()},
    **{
        f"convnext_{name}": ConvNeXt(tuple(width * 2**stage for stage in range(4)), depths)
        for name, (width, depths) in _CONVNEXT_SHAPES.items()
    },
    "pvt_v2_b0": PVTv2((2, 2, 2, 2), widths=(32, 64, 160, 256)),
    "pvt_v2_b1": PVTv2((2, 2, 2, 2)),
    "pvt_v2_b2": PVTv2((3, 4, 6, 3)),
    "pvt_v2_b3": PVTv2((3, 4, 18, 3)),
    "pvt_v2_b4": PVTv2((3, 8, 27, 3)),
    "pvt_v2_b5": PVTv2((3, 6, 40, 3), mlp_ratios=(4, 4, 4, 4)),
}
"""By the `architecture` of a repository's config.json, with which the repository's name starts."""

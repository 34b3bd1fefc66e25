"""The registry of backbones (encoders), which `model.backbone` selects by name."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from flax import linen as nn

from pdfnet_jax.models.backbones.convnext import ConvNeXt
from pdfnet_jax.models.backbones.dinov2 import DINOv2
from pdfnet_jax.models.backbones.resnet import ResNet
from pdfnet_jax.models.backbones.timm import TIMM_ARCHITECTURES
from pdfnet_jax.models.backbones.vgg import VGG
from pdfnet_jax.models.registry import Registry


@dataclass(frozen=True)
class HubWeights:
    """A reference to pretrained weights on the Hugging Face Hub.

    Attributes:
        repository: The repository ID, as "OWNER/NAME".
        revision: A commit hash, or a branch.
        quantization: "int8" if the weights are used after a quantization round trip, which makes
            them small enough to ship in the package.
    """

    repository: str
    revision: str
    quantization: Literal["", "int8"] = ""


@dataclass(frozen=True)
class Backbone:
    """An encoder module, the strides of its feature maps, and its pretrained weights, if any."""

    module: nn.Module
    strides: tuple[int, ...]
    pretrained: HubWeights | None = None


TIMM_PREFIX = "timm/"
_VGG_STRIDES = (1, 2, 4, 8, 16)
_STAGE_STRIDES = (4, 8, 16, 32)
_DINOV2_WEIGHTS = HubWeights("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
_DINOV2_BASE_WEIGHTS = HubWeights(
    "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"
)
_DINOV2_LARGE_WEIGHTS = HubWeights(
    "facebook/dinov2-large", "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c"
)
_VGG16_WEIGHTS = HubWeights("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")

_BUILT_IN_BACKBONES = {
    "vgg16": Backbone(VGG(), _VGG_STRIDES, _VGG16_WEIGHTS),
    "vgg16_fc": Backbone(VGG(fully_connected=True), (8, 16, 32), _VGG16_WEIGHTS),
    "resnet50": Backbone(
        ResNet(depths=(3, 4, 6, 3)),
        _STAGE_STRIDES,
        HubWeights("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
    ),
    "convnext_atto": Backbone(
        ConvNeXt(widths=(40, 80, 160, 320), depths=(2, 2, 6, 2)),
        _STAGE_STRIDES,
        HubWeights("timm/convnext_atto.d2_in1k", "435c0a8d02d5b872e90c8cde36887465982cb399"),
    ),
    "convnext_tiny": Backbone(
        ConvNeXt(widths=(96, 192, 384, 768), depths=(3, 3, 9, 3)),
        _STAGE_STRIDES,
        HubWeights("timm/convnext_tiny.fb_in22k", "342f2588bb2ea79d793d0712c9be16ec6ae0149a"),
    ),
    "dinov2_small": Backbone(
        DINOv2(embed_dim=384, depth=12, lora_rank=16), _STAGE_STRIDES, _DINOV2_WEIGHTS
    ),
    "dinov2_small_sparse": Backbone(
        DINOv2(embed_dim=384, depth=12, lora_rank=16, token_stride=24),
        _STAGE_STRIDES,
        replace(_DINOV2_WEIGHTS, quantization="int8"),
    ),
    **{
        weights.repository: Backbone(
            DINOv2(embed_dim, depth, lora_rank=16), _STAGE_STRIDES, weights
        )
        for embed_dim, depth, weights in (
            (384, 12, _DINOV2_WEIGHTS),
            (768, 12, _DINOV2_BASE_WEIGHTS),
            (1024, 24, _DINOV2_LARGE_WEIGHTS),
        )
    },
    "convnext_smoke": Backbone(
        ConvNeXt(widths=(8, 8, 16, 16), depths=(1, 0, 0, 0)), _STAGE_STRIDES
    ),
}


class _BackboneRegistry(Registry[Backbone]):
    """Also resolves the name of any timm repository that has a supported architecture."""

    def __missing__(self, name: str) -> Backbone:
        match = re.fullmatch(rf"{TIMM_PREFIX}(\w+)(\.[\w.-]+)?", name)
        if not (match and match[1] in TIMM_ARCHITECTURES):
            raise ValueError(
                "invalid model.backbone: expected timm/ARCHITECTURE.TAG with one of "
                f"{', '.join(TIMM_ARCHITECTURES)}, got {name!r}"
            )
        module = TIMM_ARCHITECTURES[match[1]]
        strides = _VGG_STRIDES if isinstance(module, VGG) else _STAGE_STRIDES
        return Backbone(module, strides, HubWeights(name, "main"))

    def validate_name(self, name: str) -> None:
        if name.startswith(TIMM_PREFIX):
            self[name]
        else:
            super().validate_name(name)


BACKBONES = _BackboneRegistry("backbone", _BUILT_IN_BACKBONES)


def register_backbone(name: str, module: nn.Module, strides: tuple[int, ...]) -> None:
    """Register a custom backbone (encoder), so that configs and model files can select it by name.

    A custom backbone has no pretrained weights on the Hugging Face Hub, so set
    `train.backbone_weights` to "random" or to a safetensors file.

    A model file stores only the name, so register the backbone again before loading the file.
    Registering a custom name again replaces its module, and clears JAX's in-memory caches.

    Args:
        name: The value of `model.backbone` that selects it.
        module: A Flax module that maps normalized images of shape (batch, height, width, 3) to a
            list of feature maps in NHWC layout, finest first.
        strides: The stride of each feature map, each twice the previous one. `model.path_widths`
            needs one width per stride, and `model.size` must be a multiple of the last stride.

    Raises:
        ValueError: If `name` is that of a built-in backbone.

    Examples:
        >>> pdfnet_jax.register_backbone("strided", StridedEncoder(), strides=(2, 4, 8))
        >>> model = {"backbone": "strided", "path_widths": [8, 8, 8]}
        >>> detector = pdfnet_jax.fit({"extends": "smoke", "model": model}, pairs)
    """
    BACKBONES.register(name, Backbone(module, tuple(strides)))

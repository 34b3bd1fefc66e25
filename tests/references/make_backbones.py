# /// script
# dependencies = ["torch", "transformers"]
# ///
"""Write backbones.npz: an input, and its PyTorch feature maps. Run it with `uv run`.

ConvNeXt and DINOv2 are the Transformers implementations. Each map's first 8 channels are saved.
"""

import re
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from transformers import ConvNextConfig, ConvNextModel, Dinov2Model

TIMM_TO_TRANSFORMERS_NAMES = {
    r"stem\.0": "embeddings.patch_embeddings",
    r"stem\.1": "embeddings.layernorm",
    r"^stages": "encoder.stages",
    r"downsample": "downsampling_layer",
    r"blocks": "layers",
    r"conv_dw": "dwconv",
    r"mlp\.fc": "pwconv",
    r"\.norm": ".layernorm",
    r"gamma": "layer_scale_parameter",
}


def load_weights(repository):
    return load_file(hf_hub_download(repository, "model.safetensors"))


def compute_convnext_features(repository, widths, depths, x):
    model = ConvNextModel(ConvNextConfig(hidden_sizes=widths, depths=depths)).eval()
    state = {}
    for name, tensor in load_weights(repository).items():
        for pattern, replacement in TIMM_TO_TRANSFORMERS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        state[name] = tensor.squeeze() if "pwconv" in name else tensor
    missing_keys = model.load_state_dict(state, strict=False).missing_keys
    assert missing_keys == ["layernorm.weight", "layernorm.bias"]  # Only the classifier uses them.
    return model(x, output_hidden_states=True).hidden_states[1:]


def compute_vgg16_features(x):
    state, pyramid = load_weights("timm/vgg16.tv_in1k"), []
    for block in ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)):
        x = nn.functional.max_pool2d(x, 2) if pyramid else x
        for layer in block:
            kernel, bias = state[f"features.{layer}.weight"], state[f"features.{layer}.bias"]
            x = nn.functional.conv2d(x, kernel, bias, padding=1).relu()
        pyramid.append(x)
    return pyramid


def compute_dinov2_features(x):
    """Return the patch tokens after blocks 4, 9 and 12, as feature maps."""
    x = nn.functional.interpolate(x, (28, 56), mode="bilinear", antialias=True)
    states = Dinov2Model.from_pretrained("facebook/dinov2-small")(x, output_hidden_states=True)
    return [states.hidden_states[block][:, 1:].mT.reshape(1, -1, 2, 4) for block in (4, 9, 12)]


images = np.random.default_rng(0).standard_normal((1, 32, 64, 3)).astype(np.float16)
x = torch.tensor(images).float().permute(0, 3, 1, 2)
with torch.no_grad():
    pyramids = {
        "vgg16": compute_vgg16_features(x),
        "dinov2_small": compute_dinov2_features(x),
        "convnext_atto": compute_convnext_features(
            "timm/convnext_atto.d2_in1k", [40, 80, 160, 320], [2, 2, 6, 2], x
        ),
        "convnext_tiny": compute_convnext_features(
            "timm/convnext_tiny.fb_in22k", [96, 192, 384, 768], [3, 3, 9, 3], x
        ),
    }
arrays = {
    f"{name}.{level}": features[:, :8].permute(0, 2, 3, 1).numpy()
    for name, pyramid in pyramids.items()
    for level, features in enumerate(pyramid)
}
np.savez_compressed(Path(__file__).with_name("backbones.npz"), images=images, **arrays)

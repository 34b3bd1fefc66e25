# /// script
# dependencies = ["torch", "timm"]
# ///
"""Write timm.npz: timm's tensor shapes for each architecture, and its features on random weights.

Run it as `python -m tests.references.make_timm`. The first 8 channels of each map are saved.
"""

import json
from pathlib import Path

import numpy as np
import timm
import torch

from tests.references.random_weights import IMAGES, generate_weights, hash_sizes

ARCHITECTURES = """resnet18 resnet34 resnet26 resnet50 resnet101 resnet152 wide_resnet50_2
    wide_resnet101_2 vgg11 vgg13 vgg16 vgg19 vgg11_bn vgg13_bn vgg16_bn vgg19_bn convnext_atto
    convnext_femto convnext_pico convnext_nano convnext_tiny convnext_small convnext_base
    convnext_large convnext_xlarge pvt_v2_b0 pvt_v2_b1 pvt_v2_b2 pvt_v2_b3 pvt_v2_b4
    pvt_v2_b5""".split()
EVALUATED = ("resnet18", "vgg11_bn", "convnext_femto", "pvt_v2_b0")
CLASSIFIER_PREFIXES = ("fc.", "head.", "pre_logits.")

arrays, size_hashes = {}, {}
for name in ARCHITECTURES:
    with torch.device("cpu" if name in EVALUATED else "meta"):
        model = timm.create_model(name).eval()
    shapes = {
        key: tuple(tensor.shape)
        for key, tensor in model.state_dict().items()
        if not key.startswith(CLASSIFIER_PREFIXES) and "num_batches" not in key
    }
    size_hashes[name] = hash_sizes(shapes)
    if name not in EVALUATED:
        continue
    weights = {key: torch.tensor(value) for key, value in generate_weights(shapes).items()}
    model.load_state_dict(weights, strict=False)
    maps, modules = [], dict(model.named_modules())
    for stage in model.feature_info[:5] if "vgg" in name else model.feature_info[-4:]:
        modules[stage["module"]].register_forward_hook(lambda _, __, y, maps=maps: maps.append(y))
    with torch.no_grad():
        model.forward_features(torch.tensor(IMAGES).permute(0, 3, 1, 2))
    arrays[f"{name}.shapes"] = json.dumps(shapes)
    for level, features in enumerate(maps):
        step = max(features.shape[-1] // 16, 1)
        arrays[f"{name}.{level}"] = features[:, :8, ::step, ::step].permute(0, 2, 3, 1).numpy()
np.savez_compressed(Path(__file__).with_name("timm.npz"), sizes=json.dumps(size_hashes), **arrays)

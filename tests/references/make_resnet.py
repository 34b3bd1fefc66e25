# /// script
# dependencies = ["torch", "timm"]
# ///
"""Write resnet50.npz: an input, and its timm feature maps. Run it with `uv run`.

It has the maps in inference mode (key "prediction") and in training mode, and the running means
after the training-mode pass. Each map's first 8 channels are saved.
"""

from pathlib import Path

import numpy as np
import timm
import torch

images = np.random.default_rng(0).standard_normal((2, 64, 96, 3)).astype(np.float16)
x = torch.tensor(images).float().permute(0, 3, 1, 2)
model = timm.create_model(
    "resnet50.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)
)
with torch.no_grad():
    arrays = {
        f"{mode}.{level}": features[:, :8].permute(0, 2, 3, 1).numpy()
        for mode in ("prediction", "training")
        for level, features in enumerate(model.train(mode == "training")(x))
    }
running_means = model.state_dict()["layer4.2.bn3.running_mean"].numpy()
np.savez_compressed(
    Path(__file__).with_name("resnet50.npz"), images=images, means=running_means, **arrays
)

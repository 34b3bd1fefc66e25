# /// script
# dependencies = ["timm"]
# ///
"""Write vgg_fc.npz: an input, and its timm VGG-16 activations. Run it with `uv run`.

An FCN applies the fully connected layers to pool5 as convolutions. At each position, the result
must equal the classifier's for the 7 x 7 window centered there. Only the first channels are saved.
"""

from pathlib import Path

import numpy as np
import timm
import torch

pixels = np.random.default_rng(0).integers(-2, 3, (1, 128, 160, 3), np.int8)
model = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
x = torch.tensor(pixels).float().permute(0, 3, 1, 2)
with torch.no_grad():
    pool3, pool4, pool5 = model.features[:17](x), model.features[:24](x), model.features(x)
    padded = torch.nn.functional.pad(pool5, (3, 3, 3, 3))
    windows = [padded[..., row : row + 7, column : column + 7] for row, column in np.ndindex(4, 5)]
    fc2 = model.pre_logits(torch.cat(windows)).reshape(1, 4, 5, -1)
np.savez_compressed(
    Path(__file__).with_name("vgg_fc.npz"),
    pixels=pixels,
    pool3=pool3[:, :8].permute(0, 2, 3, 1).numpy(),
    pool4=pool4[:, :8].permute(0, 2, 3, 1).numpy(),
    fc2=fc2[..., :64].numpy(),
)

"""A PyTorch port of the `paper` and `light` networks, which loads the Flax parameters."""

import torch
from torch import nn
from torch.nn import functional

_FINEST_STRIDE = 4  # The stride of the finest path of `light`.
_TOKEN_STRIDE = 24  # Input pixels per DINOv2 token.
_PATCH_SIZE = 14  # DINOv2's own patch size.


class PDFNetPort(nn.Module):
    """PDF-Net in PyTorch. Its activations are in the channels-last memory format."""

    def __init__(self, case):
        super().__init__()
        self.config = case.model
        self.weights = nn.ParameterDict(
            {
                _to_key(name): nn.Parameter(_from_flax(name, param), name not in case.frozen_names)
                for name, param in case.params.items()
            }
        )
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]))
        # The antialiased resize to the transformer's input is a matrix, so that it exports to ONNX.
        size, identity = case.model.size, torch.eye(case.model.size)[None, None]
        shape = size // _TOKEN_STRIDE * _PATCH_SIZE, size
        resize_matrix = functional.interpolate(identity, shape, mode="bilinear", antialias=True)
        self.register_buffer("resize_matrix", resize_matrix[0, 0])

    def forward(self, pixels):
        """Map RGB `pixels` (b, h, w, 3) in [0, 255] to logits (b, h, w)."""
        images = ((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        backbones = {"vgg16": self._run_vgg, "dinov2_small_sparse": self._run_sparse_backbone}
        heads = {"fusion": self._run_fusion_head, "subpixel": self._run_subpixel_head}
        path_outputs, cross_path = [], []
        for index, x in enumerate(backbones[self.config.backbone](images)):
            path = f"paths_{index}"
            if self.config.normalize_features:
                x = self._apply_channel_norm(f"{path}/norm", x)
            x = torch.cat(self._run_dense_unit(f"{path}/unit1", x) + cross_path, 1)
            layer4 = self._apply_conv(f"{path}/layer4", x).relu()
            x = torch.cat(self._run_dense_unit(f"{path}/unit2", layer4), 1)
            path_outputs.append(self._apply_conv(f"{path}/layer8", x).relu())
            cross_path = [functional.max_pool2d(layer4, 2)]
        return heads[self.config.head](path_outputs, images)[:, 0]

    def compute_loss(self, pixels, targets, iou_weight):
        """Return the binary cross-entropy (BCE) plus `iou_weight` times the soft IoU loss."""
        logits = self(pixels).float()
        intersection = (logits.sigmoid() * targets).sum((1, 2))
        union = (logits.sigmoid() + targets).sum((1, 2)) - intersection
        iou = ((intersection + 1) / (union + 1)).mean()
        return functional.binary_cross_entropy_with_logits(logits, targets) + iou_weight * (1 - iou)

    def _run_vgg(self, x):
        pyramid = []
        for layer_indices in ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)):
            x = functional.max_pool2d(x, 2) if pyramid else x
            for index in layer_indices:
                x = self._apply_conv(f"backbone/features.{index}", x).relu()
            pyramid.append(x)
        return pyramid

    def _run_sparse_backbone(self, images):
        name = "backbone/pixel_adapter"
        stride4 = self._apply_conv(f"{name}/conv1", images).relu()
        stride4 = self._apply_conv(f"{name}/conv2", stride4).relu()
        stride8 = self._apply_conv(f"{name}/conv3", stride4).relu()
        features = self._run_dinov2(images, (3, 8, 11))
        early, middle, last = (
            self._apply_conv(f"backbone/{depth}_adapter", x)
            for depth, x in zip(("early", "middle", "last"), features, strict=True)
        )
        early = early.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)
        early = functional.pixel_shuffle(early, 2)
        middle, last = (_resize_like(x, stride8[..., ::2, ::2]) for x in (middle, last))
        return [
            stride4,
            torch.cat([stride8, _resize_like(early, stride8)], 1),
            torch.cat([middle, last], 1),
            functional.max_pool2d(last, 2),
        ]

    def _run_dinov2(self, images, output_indices):
        name, grid_shape = "backbone/embeddings", (self.config.size // _TOKEN_STRIDE,) * 2
        resized = self.resize_matrix @ images @ self.resize_matrix.T
        positions = self._get_param(f"{name}/position_embeddings")
        patch_positions = positions[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
        x = self._apply_conv(f"{name}/patch_embeddings.projection", resized)
        x = (x + functional.interpolate(patch_positions, grid_shape, mode="bicubic")).flatten(2).mT
        class_token = self._get_param(f"{name}/cls_token") + positions[:, :1]
        x, block_outputs = torch.cat([class_token.expand(len(x), -1, -1), x], 1), []
        for index in range(12):
            x = self._run_transformer_block(f"backbone/encoder.layer.{index}", x)
            block_outputs.append(x[:, 1:])
        normalized = (
            functional.layer_norm(block_outputs[index], x.shape[-1:], eps=1e-6)
            for index in output_indices
        )
        return [tokens.unflatten(1, grid_shape).permute(0, 3, 1, 2) for tokens in normalized]

    def _run_transformer_block(self, name, x):
        y = self._apply_layer_norm(f"{name}/norm1", x)
        projections = (
            self._apply_dense(f"{name}/attention.attention.{part}", y).unflatten(2, (-1, 64))
            for part in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(*(p.transpose(1, 2) for p in projections))
        y = self._apply_dense(f"{name}/attention.output.dense", y.transpose(1, 2).flatten(2))
        x = x + self._get_param(f"{name}/layer_scale1.lambda1") * y
        y = self._apply_dense(f"{name}/mlp.fc1", self._apply_layer_norm(f"{name}/norm2", x))
        y = self._apply_dense(f"{name}/mlp.fc2", functional.gelu(y))
        return x + self._get_param(f"{name}/layer_scale2.lambda1") * y

    def _run_dense_unit(self, name, x):
        outputs = []
        for number in (1, 2, 3):
            x = self._apply_conv(f"{name}/conv{number}", x).relu()
            outputs.append(x)
        return outputs

    def _run_fusion_head(self, path_outputs, images):
        x = torch.cat([_resize_like(output, images) for output in path_outputs], 1)
        x = self._apply_conv("head/conv2", self._apply_conv("head/conv1", x).relu()).relu()
        return self._apply_conv("head/logits", x)

    def _run_subpixel_head(self, path_outputs, images):
        x = self._apply_conv("head/pixels", images)
        for number, output in enumerate(path_outputs, 1):
            x = x + _resize_like(self._apply_conv(f"head/project{number}", output), x)
        x = x.relu()
        x = x + self._apply_conv("head/conv1", x).relu()
        x = self._apply_conv("head/conv2", x).relu()
        return functional.pixel_shuffle(self._apply_conv("head/logits", x), _FINEST_STRIDE)

    def _apply_dense(self, name, x):
        y = functional.linear(x, self._get_param(f"{name}/kernel"), self._get_param(f"{name}/bias"))
        if _to_key(f"{name}/adapter_up") not in self.weights:
            return y
        lora_down, lora_up = (self._get_param(f"{name}/adapter_{part}") for part in ("down", "up"))
        return y + x @ lora_down @ lora_up

    def _apply_conv(self, name, x):
        kernel = self._get_param(f"{name}/kernel")
        kernel_size = kernel.shape[-1]
        stride, padding = (kernel_size, 0) if _get_patch_size(name) > 1 else (1, kernel_size // 2)
        return functional.conv2d(x, kernel, self._get_param(f"{name}/bias"), stride, padding)

    def _apply_channel_norm(self, name, x):
        return self._apply_layer_norm(name, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _apply_layer_norm(self, name, x):
        scale, bias = self._get_param(f"{name}/scale"), self._get_param(f"{name}/bias")
        return functional.layer_norm(x, scale.shape, scale, bias, 1e-6)

    def _get_param(self, name):
        return self.weights[_to_key(name)]


def _to_key(name):
    return name.replace(".", "_")  # A ParameterDict key cannot contain a period.


def _resize_like(x, reference):
    size = reference.shape[2:]
    return x if x.shape[2:] == size else functional.interpolate(x, size, mode="bilinear")


def _from_flax(name, param):
    tensor = torch.tensor(param)
    if not name.endswith("/kernel"):
        return tensor
    if tensor.ndim == 2:
        return tensor.T.contiguous()
    if (patch_size := _get_patch_size(name)) > 1:
        tensor = tensor.reshape(patch_size, patch_size, -1, tensor.shape[-1])
    return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)


def _get_patch_size(name):
    """Return the stride of a layer that is a 1 x 1 convolution of patches in Flax, or else 1."""
    patch_sizes = {
        "adapter/conv1": _FINEST_STRIDE,
        "adapter/conv3": 2,
        "head/pixels": _FINEST_STRIDE,
        "projection": _PATCH_SIZE,
    }
    return next((size for layer, size in patch_sizes.items() if layer in name), 1)
